//! Tests whether a figure had two distinct modes over the rounds, and not one with noise.

use crate::thresholds::{MIN_MODE_RATIO, MIN_MODE_ROUNDS, MIN_MODE_SEPARATION, MIN_MODE_SHARE};

/// The standard deviation of normal noise, over its median absolute deviation.
const SIGMA_PER_MAD: f64 = 1.4826;

/// The lower and the higher mode: the median of each, and how many values it has.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Bimodal {
    pub medians: [f64; 2],
    pub counts: [usize; 2],
}

impl Bimodal {
    /// All values must be above zero.
    pub fn find(values: &[f64]) -> Option<Self> {
        let mut logs: Vec<f64> = values.iter().map(|value| value.ln()).collect();
        logs.sort_by(f64::total_cmp);
        let min_count = MIN_MODE_ROUNDS.max((MIN_MODE_SHARE * logs.len() as f64).ceil() as usize);
        let (low, high) = logs.split_at(two_medians_split(&logs, min_count)?);
        let mut deviations = Vec::new();
        for mode in [low, high] {
            deviations.extend(mode.iter().map(|value| (value - median(mode)).abs()));
        }
        deviations.sort_by(f64::total_cmp);
        let gap = median(high) - median(low);
        let sigma = SIGMA_PER_MAD * median(&deviations);
        (gap >= MIN_MODE_RATIO.ln() && gap >= MIN_MODE_SEPARATION * sigma).then(|| Self {
            medians: [low, high].map(|mode| median(mode).exp()),
            counts: [low.len(), high.len()],
        })
    }

    pub fn gap(&self) -> f64 {
        self.medians[1] - self.medians[0]
    }
}

/// k-medians with k = 2. Unlike k-means, it keeps one outlier from becoming a mode.
fn two_medians_split(sorted: &[f64], min_count: usize) -> Option<usize> {
    let mut sums = vec![0.0];
    for value in sorted {
        sums.push(sums[sums.len() - 1] + value);
    }
    // The deviations from a median add up to the upper half's sum minus the lower half's.
    let deviations = |start: usize, end: usize| {
        let half = (end - start) / 2;
        (sums[end] - sums[end - half]) - (sums[start + half] - sums[start])
    };
    let cost = |cut: &usize| deviations(0, *cut) + deviations(*cut, sorted.len());
    let cuts = min_count..=sorted.len().checked_sub(min_count)?;
    cuts.min_by(|a, b| cost(a).total_cmp(&cost(b)))
}

fn median(sorted: &[f64]) -> f64 {
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}
