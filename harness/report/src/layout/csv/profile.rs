//! The rows that come from profiles.

use super::Row;
use crate::analysis::{Arm, Contrast, Estimate, Findings, OTHER, Part, Profile};
use hookbench_record::model::{FigureUnit, Key, Kind, Label, Side};

const FUNCTION: &str = "function_cost";
const LINE: &str = "line_cost";
const HELPER: &str = "helper_cost";
const COPY: &str = "copy_cost";

/// A metric, a stat and a cost per packet.
type Cost = (&'static str, String, Estimate);

/// The end at which the command measures, and whose host is sampled.
fn profiled_side(findings: &Findings) -> String {
    let side = match findings.kind {
        Kind::Run => Side::Receiver,
        Kind::Tx => Side::Sender,
    };
    side.to_string()
}

fn rows(findings: &Findings, arm: &Label, params: &str, costs: Vec<Cost>) -> Vec<Row> {
    let row = |(metric, stat, cost): Cost| Row {
        side: profiled_side(findings),
        metric: metric.into(),
        stat,
        ..Row::new(arm, params, Key::PER_PACKET, cost, findings.unit())
    };
    costs.into_iter().map(row).collect()
}

/// Of an arm in the case at this place, and of its differences from the later arms there.
pub fn of_arm(findings: &Findings, case: usize, arm: &Arm, params: &str) -> Vec<Row> {
    let mut all = shares(findings, arm, params);
    all.extend(rows(
        findings,
        &arm.label,
        params,
        own(findings, case, &arm.label),
    ));
    for (later, _) in &arm.differences {
        for contrast in &findings.profiles.contrasts {
            let sign = match [&contrast.after.label, &contrast.before.label] {
                _ if [contrast.before.case, contrast.after.case] != [case; 2] => continue,
                sides if sides == [&arm.label, later] => 1.0,
                sides if sides == [later, &arm.label] => -1.0,
                _ => continue,
            };
            let rows = rows(findings, &arm.label, params, differences(contrast, sign));
            all.extend(rows.into_iter().map(|row| row.versus(later)));
        }
    }
    all
}

/// Of an arm against the same arm in another result.
pub fn of_change(findings: &Findings, contrast: &Contrast, params: &str) -> Vec<Row> {
    let arm = &contrast.after.label;
    let rows = rows(findings, arm, params, differences(contrast, 1.0));
    rows.into_iter().map(|row| row.versus(arm)).collect()
}

fn own(findings: &Findings, case: usize, arm: &Label) -> Vec<Cost> {
    let mut all: Vec<Cost> = Vec::new();
    let Some(costs) = findings.profiles.costs_of(case, arm) else {
        return all;
    };
    let functions = costs.functions.iter();
    all.extend(functions.map(|(name, cost)| (FUNCTION, name.clone(), *cost)));
    if let Some(program) = &costs.program {
        let (parts, helpers) = (program.parts.iter(), program.helpers.iter());
        all.extend(parts.map(|(part, cost)| (LINE, part.place(), *cost)));
        all.extend(helpers.map(|(name, cost)| (HELPER, name.clone(), *cost)));
    }
    let copies = findings.profiles.copies.iter();
    for copy in copies.filter(|copy| copy.case == case && copy.arm == *arm) {
        let parts = copy.parts.iter();
        all.extend(parts.map(|(part, cost)| (COPY, part.to_string(), *cost)));
        all.push((COPY, "freeing_later".into(), copy.freeing_later));
        all.push((COPY, "sum".into(), copy.sum));
    }
    all
}

/// After less before, times `sign`.
fn differences(contrast: &Contrast, sign: f64) -> Vec<Cost> {
    let mut all: Vec<Cost> = Vec::new();
    for item in &contrast.functions.items {
        all.push((FUNCTION, item.name.clone(), item.difference.estimate));
    }
    let other = contrast.functions.other.difference.estimate;
    all.push((FUNCTION, OTHER.into(), other));
    for item in contrast.parts.iter().flat_map(|parts| &parts.items) {
        // A line that is gone has no number in the program, and its old one may be another's now.
        let is_gone = matches!((&item.name, item.costs), (Part::Line(_), [_, None]));
        if !(is_gone && contrast.has_two_versions) {
            all.push((LINE, item.name.place(), item.difference.estimate));
        }
    }
    for (.., difference) in &mut all {
        difference.value *= sign;
    }
    all
}

/// A function that isn't visible has no row, so that no one takes it for 0%.
fn shares(findings: &Findings, arm: &Arm, params: &str) -> Vec<Row> {
    let Some(stacks) = &arm.stacks else {
        return Vec::new();
    };
    let functions = stacks
        .profile
        .functions
        .iter()
        .map(|(name, _)| name.as_str());
    let row = |function: &str| {
        let share = Estimate {
            value: stacks.share(function)?,
            margin: None,
        };
        Some(Row {
            side: profiled_side(findings),
            metric: "profile".into(),
            stat: function.into(),
            unit: FigureUnit::Percent.to_string(),
            ..Row::new(&arm.label, params, Key::PER_PACKET, share, findings.unit())
        })
    };
    functions.chain([Profile::USER]).filter_map(row).collect()
}
