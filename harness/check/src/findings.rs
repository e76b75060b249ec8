//! What `check` found. `--format json` prints it, and a guest sends it back.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::assumption::Assumption;
use crate::case::TestCase;
use crate::mismatch::{Aspect, FormMismatch};
use crate::scenario::Scenario;
use hookbench_rewrite::hex;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct CheckFindings {
    pub program: String,
    pub other_form: String,
    /// Of the original and of the other form.
    pub hooks: [String; 2],
    pub kernel: String,
    pub loader: String,
    pub assumed: Vec<Assumption>,
    /// The running program, and what was taken from it.
    pub maps_from: Option<String>,
    pub warnings: Vec<String>,
    /// Where the given packets, which seed the search, came from.
    pub source: String,
    pub given: u64,
    /// The size of the corpus: the given packets that were kept, and those that the search found.
    pub compared: u64,
    pub found: u64,
    /// How many packets the search ran.
    pub tried: u64,
    /// What the original did with the given packets.
    pub verdicts: BTreeMap<String, u64>,
    pub fates: BTreeMap<String, u64>,
    pub scenarios: Vec<ScenarioCounts>,
    /// The first of each kind in each scenario.
    pub differences: Vec<CaseDifference>,
    /// Whether the other form is an export, and whether `attach` turns GRO off for it.
    pub is_an_export: bool,
    pub turns_gro_off: bool,
    /// The test cases and the maps in which the original differed from its control.
    pub nondeterministic_cases: u64,
    pub nondeterministic_maps: BTreeSet<String>,
    pub maps_compared: Vec<String>,
    /// Each with the reason.
    pub maps_not_compared: BTreeMap<String, String>,
    /// Whether the original may write XDP metadata, which isn't compared.
    pub has_metadata: bool,
    /// Why either form can't be traced in full. The search may then have missed what tells them apart.
    pub trace_error: Option<String>,
    /// The original's basic blocks: all, those reached, and those reached by the given packets.
    pub blocks: usize,
    pub blocks_reached: usize,
    pub blocks_given: usize,
    /// The numbers of the source lines that never ran, by file.
    pub unreached: BTreeMap<String, Vec<u32>>,
}

/// Counts of the test cases in one scenario.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ScenarioCounts {
    pub scenario: Scenario,
    pub sent: u64,
    /// Those whose skb was seen to have the scenario's layout at tc.
    pub verified: u64,
    pub differing: u64,
    /// Those that differed once, but not again from fresh maps.
    pub unreproduced: u64,
    /// Why the scenario was skipped.
    pub not_tried: Option<String>,
}

/// A test case in which the two forms differ.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CaseDifference {
    pub scenario: Scenario,
    #[serde(flatten)]
    pub mismatch: FormMismatch,
    /// It can't occur if any one of these holds.
    pub explained_by: Vec<Assumption>,
    /// True unless the user has assumed one of those.
    pub is_failure: bool,
    /// Where the two execution traces split.
    pub divergence: Option<String>,
    /// How many packets must be sent before this one.
    pub earlier_packets: usize,
    /// `None` until it is reported, or if no one packet makes the maps differ.
    pub packet: Option<Reproducer>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Reproducer {
    pub name: String,
    /// The first frame, in hex.
    pub bytes: String,
    pub frames: usize,
    pub linear_bytes: Option<usize>,
}

impl Reproducer {
    pub(crate) fn new(name: String, case: &TestCase) -> Self {
        Self {
            name,
            bytes: hex(&case.frames[0]),
            frames: case.frames.len(),
            linear_bytes: case.linear_bytes,
        }
    }
}

impl CaseDifference {
    pub(crate) fn new(scenario: Scenario, mismatch: FormMismatch) -> Self {
        Self {
            scenario,
            mismatch,
            explained_by: scenario.ruled_out_by().into(),
            is_failure: true,
            divergence: None,
            earlier_packets: 0,
            packet: None,
        }
    }

    pub(crate) fn is_in_maps(&self) -> bool {
        self.mismatch.aspect == Aspect::Maps
    }
}

/// From best to worst.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Conclusion {
    Agree,
    /// With the reason.
    CouldNotTell(String),
    Disagree,
}

impl CheckFindings {
    pub(crate) fn failures(&self) -> impl Iterator<Item = &CaseDifference> {
        self.differences.iter().filter(|found| found.is_failure)
    }

    pub(crate) fn total(&self, count: fn(&ScenarioCounts) -> u64) -> u64 {
        self.scenarios.iter().map(count).sum()
    }

    pub fn conclusion(&self) -> Conclusion {
        if self.failures().next().is_some() {
            return Conclusion::Disagree;
        }
        Conclusion::CouldNotTell(if self.trace_error.is_some() {
            "the program can't be traced in full, so the search may have missed a difference".into()
        } else if 2 * self.blocks_reached < self.blocks {
            "most of the program never ran. Give it work with --set, --map, --map-file or --pcap"
                .into()
        } else if let count @ 1.. = self.total(|counts| counts.unreproduced) {
            format!("{count} packets differed, but not again from fresh maps")
        } else if let count @ 1.. = self.nondeterministic_cases {
            format!("two copies of the original differ on {count} packets, which can't be compared")
        } else {
            return Conclusion::Agree;
        })
    }
}
