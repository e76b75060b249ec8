//! Separate results or kernels side by side, each against the first.

use itertools::Itertools;

use super::case_stats::CaseStats;
use super::change::{
    Comparison, ComparisonCell, ComparisonProblems, ComparisonRow, RowSubject, Tier,
};
use super::diagnostics::{Diagnostic, Problem};
use super::linearization::CopyPair;
use super::matching::{Counterparts, are_comparable};
use super::regressions::ComparedArm;
use crate::stats::{ArmStats, Pairing, Series, Uncertainty};
use hookbench_record::model::{ArmName, Fact, Key, Metric, Side, Stat, Unit};

/// `cases` are those of all the results.
pub fn compare(cases: &[CaseStats], matched: &[Counterparts]) -> Comparison {
    let primary = primary_figure(cases, matched);
    let (mut rows, mut missing) = (Vec::new(), Vec::new());
    for of in matched {
        let arms = of.present().flat_map(|case| &case.arms);
        for label in arms.clone().map(|arm| arm.label).unique() {
            let alike = arms.clone().filter(|arm| arm.label == label);
            for key in alike.flat_map(ArmStats::keys).unique() {
                let subject = RowSubject::Arm(label.clone());
                let tier = tier(of.first, key, primary);
                let row = row(of, subject, key, tier, |case| {
                    let arm = case.labelled(label)?;
                    Some((arm.series(key)?.clone(), arm.copied_share()))
                });
                missing.extend(row.iter().flat_map(|row| missing_figures(of, label, row)));
                rows.extend(row);
            }
        }
        rows.extend(row_of_linearization(of, primary));
    }
    let mut problems = ComparisonProblems::default();
    problems
        .gaps
        .extend(matched.iter().filter_map(unlike_windows));
    // Figures of unlike windows are missing for that reason.
    if problems.gaps.is_empty() {
        problems.gaps = missing;
    }
    compare_behaviour(cases, matched, &mut problems);
    Comparison::new(rows, problems, &[])
}

fn compare_behaviour(
    cases: &[CaseStats],
    matched: &[Counterparts],
    problems: &mut ComparisonProblems,
) {
    for case in cases {
        let counterparts = matched.iter().find(|of| of.contains(case));
        if case.source == 0 {
            if counterparts.is_none_or(|of| of.later.iter().any(Option::is_none)) {
                problems.gaps.push(Problem::Missing(None).at(case, None));
            }
            continue;
        }
        // A case or an arm that is new has nothing to have got worse from, but can still go wrong.
        let both = [counterparts.map_or(case, |of| of.first), case];
        let labels = both.map(|case| case.result.arms_asked_for()).concat();
        for label in labels.iter().unique() {
            let [before, after] = both.map(|case| ComparedArm::among(&case.arms, case, label));
            problems.compare(before, after, Pairing::Unpaired);
        }
        // If the first kernel warned too, it may be the same trouble.
        let list = match cases[0].kernel_warnings().next() {
            Some(_) => &mut problems.gaps,
            None => &mut problems.failures,
        };
        let warned = case.kernel_warnings().cloned().map(Problem::Recorded);
        list.extend(warned.map(|problem| problem.at(case, None)));
    }
}

/// An arm that is there may still lack a figure, as one that delivers nothing has no latency.
fn missing_figures(of: &Counterparts, arm: &ArmName, row: &ComparisonRow) -> Vec<Diagnostic> {
    let is_expected = row.is_gated() && row.cells[0].is_some();
    let later = of.later.iter().zip(&row.cells[1..]);
    let lacking = later.filter_map(|(case, cell)| case.filter(|_| is_expected && cell.is_none()));
    let lacking = lacking.filter(|case| case.labelled(arm).is_some());
    let missing = |case| Problem::Missing(Some(row.key)).at(case, Some(arm));
    lacking.map(missing).collect()
}

fn unlike_windows(of: &Counterparts) -> Option<Diagnostic> {
    let is_unlike = |key: &Key| {
        of.present()
            .any(|case| !are_comparable(of.first, case, *key))
    };
    let key = [Key::ENTRY, Key::ONEWAY].into_iter().find(is_unlike)?;
    Some(Problem::UnlikeWindows(key).at(of.first, None))
}

/// The time to reach the program, unless that is a user's own, whose time counts too.
fn primary_figure(cases: &[CaseStats], matched: &[Counterparts]) -> Key {
    let is_timed = |of: &Counterparts| of.present().all(|case| case.has(Key::ENTRY));
    let has_one_program = |of: &Counterparts| of.present().map(|of| &of.params.program).all_equal();
    if !matched.iter().all(is_timed) {
        cases[0].throughput()
    } else if cases.iter().any(CaseStats::has_users_program) || !matched.iter().all(has_one_program)
    {
        Key::TOTAL
    } else {
        Key::ENTRY
    }
}

