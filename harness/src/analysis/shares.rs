//! How much of something it takes to count.

/// A share of skbs above which something is the rule and not a stray.
pub const NOTABLE: f64 = 0.01;
/// Skbs that hold this many wire packets on average have clearly been merged.
pub const CLEARLY_MERGED: f64 = 1.1;
