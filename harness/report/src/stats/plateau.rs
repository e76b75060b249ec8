//! Learns the width that a core gives a thread which has it alone, and says which windows had that.
//!
//! Alone, a thread gets the same width every time, so those readings form a sharp plateau. Beside
//! a sibling it gets less. No figure of a packet takes part in any of this.

use std::collections::{BTreeMap, VecDeque};

use statrs::statistics::{Data, Median};

use super::Bar;
use super::frequency::Frequencies;
use hookbench_record::IpcBin;

/// The widest plateau that has been seen, Zen 4's, runs from 11.4 to 11.8 no-ops a cycle.
const LOWEST_SHARE_OF_PLATEAU: f64 = 0.94;
/// Others are much narrower, and a sibling that is stalled on memory leaves a width just below them.
/// So a plateau ends this many median absolute deviations below its median,
const DEVIATIONS_TO_EDGE: f64 = 6.0;
/// or this share below it, if that is further.
const LEAST_SHARE_TO_EDGE: f64 = 0.015;
/// Readings are counted, and windows pooled, in steps of this ratio. A level is two neighbouring steps.
const STEP: f64 = 1.005;
/// An interrupt can put a reading far above the plateau, but not so many at one level.
const FEWEST_READINGS: u64 = 8;
const SMALLEST_SHARE: f64 = 0.002;
/// About a minute's worth.
const MOST_READINGS_KEPT: usize = 20_000;

/// The least width of a quiet window. An edge that was learnt below a lower plateau has no say.
pub fn quiet_width(plateau: f64, edge: f64) -> f64 {
    edge.max(LOWEST_SHARE_OF_PLATEAU * plateau)
}

#[derive(Default)]
pub struct Plateau {
    /// The highest level so far. It never falls.
    width: f64,
    /// By step: how many readings there were, and their sum.
    steps: BTreeMap<i32, (u64, f64)>,
    readings: u64,
    /// The latest from around windows that might be on the plateau.
    at_work: VecDeque<f64>,
    /// Of the windows that might be on the plateau.
    frequencies: Frequencies,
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
        to_thousandths(self.width)
    }

    /// Where the plateau ends, or 0 while too few readings are near it.
    pub fn edge(&self) -> f64 {
        let near = self.at_work.iter().filter(|&&width| self.is_near(width));
        let near = Data::new(Vec::from_iter(near.copied()));
        if (near.len() as u64) < FEWEST_READINGS {
            return 0.0;
        }
        let median = near.median();
        let deviations = Vec::from_iter(near.iter().map(|width| (width - median).abs()));
        let reach = DEVIATIONS_TO_EDGE * Data::new(deviations).median();
        to_thousandths(median - reach.max(LEAST_SHARE_TO_EDGE * median))
    }

    pub fn bar(&self) -> Bar {
        Bar {
            least_width: quiet_width(self.width(), self.edge()),
            usual_frequency: self.frequencies.usual(),
        }
    }

    pub fn learn_frequency(&mut self, window: &IpcBin) {
        if self.is_near(window.ipc) {
            self.frequencies.learn(window.frequency);
        }
    }

    fn is_near(&self, width: f64) -> bool {
        width >= quiet_width(self.width, 0.0)
    }

    /// From a reading that interrupted the traffic. Only those show the edge: on some cores they lie
    /// 2% below the readings of an idle CPU.
    pub fn learn_at_work(&mut self, width: f64) {
        self.learn(width);
        if self.is_near(width) {
            self.at_work.push_front(width);
            self.at_work.truncate(MOST_READINGS_KEPT);
        }
    }

    pub fn learn(&mut self, width: f64) {
        let step = step_of(width);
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
    pub fn sort_into(&self, pools: &mut Vec<IpcBin>, pool: IpcBin) {
        let kind = |pool: &IpcBin| {
            let steps = || (step_of(pool.ipc), self.frequencies.class_of(pool.frequency));
            (pool.pass, self.is_near(pool.ipc).then(steps))
        };
        match pools.iter_mut().find(|known| kind(known) == kind(&pool)) {
            Some(known) => known.add(&pool),
            None => pools.push(pool),
        }
    }
}

fn step_of(width: f64) -> i32 {
    width.log(STEP).floor() as i32
}

fn to_thousandths(width: f64) -> f64 {
    (width * 1000.0).round() / 1000.0
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    /// The least quiet width after readings of which a third are from `alone`, and the others from
    /// anywhere below that. An idle CPU gave `idle`.
    fn learnt_from(alone: Range<f64>, idle: f64) -> f64 {
        let mut rng = fastrand::Rng::with_seed(2);
        let mut plateau = Plateau::default();
        for _ in 0..1000 {
            plateau.learn(idle);
            plateau.learn_at_work(alone.start + (alone.end - alone.start) * rng.f64());
            for _ in 0..2 {
                plateau.learn_at_work(alone.start * (0.4 + 0.6 * rng.f64()));
            }
        }
        plateau.bar().least_width
    }

    /// The ranges are those of Zen 4, Emerald Rapids and Skylake.
    #[test]
    fn the_edge_follows_the_width_of_each_plateau() {
        assert!((11.0..11.4).contains(&learnt_from(11.4..11.8, 11.8)));
        assert!((5.4..5.49).contains(&learnt_from(5.49..5.54, 5.54)));
        assert!((3.78..3.87).contains(&learnt_from(3.87..3.91, 4.0)));
    }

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
