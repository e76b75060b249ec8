//! What a sweep shows as a whole: each case's linearization cost, winner and rates side by side.

use std::fmt;

use super::analysed::with_state;
use super::document::{Block, Table};
use super::linearization::{self, Linearization};
use super::numbers::{self, number};
use super::ranking::Ranking;
use super::{Analysed, setup};
use crate::model::{Key, Kind, Label, Side, Stat, Unit, param};
use crate::stats::Answer;

/// With more cases than this, a sentence gives the range of their costs and not each one.
const MOST_COSTS_IN_A_SENTENCE: usize = 4;

/// The answer comes first in each.
#[derive(Default)]
pub(super) struct Overview {
    pub sentences: Vec<String>,
    pub tables: Vec<Block>,
}

pub(super) fn of(cases: &[Analysed], kind: Kind, unit: Unit) -> Overview {
    let names = setup::short_names(cases);
    let mut overview = Overview::default();
    match kind {
        Kind::Run => {
            add_linearization(&mut overview, cases, &names, unit);
            add_decision(&mut overview, cases, &names, unit);
        }
        Kind::Tx => overview.sentences.extend(cheapest_modes(cases, &names)),
    }
    overview.tables.extend(rates(cases, &names, unit));
    overview
}

/// The cache state, if every case had the same. Otherwise their names have it.
fn shared_state(cases: &[Analysed]) -> Option<String> {
    let first = cases[0].cache_state();
    if cases.iter().all(|case| case.cache_state() == first) {
        first
    } else {
        None
    }
}

fn add_linearization(overview: &mut Overview, cases: &[Analysed], names: &[String], unit: Unit) {
    let title = format!("linearization cost on the receiver, {unit} per skb");
    let mut table = Table::new(with_state(title, shared_state(cases)), "case").columns([
        "p50",
        "+/-",
        "p90",
        "+/-",
        "p99",
        "+/-",
        "CPUs apart",
    ]);
    let mut costs = Vec::new();
    let mut is_estimate = false;
    for (case, name) in cases.iter().zip(names) {
        let Some(linearization) = Linearization::of(case) else {
            continue;
        };
        let mut cells = Vec::new();
        for stat in [Stat::P50, Stat::P90, Stat::P99] {
            cells.extend(numbers::difference_cells(
                linearization.cost(Side::Receiver, stat),
            ));
        }
        cells.push(numbers::value(case.distance));
        table.row(name, cells);
        is_estimate |= linearization.is_estimate();
        if let Some(cost) = linearization.headline().filter(|cost| cost.differs()) {
            costs.push((cost.estimate, name));
        }
    }
    let cases_with_both_arms = table.rows.len();
    if cases_with_both_arms == 0 {
        return;
    }
    let has_figure = |case| {
        Linearization::of(case)
            .and_then(Linearization::headline)
            .is_some()
    };
    if cases.iter().any(has_figure) {
        overview.tables.extend(table.into_block());
    }
    if costs.len() > MOST_COSTS_IN_A_SENTENCE {
        costs.sort_by(|a, b| a.0.value.total_cmp(&b.0.value));
    }
    let amounts = match &costs[..] {
        [] => {
            overview
                .sentences
                .push("No case gives a linearization cost; each says why.".into());
            return;
        }
        [(least, _), .., (most, _)] if costs.len() > MOST_COSTS_IN_A_SENTENCE => {
            format!("from {} to {}", number(least.value), number(most.value))
        }
        few => {
            let each = few
                .iter()
                .map(|(cost, name)| format!("{} for {name}", numbers::with_margin(*cost)));
            each.collect::<Vec<_>>().join("; ")
        }
    };
    let subject = if is_estimate {
        "By estimate, linearization"
    } else {
        "Linearization"
    };
    let state = shared_state(cases)
        .map(|state| format!(", {state}"))
        .unwrap_or_default();
    let rest = if costs.len() < cases_with_both_arms {
        "; the other cases give no figure"
    } else {
        ""
    };
    overview.sentences.push(format!(
        "{subject} costs, in {unit} per skb (receiver p50{state}): {amounts}{rest}."
    ));
    overview
        .sentences
        .extend(linearization::fitted_lines(cases, unit));
}

