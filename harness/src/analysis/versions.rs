//! Two versions of a program in the same rounds: did the change make it slower?

use super::change::{Cell, Comparison, Role, Row, Stopped, Subject};
use super::measured::{Measured, copied_share};
use super::windows::Used;
use crate::model::{Key, Metric, Stat, param};
use crate::stats::{Batches, Choice, Series, Summary, Uncertainty};

/// The mean misses no path through the program, and no interrupt disturbs a round's median.
const JUDGED: [Key; 2] = [
    Key::receiver(Metric::Own, Stat::Mean),
    Key::receiver(Metric::Own, Stat::RoundP50),
];

/// `None` if there is no baseline.
pub fn compare(cases: &[Measured]) -> Option<Comparison> {
    cases.first()?.params.get(param::BASELINE)?;
    let (mut rows, mut stopped) = (Vec::new(), Vec::new());
    for (index, case) in cases.iter().enumerate() {
        for arm in case.case.arms_asked_for() {
            if case.labelled(&arm).is_none() && case.labelled(&arm.for_baseline()).is_some() {
                stopped.push(Stopped { case: index, arm });
            }
        }
        rows.extend(rows_of(index, case, Role::Headline));
        // A program that is slow only at times may have been so outside the quiet windows.
        if case.windows.origin.used() == Used::Quiet {
            rows.extend(rows_of(index, case, Role::OverAllWindows));
        }
    }
    Some(Comparison::new(rows, stopped))
}

fn rows_of(index: usize, case: &Measured, role: Role) -> Vec<Row> {
    let (batches, choice) = match role {
        Role::OverAllWindows => {
            let rounds = Vec::from_iter(case.batches.rounds());
            (Batches::new(case.case, &rounds), Choice::WholeRounds)
        }
        _ => (case.batches.clone(), case.windows.choice),
    };
    let [arms, by_block] = [&batches, &batches.by_single_blocks(case.case)].map(|batches| {
        Summary::of_case(case.case, &case.params, &case.record.clock, batches, choice)
    });
    let mut rows = Vec::new();
    for (pair, by_block) in pairs_in(&arms).zip(pairs_in(&by_block)) {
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
    // the luck of those blocks.
    if role == Role::Headline && case.windows.origin.used() == Used::Quiet {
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
