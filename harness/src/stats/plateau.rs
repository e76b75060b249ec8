//! Learns the width that a core gives a thread which has it alone, and says which windows had that.
//!
//! Alone, a thread gets the same width every time, so those readings form a sharp plateau. Beside
//! a sibling it gets less. No figure of a packet takes part in any of this.

use std::collections::BTreeMap;

use crate::record::Pool;

/// The widest plateau that has been seen, Zen 4's, runs from 11.4 to 11.8 no-ops a cycle.
const QUIET_SHARE_OF_PLATEAU: f64 = 0.94;
/// Readings are counted in steps of this ratio, and a level is two neighbouring steps.
const STEP_OF_LEVELS: f64 = 1.005;
/// An interrupt can put a reading far above the plateau, but not so many at one level.
const FEWEST_READINGS: u64 = 8;
const SMALLEST_SHARE: f64 = 0.002;
/// Quiet windows are pooled in steps of this ratio, in case a higher plateau becomes known.
const STEP_OF_POOLS: f64 = 1.02;

pub fn is_quiet(width: f64, plateau: f64) -> bool {
    width >= QUIET_SHARE_OF_PLATEAU * plateau
}

#[derive(Default)]
pub struct Plateau {
    /// The highest level so far. It never falls.
    width: f64,
    /// By step: how many readings there were, and their sum.
    steps: BTreeMap<i32, (u64, f64)>,
    readings: u64,
}

impl Plateau {
    /// `known` is what earlier runs have seen, or 0.
    pub fn at_least(known: f64) -> Self {
        Self {
            width: known,
            ..Self::default()
        }
    }

    pub fn width(&self) -> f64 {
        (self.width * 1000.0).round() / 1000.0
    }

    pub fn learn(&mut self, width: f64) {
        let step = width.log(STEP_OF_LEVELS).floor() as i32;
        let (count, sum) = self.steps.entry(step).or_default();
        *count += 1;
        *sum += width;
        self.readings += 1;

        let fewest = FEWEST_READINGS.max((SMALLEST_SHARE * self.readings as f64) as u64);
        for lower in [step.saturating_sub(1), step] {
            let level = self.steps.range(lower..=lower.saturating_add(1));
            let (count, sum) = level.fold((0, 0.0), |all, (_, of)| (all.0 + of.0, all.1 + of.1));
            if count >= fewest {
                self.width = self.width.max(sum / count as f64);
            }
        }
    }

    /// Adds `pool` to one like it, or else to the list. Those that can never be quiet are all alike.
    pub fn sort_into(&self, pools: &mut Vec<Pool>, pool: Pool) {
        let kind = |pool: &Pool| {
            let step = pool.width.log(STEP_OF_POOLS).floor();
            (pool.pass, is_quiet(pool.width, self.width).then_some(step))
        };
        match pools.iter_mut().find(|known| kind(known) == kind(&pool)) {
            Some(known) => known.add(&pool),
            None => pools.push(pool),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_plateau_is_found_among_shared_readings_and_strays_above_it() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..50 {
            let truth = 4.0 + 8.0 * rng.f64();
            let quiet_share = 0.02 + 0.9 * rng.f64();
            let mut plateau = Plateau::default();
            for _ in 0..5000 {
                let share_of_truth = match rng.f64() {
                    ..0.005 => 1.1 + 2.0 * rng.f64(),
                    chance if chance < quiet_share => 0.995 + 0.01 * rng.f64(),
                    chance if chance < 0.6 => 0.58,
                    _ => 0.4 + 0.5 * rng.f64(),
                };
                plateau.learn(truth * share_of_truth);
            }
            let found = plateau.width();
            assert!((found / truth - 1.0).abs() < 0.01, "{found} for {truth}");
        }
    }
}
