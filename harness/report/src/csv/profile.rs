//! The rows that come from profiles.

use super::row::{CsvRow, RowKey};
use hookbench_analysis::ArmFindings;
use hookbench_analysis::profile::{DiffItem, OTHER, ProfileDiff};
use hookbench_analysis::stats::Estimate;
use hookbench_record::Code;
use hookbench_record::model::{FigureUnit, Key, Kind, Side};

const FUNCTION: &str = "function_cost";
const LINE: &str = "line_cost";
const HELPER: &str = "helper_cost";
const COPY: &str = "copy_cost";

/// A cost per packet. Its side is the one at which the command measures, and whose host is sampled.
fn row(at: RowKey, metric: &str, stat: impl ToString, cost: Estimate) -> CsvRow {
    let side = match at.findings.kind {
        Kind::Run => Side::Receiver,
        Kind::Tx => Side::Sender,
    };
    CsvRow {
        side: side.to_string(),
        metric: metric.into(),
        stat: stat.to_string(),
        ..at.row(Key::PER_PACKET, cost)
    }
}

/// Of an arm, and of its differences from the `later` arms of its case.
pub fn of_arm(at: RowKey, case: usize, arm: &ArmFindings, later: &[ArmFindings]) -> Vec<CsvRow> {
    let profiles = &at.findings.profiles;
    let at = at.of(&arm.label, None);
    let mut rows = Vec::new();
    if let Some(stacks) = &arm.stacks {
        // A function that isn't visible has no row, so that no one takes it for 0%.
        for (function, _) in stacks.functions() {
            rows.extend(stacks.share(function).map(|share| CsvRow {
                unit: FigureUnit::Percent.to_string(),
                ..row(at, "profile", function, Estimate::exact(share))
            }));
        }
    }
    if let Some(costs) = profiles.costs_of(case, &arm.label) {
        rows.extend(
            costs
                .functions
                .iter()
                .map(|(name, cost)| row(at, FUNCTION, name, *cost)),
        );
        rows.push(row(at, FUNCTION, OTHER, costs.other));
        if let Some(program) = &costs.program {
            let (lines, helpers) = (program.lines.iter(), program.helpers.iter());
            rows.extend(lines.map(|(code, cost)| row(at, LINE, code.place(), *cost)));
            rows.extend(helpers.map(|(name, cost)| row(at, HELPER, name, *cost)));
        }
        for copy in profiles.copies.iter().filter(|copy| copy.id == costs.id) {
            let parts = copy.parts.iter();
            rows.extend(parts.map(|(part, cost)| row(at, COPY, part, *cost)));
            rows.push(row(at, COPY, "freeing_later", copy.freeing_later));
            rows.push(row(at, COPY, "sum", copy.sum));
        }
    }
    for other in later.iter().map(|other| &other.label) {
        for diff in &profiles.diffs {
            let sign = match [&diff.after.label, &diff.before.label] {
                _ if [diff.before.case, diff.after.case] != [case; 2] => continue,
                sides if sides == [&arm.label, other] => 1.0,
                sides if sides == [other, &arm.label] => -1.0,
                _ => continue,
            };
            rows.extend(of_diff(at.of(&arm.label, Some(other)), diff, sign));
        }
    }
    rows
}

/// After minus before, times `sign`.
pub fn of_diff(at: RowKey, diff: &ProfileDiff, sign: f64) -> Vec<CsvRow> {
    let row = |metric, stat: &str, item: &DiffItem| {
        row(at, metric, stat, item.difference.estimate.times(sign))
    };
    let functions = diff.functions.items.iter();
    let mut rows = Vec::from_iter(functions.map(|(name, item)| row(FUNCTION, name, item)));
    rows.push(row(FUNCTION, OTHER, &diff.functions.other));
    for (code, item) in diff.lines.iter().flat_map(|lines| &lines.items) {
        // A line that is gone has no number in the program, and its old one may be another's now.
        let is_gone = matches!((code, item.costs), (Code::Line(_), [_, None]));
        if !(is_gone && diff.has_two_versions) {
            rows.push(row(LINE, &code.place(), item));
        }
    }
    rows
}