fn cheapest_modes(cases: &[Analysed], names: &[String]) -> Option<String> {
    // Paced senders all take the same time for a packet.
    if cases[0].params().has(param::RATE) {
        return None;
    }
    let outcome = |case| Some(Outcome::Cheapest(Ranking::of_modes(case)?.winners()));
    let outcomes: Option<Vec<Outcome>> = cases.iter().map(outcome).collect();
    Some(in_words(outcomes?, names))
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
    let mut table =
        Table::new(with_state(title.into(), shared_state(cases)), "case").columns(&labels);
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
    Undecided(Vec<String>),
    NoContest,
    /// In `tx`.
    Cheapest(Vec<String>),
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Winner(label) => write!(out, "Use {label}"),
            Self::Tie(labels) => write!(out, "{} cost the same within the margin", as_list(labels)),
            Self::Undecided(labels) => {
                write!(out, "The data can't tell {} apart", as_list(labels))
            }
            Self::NoContest => write!(out, "Fewer than two hooks can be compared"),
            Self::Cheapest(labels) => write!(out, "The cheapest is {}", labels.join(" or ")),
        }
    }
}

fn as_list(names: &[String]) -> String {
    match names {
        [others @ .., last] if !others.is_empty() => format!("{} and {last}", others.join(", ")),
        _ => names.concat(),
    }
}

/// Each outcome, with the cases that had it.
fn in_words(outcomes: Vec<Outcome>, names: &[String]) -> String {
    let mut cases_by_outcome: Vec<(Outcome, Vec<&str>)> = Vec::new();
    for (outcome, name) in outcomes.into_iter().zip(names) {
        match cases_by_outcome
            .iter_mut()
            .find(|(known, _)| *known == outcome)
        {
            Some((_, names)) => names.push(name),
            None => cases_by_outcome.push((outcome, vec![name])),
        }
    }
    if let [(outcome, _)] = &cases_by_outcome[..] {
        return format!("{outcome} in every case.");
    }
    let sentences = cases_by_outcome
        .iter()
        .map(|(outcome, names)| format!("{outcome} for {}.", names.join("; ")));
    sentences.collect::<Vec<_>>().join(" ")
}

fn add_decision(overview: &mut Overview, cases: &[Analysed], names: &[String], unit: Unit) {
    let per = if cases[0].hook_cost == Key::TOTAL {
        "per skb, total p50"
    } else {
        "per wire packet"
    };
    let title = with_state(
        format!("which hook wins where; saving in {unit} {per}"),
        shared_state(cases),
    );
    let mut table =
        Table::new(title, "case").columns(["best", "against", "saves", "+/-", "throughput"]);
    let mut outcomes = Vec::new();
    for (case, name) in cases.iter().zip(names) {
        outcomes.push(add_contest(&mut table, case, name).unwrap_or(Outcome::NoContest));
    }
    // A sweep that was made to measure the copy has no choice to report.
    if !table.rows.is_empty() || overview.sentences.is_empty() {
        overview.sentences.push(in_words(outcomes, names));
    }
    overview.tables.extend(table.into_block());
}

/// Adds a row for a case in which two hooks can be compared, and says how it came out.
fn add_contest(table: &mut Table, case: &Analysed, name: &str) -> Option<Outcome> {
    let ranking = Ranking::of_hooks(case)?;
    let best = ranking.best();
    let rival = ranking.rival()?;
    let difference = rival.minus(best, ranking.key)?;
    let [saving, margin] = numbers::difference_cells(Some(difference));
    let [throughput, _] = numbers::change_cells(best.minus(rival, Key::BPS));
    table.row(
        name,
        [
            best.label().to_string(),
            rival.label().to_string(),
            saving,
            margin,
            throughput,
        ],
    );
    Some(match difference.answer() {
        Answer::Differs => Outcome::Winner(best.label().clone()),
        Answer::Same => Outcome::Tie(ranking.winners()),
        Answer::CannotTell => Outcome::Undecided(ranking.winners()),
    })
}
