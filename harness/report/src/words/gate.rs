//! What `--fail-above` says beside its exit status.

use super::changes::{in_percent, no_longer_working, which_windows};
use super::{diagnostics, figures};
use crate::names;
use crate::numbers::up_to_a_tenth;
use hookbench_analysis::thresholds::MIN_RELATIVE_MARGIN;
use hookbench_analysis::{Decision, Delta, Findings, Gate};

/// A comparison of two results tests dozens of figures.
const MAX_UNDECIDED_NAMED: usize = 3;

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
    let mut stopped = gate.problems.stopped.iter();
    let mut all = Vec::from_iter(no_longer_working(findings, stopped.as_slice()));
    let why_skipped = stopped.find_map(|of| findings.cases[of.case].skipped.get(of.arm.clone()));
    all.extend(why_skipped.map(String::from));
    all.extend(diagnostics::in_sentences(findings, &gate.problems.failures));
    all.extend(gate.over.iter().map(|of| in_words(findings, of, "")));
    all
}

fn why_undecided(findings: &Findings, gate: &Gate, how_to_narrow: &str) -> Vec<String> {
    let mut all = diagnostics::in_sentences(findings, gate.gaps.iter().copied());
    if gate.has_nothing_to_judge {
        all.push("no figure can be compared".into());
        let skipped = findings
            .cases
            .iter()
            .find_map(|of| of.skipped.iter().next());
        all.extend(skipped.map(|(arm, why)| format!("{arm} was skipped: {why}")));
    }
    for change in gate.undecided.iter().take(MAX_UNDECIDED_NAMED) {
        let bound = match change.bounds() {
            Some([_, high]) => format!(", which may be {}% worse", up_to_a_tenth(high)),
            None => ", from too few rounds for an interval".into(),
        };
        all.push(in_words(findings, change, &bound));
    }
    let count = gate.undecided.len();
    let limit = gate.limit;
    let floor = 100.0 * MIN_RELATIVE_MARGIN;
    if count > 0 {
        let remedy = if limit <= floor {
            &format!("No margin is under {floor}%, so equal figures need a limit above that")
        } else {
            how_to_narrow
        };
        let judged = count + gate.within.len();
        all.push(format!(
            "{count} of {judged} figures may be on either side of {limit}%. {remedy}"
        ));
    }
    all
}

fn why_within(gate: &Gate) -> Option<String> {
    let closest = gate.within.first()?;
    let [_, high] = closest.bounds()?;
    let figure = figure(closest);
    let bound = up_to_a_tenth(high).min(gate.limit);
    Some(match high > 0.0 {
        true => format!("no figure is worse by more than {bound}% ({figure})"),
        false => "no figure is worse".into(),
    })
}

fn figure(change: &Delta) -> String {
    format!("{} {}", change.row.subject, figures::name(change.row.key))
}

fn in_words(findings: &Findings, change: &Delta, remark: &str) -> String {
    let (percent, windows) = (in_percent(change), which_windows(change));
    let case = names::title_of(findings, &findings.cases[change.after.case]);
    format!("{} {percent}{windows}{remark}, in {case}", figure(change))
}
