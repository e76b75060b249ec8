//! The passes in which windows are measured, and the choice among those windows.

use serde::{Deserialize, Serialize};

use super::named_values;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PassKind {
    /// With the marker attached, for the per-packet times.
    Marked,
    /// Without it, for the rate and the whole cost.
    Unmarked,
    /// Without it, and with the receiver on a CPU of its own, for the application's latency. If the
    /// receiver always has its own CPU, or none is spare, the unmarked pass measures latency instead.
    Latency,
    /// As the unmarked pass, which it follows, with the profiler running. It gives only samples.
    Profiled,
    /// Outside the rounds, to count what becomes of the packets.
    Audit,
    /// Outside the rounds, with a copy of the program that counts the runs of its basic blocks.
    Coverage,
    /// Outside the rounds, with one that counts its lookups and other calls.
    Calls,
}

impl PassKind {
    /// Whether its figures are time over packets, so that time which was taken from us would be in them.
    pub fn measures_cost(self) -> bool {
        matches!(self, Self::Unmarked | Self::Profiled)
    }

    /// Such a copy has maps of its own, and is attached once.
    pub fn runs_a_copy(self) -> bool {
        matches!(self, Self::Coverage | Self::Calls)
    }
}

/// The cost per packet by which a profile's shares are multiplied.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scale {
    /// The whole cost, in the windows beside the sampled ones.
    WholeCost,
    /// The time that the samples found the CPUs busy, where no whole cost is measured.
    BusyTime,
}

named_values! {
    #[derive(Default)]
    pub enum Windows {
        /// Those in which no one else ran on the core
        #[default]
        Quiet,
        /// All of them, which is what a tenant of this machine would feel
        All,
    }
}

/// Why the SMT probe wasn't read. It displays as the end of a sentence.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
pub enum Unread {
    #[strum(to_string = "it needs an x86-64 CPU")]
    Architecture,
    #[strum(to_string = "the CPU is emulated")]
    Emulated,
    #[strum(to_string = "the packets' CPUs aren't known")]
    UnknownCpus,
    #[strum(to_string = "the CPUs are of different kinds")]
    UnlikeCpus,
    #[strum(to_string = "real-time priority was refused (CAP_SYS_NICE)")]
    NoPriority,
    #[strum(to_string = "the scheduler couldn't be traced")]
    NoTracing,
    #[strum(to_string = "the pace needs long windows")]
    SlowPace,
    #[strum(to_string = "every frame must count")]
    ExactFrames,
    #[strum(to_string = "--fail-above judges every window")]
    Gated,
}
