//! What a sweep shows as a whole: each case's linearization cost, winner and rates side by side.

mod winners;

use std::collections::HashSet;

use super::analysed::with_state;
use super::baseline::Versions;
use super::decision::{Choice, Decision};
use super::device::Copying;
use super::document::{Block, Table};
use super::grouping::Grouping;
use super::linearization::{self, Linearization};
use super::numbers::{self, number};
use super::{Analysed, device, setup};
use crate::model::{Key, Kind, Label, Side, Stat, Unit, param};
use crate::stats::Estimate;
use winners::{add_decision, cheapest_modes};

/// With more cases than this, a sentence gives the range of their costs and not each one.
const MOST_COSTS_IN_A_SENTENCE: usize = 4;

/// What a sweep was made to find out.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Question {
    #[default]
    WhichHook,
    CostOfTheCopy,
    WhichVersion,
    WhichMode,
}

/// What answers the question comes first among the sentences and the tables.
#[derive(Default)]
pub(super) struct Overview {
    pub question: Question,
    pub sentences: Vec<String>,
    pub tables: Vec<Block>,
    /// Findings that don't belong in the lead.
    pub remarks: Vec<String>,
}

pub(super) fn of(cases: &[Analysed], kind: Kind, unit: Unit) -> Overview {
    let names = setup::short_names(cases);
    let mut overview = Overview::default();
    match (kind, Versions::of(cases, &names)) {
        (Kind::Run, Some(versions)) => {
            overview.question = Question::WhichVersion;
            overview.sentences.push(versions.finding());
            overview.tables.extend(versions.table());
        }
        (Kind::Run, None) if asks_which_hook(cases) => {
            add_decision(&mut overview, cases, &names, unit);
            add_copying(&mut overview, cases, &names);
            add_linearization(&mut overview, cases, &names, unit);
        }
        (Kind::Run, None) => {
            overview.question = Question::CostOfTheCopy;
            add_copying(&mut overview, cases, &names);
            add_linearization(&mut overview, cases, &names, unit);
            add_decision(&mut overview, cases, &names, unit);
        }
        (Kind::Tx, _) => {
            overview.question = Question::WhichMode;
            overview.sentences.extend(cheapest_modes(cases));
        }
    }
    // Which hook to use may take several sentences itself.
    let in_the_lead = if overview.question == Question::WhichHook {
        1
    } else {
        2
    };
    let beyond_the_lead = overview
        .sentences
        .split_off(overview.sentences.len().min(in_the_lead));
    overview.remarks.splice(..0, beyond_the_lead);
    overview.tables.extend(rates(cases, &names, unit));
    overview
}

/// The copy's cost doesn't depend on the program, so a sweep of programs is about the hooks.
fn asks_which_hook(cases: &[Analysed]) -> bool {
    let has_contest = |case| matches!(Decision::of(case).choice, Choice::Contest(_));
    let shows_the_copy = |case| Linearization::of(case).is_some() || Copying::of(case).is_some();
    !cases.iter().any(shows_the_copy)
        || (setup::varies(cases, param::PROGRAM.name) && cases.iter().any(has_contest))
}

/// On existing devices: whether generic XDP copies at all.
fn add_copying(overview: &mut Overview, cases: &[Analysed], names: &[String]) {
    let copies = |(index, case)| Some((index, !Copying::of(case)?.is_rare()));
    let groups = Grouping::of(cases).by(cases.iter().enumerate().filter_map(copies));
    let clause = |(copies, cases): &(bool, String)| {
        format!(
            "{} for {cases}",
            if *copies { "copies" } else { "doesn't copy" }
        )
    };
    if !groups.is_empty() {
        let clauses: Vec<String> = groups.iter().map(clause).collect();
        overview
            .sentences
            .push(format!("Generic XDP {}.", clauses.join(", and ")));
    }
    overview.tables.extend(device::copy_table(cases, names));
}

/// Ranges of costs, one for each value of a setting where that keeps them apart.
/// `costs` are by place among the cases, and sorted by value.
fn ranges(cases: &[Analysed], costs: &[(Estimate, usize)]) -> String {
    let range = |part: &[(Estimate, usize)]| {
        let [least, most] = [part[0], part[part.len() - 1]].map(|(cost, _)| number(cost.value));
        if least == most {
            least
        } else {
            format!("{least} to {most}")
        }
    };
    for words in Grouping::of(cases).settings() {
        let parts: Vec<_> = costs.chunk_by(|a, b| words[a.1] == words[b.1]).collect();
        let values: HashSet<&str> = costs.iter().map(|(_, case)| words[*case]).collect();
        if parts.len() == values.len()
            && (2..=MOST_COSTS_IN_A_SENTENCE).contains(&parts.len())
            && !values.contains("")
        {
            let each: Vec<String> = parts
                .iter()
                .map(|part| format!("{} for {}", range(part), words[part[0].1]))
                .collect();
            return each.join("; ");
        }
    }
    format!("from {}", range(costs))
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
    for (index, (case, name)) in cases.iter().zip(names).enumerate() {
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
            costs.push((cost.estimate, index));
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
        many if many.len() > MOST_COSTS_IN_A_SENTENCE => ranges(cases, many),
        few => {
            let each = few.iter().map(|(cost, case)| {
                format!("{} for {}", numbers::with_margin(*cost), names[*case])
            });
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
        .remarks
        .extend(linearization::fitted_lines(cases, unit));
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
