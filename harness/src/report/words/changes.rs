//! Did it change: between a program's versions, and between results or kernels.

use itertools::Itertools;

use super::figures;
use crate::analysis::{Answer, Change, Comparison, Findings, Role, Subject};
use crate::report::names::{self, Names};
use crate::report::numbers::{self, number, percent, percent_margin};

/// A longer list of cases is no help, and their number stands for it.
const LONGEST_DESCRIPTION: usize = 60;

pub fn of(findings: &Findings) -> Vec<String> {
    let mut sentences = Vec::new();
    if let Some(versions) = &findings.versions {
        sentences.push(of_versions(findings, versions));
    }
    if let Some(across) = &findings.across {
        sentences.push(of_sources(findings, across));
        sentences.extend(of_surprises(findings, across));
    }
    sentences
}

/// One change, for a message of `--fail-above`.
pub fn at_the_gate(findings: &Findings, change: &Change) -> String {
    let case = &findings.cases[change.after.case];
    let figure = format!(
        "{} {}",
        figures::subject(&change.row.subject),
        figures::name(change.row.key)
    );
    let Some(amount) = change.difference.in_percent() else {
        return figure;
    };
    let margin = amount.margin.map_or("?".into(), percent_margin);
    format!(
        "{figure} {:+.1}% +/- {margin}, in {}",
        amount.value,
        names::title_of(findings, case)
    )
}

fn in_percent(change: &Change) -> String {
    numbers::change_cells(Some(change.difference)).join(" +/- ")
}

/// By its share of what it was before.
fn largest<'c>(changes: impl Iterator<Item = Change<'c>>) -> Option<Change<'c>> {
    let share = |change: &Change| (change.difference.estimate.value / change.difference.base).abs();
    changes.max_by(|a, b| share(a).total_cmp(&share(b)))
}

/// How far from zero the furthest interval reaches, in percent. `None` if one has no margin.
fn reach(changes: &[Change]) -> Option<String> {
    let each = changes
        .iter()
        .map(|change| change.difference.in_percent()?.reach());
    let all: Option<Vec<f64>> = each.collect();
    all?.into_iter()
        .reduce(f64::max)
        .map(numbers::percent_bound)
}

fn is_same(change: &Change) -> bool {
    change.difference.answer() == Answer::Same
}

fn of_versions(findings: &Findings, versions: &Comparison) -> String {
    let names = Names::of_cases(findings);
    let changes = versions.changes(Role::Headline).collect_vec();
    let in_words = |change: Change| {
        format!(
            "its own time at {}{} went from {} to {} {} a packet ({}, {})",
            figures::subject(&change.row.subject),
            names.only_for(&[change.row.case]),
            number(change.before.estimate.value),
            number(change.after.estimate.value),
            findings.unit(),
            change.row.key.stat,
            in_percent(&change)
        )
    };
    let [slower, faster] = [true, false].map(|is_worse| {
        let is_so = |change: &Change| change.difference.differs() && change.is_worse() == is_worse;
        largest(changes.iter().copied().filter(is_so)).map(in_words)
    });
    match (slower, faster, reach(&changes)) {
        (Some(slower), Some(faster), _) => {
            format!("The program is slower than its baseline in part: {slower}, and {faster}.")
        }
        (Some(slower), None, _) => format!("The program is slower than its baseline: {slower}."),
        (None, Some(faster), _) => format!("The program is faster than its baseline: {faster}."),
        _ if changes.is_empty() => "No hook timed both the program and its baseline.".into(),
        (.., None) => "Too few rounds to tell the program from its baseline.".into(),
        (.., Some(reach)) if changes.iter().all(is_same) => format!(
            "The program's own time shows no difference from its baseline's, within +/- {reach}."
        ),
        (.., Some(reach)) => format!(
            "The data can't tell the program from its baseline: the intervals reach +/- {reach}. \
             Measure for longer."
        ),
    }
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
    let mut sentence = if moves.is_empty() {
        format!("{start}, {}", no_difference(&changes, &figure))
    } else if changes.iter().map(|change| &change.row.subject).all_equal() {
        let arm = figures::subject(&first.row.subject);
        format!("{start}, {arm}'s {figure} {}", moves.join(", and "))
    } else {
        format!("{start}, {figure} {}", moves.join(", and "))
    };
    if !copying.is_empty() {
        sentence += &format!("; the copied share {}", copying.join(", and "));
    }
    sentence + "."
}

fn no_difference(changes: &[Change], figure: &str) -> String {
    match reach(changes) {
        None => format!("there are too few rounds to tell whether {figure} changed"),
        Some(reach) if changes.iter().all(is_same) => {
            format!("no arm shows a difference in {figure}, within +/- {reach}")
        }
        Some(reach) => {
            format!("the data can't tell whether {figure} changed: the intervals reach +/- {reach}")
        }
    }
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
            format!("by {}%", numbers::range(sizes, |size| format!("{size:.1}")))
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

/// Names the one that got worse by the most, or else the one that got better by the most.
fn of_surprises(findings: &Findings, across: &Comparison) -> Option<String> {
    let all = across.surprises();
    let worst = largest(all.iter().copied().filter(Change::is_worse));
    let change = worst.or(largest(all.iter().copied()))?;
    let firsts = findings
        .cases
        .iter()
        .filter(|case| case.source == 0)
        .collect_vec();
    let mut place = Names::of(findings, &firsts).only_for(&[change.row.case]);
    if findings.sources.len() > 2 {
        place += &format!(" in {}", names::of_sources(findings)[change.column]);
    }
    let others = match all.len() - 1 {
        0 => String::new(),
        1 => ", and one more figure changed".into(),
        more => format!(", and {more} more figures changed"),
    };
    Some(format!(
        "Outside the table, {} is {} under {}{place}{others}.",
        figures::name(change.row.key),
        in_percent(&change),
        figures::subject(&change.row.subject),
    ))
}
