//! The result file: every round as it was counted, and nothing derived from it.
//!
//! docs/results.md describes the format. A file that a release has saved must open in every
//! later one, so a change here is either an optional new field or a new [`FORMAT`].

mod combine;
pub mod file;
mod histogram;

pub use histogram::Histogram;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::arm::Method;

pub const FORMAT: u32 = 1;

pub type Facts = BTreeMap<String, String>;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    pub tool: String,
    pub command: String,
    pub kind: Kind,
    /// False if a signal or an error ended the run early.
    pub complete: bool,
    pub clock: Clock,
    pub environment: Facts,
    pub warnings: Vec<String>,
    pub cases: Vec<Case>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    #[default]
    Run,
    Tx,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Unit {
    #[default]
    Ns,
    Instructions,
}

impl Unit {
    pub fn name(self) -> &'static str {
        if self == Self::Ns { "ns" } else { "instructions" }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Clock {
    pub unit: Unit,
    /// What one `bpf_ktime_get_ns` takes. Never subtracted from a figure.
    pub read_cost: f64,
    pub resolution: f64,
}

/// One combination of settings.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Case {
    pub params: Facts,
    pub facts: Facts,
    /// Whether the program was seen to do more work when shown more than the headers.
    pub reads_past_headers: Option<bool>,
    pub caveats: Vec<String>,
    /// Where the sender is another host.
    pub sender_clock: Option<Clock>,
    /// The arms that didn't run, and why.
    pub skipped: Facts,
    /// How many of the rounds each separate run gave, where several are joined.
    pub runs: Vec<usize>,
    pub arms: Vec<Arm>,
}

impl Case {
    pub fn rounds(&self) -> usize {
        self.arms.first().map_or(0, |arm| arm.rounds.len())
    }

    pub fn param(&self, name: &str) -> &str {
        self.params.get(name).map_or("", String::as_str)
    }
}

/// A hook of `run`, or a mode of `tx`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Arm {
    pub label: String,
    pub method: Option<Method>,
    /// What was read back from the kernel or seen on the wire.
    pub observed: Facts,
    pub profile: Option<Profile>,
    /// Rounds at the same position in a case's arms were measured together.
    pub rounds: Vec<Round>,
}

impl Arm {
    /// The label without the mark of a null control.
    pub fn name(&self) -> &str {
        self.label.split('#').next().unwrap_or_default()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Side {
    Receiver,
    Sender,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Receiver, Self::Sender];

    pub fn name(self) -> &'static str {
        if self == Self::Receiver { "receiver" } else { "sender" }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Round {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub receiver: Option<Sample>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sender: Option<Sample>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delivery: Option<Delivery>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rtt: Option<Histogram>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub oneway: Option<Histogram>,
}

impl Round {
    pub fn sample(&self, side: Side) -> Option<&Sample> {
        if side == Side::Receiver { self.receiver.as_ref() } else { self.sender.as_ref() }
    }

    /// Joins what different passes or hosts saw of one round.
    pub fn or(self, other: Self) -> Self {
        Self {
            receiver: self.receiver.or(other.receiver),
            sender: self.sender.or(other.sender),
            delivery: self.delivery.or(other.delivery),
            rtt: self.rtt.or(other.rtt),
            oneway: self.oneway.or(other.oneway),
        }
    }
}

/// One side's packets during one window with the marker attached.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub counts: Counts,
    pub entry: Histogram,
    pub total: Histogram,
    pub length: Histogram,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub per_cpu: BTreeMap<u32, Sample>,
}

impl Sample {
    pub fn add(&mut self, other: &Self) {
        self.counts.add(&other.counts);
        self.entry.add(&other.entry);
        self.total.add(&other.total);
        self.length.add(&other.length);
    }
}

macro_rules! counts {
    ($($(#[$doc:meta])* $field:ident),*) => {
        #[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
        pub struct Counts { $($(#[$doc])* pub $field: u64),* }

        impl Counts {
            pub fn add(&mut self, other: &Self) {
                $(self.$field = self.$field.saturating_add(other.$field);)*
            }
        }
    };
}

counts! {
    seen,
    /// Seen by the marker or by the program, but not by both.
    lost,
    copied,
    cloned,
    nonlinear,
    short_headroom,
    /// The program could read only a part of these directly.
    partly_visible,
    vlan_tagged,
    /// More than `seen` where GRO or TSO merged packets.
    wire_packets,
    /// The bytes in front of the frames, summed.
    headroom,
    pass,
    drop,
    tx,
    redirect,
    aborted
}

impl Counts {
    /// `part` as a fraction of the skbs seen.
    pub fn share(&self, part: u64) -> f64 {
        part as f64 / self.seen.max(1) as f64
    }

    pub fn verdicts(&self) -> [(&'static str, u64); 5] {
        let Self { pass, drop, tx, redirect, aborted, .. } = *self;
        [("pass", pass), ("drop", drop), ("tx", tx), ("redirect", redirect), ("aborted", aborted)]
    }
}

/// What arrived during one window with no marker attached.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Delivery {
    pub elapsed: u64,
    pub packets: u64,
    pub bytes: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub submitted: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub completed: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nonlinear: Option<u64>,
    /// What came out of the link that the program redirects to, over a span of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub far_end: Option<Box<Delivery>>,
}

impl Delivery {
    pub fn per_second(&self, count: u64) -> f64 {
        count as f64 * 1e9 / self.elapsed as f64
    }
}

/// Sampled stacks of our own traffic.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub event: String,
    /// The functions to report on, and whether the kernel has a symbol for each.
    pub functions: Vec<(String, bool)>,
    /// Samples by stack, outermost function first, joined by `;`.
    pub stacks: BTreeMap<String, u64>,
}

impl Profile {
    /// The stack of a sample that was taken in user space.
    pub const USER: &str = "[user]";

    pub fn samples(&self) -> u64 {
        self.stacks.values().fold(0, |all, &count| all.saturating_add(count))
    }

    /// The percentage of samples in `function` or its callees. `None` if there is none, as
    /// happens when it was inlined: that must never read as 0%.
    pub fn share(&self, function: &str) -> Option<f64> {
        let under = self.stacks.iter().filter(|(stack, _)| stack.split(';').any(|f| f == function));
        let samples: f64 = under.map(|(_, &count)| count as f64).sum();
        (samples > 0.0).then(|| 100.0 * samples / self.samples() as f64)
    }
}
