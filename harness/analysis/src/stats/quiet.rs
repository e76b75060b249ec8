//! Selects the windows of a round. Only the SMT probe and the clocks of stolen time decide that, and
//! never a figure.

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
        bin.ipc >= self.min_ipc && !is_throttled && !bin.is_stolen
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum BinFilter {
    /// For rounds that have no bins.
    WholeRounds,
    /// Each threshold, where there is one, selects only quiet bins.
    Bins {
        latency: Option<QuietThreshold>,
        others: Option<QuietThreshold>,
        /// Whether the sender's skbs are from all windows, whatever `others` selects.
        has_all_of_sender: bool,
        stolen: StolenWindows,
    },
}

/// What rates, whole costs and profiles do with the stolen windows.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum StolenWindows {
    LeftOut,
    /// Too few others remain, and no process took much of a CPU.
    Kept,
    /// Too few others remain, and the CPUs' busy time is in part another process's. The rates are still
    /// those that were reached.
    KeptWithoutWholeCost,
}

impl BinFilter {
    pub fn selects(self, bin: &IpcBin) -> bool {
        let Self::Bins {
            latency,
            others,
            stolen,
            ..
        } = self
        else {
            return true;
        };
        let cutoff = if bin.pass == PassKind::Latency {
            latency
        } else {
            others
        };
        let is_left_out =
            stolen == StolenWindows::LeftOut && bin.is_stolen && bin.pass.measures_cost();
        !is_left_out && cutoff.is_none_or(|cutoff| cutoff.is_met_by(bin))
    }

    /// The same without regard to the SMT probe.
    pub fn over_all_windows(mut self) -> Self {
        if let Self::Bins {
            latency, others, ..
        } = &mut self
        {
            (*latency, *others) = (None, None);
        }
        self
    }

    pub(super) fn apply(self, rounds: &[Round]) -> Cow<'_, [Round]> {
        let Self::Bins {
            has_all_of_sender,
            stolen,
            ..
        } = self
        else {
            return rounds.into();
        };
        let selected = |round: &Round| {
            let mut selected = round.of_bins(|bin| self.selects(bin));
            if has_all_of_sender {
                selected.sender.clone_from(&round.sender);
            }
            if stolen == StolenWindows::KeptWithoutWholeCost
                && let Some(delivery) = &mut selected.delivery
            {
                delivery.busy = None;
            }
            selected
        };
        rounds.iter().map(selected).collect()
    }
}
