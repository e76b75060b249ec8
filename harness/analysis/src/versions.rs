//! Two versions of a program in the same rounds: did the change make it slower?

use super::case_stats::CaseStats;
use super::change::{
    Comparison, ComparisonCell, ComparisonProblems, ComparisonRow, RowSubject, Tier,
};
use super::diagnostics::Problem;
use super::regressions::ComparedArm;
use super::work;
use crate::stats::{ArmStats, Batches, BinFilter, Pairing, Series};
use hookbench_record::model::{ArmName, Key, Metric, Stat};

/// The mean misses no path through the program, and no interrupt disturbs a round's median.
const TESTED: [Key; 2] = [
    Key::receiver(Metric::Own, Stat::Mean),
    Key::receiver(Metric::Own, Stat::RoundP50),
];

/// `None` if there is no baseline.
pub fn compare(cases: &[CaseStats]) -> Option<Comparison> {
    let first = cases.first().filter(|of| of.params.baseline.is_some())?;
    let (mut rows, mut problems) = (Vec::new(), ComparisonProblems::default());
    for case in cases {
        let by_block = case.batches.by_single_blocks(case.result);
        let by_block = case.rebatched(&by_block, case.windows.filter);
        rows.extend(rows_of(case, [&case.arms, &by_block], Tier::Primary));
        // A program that is slow only at times may have been so outside the quiet windows.
        if case.windows.are_quiet() {
            let batches = Batches::new(case.result, &case.batches.groups.concat());
            let [arms, by_block] = [&batches, &batches.by_single_blocks(case.result)]
                .map(|batches| case.rebatched(batches, BinFilter::WholeRounds));
            rows.extend(rows_of(case, [&arms, &by_block], Tier::AllWindows));
        }
        let labels = case.result.arms_asked_for();
        for older in labels.iter().filter(|label| label.is_baseline()) {
            let newer = ArmName::of(older.arm.clone());
            let [before, after] = [older, &newer].map(|of| ComparedArm::among(&by_block, case, of));
            problems.compare(before, after, Pairing::Paired);
        }
        // The two versions share a boot, so either may have made the kernel warn.
        let warned = case.kernel_warnings().cloned().map(Problem::Recorded);
        let less_work = work::did_less_than_baseline(case).then_some(Problem::LessWorkThanBaseline);
        let gaps = warned.chain(less_work).map(|of| of.at(case, None));
        problems.gaps.extend(gaps);
    }
    Some(Comparison::new(rows, problems, &first.result.looks))
}

/// `by_block` are the same as `arms`, with a batch for each block.
fn rows_of(case: &CaseStats, [arms, by_block]: [&[ArmStats]; 2], tier: Tier) -> Vec<ComparisonRow> {
    let row = |newer: usize, key| {
        let baseline = arms[newer].label.for_baseline();
        let older = arms.iter().position(|arm| *arm.label == baseline)?;
        let series = |of: &[ArmStats]| {
            Some([
                of[older].series(key)?.clone(),
                of[newer].series(key)?.clone(),
            ])
        };
        let (mut figures, mut by_block) = (series(arms)?, series(by_block)?);
        // Each version has its quiet windows in blocks of its own. Pooled, the two would differ by the
        // per-setup bias of those blocks, as they would by that of a run which only one of them has.
        let is_quiet = tier == Tier::Primary && case.windows.are_quiet();
        if is_quiet || figures[0].has_other_runs_than(&figures[1]) {
            by_block = Series::equally_weighted(by_block.each_ref())?;
            figures = by_block.clone();
        }
        let before = ComparisonCell::new(case, &figures[0], arms[older].copied_share());
        let mut after = ComparisonCell::new(case, &figures[1], arms[newer].copied_share());
        // The machine's drift cancels out of the two versions' ratio in each block.
        let scaled_ratio = |both: &[f64]| by_block[0].value * both[1] / both[0];
        let paired = Series::combined(&by_block.each_ref(), scaled_ratio);
        after.uncertainty = paired.and_then(|series| series.uncertainty());
        Some(ComparisonRow {
            case: case.index,
            subject: RowSubject::Arm(arms[newer].label.clone()),
            key,
            tier,
            cells: vec![Some(before), Some(after)],
        })
    };
    let newer = (0..arms.len()).filter(|&index| !arms[index].label.is_baseline());
    let rows = newer.flat_map(|newer| TESTED.map(|key| row(newer, key)));
    rows.flatten().collect()
}
