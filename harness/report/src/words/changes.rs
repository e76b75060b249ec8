//! Did it change: between a program's versions, and between results or kernels.

use itertools::Itertools;

use super::figures;
use crate::names::{self, Names};
use crate::numbers::{self, as_list, number, percent, percent_bound, percent_margin};
use hookbench_analysis::summary::{Summary, possibly_far_worse, unexplained, worst_and_best};
use hookbench_analysis::{Comparison, Delta, Findings, RowSubject, StoppedArm, Tier};
use hookbench_record::model::{ArmName, Hook, Stat};

/// A longer list of cases is no help, and their number stands for it.
const MAX_DESCRIPTION_LENGTH: usize = 60;

pub fn of(findings: &Findings) -> Vec<String> {
    let comparisons = findings.versions.iter().chain(&findings.across);
    let stopped = comparisons.filter_map(|of| no_longer_working(findings, &of.problems.stopped));
    let mut sentences = stopped.map(|clause| format!("{clause}.")).collect_vec();
    if let Some(versions) = &findings.versions {
        sentences.extend(of_versions(findings, versions));
    }
    if let Some(across) = &findings.across {
        if across.has_change_in_fate() {
            let why =
                "Packets fare differently after the change, so the times are of different work.";
            sentences.push(why.into());
        }
        let mut both = [
            of_secondary(findings, across),
            Some(of_sources(findings, across)),
        ];
        // A significant change comes ahead of a table that shows none.
        if let Summary::Changed(_) = Summary::of(across) {
            both.reverse();
        }
        sentences.extend(both.into_iter().flatten());
    }
    sentences
}

/// `None` if every arm still works.
pub fn no_longer_working(findings: &Findings, stopped: &[StoppedArm]) -> Option<String> {
    let names = Names::of_cases(findings);
    let cases_of = |arm: &&ArmName| {
        let of_arm = stopped.iter().filter(|found| found.arm == **arm);
        names.only_for(&of_arm.map(|found| found.case).collect_vec())
    };
    let arms = stopped.iter().map(|found| &found.arm).unique();
    let groups = arms.into_group_map_by(cases_of).into_iter().sorted();
    let each = groups.map(|(cases, arms)| format!("at {}{cases}", as_list(arms)));
    (!stopped.is_empty()).then(|| format!("The program no longer works {}", each.format(", and ")))
}

/// Nothing for those that the table names.
pub(super) fn which_windows(change: &Delta) -> &'static str {
    match change.row.tier {
        Tier::AllWindows => " over all windows",
        _ => "",
    }
}

/// With its value, whether or not that is significant.
pub(super) fn in_percent(change: &Delta) -> String {
    match change.difference.in_percent() {
        Some(of) => format!(
            "{:+.1}% +/- {}",
            of.value,
            numbers::margin(of, percent_margin)
        ),
        None => numbers::with_margin(change.difference.estimate),
    }
}

fn of_versions(findings: &Findings, versions: &Comparison) -> Vec<String> {
    let names = Names::of_cases(findings);
    let unit = findings.unit();
    let in_words = |change: Delta| {
        let arm = &change.row.subject;
        let cases = names.only_for(&[change.row.case]);
        let what = match change.row.key.stat {
            Stat::Mean => "its mean own time",
            _ => "its own time, averaged over the rounds' medians,",
        };
        let [before, after] = [change.before, change.after].map(|of| number(of.estimate.value));
        let percent = in_percent(&change);
        format!("at {arm}{cases} {what} went from {before} to {after} {unit} ({percent})")
    };
    let mut sentences = Vec::new();
    if findings.versions_behave_differently() {
        let why =
            "The two versions treat packets differently, so their times are of different work.";
        sentences.push(why.into());
    }
    if let [Some(worst), _] = worst_and_best(&unexplained(versions, Tier::AllWindows)) {
        sentences.push(format!(
            "Over all windows, the program is slower than its baseline: {}. The rest of this \
             report has the quiet windows alone, which don't show that.",
            in_words(worst)
        ));
    }
    sentences.push(match Summary::of(versions) {
        Summary::Changed(extremes) => {
            let verdict = match extremes {
                [Some(_), Some(_)] => "slower than its baseline in part",
                [Some(_), None] => "slower than its baseline",
                [None, _] => "faster than its baseline",
            };
            let figures = extremes.into_iter().flatten().map(in_words).join(", and ");
            format!("The program is {verdict}: {figures}.")
        }
        Summary::Equivalent(bound) => format!(
            "The program's own time shows no difference from its baseline's, within +/- {}.",
            percent_bound(bound)
        ),
        Summary::Inconclusive(Some(margin)) => format!(
            "The data can't tell the program from its baseline, with margins of up to {}.",
            percent_margin(margin)
        ),
        Summary::Inconclusive(None) => {
            "Too few rounds to tell the program from its baseline.".into()
        }
        Summary::Nothing => "No hook timed both the program and its baseline.".into(),
    });
    sentences.extend(possibly_far_worse(versions).map(|change| {
        let windows = which_windows(&change);
        let figures = in_words(change);
        format!("It may be far slower{windows}, so measure for longer: {figures}.")
    }));
    sentences
}

