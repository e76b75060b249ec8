//! The one gate behind `--fail-above`.

use itertools::Itertools;

use super::change::{Comparison, ComparisonProblems, Delta, Tier};
use super::diagnostics::{Diagnostic, Problem};
use super::findings::Findings;
use hookbench_record::Warning;

/// From the best to the worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Decision {
    Within,
    CouldNotTell,
    Over,
}

#[derive(Debug)]
pub struct Gate<'c> {
    /// In percent.
    pub limit: f64,
    pub problems: &'c ComparisonProblems,
    /// Those of the comparison, and whatever invalidates all figures.
    pub gaps: Vec<&'c Diagnostic>,
    /// The figures that are significantly over the limit.
    pub over: Vec<Delta<'c>>,
    /// Those that may be on either side of it. The one that may be worst comes first.
    pub undecided: Vec<Delta<'c>>,
    /// Those that are significantly within it, in the same order.
    pub within: Vec<Delta<'c>>,
    /// Whether a column has no figure that could have been over the limit.
    pub has_nothing_to_judge: bool,
}

impl<'c> Gate<'c> {
    /// `comparison` is one of those of `findings`, and `limit` is in percent.
    pub fn of(findings: &'c Findings, comparison: &'c Comparison, limit: f64) -> Self {
        let tiers = [Tier::Primary, Tier::Secondary, Tier::AllWindows].into_iter();
        let tested = tiers.flat_map(|tier| comparison.changes(tier));
        let gated = tested.filter(|change| change.row.is_gated()).collect_vec();
        let columns = comparison.rows.first().map_or(2, |row| row.cells.len());
        let is_judged = |column| gated.iter().any(|change| change.column == column);
        // A slow clock's reading is in every time, and makes any change look small.
        let general = findings.diagnostics.iter().filter(|of| {
            of.problem == Problem::EndedEarly
                || matches!(
                    warning(of),
                    Some(Warning::Emulated | Warning::SlowClock { .. })
                )
        });
        let mut gate = Self {
            limit,
            problems: &comparison.problems,
            gaps: general.chain(&comparison.problems.gaps).collect(),
            over: Vec::new(),
            undecided: Vec::new(),
            within: Vec::new(),
            has_nothing_to_judge: !(1..columns).all(is_judged),
        };
        let is_emulated = gate
            .gaps
            .iter()
            .any(|of| warning(of) == Some(&Warning::Emulated));
        for change in gated {
            match change.bounds() {
                Some([low, _]) if low > limit && !is_emulated => gate.over.push(change),
                Some([_, high]) if high <= limit => gate.within.push(change),
                _ => gate.undecided.push(change),
            }
        }
        let high = |change: &Delta| change.bounds().map_or(f64::INFINITY, |[_, high]| high);
        for changes in [&mut gate.undecided, &mut gate.within] {
            changes.sort_by(|a, b| high(b).total_cmp(&high(a)));
        }
        // A figure of the quiet windows isn't named again for all of them.
        let figure = |of: &Delta<'c>| (of.row.case, &of.row.subject, of.row.key, of.column);
        for changes in [&mut gate.over, &mut gate.undecided] {
            *changes = changes.drain(..).unique_by(figure).collect();
        }
        gate
    }

    /// Whether something went wrong that no figure can make up for.
    pub fn has_failure(&self) -> bool {
        !self.problems.stopped.is_empty() || !self.problems.failures.is_empty()
    }

    pub fn decision(&self) -> Decision {
        if self.has_failure() || !self.over.is_empty() {
            Decision::Over
        } else if self.has_nothing_to_judge || !self.gaps.is_empty() || !self.undecided.is_empty() {
            Decision::CouldNotTell
        } else {
            Decision::Within
        }
    }
}

fn warning(diagnostic: &Diagnostic) -> Option<&Warning> {
    match &diagnostic.problem {
        Problem::Recorded(warning) => Some(warning.without_kernel()),
        _ => None,
    }
}
