//! One figure, worked out over all the rounds that count, over each batch and over each round.

use std::rc::Rc;

use super::{Basis, Batches, Difference, Estimate, Uncertainty};

/// Below this many rounds, their correlation can't be estimated.
const FEWEST_FOR_CORRELATION: usize = 8;
/// Nearer to 1, the correction would grow without bound on the strength of a rough estimate.
const HIGHEST_CORRELATION: f64 = 0.9;

#[derive(Debug, Clone)]
pub struct Series {
    pub value: f64,
    by_batch: Vec<Option<f64>>,
    /// Only the rounds that count. One that has no value has NaN, which takes half the memory of `None`.
    by_round: Vec<f64>,
    basis: Basis,
    level: f64,
    /// The rounds of joined runs that lacked its arm.
    absences: Rc<[usize]>,
}

impl Series {
    /// `of` works the figure out for the rounds at some places. `None` if it has no value.
    pub fn new(batches: &Batches, of: impl Fn(&[usize]) -> Option<f64>) -> Option<Self> {
        let finite = |rounds: &[usize]| of(rounds).filter(|value| value.is_finite());
        let all: Vec<usize> = batches.rounds().collect();
        Some(Self {
            value: finite(&all)?,
            by_batch: batches.groups.iter().map(|group| finite(group)).collect(),
            by_round: all
                .chunks(1)
                .map(|round| finite(round).unwrap_or(f64::NAN))
                .collect(),
            basis: batches.basis,
            level: batches.level,
            absences: Rc::default(),
        })
    }

    pub(super) fn absent_from(self, absences: Rc<[usize]>) -> Self {
        Self { absences, ..self }
    }

    /// Whether the two come from different ones of joined runs.
    pub fn has_other_runs_than(&self, other: &Self) -> bool {
        self.absences != other.absences
    }

    /// The mean of a value that each round has. No round is left out for its value.
    pub fn mean_of(batches: &Batches, values: &[Option<f64>]) -> Option<Self> {
        let parts: Vec<_> = values.iter().map(|value| Some([(*value)?, 1.0])).collect();
        Self::ratio_of(batches, &parts)
    }

    /// One sum over another, as time over packets. Each packet weighs alike, whatever its round.
    pub fn ratio_of(batches: &Batches, parts: &[Option<[f64; 2]>]) -> Option<Self> {
        Self::new(batches, |rounds| {
            let present = rounds.iter().filter_map(|&round| parts[round]);
            let [above, below] =
                present.fold([0.0; 2], |sum, part| [sum[0] + part[0], sum[1] + part[1]]);
            Some(above / below)
        })
    }

    /// The same for counts, of which a batch may have few. Each batch's departure from the figure
    /// weighs as its count does (the ratio estimator's variance in Cochran, "Sampling Techniques").
    pub fn share_of(batches: &Batches, parts: &[Option<[f64; 2]>]) -> Option<Self> {
        let mut series = Self::ratio_of(batches, parts)?;
        let count_in = |group: &Vec<usize>| {
            let present = group.iter().filter_map(|&round| parts[round]);
            present.map(|[_, all]| all).sum::<f64>()
        };
        let counts: Vec<f64> = batches.groups.iter().map(count_in).collect();
        let usual = mean(&Vec::from_iter(
            counts.iter().copied().filter(|&count| count > 0.0),
        ));
        for (share, count) in series.by_batch.iter_mut().zip(counts) {
            *share = share.map(|share| series.value + (share - series.value) * count / usual);
        }
        Some(series)
    }

    /// `scale` over this figure, as a cost is to a rate.
    pub fn inverse(&self, scale: f64) -> Option<Self> {
        Self::combined(&[self], |values| scale / values[0])
    }

    /// A function of figures that were made with the same batches, worked out batch by batch. What
    /// the figures have in common, such as the machine's drift, then stays out of its interval.
    pub fn combined(all: &[&Self], of: impl Fn(&[f64]) -> f64) -> Option<Self> {
        let apply = |part: &dyn Fn(&Self) -> Option<f64>| {
            let values: Option<Vec<f64>> = all.iter().map(|series| part(series)).collect();
            Some(of(&values?)).filter(|value| value.is_finite())
        };
        let first = all.first()?;
        let batch = |at| apply(&|series| *series.by_batch.get(at)?);
        let round = |at| {
            let value = |series: &Self| {
                series
                    .by_round
                    .get(at)
                    .copied()
                    .filter(|value: &f64| !value.is_nan())
            };
            apply(&value).unwrap_or(f64::NAN)
        };
        let by_round = Vec::from_iter((0..first.by_round.len()).map(round));
        let mut value = apply(&|series| Some(series.value))?;
        // A run that only one of them has would pass for a difference between them.
        if all.iter().any(|series| series.has_other_runs_than(first)) {
            value = Some(mean(&present(&by_round))).filter(|value| value.is_finite())?;
        }
        Some(Self {
            value,
            by_batch: (0..first.by_batch.len()).map(batch).collect(),
            by_round,
            absences: first.absences.clone(),
            basis: first.basis,
            level: first.level,
        })
    }

