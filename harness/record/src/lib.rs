//! The result file: every round as it was counted, and nothing derived from it.
//!
//! docs/results.md describes the format. A file that a release has saved must open in every
//! later one, so a change here is either an optional new field or a new [`FORMAT`].

mod checked;
mod combine;
pub mod file;
mod histogram;
mod join;
pub mod model;
mod outcome;
pub mod packets;
mod profile;
mod remark;
mod round;
mod validate;
mod warning;

pub use checked::Checked;
pub use histogram::Histogram;
pub use join::Run;
pub use outcome::{Calls, Census, Coverage, Outcome};
pub use profile::{CallTree, Code, Frame, Profile, Sampled, Site, TreeBuilder};
pub use remark::Remark;
pub use round::{Counts, Delivery, Events, Pool, Round, Sample};
pub use warning::{Condition, Warning, Warnings};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::model::{Arm, Facts, Kind, Label, Method, Question, Unit, Unread, Windows};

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
    /// Those that its figures are to come from.
    #[serde(default, skip_serializing_if = "Windows::is_default")]
    pub windows: Windows,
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
    /// The arms that didn't run, and why. One that ran in others of joined runs is among `arms` too,
    /// with empty rounds where it didn't.
    pub skipped: Facts,
    /// The arms that were given up because the traffic didn't get through them, and why. The same holds.
    #[serde(default, skip_serializing_if = "Facts::is_empty")]
    pub stalled: Facts,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub coverage: Option<Coverage>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub calls: Option<Calls>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub baselines_calls: Option<Calls>,
    /// Only where there was advice to move the program, or its verdicts differed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checked: Option<Checked>,
    /// The MTU as the receiver's device reported it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub device_mtu: Option<usize>,
    /// How many of the rounds each separate run gave, where several are joined.
    pub runs: Vec<usize>,
    /// How many of the rounds each set-up gave. Empty where that wasn't recorded.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub blocks: Vec<usize>,
    /// The times at which `--fail-above` was to look at the figures and perhaps stop the run, in
    /// seconds. Empty where its length didn't depend on them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub looks: Vec<f64>,
    /// Cases with the same number were measured in the same rounds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<usize>,
    /// With `cache=remote`: the two CPUs' distance in ns, before and after each round.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub distances: Vec<[f64; 2]>,
    /// `None` under the instruction clock, and in a result from before there was a gauge.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gauge: Option<Gauging>,
    /// The stacks that its rounds' samples refer to.
    #[serde(default, skip_serializing_if = "CallTree::is_empty")]
    pub call_tree: CallTree,
    pub arms: Vec<ArmResult>,
}

/// Whether the gauge was read around a case's windows.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Gauging {
    Read {
        /// The kind of core, as CPUID tells it.
        model: String,
        /// The width that such a core gives a thread which has it alone, as far as the run knew.
        plateau: f64,
        /// Where the readings at work showed that plateau to end, or 0.
        edge: f64,
        /// The median of the windows on the plateau, in cycles a second. It is 0 if there were
        /// none, or the traffic was paced.
        #[serde(default)]
        usual_frequency: f64,
    },
    Unread(Unread),
}

impl Case {
    pub fn rounds(&self) -> usize {
        self.arms.first().map_or(0, |arm| arm.rounds.len())
    }

    pub fn has_profile(&self) -> bool {
        !self.call_tree.is_empty()
    }

    /// In all of its runs.
    pub fn skipped(&self, arm: impl Into<Arm>) -> bool {
        let label = Label::of(arm);
        self.why_skipped(&label).is_some() && self.arm(&label).is_none()
    }

    fn arm(&self, label: &Label) -> Option<&ArmResult> {
        self.arms.iter().find(|arm| arm.label == *label)
    }

    /// Why an arm didn't run, in any of the case's runs.
    pub fn why_skipped(&self, arm: &Label) -> Option<&str> {
        self.skipped.text(&arm.to_string())
    }

    /// Why the traffic didn't get through an arm, in any of the case's runs.
    pub fn stall_of(&self, arm: &Label) -> Option<&str> {
        self.stalled.text(&arm.to_string())
    }

    /// Those that ran, and those that were skipped or given up.
    pub fn arms_asked_for(&self) -> Vec<Label> {
        let absent = self.skipped.iter().chain(self.stalled.iter());
        let absent = absent.map(|(name, _)| Label::from(name.to_string()));
        let present = self.arms.iter().map(|arm| arm.label.clone());
        present.chain(absent).unique().collect()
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
    /// Of joined runs, each one's own. What went wrong in one might not show in their sum.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub outcome_by_run: Vec<Outcome>,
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
            outcome_by_run: Vec::new(),
            rounds: Vec::new(),
        }
    }

    /// One for each run that has one.
    pub fn outcomes(&self) -> std::slice::Iter<'_, Outcome> {
        match &self.outcome_by_run[..] {
            [] => self.outcome.as_slice().iter(),
            by_run => by_run.iter(),
        }
    }

    /// That of the run in which `count` was the largest share of the frames.
    pub fn worst_outcome(&self, count: impl Fn(&Outcome) -> u64) -> Option<&Outcome> {
        let share = |of: &Outcome| of.share(count(of));
        self.outcomes().max_by(|a, b| share(a).total_cmp(&share(b)))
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
        *self = Self {
            discarded_windows: self
                .discarded_windows
                .saturating_add(other.discarded_windows),
            restarts: self.restarts.saturating_add(other.restarts),
        };
    }
}
