//! The titles and names that the profile's tables share.

use crate::analysis::{Contrast, Costs, Findings, Part};
use crate::layout::names::{self, Names};

/// A longer line of source is cut.
const LONGEST_TEXT: usize = 44;

/// Such as "ns per packet".
pub fn per_packet(findings: &Findings, costs: &Costs) -> String {
    let packet = if costs.is_per_wire_packet {
        "wire packet"
    } else {
        "packet"
    };
    format!("{} per {packet}", findings.unit())
}

/// Such as " for size=64". Empty where there is no other case to tell it from.
pub fn for_case(findings: &Findings, case: usize) -> String {
    let source = findings.cases[case].source;
    let cases = findings.cases.iter().enumerate();
    let (places, cases): (Vec<usize>, Vec<_>) = cases.filter(|(_, of)| of.source == source).unzip();
    let own = places.iter().position(|&place| place == case);
    match Names::of(findings, &cases).name(own.unwrap_or(0)) {
        name if name.is_empty() => name,
        name => format!(" for {name}"),
    }
}

/// What its two sides have in common, if that is an arm, and what to call each.
pub fn sides(findings: &Findings, contrast: &Contrast) -> (Option<String>, [String; 2]) {
    let Contrast { before, after, .. } = contrast;
    let arm = Some(after.label.to_string());
    if before.case != after.case {
        let sources = names::of_sources(findings);
        let name = |case: usize| sources[findings.cases[case].source].clone();
        (arm, [before.case, after.case].map(name))
    } else if before.label.is_baseline() {
        (arm, ["Before", "After"].map(String::from))
    } else {
        (None, [before, after].map(|side| side.label.to_string()))
    }
}

pub fn part(part: &Part) -> String {
    let Part::Line(line) = part else {
        return part.place();
    };
    let mut text: String = line.text.chars().take(LONGEST_TEXT).collect();
    if text.len() < line.text.len() {
        text += "...";
    }
    format!("{} {text}", line.place()).trim_end().into()
}