    /// Two figures from the same batches, each as its mean over the batches that have both. They then
    /// give every batch the same weight, however many packets each had there.
    pub fn evenly(pair: [&Self; 2]) -> Option<[Self; 2]> {
        let of = |place: usize| {
            let mut series = Self::combined(&pair, |both| both[place])?;
            let values: Vec<f64> = series.by_batch.iter().copied().flatten().collect();
            series.value = mean(&values);
            series.value.is_finite().then_some(series)
        };
        Some([of(0)?, of(1)?])
    }

    /// This figure minus another that was measured in the same rounds.
    pub fn minus(&self, other: &Self) -> Option<Self> {
        Self::combined(&[self, other], |values| values[0] - values[1])
    }

    pub fn difference_from(&self, other: &Self) -> Option<Difference> {
        Some(Difference {
            estimate: self.minus(other)?.estimate(),
            base: other.value,
        })
    }

    pub fn estimate(&self) -> Estimate {
        Estimate {
            value: self.value,
            margin: self.uncertainty().map(|of| of.margin_at(self.level)),
        }
    }

    /// From the batches' spread about the figure itself, which also serves for a percentile
    /// ("sectioning" in Asmussen and Glynn, "Stochastic Simulation"). `None` with only one batch.
    pub fn uncertainty(&self) -> Option<Uncertainty> {
        let mut uncertainty = self.spread_of_batches()?;
        if !matches!(self.basis, Basis::Runs(_)) {
            let rounds = present(&self.by_round);
            let batches = self.by_batch.iter().flatten().count();
            uncertainty.variance *= correlation_penalty(&rounds, batches);
        }
        Some(uncertainty)
    }

    /// The same as if the batches were independent.
    pub fn spread_of_batches(&self) -> Option<Uncertainty> {
        let values: Vec<f64> = self.by_batch.iter().copied().flatten().collect();
        if values.len() < 2 {
            return None;
        }
        let batches = values.len() as f64;
        let squares: f64 = values
            .iter()
            .map(|value| (value - self.value).powi(2))
            .sum();
        Some(Uncertainty {
            variance: squares / (batches * (batches - 1.0)),
            freedom: batches - 1.0,
        })
    }
}

fn present(by_round: &[f64]) -> Vec<f64> {
    by_round
        .iter()
        .copied()
        .filter(|value| !value.is_nan())
        .collect()
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// Batches of a short run still lean the same way, so their spread understates the variance.
/// This is the factor by which it would, were the rounds a first-order autoregression.
fn correlation_penalty(rounds: &[f64], batches: usize) -> f64 {
    if rounds.len() < FEWEST_FOR_CORRELATION {
        return 1.0;
    }
    let correlation = lag_one_correlation(rounds);
    let variance_of_mean = |count: usize| {
        let lags =
            (1..count).map(|lag| (1.0 - lag as f64 / count as f64) * correlation.powi(lag as i32));
        (1.0 + 2.0 * lags.sum::<f64>()) / count as f64
    };
    let of_all = variance_of_mean(rounds.len());
    let of_batch = variance_of_mean((rounds.len() / batches).max(1));
    let as_batches_show_it = (of_batch - of_all) / (batches - 1) as f64;
    (of_all / as_batches_show_it).max(1.0)
}

/// With the usual correction for a short series (Marriott and Pope, 1954), and never negative.
fn lag_one_correlation(values: &[f64]) -> f64 {
    let mean = mean(values);
    let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
    if squares == 0.0 {
        return 0.0;
    }
    let products: f64 = values
        .windows(2)
        .map(|pair| (pair[0] - mean) * (pair[1] - mean))
        .sum();
    let count = values.len() as f64;
    let corrected = (count * products / squares + 1.0) / (count - 4.0);
    corrected.clamp(0.0, HIGHEST_CORRELATION)
}
