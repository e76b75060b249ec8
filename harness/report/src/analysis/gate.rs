//! The one gate behind `--fail-above`.

use super::change::{Change, Comparison, Role, Stopped};
use super::doubts::{Concern, Doubt};
use super::findings::Findings;
use hookbench_record::{Condition, Warning};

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
    pub stopped: &'c [Stopped],
    pub failures: &'c [Concern],
    pub gaps: Vec<&'c Concern>,
    /// The figures that are shown to be over the limit.
    pub over: Vec<Change<'c>>,
    /// Those that may be on either side of it. The one that may be worst comes first.
    pub undecided: Vec<Change<'c>>,
    /// Those that are shown to be within it, in the same order.
    pub within: Vec<Change<'c>>,
    /// Whether a column has no figure that could have been over the limit.
    pub has_nothing_to_judge: bool,
}

impl<'c> Gate<'c> {
    /// `comparison` is one of those of `findings`, and `limit` is in percent.
    pub fn of(findings: &'c Findings, comparison: &'c Comparison, limit: f64) -> Self {
        let tested = [Role::Headline, Role::Further, Role::OverAllWindows]
            .into_iter()
            .flat_map(|role| comparison.changes(role));
        let gated: Vec<Change> = tested.filter(|change| change.row.is_gated()).collect();
        let columns = comparison.rows.first().map_or(2, |row| row.cells.len());
        let is_judged = |column| gated.iter().any(|change| change.column == column);
        let general = findings.concerns.iter();
        let general = general.filter(|concern| spoils_every_figure(&concern.doubt));
        let mut gate = Self {
            limit,
            stopped: &comparison.problems.stopped,
            failures: &comparison.problems.failures,
            gaps: general.chain(&comparison.problems.gaps).collect(),
            over: Vec::new(),
            undecided: Vec::new(),
            within: Vec::new(),
            has_nothing_to_judge: !(1..columns).all(is_judged),
        };
        let are_times_real = !gate.gaps.iter().any(|gap| is_emulated(&gap.doubt));
        for change in gated {
            match change.bounds() {
                Some([least, _]) if least > limit && are_times_real => gate.over.push(change),
                Some([_, most]) if most <= limit => gate.within.push(change),
                _ => gate.undecided.push(change),
            }
        }
        let most = |change: &Change| change.bounds().map_or(f64::INFINITY, |[_, most]| most);
        for changes in [&mut gate.undecided, &mut gate.within] {
            changes.sort_by(|a, b| most(b).total_cmp(&most(a)));
        }
        for changes in [&mut gate.over, &mut gate.undecided] {
            // A figure of the quiet windows isn't named again for all of them.
            let mut named = Vec::new();
            changes.retain(|Change { row, column, .. }| {
                let figure = (row.case, &row.subject, row.key, *column);
                let is_new = !named.contains(&figure);
                named.push(figure);
                is_new
            });
        }
        gate
    }

    /// Whether something went wrong that no figure can make up for.
    pub fn has_failure(&self) -> bool {
        !self.stopped.is_empty() || !self.failures.is_empty()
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

/// A slow clock's reading is in every time, and makes any change look small.
fn spoils_every_figure(doubt: &Doubt) -> bool {
    match doubt {
        Doubt::Recorded(warning) => {
            is_emulated(doubt) || matches!(warning.without_kernel(), Warning::SlowClock { .. })
        }
        other => *other == Doubt::EndedEarly,
    }
}

fn is_emulated(doubt: &Doubt) -> bool {
    matches!(doubt, Doubt::Recorded(warning) if warning.condition() == Some(Condition::Emulated))
}
