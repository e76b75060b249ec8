//! Finds out whether a figure had two distinct levels over the rounds, and not one with noise.

/// The levels must be this far apart, as a ratio.
const LEAST_RATIO: f64 = 1.15;
/// And this many of their own standard deviations. Splitting mere noise in two gives under three.
const LEAST_DEVIATIONS: f64 = 5.0;
/// The median absolute deviation times this is the standard deviation, for normal noise.
const DEVIATIONS_PER_MAD: f64 = 1.4826;
/// Fewer values than this are a few spoiled rounds, and no level.
const FEWEST_PER_LEVEL: usize = 3;
const SMALLEST_SHARE: f64 = 0.1;

/// The lower and the higher level: the median of each, and how many values it has.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Levels {
    pub medians: [f64; 2],
    pub counts: [usize; 2],
}

/// All values must be above zero.
pub fn two_levels(values: &[f64]) -> Option<Levels> {
    let mut logs: Vec<f64> = values.iter().map(|value| value.ln()).collect();
    logs.sort_by(f64::total_cmp);
    let fewest = FEWEST_PER_LEVEL.max((SMALLEST_SHARE * logs.len() as f64).ceil() as usize);
    let (low, high) = logs.split_at(best_split(&logs, fewest)?);
    let gap = median(high) - median(low);
    let mut deviations = Vec::new();
    for level in [low, high] {
        deviations.extend(level.iter().map(|value| (value - median(level)).abs()));
    }
    deviations.sort_by(f64::total_cmp);
    let deviation = DEVIATIONS_PER_MAD * median(&deviations);
    let is_distinct = gap >= LEAST_RATIO.ln() && gap >= LEAST_DEVIATIONS * deviation;
    is_distinct.then(|| Levels {
        medians: [low, high].map(|level| median(level).exp()),
        counts: [low.len(), high.len()],
    })
}

/// Where to cut sorted values so that each part lies closest to its own median. Unlike squares,
/// absolute deviations keep one wild round from becoming a level.
fn best_split(sorted: &[f64], fewest: usize) -> Option<usize> {
    let mut sums = vec![0.0];
    for value in sorted {
        sums.push(sums[sums.len() - 1] + value);
    }
    // The deviations from a median add up to the upper half's sum less the lower half's.
    let deviations = |start: usize, end: usize| {
        let half = (end - start) / 2;
        (sums[end] - sums[end - half]) - (sums[start + half] - sums[start])
    };
    let cost = |cut: &usize| deviations(0, *cut) + deviations(*cut, sorted.len());
    let cuts = fewest..=sorted.len().checked_sub(fewest)?;
    cuts.min_by(|a, b| cost(a).total_cmp(&cost(b)))
}

fn median(sorted: &[f64]) -> f64 {
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}
