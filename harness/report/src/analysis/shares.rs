//! How much of something it takes to count, and how far apart two shares must be to differ.

use crate::stats::{Pairing, Summary, Uncertainty};
use hookbench_record::Counts;
use hookbench_record::model::Side;

/// A share of skbs above which something is the rule and not a stray.
pub const NOTABLE: f64 = 0.01;
/// Skbs that hold this many wire packets on average have clearly been merged.
pub const CLEARLY_MERGED: f64 = 1.1;
/// Windows cut a varied flow at random, so shares must differ by this many margins.
const MARGINS_APART: f64 = 2.0;
/// With too few rounds for a margin, they must differ by this much.
const APART_WITHOUT_MARGIN: f64 = 0.05;
/// A smaller difference is ignored, unless one of the arms never gives the verdict at all.
const LEAST_DIFFERENCE: f64 = 0.001;
const DEVIATIONS_APART: f64 = 4.0;

pub type Count<T> = fn(&T) -> u64;

/// Whether more than a stray skb held several wire packets.
pub fn are_merged(counts: Counts) -> bool {
    counts.packets_per_skb() > 1.0 + NOTABLE
}

pub fn are_clearly_merged(counts: Counts) -> bool {
    counts.packets_per_skb() > CLEARLY_MERGED
}

/// Of a side's skbs in two arms. `None` if either saw none.
pub fn shares_differ(
    count: Count<Counts>,
    side: Side,
    pair: [&Summary; 2],
    pairing: Pairing,
) -> Option<bool> {
    let [own, theirs] = pair.map(|summary| {
        summary.ratio_of_counts(|round| {
            let counts = &round.sample(side)?.counts;
            Some([count(counts) as f64, counts.seen as f64])
        })
    });
    let (own, theirs) = (own?, theirs?);
    let uncertainty = match pairing {
        Pairing::Paired => own.minus(&theirs)?.uncertainty(),
        Pairing::Unpaired => {
            let both = own.uncertainty().zip(theirs.uncertainty());
            both.map(|(own, theirs)| Uncertainty::unpaired(own, theirs))
        }
    };
    let mut tolerance = match uncertainty {
        Some(uncertainty) => MARGINS_APART * uncertainty.margin(),
        None => APART_WITHOUT_MARGIN,
    };
    if own.value > 0.0 && theirs.value > 0.0 {
        tolerance = tolerance.max(LEAST_DIFFERENCE);
    }
    Some((own.value - theirs.value).abs() > tolerance)
}

/// Each is a count, and that of which it is a part. A program may decide by chance or by hash, so
/// few frames need a wider berth than `tolerance`: this is the two-proportion z-test.
pub fn proportions_differ(parts: [[u64; 2]; 2], tolerance: f64) -> bool {
    let [[one, among], [other, among_others]] = parts.map(|part| part.map(|count| count as f64));
    if among == 0.0 || among_others == 0.0 {
        return false;
    }
    let pooled = ((one + other) / (among + among_others)).min(1.0);
    let deviation = (pooled * (1.0 - pooled) * (1.0 / among + 1.0 / among_others)).sqrt();
    // Where all frames have one fate there is no deviation, and a stray or two would pass for a difference.
    let strays = 2.0 / among.min(among_others);
    let least = tolerance.max(DEVIATIONS_APART * deviation).max(strays);
    (one / among - other / among_others).abs() > least
}
