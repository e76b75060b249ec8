//! The titles and names that the profile's tables share.

use crate::names;
use crate::words::figures::before_and_after;
use hookbench_analysis::Findings;
use hookbench_analysis::profile::{ArmId, ProfileDiff};
use hookbench_record::Code;

/// A longer line of source is cut.
const MAX_LINE_LENGTH: usize = 44;

/// Such as "ns per packet", for this arm's costs.
pub fn per_packet(findings: &Findings, arm: &ArmId) -> String {
    match findings.profiles.costs_of(arm.case, &arm.label) {
        Some(costs) if costs.is_per_wire_packet => format!("{} per wire packet", findings.unit()),
        _ => format!("{} per packet", findings.unit()),
    }
}

/// What to call its two sides, and what they have in common, such as " under tcx for size=64".
pub fn sides(
    findings: &Findings,
    ProfileDiff { before, after, .. }: &ProfileDiff,
) -> ([String; 2], String) {
    let case = names::for_case(findings, after.case);
    let names = if before.case != after.case {
        let sources = names::of_sources(findings);
        [before, after].map(|side| sources[findings.cases[side.case].source].clone())
    } else if before.label.is_baseline() {
        before_and_after()
    } else {
        return ([before, after].map(|side| side.label.to_string()), case);
    };
    (names, format!(" under {}{case}", after.label))
}

pub fn code(code: &Code) -> String {
    let Code::Line(line) = code else {
        return code.place();
    };
    let mut text: String = line.text.chars().take(MAX_LINE_LENGTH).collect();
    if text.len() < line.text.len() {
        text += "...";
    }
    format!("{} {text}", line.place()).trim_end().into()
}
