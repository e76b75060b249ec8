//! Estimates and 95% intervals over rounds. The round is the unit, never the packet.
//!
//! A shared machine spoils some rounds outright, so the estimate is the 20% trimmed mean.
//! Its interval is Tukey and McLaughlin's, and that of a paired difference is Yuen's; both are
//! in Wilcox, "Introduction to Robust Estimation and Hypothesis Testing".

use statrs::distribution::{ContinuousCDF, StudentsT};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Estimate {
    pub value: f64,
    /// Half the interval's width. `None` where there are too few rounds to tell.
    pub margin: Option<f64>,
}

impl Estimate {
    /// Whether the interval excludes zero.
    pub fn is_significant(&self) -> bool {
        self.margin.is_some_and(|margin| self.value.abs() > margin)
    }
}

/// From the rounds that have a value.
pub fn estimate(rounds: &[Option<f64>]) -> Option<Estimate> {
    let values: Vec<f64> = rounds.iter().copied().flatten().collect();
    let (value, winsorized) = trim(&values)?;
    Some(Estimate {
        value,
        margin: margin(&winsorized),
    })
}

/// `a` minus `b`, where values at the same position were measured together.
pub fn paired(a: &[Option<f64>], b: &[Option<f64>]) -> Option<Estimate> {
    let both = a.iter().zip(b).filter_map(|(a, b)| a.zip(*b));
    let (a, b): (Vec<f64>, Vec<f64>) = both.unzip();
    let (mean_a, a) = trim(&a)?;
    let (mean_b, b) = trim(&b)?;
    let differences: Vec<f64> = a.iter().zip(&b).map(|(a, b)| a - b).collect();
    Some(Estimate {
        value: mean_a - mean_b,
        margin: margin(&differences),
    })
}

/// How many of `count` values are trimmed from each end: 20%.
fn trimmed(count: usize) -> usize {
    count / 5
}

/// The trimmed mean, and the values in their order with the trimmed ones pulled in.
fn trim(values: &[f64]) -> Option<(f64, Vec<f64>)> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let cut = trimmed(values.len());
    let kept = &sorted[cut..values.len() - cut];
    let &low = kept.first()?;
    let &high = kept.last()?;
    Some((
        mean(kept),
        values.iter().map(|value| value.clamp(low, high)).collect(),
    ))
}

fn margin(winsorized: &[f64]) -> Option<f64> {
    let n = winsorized.len() as f64;
    let kept = n - 2.0 * trimmed(winsorized.len()) as f64;
    let t = t_975(kept - 1.0)?;
    Some(t * (variance(winsorized) * (n - 1.0) / (kept * (kept - 1.0))).sqrt())
}

pub(super) fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

pub(super) fn variance(values: &[f64]) -> f64 {
    let mean = mean(values);
    values
        .iter()
        .map(|value| (value - mean).powi(2))
        .sum::<f64>()
        / (values.len() as f64 - 1.0)
}

pub(super) fn t_975(freedom: f64) -> Option<f64> {
    StudentsT::new(0.0, 1.0, freedom)
        .ok()
        .map(|t| t.inverse_cdf(0.975))
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// Roughly normal, with one round in twenty spoiled.
    pub fn noise(rng: &mut fastrand::Rng) -> f64 {
        let normal = (0..12).map(|_| rng.f64()).sum::<f64>() - 6.0;
        normal * if rng.u8(..20) == 0 { 20.0 } else { 1.0 }
    }

    #[test]
    fn intervals_cover_the_truth_at_least_95_times_in_100() {
        let mut rng = fastrand::Rng::with_seed(4);
        for rounds in [10, 40] {
            let mut single = 0;
            let mut pair = 0;
            for _ in 0..2000 {
                let drift: Vec<f64> = (0..rounds).map(|_| 5.0 * noise(&mut rng)).collect();
                let [a, b] = [(); 2].map(|()| {
                    drift
                        .iter()
                        .map(|d| Some(d + noise(&mut rng)))
                        .collect::<Vec<_>>()
                });
                single += u32::from(estimate(&a).unwrap().is_significant());
                pair += u32::from(paired(&a, &b).unwrap().is_significant());
            }
            // Yuen's interval errs on the wide side when the pairs are this closely tied.
            assert!(
                (50..140).contains(&single) && (10..140).contains(&pair),
                "{single} {pair}"
            );
        }
    }

    #[test]
    fn pairing_sees_through_drift() {
        let mut rng = fastrand::Rng::with_seed(5);
        let b: Vec<_> = (0..40)
            .map(|round| Some(f64::from(round) * 10.0 + noise(&mut rng)))
            .collect();
        let a: Vec<_> = b
            .iter()
            .map(|b| b.map(|b| b + 3.0 + noise(&mut rng) / 2.0))
            .collect();
        let difference = paired(&a, &b).unwrap();
        assert!(difference.is_significant() && (difference.value - 3.0).abs() < 1.0);
        let apart = estimate(&a).unwrap().value - estimate(&b).unwrap().value;
        assert!((difference.value - apart).abs() < 1e-9);
    }

    #[test]
    fn matches_a_worked_example() {
        // Trimmed to 2, 3, 4; winsorized variance 1; t(2) = 4.3027.
        let found = estimate(&[
            Some(100.0),
            Some(2.0),
            None,
            Some(3.0),
            Some(4.0),
            Some(1.0),
        ])
        .unwrap();
        assert_eq!(found.value, 3.0);
        assert!((found.margin.unwrap() - 4.3027 * (4.0f64 / 6.0).sqrt()).abs() < 1e-3);
    }

    #[test]
    fn one_round_has_no_interval_and_none_has_no_value() {
        assert_eq!(
            estimate(&[Some(7.0)]),
            Some(Estimate {
                value: 7.0,
                margin: None
            })
        );
        assert_eq!(estimate(&[None]), None);
    }
}
