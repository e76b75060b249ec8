//! A straight line through figures that were measured in the same rounds.

use super::Estimate;
use super::series::{Series, mean, sum_of_squares};

/// By least squares, fitted again in each batch. The margins say nothing of the goodness of fit.
#[derive(Debug, Clone, Copy)]
pub struct LinearFit {
    pub intercept: Estimate,
    pub slope: Estimate,
    pub max_residual: f64,
}

impl LinearFit {
    /// `None` without two different `xs`.
    pub fn through(xs: &[f64], ys: &[&Series]) -> Option<Self> {
        let centre = mean(xs);
        let slope_of = |ys: &[f64]| {
            let products = xs.iter().zip(ys).map(|(x, y)| (x - centre) * y);
            products.sum::<f64>() / sum_of_squares(xs, centre)
        };
        let slope = Series::combined(ys, slope_of)?.estimate();
        let intercept = Series::combined(ys, |ys| mean(ys) - centre * slope_of(ys))?.estimate();
        let residual = |(x, y): (&f64, &&Series)| intercept.value + slope.value * x - y.value;
        let residuals = xs.iter().zip(ys).map(residual);
        Some(Self {
            intercept,
            slope,
            max_residual: residuals.map(f64::abs).fold(0.0, f64::max),
        })
    }
}
