//! Two versions of a program in the same rounds: did the change make it slower?

use super::change::{Cell, Comparison, Problems, Role, Row, Subject};
use super::doubts::{Concern, Doubt};
use super::measured::{Measured, copied_share};
use super::regressions::Counterpart;
use super::windows::Used;
use super::work;
use crate::stats::{Batches, Choice, Pairing, Series, Summary, Uncertainty};
use hookbench_record::model::{Key, Label, Metric, Stat};

/// The mean misses no path through the program, and no interrupt disturbs a round's median.
const JUDGED: [Key; 2] = [
    Key::receiver(Metric::Own, Stat::Mean),
    Key::receiver(Metric::Own, Stat::RoundP50),
];

/// `None` if there is no baseline.
pub fn compare(cases: &[Measured]) -> Option<Comparison> {
    let first = cases.first()?;
    first.params.baseline.clone()?;
    let (mut rows, mut problems) = (Vec::new(), Problems::default());
    for (index, case) in cases.iter().enumerate() {
        let by_block = summaries(
            case,
            &case.batches.by_single_blocks(case.case),
            case.windows.choice,
        );
        rows.extend(rows_of(
            index,
            case,
            [&case.arms, &by_block],
            Role::Headline,
        ));
        // A program that is slow only at times may have been so outside the quiet windows.
        if case.windows.origin.used() == Used::Quiet {
            let batches = Batches::new(case.case, &Vec::from_iter(case.batches.rounds()));
            let [arms, by_block] = [&batches, &batches.by_single_blocks(case.case)]
                .map(|batches| summaries(case, batches, Choice::WholeRounds));
            rows.extend(rows_of(
                index,
                case,
                [&arms, &by_block],
                Role::OverAllWindows,
            ));
        }
        compare_behaviour(index, case, &by_block, &mut problems);
    }
    Some(Comparison::new(rows, problems, &first.case.looks))
}

fn summaries<'c>(case: &Measured<'c>, batches: &Batches, choice: Choice) -> Vec<Summary<'c>> {
    Summary::of_case(case.case, &case.params, &case.record.clock, batches, choice)
}

fn compare_behaviour(place: usize, case: &Measured, arms: &[Summary], problems: &mut Problems) {
    let labels = case.case.arms_asked_for();
    for older in labels.iter().filter(|label| label.is_baseline()) {
        let newer = Label::of(older.arm.clone());
        let [before, after] = [older, &newer].map(|label| Counterpart {
            place,
            case,
            label,
            summary: arms.iter().find(|summary| summary.label() == label),
        });
        problems.compare(before, after, Pairing::Paired);
    }
    // The two versions share a boot, so either may be the cause.
    let warned = case.kernel_warnings();
    problems
        .gaps
        .extend(warned.map(|warning| Concern::recorded(place, warning)));
    if work::did_less_than_baseline(case) {
        let gap = Concern::about_case(place, Doubt::LessWorkThanBaseline);
        problems.gaps.push(gap);
    }
}

/// `by_block` are the same as `arms`, with a batch for each block.
fn rows_of(
    index: usize,
    case: &Measured,
    [arms, by_block]: [&[Summary]; 2],
    role: Role,
) -> Vec<Row> {
    let mut rows = Vec::new();
    for (pair, by_block) in pairs_in(arms).zip(pairs_in(by_block)) {
        let row = |key| row(index, case, pair, by_block, key, role);
        rows.extend(JUDGED.into_iter().filter_map(row));
    }
    rows
}

/// The baseline and the program, for each hook that has both.
fn pairs_in<'s, 'c>(arms: &'s [Summary<'c>]) -> impl Iterator<Item = [&'s Summary<'c>; 2]> {
    let newer = arms.iter().filter(|summary| !summary.label().is_baseline());
    newer.filter_map(|newer| {
        let label = newer.label().for_baseline();
        Some([arms.iter().find(|older| *older.label() == label)?, newer])
    })
}

/// `by_block` is the same pair, with a batch for each block.
fn row(
    index: usize,
    case: &Measured,
    pair: [&Summary; 2],
    by_block: [&Summary; 2],
    key: Key,
    role: Role,
) -> Option<Row> {
    let series = |[older, newer]: [&Summary; 2]| {
        Some([older.series(key)?.clone(), newer.series(key)?.clone()])
    };
    let (mut figures, mut by_block) = (series(pair)?, series(by_block)?);
    // Each version has its quiet windows in blocks of its own. Pooled, the two would differ by
    // the luck of those blocks, as they would by that of a run which only one of them has.
    let is_quiet = role == Role::Headline && case.windows.origin.used() == Used::Quiet;
    if is_quiet || figures[0].has_other_runs_than(&figures[1]) {
        by_block = Series::evenly(by_block.each_ref())?;
        figures = by_block.clone();
    }
    let [older, newer] = pair;
    let before = Cell::new(index, &figures[0], copied_share(older), None);
    let after = Cell::new(index, &figures[1], copied_share(newer), paired(&by_block));
    Some(Row {
        case: index,
        subject: Subject::Arm(newer.label().clone()),
        key,
        role,
        cells: vec![Some(before), Some(after)],
    })
}

/// Of the change, from the two versions' ratio in each block, out of which the machine's drift cancels.
fn paired([before, after]: &[Series; 2]) -> Option<Uncertainty> {
    Series::combined(&[before, after], |both| before.value * both[1] / both[0])?.uncertainty()
}
