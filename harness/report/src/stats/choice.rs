//! Takes the chosen windows out of rounds. The choice rests on the gauge, and never on a figure.

use std::borrow::Cow;

use hookbench_record::model::PassKind;
use hookbench_record::{IpcBin, Round};

/// This allows for one step of a turbo clock, such as 100 MHz in 2.4 GHz.
const LOWEST_SHARE_OF_USUAL_FREQUENCY: f64 = 0.95;

/// What the gauge must have shown around a quiet window.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Bar {
    pub least_width: f64,
    pub usual_frequency: f64,
}

impl Bar {
    /// A latency pass leaves its CPUs idle between packets, so a low frequency is normal there.
    pub fn is_cleared_by(self, pool: &IpcBin) -> bool {
        let is_throttled = pool.pass != PassKind::Latency
            && pool.frequency < LOWEST_SHARE_OF_USUAL_FREQUENCY * self.usual_frequency;
        pool.ipc >= self.least_width && !is_throttled
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Choice {
    /// For rounds that have no pools.
    WholeRounds,
    /// `None` takes every window.
    Pools {
        of_latency: Option<Bar>,
        of_others: Option<Bar>,
    },
}

impl Choice {
    pub fn takes(self, pool: &IpcBin) -> bool {
        let bar = match self {
            Self::WholeRounds => None,
            Self::Pools { of_latency, .. } if pool.pass == PassKind::Latency => of_latency,
            Self::Pools { of_others, .. } => of_others,
        };
        bar.is_none_or(|bar| bar.is_cleared_by(pool))
    }

    pub(super) fn apply(self, rounds: &[Round]) -> Cow<'_, [Round]> {
        let chosen = |round: &Round| round.of_bins(|pool| self.takes(pool));
        match self {
            Self::WholeRounds => rounds.into(),
            Self::Pools { .. } => rounds.iter().map(chosen).collect(),
        }
    }
}
