//! One combination of settings: what was found out about it, and each arm's rounds.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::model::{
    Arm, ArmName, Facts, Family, HookDifference, KeyValues, Method, Observed, Params, Unit, Unread,
};
use crate::{CallTree, Calls, Checked, Coverage, Outcome, Profile, Round};

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Clock {
    pub unit: Unit,
    /// What one `bpf_ktime_get_ns` takes. Never subtracted from a figure.
    pub read_cost: f64,
    pub resolution: f64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Case {
    /// As they were asked for. The analysis checks them against the traffic that was seen.
    pub params: Params,
    pub facts: Facts,

    /// The program's file, relative to the folder of the run. `None` if it lies outside that.
    pub program_path: Option<String>,
    pub written_for: Option<Family>,
    /// Whether the program's section is `xdp.frags`.
    pub has_frags: bool,
    /// Whether the program may read further into a packet than its first 256 bytes.
    pub reads_past_headers: Option<bool>,
    /// What the program does that a GRO skb can break. Its export then turns GRO off.
    pub broken_by_merging: Option<String>,
    /// What it does that makes its export pull more than a packet may need.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub excess_pull: Option<String>,
    /// The ways in which tc differs from generic XDP that this program can show.
    pub differences: Vec<HookDifference>,
    /// Whatever else qualifies the figures, as sentences.
    pub caveats: Vec<String>,
    pub coverage: Option<Coverage>,
    pub calls: Option<Calls>,
    pub baseline_calls: Option<Calls>,
    /// Only where there was advice to move the program, or its verdicts differed.
    pub checked: Option<Checked>,

    /// Only where the sender is another host.
    pub sender_clock: Option<Clock>,
    /// The MTU as the receiver's device reported it.
    pub device_mtu: Option<usize>,
    /// `None` where it wasn't tried, as under the instruction clock.
    pub smt_probe: Option<SmtProbing>,
    /// The number of rounds in each of several joined runs.
    pub runs: Vec<usize>,
    /// The number of rounds on each set-up. If it is empty, the intervals treat rounds as independent of set-ups.
    pub blocks: Vec<usize>,
    /// The times in seconds at which `--fail-above` was to test the figures, and perhaps stop the run.
    /// Empty where the run's length didn't depend on them.
    pub looks: Vec<f64>,
    /// Cases with the same number were measured in the same rounds.
    pub job: Option<usize>,
    /// With `cache=remote`: the core-to-core latency in ns, before and after each round.
    pub distances: Vec<[f64; 2]>,
    /// The stacks that its rounds' samples refer to.
    pub call_tree: CallTree,

    /// The arms that didn't run, and why. One that ran in some of the joined runs is among `arms`
    /// too, with empty rounds for the others.
    pub skipped: KeyValues<ArmName>,
    /// Likewise, those that were given up because the traffic didn't get through them.
    pub stalled: KeyValues<ArmName>,
    pub arms: Vec<ArmResult>,
}

/// Whether the SMT probe was read around a case's windows. docs/quiet.md explains it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SmtProbing {
    Read {
        /// The type of core, from CPUID.
        model: String,
        /// The no-ops a cycle that such a core issues while its sibling is idle, as far as the run knew.
        peak_ipc: f64,
        /// The lowest IPC that the readings under load showed to belong to that peak, or 0.
        ipc_cutoff: f64,
        /// The median frequency of the windows at the peak, in Hz. It is 0 if there were none, or
        /// the traffic was paced.
        #[serde(default)]
        usual_frequency: f64,
        /// Whether stolen windows include those that the hypervisor took.
        #[serde(default)]
        has_steal_clock: bool,
    },
    Unread(Unread),
}

impl Case {
    pub fn rounds(&self) -> usize {
        self.arms.first().map_or(0, |arm| arm.rounds.len())
    }

    /// Whether it has a profile that gives costs, and not only shares.
    pub fn has_profile(&self) -> bool {
        let mut profiles = self.arms.iter().flat_map(|arm| &arm.profile);
        !self.call_tree.is_empty() && profiles.any(|profile| profile.scale.is_some())
    }

    /// Whether it was skipped in every one of the joined runs.
    pub fn skipped(&self, arm: impl Into<Arm>) -> bool {
        let label = ArmName::of(arm);
        self.arm(&label).is_none() && self.skipped.has(label)
    }

    pub(crate) fn arm(&self, label: &ArmName) -> Option<&ArmResult> {
        self.arms.iter().find(|arm| arm.label == *label)
    }

    /// Those that ran, and those that were skipped or given up.
    pub fn arms_asked_for(&self) -> Vec<ArmName> {
        let absent = self.skipped.iter().chain(self.stalled.iter());
        let present = self.arms.iter().map(|arm| &arm.label);
        let all = present.chain(absent.map(|(label, _)| label));
        all.unique().cloned().collect()
    }

    /// Its facts, and with them the typed ones that a reader needs.
    pub fn description(&self) -> Facts {
        let mut facts = self.facts.clone();
        facts.set_if_some("written for", self.written_for);
        facts.set_if_some(
            "XDP loaded with",
            self.has_frags.then_some("BPF_F_XDP_HAS_FRAGS"),
        );
        facts
    }
}

/// What one arm of a case gave.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ArmResult {
    pub label: ArmName,
    pub method: Option<Method>,
    pub observed: Observed,
    pub profile: Option<Profile>,
    #[serde(default)]
    pub retries: Retries,
    /// One audit for each of the joined runs. What went wrong in one might not show in their sum.
    pub outcomes: Vec<Outcome>,
    /// Rounds at the same index in a case's arms were measured together.
    pub rounds: Vec<Round>,
}

impl ArmResult {
    pub fn new(label: ArmName) -> Self {
        Self {
            label,
            method: None,
            observed: Observed::default(),
            profile: None,
            retries: Retries::default(),
            outcomes: Vec::new(),
            rounds: Vec::new(),
        }
    }

    /// The sum over its runs.
    pub fn outcome(&self) -> Option<Outcome> {
        self.outcomes.iter().cloned().reduce(Outcome::plus)
    }

    /// That of the run in which `count` was the largest share of the frames.
    pub fn worst_outcome(&self, count: impl Fn(&Outcome) -> u64) -> Option<&Outcome> {
        let share = |of: &Outcome| of.share(count(of));
        let outcomes = self.outcomes.iter();
        outcomes.max_by(|a, b| share(a).total_cmp(&share(b)))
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
