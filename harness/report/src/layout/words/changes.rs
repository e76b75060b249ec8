//! Did it change: between a program's versions, and between results or kernels.

use itertools::Itertools;

use super::figures;
use crate::analysis::{
    Change, Comparison, Findings, Role, Stopped, Subject, Surprises, Upshot, in_doubt,
    worse_over_all_windows,
};
use crate::layout::names::{self, Names};
use crate::layout::numbers::{self, number, percent, percent_bound, percent_margin};
use hookbench_record::model::{Hook, Label, Stat};

/// A longer list of cases is no help, and their number stands for it.
const LONGEST_DESCRIPTION: usize = 60;

pub fn of(findings: &Findings) -> Vec<String> {
    let comparisons = findings.versions.iter().chain(&findings.across);
    let stopped = comparisons
        .filter_map(|comparison| no_longer_working(findings, &comparison.problems.stopped));
    let mut sentences = stopped.map(|clause| format!("{clause}.")).collect_vec();
    if let Some(versions) = &findings.versions {
        sentences.extend(of_versions(findings, versions));
    }
    if let Some(across) = &findings.across {
        if across.has_change_in_fate() {
            sentences.push(
                "Packets fare differently after the change, so the times are of different work."
                    .into(),
            );
        }
        let of_table = Some(of_sources(findings, across));
        let beyond_it = of_surprises(findings, across);
        // A change that is shown comes ahead of a table that shows none.
        let in_order = match Upshot::of(across) {
            Upshot::Changed { .. } => [of_table, beyond_it],
            _ => [beyond_it, of_table],
        };
        sentences.extend(in_order.into_iter().flatten());
    }
    sentences
}

/// `None` if every arm still works.
pub fn no_longer_working(findings: &Findings, stopped: &[Stopped]) -> Option<String> {
    let names = Names::of_cases(findings);
    let cases_of = |arm: &Label| {
        let of_arm = stopped.iter().filter(|found| found.arm == *arm);
        names.only_for(&of_arm.map(|found| found.case).collect_vec())
    };
    let arms = stopped.iter().map(|found| &found.arm).unique();
    let places = arms
        .map(|arm| (cases_of(arm), arm.to_string()))
        .into_group_map();
    let each = places
        .into_iter()
        .sorted()
        .map(|(cases, arms)| format!("at {}{cases}", numbers::as_list(&arms)));
    (!stopped.is_empty()).then(|| format!("The program no longer works {}", each.format(", and ")))
}

/// Nothing for those that the table names.
pub(super) fn which_windows(change: &Change) -> &'static str {
    match change.row.role {
        Role::OverAllWindows => " over all windows",
        _ => "",
    }
}

/// With its value, whether or not that is shown to differ from zero.
pub(super) fn in_percent(change: &Change) -> String {
    let Some(amount) = change.difference.in_percent() else {
        return numbers::with_margin(change.difference.estimate);
    };
    format!(
        "{:+.1}% +/- {}",
        amount.value,
        amount.margin.map_or("?".into(), percent_margin)
    )
}

fn of_versions(findings: &Findings, versions: &Comparison) -> Vec<String> {
    let names = Names::of_cases(findings);
    let in_words = |change: Change| {
        let what = match change.row.key.stat {
            Stat::Mean => "its mean own time",
            _ => "its own time, averaged over the rounds' medians,",
        };
        format!(
            "at {}{} {what} went from {} to {} {} ({})",
            figures::subject(&change.row.subject),
            names.only_for(&[change.row.case]),
            number(change.before.estimate.value),
            number(change.after.estimate.value),
            findings.unit(),
            in_percent(&change)
        )
    };
    let mut sentences = Vec::new();
    if findings.versions_behave_differently() {
        sentences.push(
            "The two versions treat packets differently, so their times are of different work."
                .into(),
        );
    }
    sentences.extend(worse_over_all_windows(versions).map(|change| {
        format!(
            "Over all windows, the program is slower than its baseline: {}. The rest of this \
             report has the quiet windows alone, which don't show that.",
            in_words(change)
        )
    }));
    sentences.push(match Upshot::of(versions) {
        Upshot::Changed { worst, best } => {
            let verdict = match (worst, best) {
                (Some(_), Some(_)) => "slower than its baseline in part",
                (Some(_), None) => "slower than its baseline",
                (None, _) => "faster than its baseline",
            };
            let figures = worst.into_iter().chain(best).map(in_words).join(", and ");
            format!("The program is {verdict}: {figures}.")
        }
        Upshot::Same { reach } => format!(
            "The program's own time shows no difference from its baseline's, within +/- {}.",
            percent_bound(reach)
        ),
        Upshot::CannotTell { margin } => format!(
            "The data can't tell the program from its baseline, with margins of up to {}.",
            percent_margin(margin)
        ),
        Upshot::TooFewRounds => "Too few rounds to tell the program from its baseline.".into(),
        Upshot::Nothing => "No hook timed both the program and its baseline.".into(),
    });
    sentences.extend(in_doubt(versions).map(|change| {
        format!(
            "It may be far slower{}, so measure for longer: {}.",
            which_windows(&change),
            in_words(change)
        )
    }));
    sentences
}