/// Such as " in 6.12", where several sources are compared with the first.
fn in_source(findings: &Findings, column: usize) -> String {
    match &names::of_sources(findings)[..] {
        [_, _] => String::new(),
        sources => format!(" in {}", sources[column]),
    }
}

fn of_sources(findings: &Findings, across: &Comparison) -> String {
    let sources = names::of_sources(findings);
    let changes = across.changes_of_arms();
    let start = match &sources[..] {
        [before, after] => format!("From {before} to {after}"),
        _ => format!("Against {}", sources[0]),
    };
    let Some(first) = changes.first() else {
        return format!("{start}, no arm has the table's figure on both sides.");
    };
    let figure = figures::name(first.row.key);
    let arm = &first.row.subject;
    let significant = |change: &Delta| {
        let percent = change.difference.in_percent()?.value;
        change.difference.differs().then_some([0.0, percent])
    };
    let moves = rises_and_falls(findings, &changes, significant, |pairs| {
        let sizes = pairs.iter().map(|[_, percent]| percent.abs());
        format!("by {}%", span(sizes, |size| format!("{size:.1}")))
    });
    let copying = rises_and_falls(
        findings,
        &changes,
        |of| of.in_copying(),
        |pairs| {
            let [before, after] = [0, 1].map(|at| span(pairs.iter().map(|of| of[at]), percent));
            format!("from {before} to {after}")
        },
    );
    let is_of_one_hook = changes.iter().all(|change| change.row.subject == *arm)
        && *arm != RowSubject::Arm(ArmName::of(Hook::None));
    let clause = match Summary::of(across) {
        Summary::Changed(_) if is_of_one_hook => format!("{arm}'s {figure} {moves}"),
        Summary::Changed(_) => format!("{figure} {moves}"),
        Summary::Equivalent(bound) => {
            let bound = percent_bound(bound);
            format!("no arm shows a difference in {figure}, within +/- {bound}")
        }
        Summary::Inconclusive(Some(margin)) => {
            let margin = percent_margin(margin);
            format!("the data can't tell whether {figure} changed, with margins of up to {margin}")
        }
        _ => format!("there are too few rounds to tell whether {figure} changed"),
    };
    let copying = numbers::framed("; the copied share ", &copying, "");
    format!("{start}, {clause}{copying}.")
}

/// A range with a hyphen, for a sentence that has a "to" of its own.
fn span(values: impl Iterator<Item = f64>, written: fn(f64) -> String) -> String {
    numbers::range(values, written).replace(" to ", "-")
}

/// For each column, a clause for the rows that fell and one for those that rose. `moved` gives the
/// values before and after for a row that did either, and `amount` words those of one clause.
fn rises_and_falls(
    findings: &Findings,
    changes: &[Delta],
    moved: impl Fn(&Delta) -> Option<[f64; 2]>,
    amount: impl Fn(&[[f64; 2]]) -> String,
) -> String {
    let mut clauses = Vec::new();
    for column in 1..findings.sources.len() {
        let own = Vec::from_iter(changes.iter().filter(|change| change.column == column));
        let names = Names::of(findings, own.iter().map(|change| change.row.case));
        let names = names.and(own.iter().map(|change| &change.row.subject));
        for (verb, has_risen) in [("fell", false), ("rose", true)] {
            let pairs = (0..own.len()).filter_map(|row| Some((row, moved(own[row])?)));
            let pairs = pairs.filter(|(_, [before, after])| (after > before) == has_risen);
            let (rows, pairs): (Vec<_>, Vec<_>) = pairs.unzip();
            let mut which = names.only_for(&rows);
            if which.len() > MAX_DESCRIPTION_LENGTH {
                which = format!(" in {} of {} rows", rows.len(), own.len());
            }
            if !rows.is_empty() {
                let amount = amount(&pairs);
                let source = in_source(findings, column);
                clauses.push(format!("{verb} {amount}{which}{source}"));
            }
        }
    }
    clauses.join(", and ")
}

/// The largest of the changes that the first table doesn't account for, and rather a worse one.
fn of_secondary(findings: &Findings, across: &Comparison) -> Option<String> {
    let all = unexplained(across, Tier::Secondary);
    let change = worst_and_best(&all).into_iter().flatten().next()?;
    let firsts = Names::of(findings, findings.cases_where(|case| case.source == 0));
    let which = firsts.only_for(&[change.row.case]) + &in_source(findings, change.column);
    let others = match all.len() {
        1 => String::new(),
        count => format!(", one of {count} such changes"),
    };
    let figure = match &change.row.subject {
        RowSubject::Arm(arm) => format!("{arm}'s {}", figures::name(change.row.key)),
        RowSubject::Linearization => "the linearization cost".into(),
    };
    let percent = in_percent(&change);
    Some(format!(
        "Outside the first table, {figure} changed by {percent}{which}{others}."
    ))
}
