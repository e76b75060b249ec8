//! What a sweep shows as a whole: each case's linearization cost, winner and rates side by side.

use std::fmt;

use super::advice;
use super::analysed::with_state;
use super::baseline::Versions;
use super::decision::{self, Choice, Decision, Finding};
use super::document::{Block, Table};
use super::linearization::{self, Linearization};
use super::numbers::{self, as_list, number};
use super::ranking::Ranking;
use super::{Analysed, device, setup};
use crate::model::{Key, Kind, Label, Side, Stat, Unit, param};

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
    match (kind, Versions::of(cases, &names)) {
        (Kind::Run, Some(versions)) => {
            overview.sentences.push(versions.finding());
            overview.tables.extend(versions.table());
        }
        (Kind::Run, None) => {
            overview.tables.extend(device::copy_table(cases, &names));
            add_linearization(&mut overview, cases, &names, unit);
            add_decision(&mut overview, cases, &names, unit);
        }
        (Kind::Tx, _) => overview.sentences.extend(cheapest_modes(cases, &names)),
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
    Winners(Vec<String>),
    Withheld(String),
    Tie(Vec<String>),
    Undecided(Vec<String>),
    NoContest,
    /// In `tx`.
    Cheapest(Vec<String>),
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Winners(labels) => write!(out, "Use {}", labels.join(" or ")),
            Self::Withheld(why) => write!(out, "No advice ({why})"),
            Self::Tie(labels) => write!(out, "{} cost the same within the margin", as_list(labels)),
            Self::Undecided(labels) => {
                write!(out, "The data can't tell {} apart", as_list(labels))
            }
            Self::NoContest => write!(out, "Fewer than two hooks can be compared"),
            Self::Cheapest(labels) => write!(out, "The cheapest is {}", labels.join(" or ")),
        }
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
    let decisions: Vec<Decision> = cases.iter().map(Decision::of).collect();
    let keys: Vec<Key> = decisions
        .iter()
        .filter_map(|decision| match &decision.choice {
            Choice::Contest(contest) => Some(contest.ranking.key),
            _ => None,
        })
        .collect();
    // Where skbs aren't merged, a packet is a wire packet.
    let key = keys
        .iter()
        .find(|&&key| key == Key::CPU_PER_WIRE_PACKET)
        .or(keys.first());
    let measure = decision::measure(key.copied().unwrap_or(Key::TOTAL));
    let title = with_state(
        format!("which hook wins where; saving in {unit} {measure}"),
        shared_state(cases),
    );
    let mut table =
        Table::new(title, "case").columns(["best", "against", "saves", "+/-", "throughput"]);
    let mut outcomes = Vec::new();
    for (decision, name) in decisions.into_iter().zip(names) {
        outcomes.push(add_contest(&mut table, decision.choice, name));
    }
    // A sweep that was made to measure the copy has no choice to report.
    if overview.sentences.is_empty()
        || outcomes
            .iter()
            .any(|outcome| *outcome != Outcome::NoContest)
    {
        overview.sentences.push(in_words(outcomes, names));
    }
    overview.tables.extend(table.into_block());
}

/// Adds a row for a case in which two hooks can be compared, and says how it came out.
fn add_contest(table: &mut Table, choice: Choice, name: &str) -> Outcome {
    let contest = match choice {
        Choice::Contest(contest) => contest,
        Choice::Unopposed(_) => return Outcome::NoContest,
        Choice::Withheld(reason) => return Outcome::Withheld(advice::why_withheld(reason)),
    };
    let best = contest.ranking.best();
    let [saving, margin] = numbers::difference_cells(Some(contest.saving));
    let [throughput, _] = numbers::change_cells(best.minus(contest.rival, Key::BPS));
    let pair = [best, contest.rival].map(|summary| summary.label().to_string());
    table.row(
        name,
        pair.iter().cloned().chain([saving, margin, throughput]),
    );
    match contest.finding {
        Finding::Cheaper => Outcome::Winners(contest.winners()),
        Finding::Same => Outcome::Tie(contest.winners()),
        Finding::CannotTell | Finding::TooFewRounds => Outcome::Undecided(pair.into()),
        Finding::Disputed(..) => Outcome::Withheld("the measures disagree".into()),
    }
}
