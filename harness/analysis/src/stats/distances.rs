//! Groups a case's rounds by the distance between their CPUs (the core-to-core latency), so that no
//! figure averages two distances. The distance is measured apart from the figures.

use itertools::Itertools;

use crate::thresholds::{MAX_DISTANCE_RANGE, MAX_DISTANCE_STEP};

pub fn is_same_distance(a: f64, b: f64) -> bool {
    a.max(b) <= MAX_DISTANCE_STEP * a.min(b)
}

/// The indexes of the rounds at each distance, the nearest first, from the distances before and after
/// each round. A round in which the CPUs moved is left out. Empty if all are like that.
pub fn rounds_by_distance(distances: &[[f64; 2]]) -> Vec<Vec<usize>> {
    let mut steady = Vec::new();
    for (round, &[before, after]) in distances.iter().enumerate() {
        if is_same_distance(before, after) {
            steady.push((before.midpoint(after), round));
        }
    }
    if steady.is_empty() {
        return Vec::new();
    }
    steady.sort_by(|a, b| a.0.total_cmp(&b.0));
    split_at_gaps(&steady)
}

/// Cuts distances and their rounds, sorted by distance, at the widest gaps.
fn split_at_gaps(sorted: &[(f64, usize)]) -> Vec<Vec<usize>> {
    let gap_before = |index: usize| sorted[index].0 / sorted[index - 1].0;
    let range = sorted[sorted.len() - 1].0 / sorted[0].0;
    match (1..sorted.len()).max_by(|&a, &b| gap_before(a).total_cmp(&gap_before(b))) {
        Some(cut) if gap_before(cut) > MAX_DISTANCE_STEP || range > MAX_DISTANCE_RANGE => {
            [split_at_gaps(&sorted[..cut]), split_at_gaps(&sorted[cut..])].concat()
        }
        _ => vec![sorted.iter().map(|&(_, round)| round).sorted().collect()],
    }
}
