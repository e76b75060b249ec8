//! What a comparison comes to as a whole.

use super::change::{Change, Comparison, Role, Subject};
use crate::stats::Answer;

/// The headline stands for a further figure that moved the same way, by at most this many times as much.
const FORETOLD_UP_TO: f64 = 1.5;

/// A rise by more than this share is worth a word, even where the data can't tell it from none.
const FAR_WORSE: f64 = 0.2;

/// Of the arms' headline figures.
#[derive(Debug)]
pub enum Upshot<'c> {
    /// The one that got worse by the most, and the one that got better by the most. At least one is there.
    Changed {
        worst: Option<Change<'c>>,
        best: Option<Change<'c>>,
    },
    /// With how far from zero the furthest interval reaches, in percent.
    Same {
        reach: f64,
    },
    /// With the widest margin, in percent.
    CannotTell {
        margin: f64,
    },
    TooFewRounds,
    /// No arm has the figure on both sides.
    Nothing,
}

/// Further figures that changed in a way which the headline of their arm doesn't show.
#[derive(Debug)]
pub struct Surprises<'c> {
    /// The one that got worse by the most, or else the one that got better by the most.
    pub chief: Change<'c>,
    pub count: usize,
}

impl<'c> Upshot<'c> {
    pub fn of(comparison: &'c Comparison) -> Self {
        let is_of_arm = |change: &Change| change.row.subject != Subject::Linearization;
        let changes: Vec<Change> = comparison
            .changes(Role::Headline)
            .filter(is_of_arm)
            .collect();
        let [worst, best] = worst_and_best(&changes);
        if worst.or(best).is_some() {
            return Self::Changed { worst, best };
        }
        let each = changes
            .iter()
            .map(|change| change.difference.in_percent()?.reach());
        let Some(reaches) = each.collect::<Option<Vec<f64>>>() else {
            return Self::TooFewRounds;
        };
        let is_same = |change: &Change| change.difference.answer() == Answer::Same;
        match reaches.into_iter().reduce(f64::max) {
            None => Self::Nothing,
            Some(reach) if changes.iter().all(is_same) => Self::Same { reach },
            Some(_) => {
                let margins = changes
                    .iter()
                    .filter_map(|change| change.difference.in_percent()?.margin);
                Self::CannotTell {
                    margin: margins.fold(0.0, f64::max),
                }
            }
        }
    }
}

/// A headline figure that came out far worse, with too wide a margin to tell. So a version looks that is
/// slow in a few rounds. `None` if one that is shown to be worse comes near it.
pub fn in_doubt(comparison: &Comparison) -> Option<Change<'_>> {
    let worse = || {
        let roles = [Role::Headline, Role::OverAllWindows].into_iter();
        roles
            .flat_map(|role| comparison.changes(role))
            .filter(Change::is_worse)
    };
    let shown = worse().filter(|change| change.difference.differs());
    let shown = shown.map(|change| size(&change)).fold(0.0, f64::max);
    let largest = worse().max_by(|a, b| size(a).total_cmp(&size(b)))?;
    let has_margin = largest.difference.estimate.margin.is_some();
    (has_margin && size(&largest) > FAR_WORSE.max(FORETOLD_UP_TO * shown)).then_some(largest)
}

/// What got worse by the most over all windows, of the changes that the quiet ones don't show.
pub fn worse_over_all_windows(comparison: &Comparison) -> Option<Change<'_>> {
    let [worst, _] = worst_and_best(&unforetold(comparison, Role::OverAllWindows));
    worst
}

impl<'c> Surprises<'c> {
    pub fn of(comparison: &'c Comparison) -> Option<Self> {
        let all = unforetold(comparison, Role::Further);
        let [worst, best] = worst_and_best(&all);
        Some(Self {
            chief: worst.or(best)?,
            count: all.len(),
        })
    }
}

/// The figures in `role` that changed in a way which no headline of their arm shows.
fn unforetold(comparison: &Comparison, role: Role) -> Vec<Change<'_>> {
    let is_foretold = |change: &Change| {
        comparison.changes(Role::Headline).any(|headline| {
            (headline.row.case, &headline.row.subject, headline.column)
                == (change.row.case, &change.row.subject, change.column)
                && headline.difference.differs()
                && headline.is_worse() == change.is_worse()
                && size(change) <= FORETOLD_UP_TO * size(&headline)
        })
    };
    let is_surprise = |change: &Change| change.difference.differs() && !is_foretold(change);
    comparison.changes(role).filter(is_surprise).collect()
}

/// As a share of what the figure was before.
fn size(change: &Change) -> f64 {
    (change.difference.estimate.value / change.difference.base).abs()
}

fn worst_and_best<'c>(changes: &[Change<'c>]) -> [Option<Change<'c>>; 2] {
    [true, false].map(|is_worse| {
        let is_so = |change: &Change| change.difference.differs() && change.is_worse() == is_worse;
        let all = changes.iter().copied().filter(is_so);
        all.max_by(|a, b| size(a).total_cmp(&size(b)))
    })
}
