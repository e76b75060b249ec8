//! What a result says about the machine and the method, so that a reader can repeat it.

use serde::{Deserialize, Serialize};

use super::KeyValues;

/// Descriptions. What the analysis computes with is a typed field of the case instead.
pub type Facts = KeyValues<Fact>;

/// Each displays as its key in a result and in a report.
#[derive(
    Debug,
    Clone,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
)]
#[serde(from = "String", into = "String")]
#[strum(serialize_all = "snake_case")]
pub enum Fact {
    Kernel,
    /// The subjects of the patches that `hookbench kernel` applied, joined by "; ".
    Patches,
    /// The number of CPUs, their model and their NUMA nodes.
    Cpu,
    Platform,
    InitOnAlloc,
    /// The kernel's debug options in capitals, or "none", or why they are unknown.
    #[strum(to_string = "debug options")]
    DebugOptions,
    #[strum(to_string = "command line")]
    CommandLine,
    Mitigations,

    // Of the working CPUs. They belong to the case where the machine's CPUs differ in them.
    Caches,
    Governor,
    /// Their type and isolation, where the machine has more than one.
    Core,

    /// The CPUs' numbers. They follow the machine's load, so runs that differ in them are still repeats.
    Pinning,
    #[strum(to_string = "peer pinning")]
    PeerPinning,
    /// Set where the two ends' CPUs are SMT siblings, or on two NUMA nodes.
    #[strum(to_string = "the two CPUs")]
    CpuPair,
    /// Set where `rtt` and `oneway` were measured on more CPUs than the other figures.
    #[strum(to_string = "CPUs for latency")]
    LatencyCpus,
    /// The scheduling policy of the UDP receiver, if it was given one.
    #[strum(to_string = "UDP receiver")]
    UdpReceiver,
    Driver,
    /// What shows that the program was written for egress.
    #[strum(to_string = "egress program")]
    EgressProgram,
    /// The running program, and what was taken from it.
    #[strum(to_string = "maps from")]
    MapsFrom,

    /// Any other fact, with its key. No code looks these up.
    #[strum(default)]
    Other(String),
}

impl Fact {
    /// The same fact about another device or host, as in "peer driver".
    pub fn of(&self, whose: &str) -> Self {
        format!("{whose} {self}").into()
    }
}

impl From<String> for Fact {
    fn from(key: String) -> Self {
        Self::from(&*key)
    }
}

impl From<Fact> for String {
    fn from(fact: Fact) -> Self {
        fact.to_string()
    }
}

/// [`Fact::Cpu`] without the NUMA nodes.
pub fn cpu_model(cpu: &str) -> &str {
    cpu.split_once(',').map_or(cpu, |(model, _)| model)
}
