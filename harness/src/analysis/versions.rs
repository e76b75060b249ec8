//! Two versions of a program in the same rounds: did the change make it slower?

use super::change::{Cell, Comparison, Role, Row, Subject};
use super::measured::{Measured, copied_share};
use crate::model::{Key, Metric, Side, Stat, param};
use crate::stats::{Batches, Series, Summary, Uncertainty};

/// The mean misses no path through the program, and no interrupt disturbs a round's median.
const JUDGED: [Stat; 2] = [Stat::Mean, Stat::P50];

/// `None` if there is no baseline.
pub fn compare(cases: &[Measured]) -> Option<Comparison> {
    cases.first()?.params.get(param::BASELINE)?;
    let mut rows = Vec::new();
    for (index, case) in cases.iter().enumerate() {
        for newer in case.arms.iter().filter(|arm| !arm.label().is_baseline()) {
            if let Some(older) = case.labelled(&newer.label().for_baseline()) {
                rows.extend(
                    JUDGED
                        .into_iter()
                        .filter_map(|stat| row(index, case, [older, newer], stat)),
                );
            }
        }
    }
    Some(Comparison::new(rows))
}

fn row(index: usize, case: &Measured, pair: [&Summary; 2], stat: Stat) -> Option<Row> {
    let [older, newer] = pair;
    let [before, after] = pair.map(|summary| own_time(summary, stat, &case.batches));
    let rounds: Vec<usize> = case.batches.rounds().collect();
    let blocks = Batches::of_single_blocks(case.case, &rounds);
    let cells = vec![
        Some(Cell::new(index, &before?, copied_share(older), None)),
        Some(Cell::new(
            index,
            &after?,
            copied_share(newer),
            paired(pair, stat, &blocks),
        )),
    ];
    Some(Row {
        case: index,
        subject: Subject::Arm(newer.label().clone()),
        key: Key::receiver(Metric::Own, stat),
        role: Role::Headline,
        cells,
    })
}

/// Of the change, from the two versions' ratio in each block, out of which the machine's drift cancels.
fn paired(pair: [&Summary; 2], stat: Stat, blocks: &Batches) -> Option<Uncertainty> {
    let [before, after] = pair.map(|summary| own_time(summary, stat, blocks));
    let (before, after) = (before?, after?);
    Series::combined(&[&before, &after], |both| before.value * both[1] / both[0])?.uncertainty()
}

/// The median is each round's, averaged: one of all the packets would hide a few slow rounds.
fn own_time(summary: &Summary, stat: Stat, batches: &Batches) -> Option<Series> {
    if stat == Stat::P50 {
        return Series::mean_of(batches, &summary.median_by_round(Metric::Own));
    }
    let rounds = summary.arm.rounds.iter();
    let histograms = rounds.map(|round| round.histogram(Side::Receiver, Metric::Own));
    let parts: Vec<_> = histograms
        .map(|own| Some([own?.sum as f64, own?.count() as f64]))
        .collect();
    Series::ratio_of(batches, &parts)
}
