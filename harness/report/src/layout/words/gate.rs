//! What `--fail-above` says beside its exit status.

use super::changes::{in_percent, no_longer_working, which_windows};
use super::{figures, warnings};
use crate::analysis::{Change, Decision, Findings, Gate, RESOLUTION, Stopped};
use crate::layout::names;

/// A comparison of two results tests dozens of figures.
const MOST_UNDECIDED_NAMED: usize = 3;

/// A line for each reason. `how_to_narrow` says what gives this command more data.
pub fn at_the_gate(findings: &Findings, gate: &Gate, how_to_narrow: &str) -> Vec<String> {
    let (start, reasons) = match gate.decision() {
        Decision::Over => ("worse than --fail-above allows", why_over(findings, gate)),
        Decision::CouldNotTell => (
            "--fail-above couldn't tell",
            why_undecided(findings, gate, how_to_narrow),
        ),
        Decision::Within => ("within --fail-above", Vec::from_iter(why_within(gate))),
    };
    let line = |reason| format!("{start}: {reason}");
    reasons.into_iter().map(line).collect()
}

fn why_over(findings: &Findings, gate: &Gate) -> Vec<String> {
    let mut all = Vec::from_iter(no_longer_working(findings, gate.stopped));
    let skipped = gate
        .stopped
        .iter()
        .filter_map(|Stopped { case, arm }| findings.cases[*case].skipped.get(arm.clone()));
    all.extend(skipped.take(1).map(String::from));
    all.extend(warnings::in_sentences(findings, gate.failures.iter()));
    all.extend(
        gate.over
            .iter()
            .map(|change| in_words(findings, change, "")),
    );
    all
}

fn why_undecided(findings: &Findings, gate: &Gate, how_to_narrow: &str) -> Vec<String> {
    let mut all = warnings::in_sentences(findings, gate.gaps.iter().copied());
    if gate.has_nothing_to_judge {
        all.push("no figure can be compared".into());
        let mut skipped = findings.cases.iter().flat_map(|case| case.skipped.iter());
        all.extend(
            skipped
                .next()
                .map(|(arm, why)| format!("{arm} was skipped: {why}")),
        );
    }
    for change in gate.undecided.iter().take(MOST_UNDECIDED_NAMED) {
        let bound = match change.bounds() {
            Some([_, most]) => format!(", which may be {}% worse", rounded_up(most)),
            None => ", from too few rounds for an interval".into(),
        };
        all.push(in_words(findings, change, &bound));
    }
    if gate.undecided.is_empty() {
        return all;
    }
    let least_limit = 100.0 * RESOLUTION;
    let remedy = if gate.limit <= least_limit {
        format!("No margin is under {least_limit}%, so equal figures need a limit above that")
    } else {
        how_to_narrow.into()
    };
    let judged = gate.undecided.len() + gate.within.len();
    all.push(format!(
        "{} of {judged} figures may be on either side of {}%. {remedy}",
        gate.undecided.len(),
        gate.limit
    ));
    all
}

fn why_within(gate: &Gate) -> Option<String> {
    let closest = gate.within.first()?;
    let [_, most] = closest.bounds()?;
    Some(if most > 0.0 {
        format!(
            "no figure is worse by more than {}% ({} {})",
            rounded_up(most).min(gate.limit),
            figures::subject(&closest.row.subject),
            figures::name(closest.row.key)
        )
    } else {
        "no figure is worse".into()
    })
}

fn in_words(findings: &Findings, change: &Change, remark: &str) -> String {
    format!(
        "{} {} {}{}{remark}, in {}",
        figures::subject(&change.row.subject),
        figures::name(change.row.key),
        in_percent(change),
        which_windows(change),
        names::title_of(findings, &findings.cases[change.after.case])
    )
}

/// To one decimal. A bound that was rounded down would claim too much.
fn rounded_up(percent: f64) -> f64 {
    (10.0 * percent).ceil() / 10.0
}
