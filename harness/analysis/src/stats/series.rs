//! One figure, computed over all the rounds that count, over each batch and over each round.

use std::rc::Rc;

use super::{BatchUnit, Batches, Estimate, Uncertainty};
use crate::thresholds::{MAX_AUTOCORRELATION, MIN_ROUNDS_FOR_AUTOCORRELATION};

/// A batch or a round that has no value holds NaN, which takes half the memory of `None`.
#[derive(Debug, Clone)]
pub struct Series {
    pub value: f64,
    by_batch: Vec<f64>,
    by_round: Vec<f64>,
    unit: BatchUnit,
    alpha: f64,
    /// The rounds of those joined runs that lacked its arm.
    pub(super) missing_rounds: Rc<[usize]>,
}

impl Series {
    /// `of` computes the figure for the rounds with some indexes.
    pub fn new(batches: &Batches, of: impl Fn(&[usize]) -> Option<f64>) -> Option<Self> {
        let or_nan = |rounds: &[usize]| of(rounds).and_then(finite).unwrap_or(f64::NAN);
        let all = Vec::from_iter(batches.rounds());
        Some(Self {
            value: finite(of(&all)?)?,
            by_batch: batches.groups.iter().map(|group| or_nan(group)).collect(),
            by_round: all.chunks(1).map(or_nan).collect(),
            unit: batches.unit,
            alpha: batches.alpha,
            missing_rounds: Rc::default(),
        })
    }

    /// Whether the two come from different subsets of joined runs.
    pub fn has_other_runs_than(&self, other: &Self) -> bool {
        self.missing_rounds != other.missing_rounds
    }

    /// The untrimmed mean of a value that each round has.
    pub fn mean_of(batches: &Batches, values: &[Option<f64>]) -> Option<Self> {
        let parts: Vec<_> = values.iter().map(|value| Some([(*value)?, 1.0])).collect();
        Self::ratio_of(batches, &parts)
    }

    /// One sum over another, such as time over packets. Every packet has the same weight.
    pub fn ratio_of(batches: &Batches, parts: &[Option<[f64; 2]>]) -> Option<Self> {
        Self::new(batches, |rounds| {
            let [numerator, denominator] = sums(parts, rounds);
            Some(numerator / denominator)
        })
    }

    /// The same for counts, of which a batch may have few. Each batch's deviation is weighted by its
    /// count (the ratio estimator's variance in Cochran, "Sampling Techniques").
    pub fn share_of(batches: &Batches, parts: &[Option<[f64; 2]>]) -> Option<Self> {
        let mut series = Self::ratio_of(batches, parts)?;
        let counts = batches.groups.iter().map(|group| sums(parts, group)[1]);
        let mean_count = mean(&Vec::from_iter(counts.clone().filter(|&count| count > 0.0)));
        for (share, count) in series.by_batch.iter_mut().zip(counts) {
            *share = series.value + (*share - series.value) * count / mean_count;
        }
        Some(series)
    }

    /// A function of figures that have the same batches, computed batch by batch. What they have in
    /// common, such as the machine's drift, then stays out of its interval.
    pub fn combined(all: &[&Self], of: impl Fn(&[f64]) -> f64) -> Option<Self> {
        let apply = |part: &dyn Fn(&Self) -> Option<&f64>| {
            let inputs = all.iter().map(|series| finite(*part(series)?));
            finite(of(&inputs.collect::<Option<Vec<f64>>>()?))
        };
        let first = all.first()?;
        let each = |list: fn(&Self) -> &[f64]| -> Vec<f64> {
            let at = |index| apply(&|series| list(series).get(index)).unwrap_or(f64::NAN);
            (0..list(first).len()).map(at).collect()
        };
        let by_round = each(|series| &series.by_round);
        let mut value = apply(&|series| Some(&series.value))?;
        // The bias of a run that only one of them has would be taken for a difference between them.
        if all.iter().any(|series| series.has_other_runs_than(first)) {
            value = finite(mean(&present(&by_round)))?;
        }
        Some(Self {
            value,
            by_batch: each(|series| &series.by_batch),
            by_round,
            missing_rounds: first.missing_rounds.clone(),
            ..**first
        })
    }

