//! How the figures were made: the settings, the machine and the command.

use super::Analysed;
use super::document::Block;
use super::numbers::number;
use crate::record::{Case, Facts, Record};

/// Settings in the order in which people say them.
const ORDER: [&str; 7] = ["kernel", "traffic", "program", "link", "mtu", "size", "offloads"];

fn ordered(params: &Facts) -> Vec<(&String, &String)> {
    let mut all: Vec<_> = params.iter().collect();
    all.sort_by_key(|(name, _)| {
        ORDER.iter().position(|known| known == name).unwrap_or(ORDER.len())
    });
    all
}

pub(super) fn title(params: &Facts) -> String {
    ordered(params)
        .into_iter()
        .map(|(name, value)| format!("{name}={value}"))
        .collect::<Vec<_>>()
        .join(" ")
}

/// Each case by the settings that the sweep varies.
pub(super) fn short_names(cases: &[Analysed]) -> Vec<String> {
    // These follow from the kind of traffic, so they add nothing where that varies.
    let implied = |name: &str| {
        let mut seen = std::collections::HashMap::new();
        let is_fixed = |a: &Analysed| {
            *seen
                .entry(a.case.param("traffic").to_string())
                .or_insert(a.case.param(name).to_string())
                == a.case.param(name)
        };
        name != "traffic" && cases.iter().all(is_fixed)
    };
    let all: std::collections::BTreeSet<&String> =
        cases.iter().flat_map(|a| a.case.params.keys()).collect();
    let varies = |name: &&String| {
        cases.iter().any(|a| a.case.param(name) != cases[0].case.param(name)) && !implied(name)
    };
    let varying: Vec<&String> = all.into_iter().filter(varies).collect();
    let word = |(name, value): (&String, &String)| match &**name {
        "traffic" | "program" | "offloads" | "tap-path" => value.clone(),
        _ => format!("{name}={value}"),
    };
    let name = |a: &Analysed| {
        ordered(&a.case.params)
            .into_iter()
            .filter(|(name, _)| varying.contains(name))
            .map(word)
            .collect::<Vec<_>>()
            .join(" ")
    };
    cases.iter().map(name).collect()
}

/// A case's facts, with what the kernel reported for each arm.
pub(super) fn facts_of(case: &Case) -> Facts {
    let mut kinds: Vec<&str> = Vec::new();
    for kind in case.arms.iter().filter_map(|arm| arm.observed.get("attached")) {
        kinds.extend((!kinds.contains(&&**kind)).then_some(&**kind));
    }
    let mut facts = case.facts.clone();
    facts.extend((!kinds.is_empty()).then(|| ("read back".into(), kinds.join("; "))));
    facts
}

/// The facts that every case shares.
pub(super) fn common_facts(record: &Record) -> Facts {
    let mut all = record.cases.iter().map(facts_of);
    let first = all.next().unwrap_or_default();
    all.fold(first, |mut common, facts| {
        common.retain(|name, fact| facts.get(name) == Some(fact));
        common
    })
}

pub(super) fn remarks(case: &Case) -> Vec<Block> {
    let caveats = case.caveats.iter().map(|caveat| Block::Paragraph(format!("Caveat: {caveat}.")));
    let skipped = case
        .skipped
        .iter()
        .map(|(arm, reason)| Block::Paragraph(format!("Skipped {arm}: {reason}")));
    caveats.chain(skipped).collect()
}

/// What belongs to one case alone.
pub(super) fn notes(case: &Case, common: &Facts) -> Vec<Block> {
    let rounds = ("rounds".to_string(), format!("{}, each in shuffled order", case.rounds()));
    let own = facts_of(case).into_iter().filter(|(name, _)| !common.contains_key(name));
    remarks(case)
        .into_iter()
        .chain([Block::Facts([rounds].into_iter().chain(own).collect())])
        .collect()
}

pub(super) fn blocks(record: &Record, common: &Facts) -> Vec<Block> {
    let (clock, unit) = (record.clock, record.clock.unit.name());
    let clock = format!(
        "a read takes {} {unit} and is not subtracted; resolution {}",
        number(clock.read_cost),
        number(clock.resolution)
    );
    let statistic = "20% trimmed mean over rounds, with 95% intervals; ~ means that a difference's interval includes zero";
    let own = [("clock", clock), ("figures", statistic.into()), ("tool", record.tool.clone())];
    let facts = record
        .environment
        .clone()
        .into_iter()
        .chain(common.clone())
        .chain(own.map(|(name, fact)| (name.into(), fact)));
    let mut blocks = vec![Block::Heading("Set-up".into())];
    blocks.extend((!record.complete).then(|| {
        Block::Warning("the run ended early; these are the rounds that it finished".into())
    }));
    blocks.extend(record.warnings.iter().cloned().map(Block::Warning));
    blocks.extend([Block::Facts(facts.collect()), Block::Command(record.command.clone())]);
    blocks
}
