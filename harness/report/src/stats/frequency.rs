//! Learns the frequency at which a core usually runs.
//!
//! A host that is short of power throttles its cores for some milliseconds, at times to a tenth of
//! their speed. The width stays on its plateau meanwhile, so only the frequency shows it.

use std::collections::BTreeMap;

/// Windows are counted and pooled in steps of this ratio.
const STEP: f64 = 1.02;
/// Far enough below any frequency that counts, even if the usual one falls later in the run.
const LOWEST_SHARE_KEPT_APART: f64 = 0.8;

#[derive(Default)]
pub struct Frequencies {
    /// By step: how many windows there were, and the sum of their frequencies.
    steps: BTreeMap<i32, (u64, f64)>,
}

impl Frequencies {
    pub fn learn(&mut self, frequency: f64) {
        let (count, sum) = self.steps.entry(step_of(frequency)).or_default();
        *count += 1;
        *sum += frequency;
    }

    /// The median, to within a step. It is 0 before the first window.
    pub fn usual(&self) -> f64 {
        let all: u64 = self.steps.values().map(|(count, _)| count).sum();
        let mut so_far = 0;
        let middle = self.steps.values().find(|(count, _)| {
            so_far += count;
            2 * so_far >= all
        });
        middle.map_or(0.0, |&(count, sum)| (sum / count as f64).round())
    }

    /// Windows of one class may be pooled.
    pub fn class_of(&self, frequency: f64) -> i32 {
        step_of(frequency.max(LOWEST_SHARE_KEPT_APART * self.usual()))
    }
}

fn step_of(frequency: f64) -> i32 {
    frequency.log(STEP).floor() as i32
}
