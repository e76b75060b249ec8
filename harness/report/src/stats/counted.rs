//! A figure that rests on a count of samples, and its interval.
//!
//! What chance gives a count is known, and needs no batches to estimate it. So only the variance
//! that the batches show beyond that pays for their few degrees of freedom. The two margins add in
//! squares (Banerjee, "On confidence interval for two-means problem", 1961).

use super::{Estimate, Series, Uncertainty};

#[derive(Debug, Clone)]
pub struct Counted {
    pub(super) series: Series,
    /// That of the count alone.
    variance: f64,
}

impl Counted {
    pub(super) fn new(series: Series, variance: f64) -> Self {
        Self { series, variance }
    }

    pub fn value(&self) -> f64 {
        self.series.value
    }

    pub fn estimate(&self) -> Estimate {
        let observed = self.observed();
        Estimate {
            value: self.value(),
            margin: observed.map(|observed| margin(observed, self.variance, 1)),
        }
    }

    /// Counts in neighbouring rounds are independent. Among a hundred figures, a correlation that
    /// is estimated from a dozen rounds would widen some margins tenfold by chance.
    fn observed(&self) -> Option<Uncertainty> {
        if self.variance > 0.0 {
            self.series.spread_of_batches()
        } else {
            self.series.uncertainty()
        }
    }

    /// Both must be from the same batches.
    pub fn minus(&self, other: &Self) -> Option<Self> {
        self.with(other, |both| both[0] - both[1])
    }

    /// Both must be from the same batches.
    pub fn plus(&self, other: &Self) -> Option<Self> {
        self.with(other, |both| both[0] + both[1])
    }

    fn with(&self, other: &Self, of: fn(&[f64]) -> f64) -> Option<Self> {
        Some(Self {
            series: Series::combined(&[&self.series, &other.series], of)?,
            variance: self.variance + other.variance,
        })
    }
}

/// How uncertain the difference between two such figures is.
#[derive(Debug, Clone, Copy)]
pub struct Scatter {
    observed: Uncertainty,
    of_counts: f64,
    /// The sum of the two figures' squares.
    squares: f64,
}

impl Scatter {
    /// `None` where there are too few batches.
    pub fn between([one, other]: &[Counted; 2], share_their_batches: bool) -> Option<Self> {
        let observed = if share_their_batches {
            one.minus(other)?.observed()?
        } else {
            Uncertainty::unpaired(one.observed()?, other.observed()?)
        };
        Some(Self {
            observed,
            of_counts: one.variance + other.variance,
            squares: one.value().powi(2) + other.value().powi(2),
        })
    }

    /// The variance that these show beyond their counts', for each unit of a figure's square.
    ///
    /// With a few batches, some of a hundred figures will seem steady by chance. This is known from
    /// all of them together, and each is taken to have at least as much.
    pub fn usual_luck(all: &[Self]) -> f64 {
        // Each counts in units of its own chance, or the dearest would decide for all.
        let sum = |of: fn(&Self) -> f64| all.iter().map(|one| of(one) / one.of_counts).sum::<f64>();
        let beyond = sum(|one| one.observed.variance - one.of_counts);
        let squares = sum(|one| one.squares);
        (beyond / squares).max(0.0)
    }

    /// Wide enough that all of `figures` such intervals hold together.
    pub fn margin_among(self, figures: usize, luck: f64) -> f64 {
        margin(self.observed, self.of_counts + luck * self.squares, figures)
    }
}

fn margin(observed: Uncertainty, known: f64, figures: usize) -> f64 {
    let beyond = Uncertainty {
        variance: (observed.variance - known).max(0.0),
        ..observed
    };
    let known = Uncertainty::known(known);
    known
        .margin_among(figures)
        .hypot(beyond.margin_among(figures))
}
