//! Sorts a case's rounds by the distance between their CPUs, so that no figure is an average of
//! two distances. That is measured apart from the figures.

/// Two CPUs that share a cache are several times nearer than two that don't, while repeats of
/// one distance mostly differ by a fifth or so.
const SAME_DISTANCE_RATIO: f64 = 1.5;
/// Over a hundred rounds, one distance has been seen to range from 33 to 70 ns.
const WIDEST_RANGE_OF_ONE_DISTANCE: f64 = 2.5;

pub fn is_same_distance(a: f64, b: f64) -> bool {
    a.max(b) <= SAME_DISTANCE_RATIO * a.min(b)
}

/// The places of the rounds at each distance, the nearest first, from the distances before and after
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
    let widest = (1..sorted.len()).max_by(|&a, &b| gap_before(a).total_cmp(&gap_before(b)));
    if let Some(cut) = widest
        && (gap_before(cut) > SAME_DISTANCE_RATIO || range > WIDEST_RANGE_OF_ONE_DISTANCE)
    {
        return [split_at_gaps(&sorted[..cut]), split_at_gaps(&sorted[cut..])].concat();
    }
    let mut rounds: Vec<usize> = sorted.iter().map(|&(_, round)| round).collect();
    rounds.sort();
    vec![rounds]
}
