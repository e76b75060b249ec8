//! The difference between separate runs, whose rounds have nothing to do with one another.
//!
//! A machine drifts from run to run, and more rounds within a run don't average that away.
//! So the run is the unit here, in Welch's interval. With fewer than three runs their spread
//! is unknown, and the drift between stretches of one run stands in for it, undivided.

use super::interval::{self, Estimate, mean, t_975, variance};

const STRETCHES: usize = 5;
/// A histogram's buckets move a figure by up to 0.4%, so no smaller change is claimed.
const RESOLUTION: f64 = 0.005;

/// A figure's value in each round, and how many of the rounds each run gave.
#[derive(Clone, Copy)]
pub struct Runs<'a> {
    pub rounds: &'a [Option<f64>],
    pub lengths: &'a [usize],
}

impl Runs<'_> {
    pub const ENOUGH: usize = 3;

    fn split(&self) -> Vec<&[Option<f64>]> {
        let mut rest = self.rounds;
        let runs: Vec<_> = self
            .lengths
            .iter()
            .filter_map(|&length| rest.split_off(..length))
            .collect();
        if runs.is_empty() {
            vec![self.rounds]
        } else {
            runs
        }
    }

    /// The variance of the figure, and its degrees of freedom.
    fn uncertainty(&self) -> Option<(f64, f64)> {
        let runs = self.split();
        let of_runs = typical_values(runs.iter().copied());
        let count = of_runs.len() as f64;
        if of_runs.len() >= Self::ENOUGH {
            return Some((variance(&of_runs) / count, count - 1.0));
        }
        let stretches = runs
            .iter()
            .flat_map(|run| run.chunks(run.len().div_ceil(STRETCHES).max(1)));
        let of_stretches = typical_values(stretches);
        if of_stretches.len() < 2 {
            return None;
        }
        Some((
            variance(&of_stretches) / count,
            of_stretches.len() as f64 - 1.0,
        ))
    }

    pub fn estimate(&self) -> Option<Estimate> {
        let margin = self
            .uncertainty()
            .and_then(|(variance, freedom)| Some(t_975(freedom)? * variance.sqrt()));
        Some(Estimate {
            margin,
            ..interval::estimate(self.rounds)?
        })
    }
}

fn typical_values<'a>(parts: impl Iterator<Item = &'a [Option<f64>]>) -> Vec<f64> {
    parts
        .filter_map(interval::estimate)
        .map(|estimate| estimate.value)
        .collect()
}

/// `after` minus `before`.
pub fn difference(after: Runs, before: Runs) -> Option<Estimate> {
    let values = [
        interval::estimate(after.rounds)?.value,
        interval::estimate(before.rounds)?.value,
    ];
    let margin =
        after
            .uncertainty()
            .zip(before.uncertainty())
            .map(|((a, a_freedom), (b, b_freedom))| {
                let freedom = (a + b).powi(2) / (a * a / a_freedom + b * b / b_freedom);
                t_975(freedom)
                    .map_or(0.0, |t| t * (a + b).sqrt())
                    .max(RESOLUTION * mean(&values).abs())
            });
    Some(Estimate {
        value: values[0] - values[1],
        margin,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stats::interval::tests::noise;

    /// Runs of 50 rounds on a machine whose speed wanders slowly.
    fn runs(rng: &mut fastrand::Rng, count: usize, level: f64) -> Vec<Option<f64>> {
        let levels: Vec<f64> = (0..count * 3)
            .map(|_| level + 4.0 * (rng.f64() - 0.5))
            .collect();
        (0..count * 50)
            .map(|round| Some(levels[round * 3 / 50] + noise(rng) / 4.0))
            .collect()
    }

    #[test]
    fn drift_is_seldom_taken_for_a_change_and_a_change_is_found() {
        let mut rng = fastrand::Rng::with_seed(7);
        for lengths in [&[50][..], &[50; 5]] {
            let mut found = |level| {
                let trial = |_: &_| {
                    let a = runs(&mut rng, lengths.len(), level);
                    let b = runs(&mut rng, lengths.len(), 100.0);
                    difference(
                        Runs {
                            rounds: &a,
                            lengths,
                        },
                        Runs {
                            rounds: &b,
                            lengths,
                        },
                    )
                    .unwrap()
                    .is_significant()
                };
                (0..400).filter(trial).count()
            };
            let false_alarms = found(100.0);
            let finds = found(108.0);
            assert!(false_alarms <= 32 && finds >= 390, "{false_alarms} {finds}");
        }
    }

    #[test]
    fn the_order_of_rounds_pairs_nothing() {
        let ramp: Vec<_> = (0..50)
            .map(|round| Some(100.0 + f64::from(round)))
            .collect();
        let shifted: Vec<_> = ramp
            .iter()
            .map(|value| value.map(|value| value + 2.0))
            .collect();
        assert!(interval::paired(&shifted, &ramp).unwrap().is_significant());
        let unpaired = difference(
            Runs {
                rounds: &shifted,
                lengths: &[],
            },
            Runs {
                rounds: &ramp,
                lengths: &[],
            },
        );
        assert!(!unpaired.unwrap().is_significant());
    }

    #[test]
    fn exact_counts_differ_only_beyond_the_resolution() {
        let change = |to: f64| {
            difference(
                Runs {
                    rounds: &[Some(to); 10],
                    lengths: &[],
                },
                Runs {
                    rounds: &[Some(1000.0); 10],
                    lengths: &[],
                },
            )
        };
        assert!(!change(1001.0).unwrap().is_significant());
        assert!(change(1010.0).unwrap().is_significant());
    }
}
