//! How much of something it takes to count.

use crate::record::Counts;

/// A share of skbs above which something is the rule and not a stray.
pub const NOTABLE: f64 = 0.01;
/// Skbs that hold this many wire packets on average have clearly been merged.
pub const CLEARLY_MERGED: f64 = 1.1;

/// Whether more than a stray skb held several wire packets.
pub fn are_merged(counts: Counts) -> bool {
    counts.packets_per_skb() > 1.0 + NOTABLE
}

pub fn are_clearly_merged(counts: Counts) -> bool {
    counts.packets_per_skb() > CLEARLY_MERGED
}
