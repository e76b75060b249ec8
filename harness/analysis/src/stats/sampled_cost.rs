//! A cost that is estimated from a count of profile samples, and its interval.
//!
//! The sampling variance of a count is known. So only the excess variance between batches pays for
//! their few degrees of freedom, and the two margins add in quadrature (Banerjee, "On confidence
//! interval for two-means problem", 1961).

use super::{Estimate, Series, Uncertainty};

#[derive(Debug, Clone)]
pub struct SampledCost {
    pub series: Series,
    pub(super) sampling_variance: f64,
}

impl SampledCost {
    pub fn value(&self) -> f64 {
        self.series.value
    }

    pub fn estimate(&self) -> Estimate {
        Estimate {
            value: self.value(),
            margin: self
                .observed()
                .map(|of| margin(of, self.sampling_variance, 1)),
        }
    }

    /// Counts in neighbouring rounds are independent. Among a hundred figures, an autocorrelation that
    /// is estimated from a dozen rounds would widen some margins tenfold by chance.
    fn observed(&self) -> Option<Uncertainty> {
        if self.sampling_variance > 0.0 {
            self.series.between_batches()
        } else {
            self.series.uncertainty()
        }
    }

    /// Adds `other` with a sign of 1 or -1. Both must have the same batches.
    pub fn plus(&self, sign: f64, other: &Self) -> Option<Self> {
        let both = [&self.series, &other.series];
        Some(Self {
            series: Series::combined(&both, |both| both[0] + sign * both[1])?,
            sampling_variance: self.sampling_variance + other.sampling_variance,
        })
    }
}

/// The variance of the difference between two such costs.
#[derive(Debug, Clone, Copy)]
pub struct DiffVariance {
    observed: Uncertainty,
    sampling: f64,
    /// The sum of the two costs' squares.
    squares: f64,
}

impl DiffVariance {
    /// `None` where there are too few batches.
    pub fn between([one, other]: &[SampledCost; 2], is_paired: bool) -> Option<Self> {
        let observed = if is_paired {
            one.plus(-1.0, other)?.observed()
        } else {
            Uncertainty::welch(one.observed(), other.observed())
        };
        Some(Self {
            observed: observed?,
            sampling: one.sampling_variance + other.sampling_variance,
            squares: one.value().powi(2) + other.value().powi(2),
        })
    }

    /// The pooled variance in excess of sampling, relative to a cost's square.
    ///
    /// With a few batches, some of a hundred costs will seem steady by chance. So each is taken to have
    /// at least this much.
    pub fn overdispersion(all: &[Self]) -> f64 {
        // Weight by inverse sampling variance, or the costliest function would dominate.
        let sum = |of: fn(&Self) -> f64| all.iter().map(|one| of(one) / one.sampling).sum::<f64>();
        let excess = sum(|one| one.observed.variance - one.sampling);
        (excess / sum(|one| one.squares)).max(0.0)
    }

    /// For one of `family` simultaneous intervals.
    pub fn margin_among(self, family: usize, overdispersion: f64) -> f64 {
        let known = self.sampling + overdispersion * self.squares;
        margin(self.observed, known, family)
    }
}

fn margin(mut observed: Uncertainty, known: f64, family: usize) -> f64 {
    observed.variance = (observed.variance - known).max(0.0);
    let of_known = Uncertainty::known(known).margin_among(family);
    of_known.hypot(observed.margin_among(family))
}
