//! The significance level of each interval in a run that tests its figures at interim looks.
//!
//! Such a run has several chances to stop on a false positive. Pocock's group-sequential test gives
//! every look the same, stricter level, so that the overall error rate is the one that was wanted
//! (Pocock, 1977). Its intervals are the repeated confidence intervals of Jennison and Turnbull,
//! "Group Sequential Methods with Applications to Clinical Trials", chapters 2, 9 and 19.

use statrs::distribution::{Continuous, ContinuousCDF, Normal};

/// The two-sided level of each look, such that the family-wise error rate is `overall`.
/// `looks` are their times in any unit, ascending. Without any, it is `overall` itself.
pub fn pocock_level(looks: &[f64], overall: f64) -> f64 {
    const BISECTIONS: usize = 16;
    if looks.len() < 2 {
        return overall;
    }
    // The Bonferroni correction is too strict, and no correction too lax.
    let (mut strict, mut lax) = (overall / looks.len() as f64, overall);
    for _ in 0..BISECTIONS {
        let level = strict.midpoint(lax);
        if family_wise_error(looks, level) > overall {
            lax = level;
        } else {
            strict = level;
        }
    }
    strict
}

/// By the recursive integration of Armitage, McPherson and Rowe (1969). The sum of the
/// observations is a Brownian motion, and a look misses where that is beyond its boundary.
fn family_wise_error(looks: &[f64], level: f64) -> f64 {
    const GRID: u32 = 60;
    let normal = Normal::standard();
    let critical = -normal.inverse_cdf(level / 2.0);
    // Where the sum may be if no look has missed yet, and with what probability.
    let mut inside = vec![(0.0, 1.0)];
    let (mut missed, mut previous) = (0.0, 0.0);
    for &time in looks {
        let (boundary, deviation) = (critical * time.sqrt(), (time - previous).sqrt());
        // The distribution is symmetric, so each boundary is crossed as often.
        let beyond =
            |&(sum, chance): &(f64, f64)| 2.0 * chance * normal.sf((boundary - sum) / deviation);
        missed += inside.iter().map(beyond).sum::<f64>();
        let step = 2.0 * boundary / f64::from(GRID);
        let point = |index: u32| {
            let to = step * (f64::from(index) + 0.5) - boundary;
            let from = |&(sum, chance): &(f64, f64)| chance * normal.pdf((to - sum) / deviation);
            (to, inside.iter().map(from).sum::<f64>() * step / deviation)
        };
        inside = (0..GRID).map(point).collect();
        previous = time;
    }
    missed
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From table 2.1 of Jennison and Turnbull, whose looks are equally spaced.
    #[test]
    fn the_critical_values_are_the_textbooks() {
        for (looks, overall, expected) in [
            (1, 0.05, 1.960),
            (2, 0.05, 2.178),
            (5, 0.05, 2.413),
            (10, 0.05, 2.555),
            (5, 0.01, 2.986),
            (5, 0.10, 2.122),
        ] {
            let times = Vec::from_iter((1..=looks).map(f64::from));
            let critical = -Normal::standard().inverse_cdf(pocock_level(&times, overall) / 2.0);
            assert!((critical - expected).abs() < 0.003, "{looks}: {critical}");
        }
    }

    #[test]
    fn unequally_spaced_looks_miss_as_often_as_was_asked() {
        const TRIALS: usize = 40_000;
        let looks = [5.0, 12.0, 27.0, 60.0];
        let normal = Normal::standard();
        let critical = -normal.inverse_cdf(pocock_level(&looks, 0.05) / 2.0);
        let mut rng = fastrand::Rng::with_seed(1);
        let mut misses = || {
            let (mut sum, mut previous) = (0.0, 0.0);
            looks.iter().any(|&time: &f64| {
                sum += normal.inverse_cdf(rng.f64()) * (time - previous).sqrt();
                previous = time;
                sum.abs() > critical * time.sqrt()
            })
        };
        let share = (0..TRIALS).filter(|_| misses()).count() as f64 / TRIALS as f64;
        assert!((share - 0.05).abs() < 0.004, "{share}");
    }
}
