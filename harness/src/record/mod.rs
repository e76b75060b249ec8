//! The result file: every round as it was counted, and nothing derived from it.
//!
//! docs/results.md describes the format. A file that a release has saved must open in every
//! later one, so a change here is either an optional new field or a new [`FORMAT`].

mod combine;
pub mod file;
mod histogram;
mod outcome;
mod warning;

pub use histogram::Histogram;
pub use outcome::{Coverage, Outcome};
pub use warning::{Condition, Warning, Warnings};

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::{
    Arm, Caveat, Facts, Kind, Label, Method, Metric, Question, Side, Unit, Verdict,
};

pub const FORMAT: u32 = 1;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    pub tool: String,
    pub command: String,
    pub kind: Kind,
    /// `None` in a result that didn't save it. Read it through [`Self::question`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub question: Option<Question>,
    /// False if a signal or an error ended the run early.
    pub complete: bool,
    pub clock: Clock,
    pub environment: Facts,
    #[serde(flatten)]
    pub warnings: Warnings,
    pub cases: Vec<Case>,
}

impl Record {
    /// An empty one, made by this release.
    pub fn new(command: String) -> Self {
        let tool = format!("hookbench {}", env!("CARGO_PKG_VERSION"));
        Self {
            format: FORMAT,
            tool,
            command,
            ..Self::default()
        }
    }

    /// As it was saved, or else as the cases and their arms imply.
    pub fn question(&self) -> Question {
        self.question.unwrap_or_else(|| {
            let arms: Vec<Label> = self.cases.iter().flat_map(Case::arms_asked_for).collect();
            let cases: Vec<Facts> = self.cases.iter().map(|case| case.params.clone()).collect();
            Question::asked_by(self.kind, &arms, &cases)
        })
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
    /// Whether the program may look further into a packet than the tc arms pull.
    pub reads_past_headers: Option<bool>,
    /// What the program does that a merged skb can break. Its export then turns GRO off.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub broken_by_merging: Option<String>,
    /// The program's file, from the folder of the run. One that lies outside that isn't recorded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub program_path: Option<String>,
    pub caveats: Vec<Remark>,
    /// Where the sender is another host.
    pub sender_clock: Option<Clock>,
    /// The arms that didn't run, and why.
    pub skipped: Facts,
    /// The arms that were given up because the traffic didn't get through them, and why.
    #[serde(default, skip_serializing_if = "Facts::is_empty")]
    pub stalled: Facts,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub coverage: Option<Coverage>,
    /// How many of the rounds each separate run gave, where several are joined.
    pub runs: Vec<usize>,
    /// How many of the rounds each set-up gave. Empty where that wasn't recorded.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub blocks: Vec<usize>,
    /// Cases with the same number were measured in the same rounds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<usize>,
    /// With `cache=remote`: the two CPUs' distance in ns, before and after each round.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub distances: Vec<[f64; 2]>,
    pub arms: Vec<ArmResult>,
}

impl Case {
    pub fn rounds(&self) -> usize {
        self.arms.first().map_or(0, |arm| arm.rounds.len())
    }

    pub fn skipped(&self, arm: impl Into<Arm>) -> bool {
        self.skipped.text(&Label::of(arm).to_string()).is_some()
    }

    /// Those that ran, and those that were skipped or given up.
    pub fn arms_asked_for(&self) -> Vec<Label> {
        let absent = self.skipped.iter().chain(self.stalled.iter());
        let absent = absent.map(|(name, _)| Label::from(name.to_string()));
        let present = self.arms.iter().map(|arm| arm.label.clone());
        present.chain(absent).collect()
    }
}

/// A caveat: text in the file, and typed where the traffic can show that it doesn't apply.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct Remark {
    pub text: String,
    pub caveat: Option<Caveat>,
}

impl From<String> for Remark {
    fn from(text: String) -> Self {
        let caveat = text.parse().ok();
        Self { text, caveat }
    }
}

impl From<Remark> for String {
    fn from(remark: Remark) -> Self {
        remark.text
    }
}

/// What one arm of a case gave.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ArmResult {
    pub label: Label,
    pub method: Option<Method>,
    /// What was read back from the kernel or seen on the wire.
    pub observed: Facts,
    pub profile: Option<Profile>,
    #[serde(default, skip_serializing_if = "Retries::is_none")]
    pub retries: Retries,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outcome: Option<Outcome>,
    /// Rounds at the same position in a case's arms were measured together.
    pub rounds: Vec<Round>,
}

impl ArmResult {
    pub fn new(label: Label) -> Self {
        Self {
            label,
            method: None,
            observed: Facts::default(),
            profile: None,
            retries: Retries::default(),
            outcome: None,
            rounds: Vec::new(),
        }
    }
}

/// What it took to get an arm's rounds. A stall is no part of any figure, so it is counted here.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Retries {
    /// Windows that were thrown away, because nothing or too little arrived in them.
    pub discarded_windows: u64,
    /// Times that the traffic was started again, because it stayed stalled.
    pub restarts: u64,
}

impl Retries {
    pub fn is_none(&self) -> bool {
        *self == Self::default()
    }

