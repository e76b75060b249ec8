//! Tests on shares of packets: whether one is more than strays, and whether two differ.

use crate::stats::{ArmStats, Pairing, Uncertainty};
use crate::thresholds::{
    ALPHA, ANY_MERGING, MIN_SHARE_GAP, MIN_SHARE_GAP_IN_MARGINS, MIN_SHARE_GAP_WITHOUT_INTERVAL,
    PROPORTION_TEST_Z, STEADY_MERGING, STRAY_SHARE,
};
use hookbench_record::Counts;
use hookbench_record::model::Side;

pub type CountOf<T> = fn(&T) -> u64;

pub fn beyond_strays(share: f64) -> Option<f64> {
    (share > STRAY_SHARE).then_some(share)
}

pub fn any_are_merged(counts: Counts) -> bool {
    counts.packets_per_skb() > ANY_MERGING
}

pub fn are_steadily_merged(counts: Counts) -> bool {
    counts.packets_per_skb() > STEADY_MERGING
}

/// Of a side's skbs in two arms. False if either saw none.
pub fn shares_differ(
    count: CountOf<Counts>,
    side: Side,
    pair: [&ArmStats; 2],
    pairing: Pairing,
) -> bool {
    let [Some(a), Some(b)] = pair.map(|arm| arm.share_of_skbs(side, count)) else {
        return false;
    };
    let uncertainty = match pairing {
        Pairing::Paired => a.minus(&b).and_then(|gap| gap.uncertainty()),
        Pairing::Unpaired => Uncertainty::welch(a.uncertainty(), b.uncertainty()),
    };
    let mut tolerance = match uncertainty {
        Some(uncertainty) => MIN_SHARE_GAP_IN_MARGINS * uncertainty.margin_at(ALPHA),
        None => MIN_SHARE_GAP_WITHOUT_INTERVAL,
    };
    if a.value > 0.0 && b.value > 0.0 {
        tolerance = tolerance.max(MIN_SHARE_GAP);
    }
    (a.value - b.value).abs() > tolerance
}

/// The two-proportion z-test, on two counts each with its total. A program may decide at random or by
/// hash, so with few frames the gap must exceed chance as well as `tolerance`.
pub fn proportions_differ(parts: [[u64; 2]; 2], tolerance: f64) -> bool {
    let [[x1, n1], [x2, n2]] = parts.map(|part| part.map(|count| count as f64));
    if n1 == 0.0 || n2 == 0.0 {
        return false;
    }
    let pooled = ((x1 + x2) / (n1 + n2)).min(1.0);
    let standard_error = (pooled * (1.0 - pooled) * (1.0 / n1 + 1.0 / n2)).sqrt();
    // Where all frames have one fate the standard error is zero, and a stray or two would be significant.
    let two_strays = 2.0 / n1.min(n2);
    let by_chance = (PROPORTION_TEST_Z * standard_error).max(two_strays);
    (x1 / n1 - x2 / n2).abs() > tolerance.max(by_chance)
}