fn tier(case: &CaseStats, key: Key, primary: Key) -> Tier {
    let is_whole_cost = match case.unit() {
        _ if case.has(Key::CPU_PER_WIRE_PACKET) => key == Key::CPU_PER_WIRE_PACKET,
        Unit::Ns => key == Key::CPU_PER_PACKET,
        // It is the same figure as the throughput.
        Unit::Instructions => false,
    };
    match (key.metric, key.stat) {
        _ if key == primary => Tier::Primary,
        _ if key == case.throughput() || is_whole_cost => Tier::Secondary,
        (Metric::Entry | Metric::Rtt | Metric::Oneway, Stat::P50 | Stat::P99) => Tier::Secondary,
        (Metric::Total | Metric::Own, Stat::P50) => Tier::Secondary,
        (Metric::Total | Metric::Own, Stat::Mean) if key.side == Side::Receiver => Tier::Secondary,
        _ => Tier::CsvOnly,
    }
}

fn row_of_linearization(of: &Counterparts, primary: Key) -> Option<ComparisonRow> {
    // It is a time, so it doesn't belong in a table of rates.
    let tier = match primary {
        Key::ENTRY | Key::TOTAL => Tier::Primary,
        _ => Tier::Secondary,
    };
    // An estimate is not compared with a measured cost.
    let is_estimate = CopyPair::of(of.first)?.is_estimate;
    row(of, RowSubject::Linearization, Key::ENTRY, tier, |case| {
        let pair = CopyPair::of(case).filter(|pair| pair.is_estimate == is_estimate)?;
        Some((pair.cost(Key::ENTRY)?, None))
    })
}

/// `figure` gives a case's figure and its copied share. Separate runs are not paired.
fn row(
    of: &Counterparts,
    subject: RowSubject,
    key: Key,
    tier: Tier,
    figure: impl Fn(&CaseStats) -> Option<(Series, Option<f64>)>,
) -> Option<ComparisonRow> {
    let of_first = figure(of.first).and_then(|(series, _)| series.uncertainty());
    let cell = |case: &Option<&CaseStats>| {
        let case = case.filter(|case| are_comparable(case, of.first, key))?;
        let (series, copied) = figure(case)?;
        let [own, first] = [case.windows, of.first.windows].map(|of| of.origin_of(key));
        let mut cell = ComparisonCell::new(case, &series, copied);
        cell.uncertainty = Uncertainty::welch(of_first, series.uncertainty());
        cell.frequency_gap = own.frequency_gap(first);
        Some(cell)
    };
    let cells = Vec::from_iter([Some(of.first)].iter().chain(&of.later).map(cell));
    cells.iter().any(Option::is_some).then_some(ComparisonRow {
        case: of.first.index,
        subject,
        key,
        tier,
        cells,
    })
}

/// What else differs than is meant to, and the cases that have no counterpart.
pub fn diagnostics(
    cases: &[CaseStats],
    matched: &[Counterparts],
    are_kernels: bool,
) -> Vec<Diagnostic> {
    let primary = primary_figure(cases, matched);
    let differing = matched
        .iter()
        .flat_map(|of| differing_conditions(of, are_kernels, primary));
    let differing = differing
        .unique()
        .map(|(name, values)| Problem::Differs(name, values));
    let is_unmatched = |case: &&CaseStats| !matched.iter().any(|of| of.contains(case));
    let unmatched = cases.iter().filter(is_unmatched);
    differing
        .map(Problem::everywhere)
        .chain(matched.iter().filter_map(unlike_windows))
        .chain(unmatched.map(|case| Problem::Missing(None).at(case, None)))
        .collect()
}

/// The index of each result, with its value of some fact or setting.
type Values = Vec<(usize, Option<String>)>;

fn differing_conditions(
    of: &Counterparts,
    are_kernels: bool,
    primary: Key,
) -> Vec<(String, Values)> {
    // Where a result lacks an arm that has a row, the table shows that.
    let table_shows_gap = |label: &ArmName| {
        let arms = of.present().map(|case| case.labelled(label));
        arms.clone().flatten().any(|arm| arm.has(primary)) && arms.clone().any(|arm| arm.is_none())
    };
    let conditions = |case: &CaseStats| {
        let all = case
            .record
            .conditions_of(case.result, |arm| !table_shows_gap(arm));
        match are_kernels {
            true => (
                case.source,
                all.without(Fact::Kernel).without(Fact::Patches),
            ),
            false => (case.source, all),
        }
    };
    let columns = of.present().map(conditions).collect_vec();
    let mismatches = columns
        .iter()
        .flat_map(|(_, of)| columns[0].1.mismatches(of));
    let with_values = |name: String| {
        let values = columns
            .iter()
            .map(|(source, all)| (*source, all.get(&name).map(String::from)));
        (name.clone(), values.collect())
    };
    mismatches
        .map(|of| of.name)
        .unique()
        .map(with_values)
        .collect()
}
