//! A value with its confidence interval, and the three things that a difference can show.

use statrs::distribution::{ContinuousCDF, StudentsT};

use crate::thresholds::{ALPHA, EQUIVALENCE_MARGIN};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Estimate {
    pub value: f64,
    /// Half the interval's width. `None` for an exact count, and where there are too few rounds.
    pub margin: Option<f64>,
}

impl Estimate {
    pub fn exact(value: f64) -> Self {
        let margin = None;
        Self { value, margin }
    }

    /// The largest absolute value in its interval.
    pub fn bound(self) -> Option<f64> {
        Some(self.value.abs() + self.margin?)
    }

    pub fn times(self, factor: f64) -> Self {
        Self {
            value: self.value * factor,
            margin: self.margin.map(|margin| margin * factor.abs()),
        }
    }
}

/// The variance of an estimate, with its degrees of freedom.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Uncertainty {
    pub variance: f64,
    pub freedom: f64,
}

impl Uncertainty {
    /// Of a variance that is known, and not estimated.
    pub fn known(variance: f64) -> Self {
        // With this many, Student's t is the normal distribution to three digits.
        let freedom = 10_000.0;
        Self { variance, freedom }
    }

    /// For one of `family` simultaneous intervals, with the Bonferroni correction.
    pub fn margin_among(self, family: usize) -> f64 {
        self.margin_at(ALPHA / family.max(1) as f64)
    }

    /// Of a two-sided interval at the significance level `alpha`.
    pub fn margin_at(self, alpha: f64) -> f64 {
        match StudentsT::new(0.0, 1.0, self.freedom) {
            Ok(t) if self.variance > 0.0 => t.inverse_cdf(1.0 - alpha / 2.0) * self.variance.sqrt(),
            _ => 0.0,
        }
    }

    /// Of the difference between two independent figures, by the Welch-Satterthwaite equation.
    pub fn welch(one: Option<Self>, other: Option<Self>) -> Option<Self> {
        let variance = one?.variance + other?.variance;
        let term = |of: Self| of.variance.powi(2) / of.freedom;
        let freedom = match term(one?) + term(other?) {
            terms if terms > 0.0 => variance * variance / terms,
            _ => 1.0,
        };
        Some(Self { variance, freedom })
    }
}

/// Whether two figures come from the same rounds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Pairing {
    Paired,
    Unpaired,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Significance {
    /// The interval excludes zero.
    Differs,
    /// It includes zero, and lies within the equivalence margin.
    Equivalent,
    /// It includes zero and reaches further, or there is none.
    Inconclusive,
}

/// One figure minus another.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Difference {
    pub estimate: Estimate,
    /// The figure that was subtracted.
    pub base: f64,
}

impl Difference {
    pub fn significance(self) -> Significance {
        let size = self.estimate.value.abs();
        let limit = EQUIVALENCE_MARGIN * self.base.abs();
        match self.estimate.margin {
            Some(margin) if size > margin => Significance::Differs,
            Some(margin) if size + margin <= limit => Significance::Equivalent,
            _ => Significance::Inconclusive,
        }
    }

    pub fn differs(self) -> bool {
        self.significance() == Significance::Differs
    }

    pub fn is_equivalent(self) -> bool {
        self.significance() == Significance::Equivalent
    }

    /// As a percentage of the base, if that is above zero.
    pub fn in_percent(self) -> Option<Estimate> {
        (self.base > 0.0).then(|| self.estimate.times(100.0 / self.base))
    }
}
