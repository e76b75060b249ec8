//! What a comparison comes to as a whole.

use super::change::{Comparison, Delta, Tier};
use crate::thresholds::{LARGE_CHANGE, MAX_SECONDARY_CHANGE_RATIO};

/// Of the arms' primary figures.
#[derive(Debug)]
pub enum Summary<'c> {
    /// The one that got worse by the most, and the one that got better by the most. At least one is there.
    Changed([Option<Delta<'c>>; 2]),
    /// With the largest change that any interval allows, in percent.
    Equivalent(f64),
    /// With the widest margin in percent, unless there were too few rounds for one.
    Inconclusive(Option<f64>),
    /// No arm has the figure on both sides.
    Nothing,
}

impl<'c> Summary<'c> {
    pub fn of(comparison: &'c Comparison) -> Self {
        let changes = comparison.changes_of_arms();
        let extremes = worst_and_best(&changes);
        let percents = || changes.iter().map(|change| change.difference.in_percent());
        let bound = percents().try_fold(0.0, |max: f64, of| Some(max.max(of?.bound()?)));
        let margin = percents().try_fold(0.0, |max: f64, of| Some(max.max(of?.margin?)));
        let are_equivalent = changes.iter().all(|of| of.difference.is_equivalent());
        match bound {
            _ if changes.is_empty() => Self::Nothing,
            _ if extremes.iter().any(Option::is_some) => Self::Changed(extremes),
            Some(bound) if are_equivalent => Self::Equivalent(bound),
            _ => Self::Inconclusive(margin),
        }
    }
}

/// A primary figure that came out far worse, with too wide a margin to tell, as happens to a version
/// that is slow in a few rounds. `None` if one that is significantly worse comes near it.
pub fn possibly_far_worse(comparison: &Comparison) -> Option<Delta<'_>> {
    let tiers = [Tier::Primary, Tier::AllWindows].into_iter();
    let worse = tiers.flat_map(|tier| comparison.changes(tier));
    let worse = Vec::from_iter(worse.filter(Delta::is_worse));
    let significant = worst_and_best(&worse)[0].as_ref().map_or(0.0, size);
    let largest = *worse.iter().max_by(|a, b| size(a).total_cmp(&size(b)))?;
    let is_large = size(&largest) > LARGE_CHANGE.max(MAX_SECONDARY_CHANGE_RATIO * significant);
    (is_large && largest.difference.estimate.margin.is_some()).then_some(largest)
}

/// The significant changes in `tier` that no primary change of their arm accounts for.
pub fn unexplained(comparison: &Comparison, tier: Tier) -> Vec<Delta<'_>> {
    let is_explained = |change: &Delta| {
        comparison.changes(Tier::Primary).any(|primary| {
            (primary.row.case, &primary.row.subject, primary.column)
                == (change.row.case, &change.row.subject, change.column)
                && primary.difference.differs()
                && primary.is_worse() == change.is_worse()
                && size(change) <= MAX_SECONDARY_CHANGE_RATIO * size(&primary)
        })
    };
    let is_wanted = |change: &Delta| change.difference.differs() && !is_explained(change);
    comparison.changes(tier).filter(is_wanted).collect()
}

/// Relative to what the figure was before.
fn size(change: &Delta) -> f64 {
    (change.difference.estimate.value / change.difference.base).abs()
}

/// The largest significant change in each direction.
pub fn worst_and_best<'c>(changes: &[Delta<'c>]) -> [Option<Delta<'c>>; 2] {
    [true, false].map(|is_worse| {
        let is_so = |change: &Delta| change.difference.differs() && change.is_worse() == is_worse;
        let all = changes.iter().copied().filter(is_so);
        all.max_by(|a, b| size(a).total_cmp(&size(b)))
    })
}
