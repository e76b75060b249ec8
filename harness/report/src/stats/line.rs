//! A straight line through figures that were measured in the same rounds.

use super::estimate::Estimate;
use super::series::Series;

/// By least squares, fitted again in each batch. The margins say nothing of how well a line fits.
#[derive(Debug, Clone, Copy)]
pub struct Line {
    pub at_zero: Estimate,
    pub slope: Estimate,
    /// How far the furthest point lies from it.
    pub worst_miss: f64,
}

impl Line {
    /// `None` without two different `xs`.
    pub fn through(xs: &[f64], ys: &[&Series]) -> Option<Self> {
        let mean = |values: &[f64]| values.iter().sum::<f64>() / values.len() as f64;
        let middle = mean(xs);
        let spread: f64 = xs.iter().map(|x| (x - middle).powi(2)).sum();
        let slope_of = |ys: &[f64]| {
            let products = xs.iter().zip(ys).map(|(x, y)| (x - middle) * y);
            products.sum::<f64>() / spread
        };
        let slope = Series::combined(ys, slope_of)?.estimate();
        let at_zero = Series::combined(ys, |ys| mean(ys) - middle * slope_of(ys))?.estimate();
        let miss = |(x, y): (&f64, &&Series)| (at_zero.value + slope.value * x - y.value).abs();
        Some(Self {
            at_zero,
            slope,
            worst_miss: xs.iter().zip(ys).map(miss).fold(0.0, f64::max),
        })
    }
}
