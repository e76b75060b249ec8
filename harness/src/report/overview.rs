//! What a sweep shows as a whole: the winner of each case, and every case's rates side by side.

use std::fmt;

use super::document::{Block, Table};
use super::numbers::{self, Change};
use super::ranking::Ranking;
use super::{Analysed, setup};
use crate::model::{Key, Kind, Label, Unit};

pub(super) fn blocks(cases: &[Analysed], kind: Kind, unit: Unit) -> Vec<Block> {
    let names = setup::short_names(cases);
    let mut blocks = vec![Block::Heading(format!("All {} cases", cases.len()))];
    if kind == Kind::Run {
        blocks.extend(decision(cases, &names, unit));
    }
    blocks.extend(rates(cases, &names, unit));
    blocks
}

fn rates(cases: &[Analysed], names: &[String], unit: Unit) -> Option<Block> {
    let key = Key::throughput(unit);
    let mut labels: Vec<&Label> = Vec::new();
    for summary in cases.iter().flat_map(|case| &case.arms) {
        if summary.has(key) && !labels.contains(&summary.label()) {
            labels.push(summary.label());
        }
    }
    if labels.is_empty() {
        return None;
    }
    let title = match unit {
        Unit::Ns => "packets per second, as delivered",
        Unit::Instructions => "instructions per delivered packet",
    };
    let mut table = Table::new(title, "case").columns(&labels);
    for (case, name) in cases.iter().zip(names) {
        let rate = |label: &&Label| case.labelled(label)?.get(key);
        table.row(name, labels.iter().map(rate).map(numbers::value));
    }
    table.into_block()
}

/// How one case came out.
#[derive(PartialEq)]
enum Outcome {
    Winner(Label),
    Tie(Vec<String>),
    NoContest,
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Winner(label) => write!(out, "Use {label}"),
            Self::Tie(labels) => write!(out, "The data can't tell {} apart", labels.join(" and ")),
            Self::NoContest => write!(out, "Fewer than two hooks can be compared"),
        }
    }
}

fn decision(cases: &[Analysed], names: &[String], unit: Unit) -> Vec<Block> {
    let title = format!("which hook wins where; saving in {unit} per wire packet");
    let mut table =
        Table::new(title, "case").columns(["best", "against", "saves", "+/-", "throughput"]);
    let mut cases_by_outcome: Vec<(Outcome, Vec<&str>)> = Vec::new();
    for (case, name) in cases.iter().zip(names) {
        let outcome = add_contest(&mut table, case, name).unwrap_or(Outcome::NoContest);
        match cases_by_outcome
            .iter_mut()
            .find(|(known, _)| *known == outcome)
        {
            Some((_, names)) => names.push(name),
            None => cases_by_outcome.push((outcome, vec![name])),
        }
    }
    let sentences: Vec<String> = match &cases_by_outcome[..] {
        [(outcome, _)] => vec![format!("{outcome} in every case.")],
        several => several
            .iter()
            .map(|(outcome, names)| format!("{outcome} for {}.", names.join("; ")))
            .collect(),
    };
    let mut blocks = Vec::from_iter(table.into_block());
    blocks.push(Block::Advice(sentences.join(" ")));
    blocks
}

/// Adds a row for a case in which two hooks can be compared, and says how it came out.
fn add_contest(table: &mut Table, case: &Analysed, name: &str) -> Option<Outcome> {
    let ranking = Ranking::of_hooks(case)?;
    let best = ranking.best();
    let rival = ranking.rival()?;
    let saving = rival.minus(best, ranking.key);
    let throughput = Change::between(best, rival, Key::BPS).map(Change::text);
    let cells = [
        best.label().to_string(),
        rival.label().to_string(),
        numbers::difference(saving),
        numbers::margin(saving),
        numbers::or_missing(throughput),
    ];
    table.row(name, cells);
    if ranking.is_tied(rival) {
        Some(Outcome::Tie(ranking.winners()))
    } else {
        Some(Outcome::Winner(best.label().clone()))
    }
}
