//! A report cut down for a mail: one sentence, one table, the set-up in brief and the command.

use super::document::{Block, Document};
use super::linearization::Linearization;
use super::{Analysed, advice, overview, rates, run, setup, warnings};
use crate::model::{Facts, Kind, fact, param};
use crate::record::{Record, Retries};
use crate::shell::Command;
use crate::stats::Basis;

pub(super) fn document(record: &Record, cases: &[Analysed]) -> Document {
    let mut document = Document::new(format!("hookbench {}", record.kind));
    let (sentences, table) = match (cases, record.kind) {
        ([case], kind) => (advice::for_case(case, kind), main_table(case, kind)),
        _ => {
            let overview = overview::of(cases, record.kind, record.clock.unit);
            (overview.sentences, overview.tables.into_iter().next())
        }
    };
    document.extend(sentences.into_iter().next().map(Block::Advice));
    document.extend(table);
    document.extend(doubts(record, cases).into_iter().map(Block::Warning));
    document.push(colophon(record, cases));
    document
}

/// The table that bears out the first sentence about a case.
pub(super) fn main_table(case: &Analysed, kind: Kind) -> Option<Block> {
    match kind {
        Kind::Run => run::main_table(case),
        Kind::Tx => rates::of_tx(case),
    }
}

/// No figure is posted without what speaks against it.
fn doubts(record: &Record, cases: &[Analysed]) -> Vec<String> {
    let mut all = setup::warnings(record);
    if let [case] = cases {
        // A sentence on the linearization cost gives both of the machine's speeds itself.
        if Linearization::when_slow(case).is_none() {
            all.extend(warnings::of_step(case));
        }
        all.extend(warnings::of_counts(case));
        return all;
    }
    all.extend(warnings::of_cases(cases));
    all
}

/// What all the cases were measured on, and the command.
pub(super) fn colophon(record: &Record, cases: &[Analysed]) -> Block {
    let mut facts = record.environment.clone();
    facts.merge(&setup::common_facts(record));
    let mut params = cases[0].params().clone();
    for case in cases {
        params.keep_shared_with(case.params());
    }
    let mut parts = vec![machine(&facts), settings(&params)];
    if let Some(method) = Linearization::of(&cases[0]).and_then(Linearization::method) {
        parts.push(format!("nolinear: {method}"));
    }
    parts.push(match (cases, cases[0].batches.basis) {
        ([_], Basis::Runs(runs)) => format!("95% intervals over {runs} runs"),
        ([_], Basis::Blocks(blocks)) => format!("95% intervals over {blocks} set-ups"),
        _ => "95% intervals".into(),
    });
    let mut retries = Retries::default();
    for arm in record.cases.iter().flat_map(|case| &case.arms) {
        retries.add(arm.retries);
    }
    parts.extend(warnings::retries_in_words(retries));
    parts.retain(|part| !part.is_empty());
    Block::Colophon {
        set_up: parts.join("; ") + ".",
        command: Command::from_line(&record.command),
    }
}

fn machine(facts: &Facts) -> String {
    let before_comma = |text: String| text.split(',').next().unwrap_or_default().to_string();
    let parts = [
        facts
            .get(fact::KERNEL)
            .map(|kernel| format!("Linux {kernel}")),
        facts.get(fact::CPU).map(before_comma),
        facts.get(fact::PLATFORM),
        facts
            .get(fact::INIT_ON_ALLOC)
            .map(|state| format!("init_on_alloc {state}")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// The table's title has the cache state.
fn settings(params: &Facts) -> String {
    let mut words = Vec::new();
    for (name, value) in setup::ordered(&params.without(param::CACHE)) {
        let explains_itself =
            [param::TRAFFIC.name, param::LINK.name, param::GENERATOR.name].contains(&name);
        words.push(if explains_itself {
            value.into()
        } else {
            format!("{name}={value}")
        });
    }
    words.join(" ")
}