    pub fn add(&mut self, other: Self) {
        self.discarded_windows = self
            .discarded_windows
            .saturating_add(other.discarded_windows);
        self.restarts = self.restarts.saturating_add(other.restarts);
    }
}

/// What one arm gave in one round, or a part of that.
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
        match side {
            Side::Receiver => self.receiver.as_ref(),
            Side::Sender => self.sender.as_ref(),
        }
    }

    /// `None` also for a metric that is no distribution.
    pub fn histogram(&self, side: Side, metric: Metric) -> Option<&Histogram> {
        match metric {
            Metric::Entry => Some(&self.sample(side)?.entry),
            Metric::Total => Some(&self.sample(side)?.total),
            Metric::TotalOf(verdict) => self.sample(side)?.total_of(verdict),
            Metric::Own => self.sample(side)?.own.as_ref(),
            Metric::Length => Some(&self.sample(side)?.length),
            Metric::Rtt => self.rtt.as_ref(),
            Metric::Oneway => self.oneway.as_ref(),
            _ => None,
        }
    }

    /// What reached the receiver: as delivered or, with the marker attached, as timed.
    pub fn packets(&self) -> u64 {
        match (&self.delivery, &self.receiver) {
            (Some(delivery), _) => delivery.packets,
            (None, Some(sample)) => sample.counts.seen,
            (None, None) => 0,
        }
    }

    /// Takes the parts that it lacks from what another pass or host saw of the same round.
    pub fn fill_from(&mut self, other: Self) {
        let own = std::mem::take(self);
        *self = Self {
            receiver: own.receiver.or(other.receiver),
            sender: own.sender.or(other.sender),
            delivery: own.delivery.or(other.delivery),
            rtt: own.rtt.or(other.rtt),
            oneway: own.oneway.or(other.oneway),
        };
    }
}

/// One side's packets during one window with the marker attached.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub counts: Counts,
    pub entry: Histogram,
    pub total: Histogram,
    /// `total` less `entry`, packet by packet. Only where two versions of a program are compared.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub own: Option<Histogram>,
    pub length: Histogram,
    /// `total` again, by verdict. Empty where there was only one.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub totals: BTreeMap<Verdict, Histogram>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub per_cpu: BTreeMap<u32, Sample>,
}

impl Sample {
    pub fn total_of(&self, verdict: Verdict) -> Option<&Histogram> {
        let is_the_only_one = self
            .counts
            .verdicts()
            .contains(&(verdict, self.counts.seen));
        if is_the_only_one {
            Some(&self.total)
        } else {
            self.totals.get(&verdict)
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.counts.add(&other.counts);
        self.entry.add(&other.entry);
        self.total.add(&other.total);
        self.length.add(&other.length);
        if let Some(own) = &other.own {
            self.own.get_or_insert_default().add(own);
        }
        for (&verdict, total) in &other.totals {
            self.totals.entry(verdict).or_default().add(total);
        }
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
    /// Whether or not they matched the filter. 0 where that wasn't recorded.
    #[serde(default, skip_serializing_if = "is_zero")]
    arrived,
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

fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl Counts {
    /// `part` as a fraction of the skbs seen.
    pub fn share(&self, part: u64) -> f64 {
        part as f64 / self.seen.max(1) as f64
    }

    /// More than 1 where GRO or TSO merged packets.
    pub fn packets_per_skb(&self) -> f64 {
        self.share(self.wire_packets)
    }

    pub fn verdicts(&self) -> [(Verdict, u64); 5] {
        [
            (Verdict::Pass, self.pass),
            (Verdict::Drop, self.drop),
            (Verdict::Tx, self.tx),
            (Verdict::Redirect, self.redirect),
            (Verdict::Aborted, self.aborted),
        ]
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
    /// The time for which the working CPUs weren't idle, summed over them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub busy: Option<u64>,
    /// What came out of the link that the program redirects to, over a span of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub far_end: Option<Box<Delivery>>,
    /// The same for what came back to the sender's end, under one-way traffic.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub returned: Option<Box<Delivery>>,
}

impl Delivery {
    pub fn per_second(&self, count: u64) -> f64 {
        count as f64 * 1e9 / self.elapsed as f64
    }

    /// Counts frames that arrived late as part of this delivery.
    pub fn add_arrivals(&mut self, late: &Self) {
        self.packets += late.packets;
        self.bytes += late.bytes;
        if let (Some(own), Some(more)) = (&mut self.nonlinear, late.nonlinear) {
            *own += more;
        }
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
        self.stacks
            .values()
            .fold(0, |all, &count| all.saturating_add(count))
    }

    /// The percentage of samples in `function` or its callees. `None` if there is none, as
    /// happens when it was inlined: that must never read as 0%.
    pub fn share(&self, function: &str) -> Option<f64> {
        let under = self
            .stacks
            .iter()
            .filter(|(stack, _)| stack.split(';').any(|f| f == function));
        let samples: f64 = under.map(|(_, &count)| count as f64).sum();
        (samples > 0.0).then(|| 100.0 * samples / self.samples() as f64)
    }
}
