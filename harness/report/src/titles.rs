//! The notes in a table's title: where the payload was, and which windows the figures come from.

use itertools::Itertools;

use super::numbers::{framed, number, range};
use hookbench_analysis::{CaseFindings, Payload, ProbeSummary, WindowSet, WindowSource};
use hookbench_record::model::Key;

/// For a table of times or rates of these cases.
pub fn titled<'c>(title: &str, cases: impl IntoIterator<Item = &'c CaseFindings>) -> String {
    titled_for(Key::ENTRY, title, &cases.into_iter().collect_vec())
}

/// The same for a table of this figure, which may have windows of its own.
pub fn titled_for(key: Key, title: &str, cases: &[&CaseFindings]) -> String {
    with_notes(title, [cache_state(cases), windows(cases, key)])
}

/// For a table of counts, which come from all windows.
pub fn titled_counts(title: &str, case: &CaseFindings) -> String {
    let windows = (case.origin != WindowSource::Unprobed).then(|| "all windows".into());
    with_notes(title, [cache_state(&[case]), windows])
}

pub fn with_notes<const N: usize>(title: &str, notes: [Option<String>; N]) -> String {
    title.to_string() + &framed(" (", &notes.iter().flatten().join("; "), ")")
}

/// Where the payload was, if that is the same in all of `cases`. Otherwise their names have it.
pub fn cache_state(cases: &[&CaseFindings]) -> Option<String> {
    let in_words = |case: &&CaseFindings| {
        Some(match case.payload? {
            Payload::In(cache) => format!("cache {cache}"),
            Payload::Remote(distance) => format!("CPUs {} ns apart", number(distance)),
            Payload::AsFound => "cache as found".into(),
            Payload::Unknown => "cache unknown".into(),
        })
    };
    cases.iter().map(in_words).all_equal_value().ok()?
}

/// Those of a figure. `None` where the SMT probe wasn't tried.
pub fn windows(cases: &[&CaseFindings], key: Key) -> Option<String> {
    let origins = || cases.iter().map(|case| case.windows.origin_of(key));
    origins().find(|origin| *origin != WindowSource::Unprobed)?;
    let names = origins()
        .map(|of| of.used())
        .unique()
        .map(name_of)
        .join(" or ");
    let probes = origins().filter_map(WindowSource::probe).collect_vec();
    if probes.is_empty() {
        return Some(names);
    }
    let gigahertz = probes.iter().map(|probe| probe.frequency / 1e9);
    let gigahertz = range(gigahertz, |value| format!("{value:.2}"));
    let share = quiet_share(&probes);
    Some(format!("{names}, {share} quiet, {gigahertz} GHz"))
}

/// Only their names, for a sentence. `None` where the SMT probe wasn't read.
pub fn windows_used(cases: &[&CaseFindings]) -> Option<String> {
    let used = cases
        .iter()
        .filter_map(|case| Some(case.origin.probe()?.used));
    Some(used.unique().map(name_of).join(" or ")).filter(|names| !names.is_empty())
}

/// For a table of one case with both sides' times.
pub fn titled_for_both_sides(title: &str, case: &CaseFindings) -> String {
    let sender = case
        .windows
        .has_all_of_sender()
        .then(|| "sender: all windows".into());
    with_notes(
        title,
        [cache_state(&[case]), windows(&[case], Key::ENTRY), sender],
    )
}

pub fn name_of(windows: WindowSet) -> &'static str {
    match windows {
        WindowSet::Quiet => "quiet windows",
        WindowSet::SharedCore => "shared core",
        WindowSet::All => "all windows",
    }
}

/// Rounded down, so that "100%" is every window.
pub fn quiet_share(probes: &[ProbeSummary]) -> String {
    let shares = probes.iter().map(|probe| 100.0 * probe.quiet_share);
    range(shares, |percent| percent.floor().to_string()) + "%"
}

/// `None` where the probe was read, or wasn't tried.
pub fn why_unprobed(case: &CaseFindings) -> Option<String> {
    match case.origin {
        WindowSource::Unread(reason) => Some(format!("no SMT probe, as {reason}")),
        _ => None,
    }
}