    /// Each of two figures as its unweighted mean over the batches that have both.
    pub fn equally_weighted(pair: [&Self; 2]) -> Option<[Self; 2]> {
        let of = |index: usize| {
            let mut series = Self::combined(&pair, |both| both[index])?;
            series.value = finite(mean(&present(&series.by_batch)))?;
            Some(series)
        };
        Some([of(0)?, of(1)?])
    }

    /// The paired difference from a figure that was measured in the same rounds.
    pub fn minus(&self, other: &Self) -> Option<Self> {
        Self::combined(&[self, other], |both| both[0] - both[1])
    }

    /// The paired ratio to a figure that was measured in the same rounds.
    pub fn over(&self, other: &Self) -> Option<Self> {
        Self::combined(&[self, other], |both| both[0] / both[1])
    }

    pub fn times(&self, other: &Self) -> Option<Self> {
        Self::combined(&[self, other], |both| both[0] * both[1])
    }

    pub fn estimate(&self) -> Estimate {
        Estimate {
            value: self.value,
            margin: self.uncertainty().map(|of| of.margin_at(self.alpha)),
        }
    }

    /// Corrected for autocorrelation. `None` with only one batch.
    pub fn uncertainty(&self) -> Option<Uncertainty> {
        let mut uncertainty = self.between_batches()?;
        if !matches!(self.unit, BatchUnit::Runs(_)) {
            let batches = present(&self.by_batch).len();
            uncertainty.variance *= variance_inflation(&present(&self.by_round), batches);
        }
        Some(uncertainty)
    }

    /// As if the batches were independent. Deviations are from the overall figure, which also works
    /// for a percentile ("sectioning" in Asmussen and Glynn, "Stochastic Simulation").
    pub(super) fn between_batches(&self) -> Option<Uncertainty> {
        let values = present(&self.by_batch);
        let count = values.len() as f64;
        (count >= 2.0).then(|| Uncertainty {
            variance: sum_of_squares(&values, self.value) / (count * (count - 1.0)),
            freedom: count - 1.0,
        })
    }
}

fn finite(value: f64) -> Option<f64> {
    value.is_finite().then_some(value)
}

fn present(values: &[f64]) -> Vec<f64> {
    values.iter().copied().filter_map(finite).collect()
}

fn sums(parts: &[Option<[f64; 2]>], rounds: &[usize]) -> [f64; 2] {
    let parts = rounds.iter().filter_map(|&round| parts[round]);
    parts.fold([0.0; 2], |sum, part| [sum[0] + part[0], sum[1] + part[1]])
}

pub(super) fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

pub(super) fn sum_of_squares(values: &[f64], centre: f64) -> f64 {
    values.iter().map(|value| (value - centre).powi(2)).sum()
}

/// The batches of a short run are still correlated, so their spread understates the variance. This is
/// the factor by which it would if the rounds were an AR(1) process.
fn variance_inflation(rounds: &[f64], batches: usize) -> f64 {
    if rounds.len() < MIN_ROUNDS_FOR_AUTOCORRELATION {
        return 1.0;
    }
    let correlation = lag_one_autocorrelation(rounds);
    let variance_of_mean = |count: usize| {
        let term = |lag| (1.0 - lag as f64 / count as f64) * correlation.powi(lag as i32);
        (1.0 + 2.0 * (1..count).map(term).sum::<f64>()) / count as f64
    };
    let of_all = variance_of_mean(rounds.len());
    let of_batch = variance_of_mean((rounds.len() / batches).max(1));
    let apparent = (of_batch - of_all) / (batches - 1) as f64;
    (of_all / apparent).max(1.0)
}

/// With the bias correction for a short series (Marriott and Pope, 1954), and never negative.
fn lag_one_autocorrelation(values: &[f64]) -> f64 {
    let mean = mean(values);
    let count = values.len() as f64;
    let squares = sum_of_squares(values, mean);
    if squares == 0.0 {
        return 0.0;
    }
    let product = |pair: &[f64]| (pair[0] - mean) * (pair[1] - mean);
    let products: f64 = values.windows(2).map(product).sum();
    ((count * products / squares + 1.0) / (count - 4.0)).clamp(0.0, MAX_AUTOCORRELATION)
}
