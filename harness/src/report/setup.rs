//! How the figures were made: the settings, the machine and the command.

use std::collections::HashMap;

use super::Analysed;
use super::document::Block;
use super::numbers::number;
use super::outcome;
use crate::model::{Facts, fact, param};
use crate::record::{Case, Record};
use crate::shell::Command;
use crate::stats::{Basis, Difference};

/// Settings in the order in which people say them. The rest follow by name.
const ORDER: [&str; 9] = [
    param::KERNEL.name,
    param::NIC.name,
    param::TRAFFIC.name,
    param::PROGRAM.name,
    param::LINK.name,
    param::MTU.name,
    param::SIZE.name,
    param::OFFLOADS.name,
    param::CACHE.name,
];

/// Settings whose value says which setting it is.
const SELF_EXPLAINING: [&str; 5] = [
    param::NIC.name,
    param::TRAFFIC.name,
    param::PROGRAM.name,
    param::OFFLOADS.name,
    param::TAP_PATH.name,
];

pub(super) fn ordered(params: &Facts) -> Vec<(&str, &str)> {
    let mut all: Vec<_> = params.iter().collect();
    all.sort_by_key(|(name, _)| {
        ORDER
            .iter()
            .position(|known| known == name)
            .unwrap_or(ORDER.len())
    });
    all
}

pub(super) fn title(params: &Facts) -> String {
    let words: Vec<String> = ordered(params)
        .into_iter()
        .map(|(name, value)| format!("{name}={value}"))
        .collect();
    words.join(" ")
}

pub(super) fn short_names(cases: &[Analysed]) -> Vec<String> {
    let name = |mut words: Vec<String>| {
        words.retain(|word| !word.is_empty());
        words.join(" ")
    };
    telling_words(cases).into_iter().map(name).collect()
}

/// For each case, a word for each setting that the sweep varies. It is empty where the case lacks that.
pub(super) fn telling_words(cases: &[Analysed]) -> Vec<Vec<String>> {
    let mut all = Facts::default();
    for case in cases {
        all.merge(case.params());
    }
    let mut telling: Vec<&str> = ordered(&all).into_iter().map(|(name, _)| name).collect();
    telling.retain(|name| varies(cases, name) && !follows_from_traffic(cases, name));
    let word = |case: &Analysed, name: &str| match case.params().text(name) {
        None => String::new(),
        Some(value) if SELF_EXPLAINING.contains(&name) => value.into(),
        Some(value) => format!("{name}={value}"),
    };
    let words = |case| telling.iter().map(|name| word(case, name)).collect();
    cases.iter().map(words).collect()
}

pub(super) fn varies(cases: &[Analysed], name: &str) -> bool {
    cases
        .iter()
        .any(|case| case.params().text(name) != cases[0].params().text(name))
}

/// Whether each kind of traffic has one value of this setting, which then adds nothing to a name.
fn follows_from_traffic(cases: &[Analysed], name: &str) -> bool {
    if name == param::TRAFFIC.name {
        return false;
    }
    let mut value_by_traffic = HashMap::new();
    cases.iter().all(|case| {
        let traffic = case.params().text(param::TRAFFIC.name);
        let value = case.params().text(name);
        *value_by_traffic.entry(traffic).or_insert(value) == value
    })
}

/// A case's facts, with what the kernel reported for each arm.
fn facts_of(case: &Case) -> Facts {
    let mut attachments: Vec<String> = Vec::new();
    for attachment in case
        .arms
        .iter()
        .filter_map(|arm| arm.observed.get(fact::ATTACHED))
    {
        if !attachments.contains(&attachment) {
            attachments.push(attachment);
        }
    }
    let mut facts = case.facts.clone();
    if !attachments.is_empty() {
        facts.note("read back", attachments.join("; "));
    }
    facts
}

/// The facts that every case shares.
pub(super) fn common_facts(record: &Record) -> Facts {
    let mut all = record.cases.iter().map(facts_of);
    let mut common = all.next().unwrap_or_default();
    for facts in all {
        common.keep_shared_with(&facts);
    }
    common
}

fn listed(facts: &Facts) -> impl Iterator<Item = (String, String)> {
    facts.iter().map(|(name, fact)| (name.into(), fact.into()))
}

/// A case's caveats, and the arms that it skipped.
pub(super) fn remarks(case: &Analysed) -> Vec<Block> {
    let mut blocks = Vec::new();
    for caveat in &case.case.caveats {
        if outcome::caveat_applies(case, caveat) {
            blocks.push(Block::Paragraph(format!("Caveat: {caveat}.")));
        }
    }
    for (arm, reason) in case.case.skipped.iter() {
        blocks.push(Block::Paragraph(format!("Skipped {arm}: {reason}")));
    }
    blocks
}

/// What belongs to one case alone.
pub(super) fn notes(case: &Analysed, common: &Facts) -> Vec<Block> {
    let mut facts = vec![("rounds".into(), rounds(case))];
    if let Some(coverage) = case.case.coverage {
        facts.push(("reached".into(), coverage.to_string()));
    }
    facts.extend(listed(&facts_of(case.case).not_in(common)));
    let mut blocks = remarks(case);
    blocks.push(Block::Facts(facts));
    blocks
}

fn rounds(case: &Analysed) -> String {
    let used = case.stratum.fast.len();
    let all = case.case.rounds();
    let count = if used == all {
        all.to_string()
    } else {
        format!("{used} of {all}")
    };
    let basis = match case.batches.basis {
        Basis::Runs(runs) => format!("the intervals are over {runs} separate runs"),
        Basis::Blocks(blocks) => {
            format!("the intervals are over {blocks} blocks, each on a fresh set-up")
        }
        Basis::Rounds => {
            "the intervals are over stretches of them, and leave out the luck of a set-up".into()
        }
    };
    format!("{count}, each in shuffled order; {basis}")
}

/// Those about the whole run.
pub(super) fn warnings(record: &Record) -> Vec<String> {
    let mut all = Vec::new();
    if !record.complete {
        all.push("the run ended early; these are the rounds that it finished".into());
    }
    all.extend(record.warnings.clone());
    all
}

pub(super) fn blocks(record: &Record, common: &Facts) -> Vec<Block> {
    let mut blocks = vec![Block::Heading("Set-up".into())];

    let clock = format!(
        "a read takes {} {} and is not subtracted; resolution {}",
        number(record.clock.read_cost),
        record.clock.unit,
        number(record.clock.resolution)
    );
    let statistic = format!(
        "percentiles are of all packets, and other figures 20% trimmed means over rounds, with 95% \
         intervals. ~ is no difference within a margin of {}% or less; ? is too wide a margin to tell",
        100.0 * Difference::NARROW
    );
    let mut facts: Vec<_> = listed(&record.environment).chain(listed(common)).collect();
    facts.push(("clock".into(), clock));
    facts.push(("figures".into(), statistic));
    facts.push(("tool".into(), record.tool.clone()));
    blocks.push(Block::Facts(facts));
    blocks.push(Block::Command(Command::from_line(&record.command)));
    blocks
}
