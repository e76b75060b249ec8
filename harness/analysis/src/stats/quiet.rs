//! Selects the quiet windows of a round. Only the SMT probe decides that, and never a figure.

use std::borrow::Cow;

use crate::thresholds::{MIN_SHARE_OF_PEAK_IPC, MIN_SHARE_OF_USUAL_FREQUENCY};
use hookbench_record::model::PassKind;
use hookbench_record::{IpcBin, Round};

/// What the SMT probe must have read around a quiet window.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct QuietThreshold {
    pub(super) min_ipc: f64,
    pub usual_frequency: f64,
}

impl QuietThreshold {
    /// `ipc_cutoff` may have been learnt under a lower peak, which is then overruled.
    pub fn new(peak_ipc: f64, ipc_cutoff: f64, usual_frequency: f64) -> Self {
        Self {
            min_ipc: ipc_cutoff.max(MIN_SHARE_OF_PEAK_IPC * peak_ipc),
            usual_frequency,
        }
    }

    /// A latency pass leaves its CPUs idle between packets, so a low frequency is normal there.
    pub fn is_met_by(self, bin: &IpcBin) -> bool {
        let is_throttled = bin.pass != PassKind::Latency
            && bin.frequency < MIN_SHARE_OF_USUAL_FREQUENCY * self.usual_frequency;
        bin.ipc >= self.min_ipc && !is_throttled
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum BinFilter {
    /// For rounds that have no bins.
    WholeRounds,
    /// `None` selects every bin.
    Bins {
        latency: Option<QuietThreshold>,
        others: Option<QuietThreshold>,
    },
}

impl BinFilter {
    pub fn selects(self, bin: &IpcBin) -> bool {
        let cutoff = match self {
            Self::WholeRounds => None,
            Self::Bins { latency, .. } if bin.pass == PassKind::Latency => latency,
            Self::Bins { others, .. } => others,
        };
        cutoff.is_none_or(|cutoff| cutoff.is_met_by(bin))
    }

    pub(super) fn apply(self, rounds: &[Round]) -> Cow<'_, [Round]> {
        let selected = |round: &Round| round.of_bins(|bin| self.selects(bin));
        match self {
            Self::WholeRounds => rounds.into(),
            Self::Bins { .. } => rounds.iter().map(selected).collect(),
        }
    }
}
