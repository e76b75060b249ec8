//! A value with its uncertainty, and the three things that a difference can show.

use statrs::distribution::{ContinuousCDF, StudentsT};

/// One interval in twenty misses, or one family of intervals that are read together.
pub const MISS_RATE: f64 = 0.05;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Estimate {
    pub value: f64,
    /// Half the interval's width. `None` for an exact count, and where there are too few rounds.
    pub margin: Option<f64>,
}

impl Estimate {
    /// How far from zero its interval reaches.
    pub fn reach(self) -> Option<f64> {
        Some(self.value.abs() + self.margin?)
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Uncertainty {
    pub variance: f64,
    pub freedom: f64,
}

impl Uncertainty {
    /// Of a variance that is known, and not estimated.
    pub fn known(variance: f64) -> Self {
        /// With this many, Student's t is the normal distribution to three digits.
        const AS_GOOD_AS_INFINITE: f64 = 10_000.0;
        Self {
            variance,
            freedom: AS_GOOD_AS_INFINITE,
        }
    }

    pub fn margin(self) -> f64 {
        self.margin_among(1)
    }

    /// Wide enough that all of `figures` such intervals hold together, by Bonferroni's bound.
    pub fn margin_among(self, figures: usize) -> f64 {
        self.margin_at(MISS_RATE / figures.max(1) as f64)
    }

    /// Of a two-sided interval that misses with probability `level`.
    pub fn margin_at(self, level: f64) -> f64 {
        let each_tail = level / 2.0;
        match StudentsT::new(0.0, 1.0, self.freedom) {
            Ok(t) if self.variance > 0.0 => t.inverse_cdf(1.0 - each_tail) * self.variance.sqrt(),
            _ => 0.0,
        }
    }

    /// Of the difference between two independent figures, with Welch and Satterthwaite's freedom.
    pub fn unpaired(one: Self, other: Self) -> Self {
        let variance = one.variance + other.variance;
        let denominator =
            one.variance.powi(2) / one.freedom + other.variance.powi(2) / other.freedom;
        let freedom = if denominator > 0.0 {
            variance * variance / denominator
        } else {
            1.0
        };
        Self { variance, freedom }
    }
}

/// Whether two figures come from the same rounds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Pairing {
    Paired,
    Unpaired,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Answer {
    /// The interval excludes zero.
    Differs,
    /// It includes zero, and all of it lies near zero.
    Same,
    /// It includes zero and reaches further, or there is none.
    CannotTell,
}

/// One figure minus another.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Difference {
    pub estimate: Estimate,
    /// The figure that was taken off.
    pub base: f64,
}

impl Difference {
    /// Two figures are the same if the whole interval lies within this share of the base.
    pub const NARROW: f64 = 0.05;

    pub fn answer(self) -> Answer {
        match self.estimate.margin {
            Some(margin) if self.estimate.value.abs() > margin => Answer::Differs,
            Some(margin)
                if self.estimate.value.abs() + margin <= Self::NARROW * self.base.abs() =>
            {
                Answer::Same
            }
            _ => Answer::CannotTell,
        }
    }

    pub fn differs(self) -> bool {
        self.answer() == Answer::Differs
    }

    /// As a percentage of the base, if that is above zero.
    pub fn in_percent(self) -> Option<Estimate> {
        let scale = |value: f64| 100.0 * value / self.base;
        let Estimate { value, margin } = self.estimate;
        (self.base > 0.0).then(|| Estimate {
            value: scale(value),
            margin: margin.map(scale),
        })
    }
}