fn of_sources(findings: &Findings, across: &Comparison) -> String {
    let sources = names::of_sources(findings);
    let is_of_arm = |change: &Change| change.row.subject != Subject::Linearization;
    let changes = across
        .changes(Role::Headline)
        .filter(is_of_arm)
        .collect_vec();
    let start = match &sources[..] {
        [before, after] => format!("From {before} to {after}"),
        _ => format!("Against {}", sources[0]),
    };
    let Some(first) = changes.first() else {
        return format!("{start}, no arm has the table's figure on both sides.");
    };
    let figure = figures::name(first.row.key);
    let (mut moves, mut copying) = (Vec::new(), Vec::new());
    for (column, source) in sources.iter().enumerate().skip(1) {
        let own = changes
            .iter()
            .copied()
            .filter(|change| change.column == column)
            .collect_vec();
        let place = if sources.len() > 2 {
            format!(" in {source}")
        } else {
            String::new()
        };
        let group = Group::new(findings, &own);
        moves.extend(group.moves().into_iter().map(|clause| clause + &place));
        copying.extend(group.copying().into_iter().map(|clause| clause + &place));
    }
    let moves = moves.join(", and ");
    let is_of_one_hook = changes.iter().map(|change| &change.row.subject).all_equal()
        && first.row.subject != Subject::Arm(Label::of(Hook::None));
    let clause = match Upshot::of(across) {
        Upshot::Same { reach } => format!(
            "no arm shows a difference in {figure}, within +/- {}",
            percent_bound(reach)
        ),
        Upshot::CannotTell { margin } => format!(
            "the data can't tell whether {figure} changed, with margins of up to {}",
            percent_margin(margin)
        ),
        Upshot::TooFewRounds | Upshot::Nothing => {
            format!("there are too few rounds to tell whether {figure} changed")
        }
        Upshot::Changed { .. } if is_of_one_hook => {
            format!(
                "{}'s {figure} {moves}",
                figures::subject(&first.row.subject)
            )
        }
        Upshot::Changed { .. } => format!("{figure} {moves}"),
    };
    let mut sentence = format!("{start}, {clause}");
    if !copying.is_empty() {
        sentence += &format!("; the copied share {}", copying.join(", and "));
    }
    sentence + "."
}

/// The changes of one column, each named by its case and arm.
struct Group<'c> {
    changes: &'c [Change<'c>],
    names: Names,
}

impl<'c> Group<'c> {
    fn new(findings: &Findings, changes: &'c [Change<'c>]) -> Self {
        let cases = changes
            .iter()
            .map(|change| &findings.cases[change.row.case])
            .collect_vec();
        let arms = changes
            .iter()
            .map(|change| figures::subject(&change.row.subject));
        let names = Names::of(findings, &cases).and(arms);
        Self { changes, names }
    }

    /// A clause for those that fell, and one for those that rose. `rise` is `None` for one that
    /// did neither.
    fn clauses(
        &self,
        rise: impl Fn(&Change) -> Option<f64>,
        amount: impl Fn(&[Change]) -> String,
    ) -> Vec<String> {
        let mut clauses = Vec::new();
        for (verb, has_risen) in [("fell", false), ("rose", true)] {
            let is_so =
                |change: &Change| rise(change).is_some_and(|rise| (rise > 0.0) == has_risen);
            let members = self.changes.iter().positions(is_so).collect_vec();
            if members.is_empty() {
                continue;
            }
            let mut which = self.names.only_for(&members);
            if which.len() > LONGEST_DESCRIPTION {
                which = format!(" in {} of {} rows", members.len(), self.changes.len());
            }
            let changes = members
                .iter()
                .map(|&member| self.changes[member])
                .collect_vec();
            clauses.push(format!("{verb} {}{which}", amount(&changes)));
        }
        clauses
    }

    fn moves(&self) -> Vec<String> {
        let rise = |change: &Change| {
            let difference = Some(change.difference).filter(|found| found.differs())?;
            Some(difference.in_percent()?.value)
        };
        self.clauses(rise, |changes| {
            let sizes = changes.iter().filter_map(rise).map(f64::abs);
            format!(
                "by {}%",
                numbers::range(sizes, |size| format!("{size:.1}")).replace(" to ", "-")
            )
        })
    }

    fn copying(&self) -> Vec<String> {
        let rise = |change: &Change| change.in_copying().map(|[before, after]| after - before);
        self.clauses(rise, |changes| {
            let [before, after] = [0, 1].map(|when| {
                let shares = changes
                    .iter()
                    .filter_map(|change| Some(change.in_copying()?[when]));
                numbers::range(shares, percent).replace(" to ", "-")
            });
            format!("from {before} to {after}")
        })
    }
}

fn of_surprises(findings: &Findings, across: &Comparison) -> Option<String> {
    let Surprises {
        chief: change,
        count,
    } = Surprises::of(across)?;
    let firsts = findings
        .cases
        .iter()
        .filter(|case| case.source == 0)
        .collect_vec();
    let mut place = Names::of(findings, &firsts).only_for(&[change.row.case]);
    if findings.sources.len() > 2 {
        place += &format!(" in {}", names::of_sources(findings)[change.column]);
    }
    let others = match count {
        1 => String::new(),
        _ => format!(", one of {count} such changes"),
    };
    let figure = match &change.row.subject {
        Subject::Arm(arm) => format!("{arm}'s {}", figures::name(change.row.key)),
        Subject::Linearization => "the linearization cost".into(),
    };
    Some(format!(
        "Outside the first table, {figure} changed by {}{place}{others}.",
        in_percent(&change)
    ))
}
