//! What `check` found. It is what `--format json` prints, and what a guest sends back.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::circumstances::explaining;
use super::outcome::{Aspect, Mismatch};
use crate::assumption::Assumption;
use crate::handover::Handover;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Findings {
    pub program: String,
    pub other_form: String,
    /// The original's, and the other form's.
    pub hooks: [String; 2],
    pub kernel: String,
    pub loader: String,
    pub assumed: Vec<Assumption>,
    /// About the set-up options.
    pub warnings: Vec<String>,
    /// Where the given packets came from.
    pub source: String,
    pub given: u64,
    /// The given packets that were kept, and those that were found.
    pub compared: u64,
    pub found: u64,
    /// By the search, on both forms.
    pub tried: u64,
    pub ran_out_of_time: bool,
    /// The original's, on the given packets.
    pub verdicts: BTreeMap<String, u64>,
    pub fates: BTreeMap<String, u64>,
    pub handovers: Vec<Tally>,
    /// The first of each kind, in each way of handing over.
    pub differences: Vec<Difference>,
    /// The first of those that is a failure.
    pub first: Option<Difference>,
    /// Whether the other form is one that `export` writes, and whether `attach` turns GRO off for it.
    pub is_an_export: bool,
    pub turns_gro_off: bool,
    /// Trials in which the original differed from its own control.
    pub unsteady: u64,
    pub unsteady_maps: Vec<String>,
    pub maps_compared: Vec<String>,
    /// Each with the reason.
    pub maps_not_compared: BTreeMap<String, String>,
    /// Whether the original may put metadata ahead of a packet, which isn't compared.
    pub has_metadata: bool,
    #[serde(flatten)]
    pub coverage: Coverage,
}

/// Of the original.
#[derive(Debug, Serialize, Deserialize)]
pub struct Coverage {
    /// Basic blocks reached and in all, or why they couldn't be counted.
    pub blocks: Result<[usize; 2], String>,
    /// By the given packets alone.
    pub blocks_given: usize,
    /// The numbers of the lines of which nothing ran, by file.
    pub unreached: BTreeMap<String, Vec<u32>>,
}

impl Default for Coverage {
    fn default() -> Self {
        Self {
            blocks: Ok([0, 0]),
            blocks_given: 0,
            unreached: BTreeMap::new(),
        }
    }
}

/// Of the trials in one way of handing over.
#[derive(Debug, Serialize, Deserialize)]
pub struct Tally {
    pub handover: Handover,
    pub sent: u64,
    /// Those whose skb was seen to be of that kind when it reached tc.
    pub as_asked: u64,
    pub differing: u64,
    /// They differed, and didn't again from fresh maps.
    pub unrepeated: u64,
    pub not_tried: Option<String>,
}

impl Tally {
    pub(super) fn new(handover: Handover) -> Self {
        Self {
            handover,
            sent: 0,
            as_asked: 0,
            differing: 0,
            unrepeated: 0,
            not_tried: None,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Difference {
    pub handover: Handover,
    /// It can't occur where any one of these holds.
    pub explained_by: Vec<Assumption>,
    /// Whether the user vouches for none of those.
    pub is_failure: bool,
    pub packet: String,
    /// In hex. Of several frames, the first.
    pub input: String,
    pub frames: usize,
    pub linear_bytes: Option<usize>,
    /// How many packets must come before it.
    pub earlier_packets: usize,
    pub is_in_maps: bool,
    pub differs_in: String,
    pub original: String,
    pub other: String,
    pub parting: Option<String>,
}

impl Difference {
    /// One that isn't put down to any packet.
    pub(super) fn at_the_end(handover: Handover, mismatch: Mismatch) -> Self {
        Self {
            handover,
            explained_by: explaining(handover),
            is_failure: true,
            packet: "none in particular; the maps differ at the end".into(),
            input: String::new(),
            frames: 0,
            linear_bytes: None,
            earlier_packets: 0,
            is_in_maps: mismatch.aspect == Aspect::Maps,
            differs_in: mismatch.differs_in,
            original: mismatch.original,
            other: mismatch.other,
            parting: None,
        }
    }
}

/// The later is the graver.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Answer {
    Agree,
    /// With the reason.
    CouldNotTell(String),
    Disagree,
}

impl Findings {
    pub fn answer(&self) -> Answer {
        let unrepeated: u64 = self.handovers.iter().map(|tally| tally.unrepeated).sum();
        Answer::CouldNotTell(match self.coverage.blocks {
            _ if self.first.is_some() => return Answer::Disagree,
            Err(_) => "the program can't be traced, so there is no knowing how much of it ran".into(),
            Ok([reached, all]) if 2 * reached < all => {
                "most of the program never ran. Give it work with --set, --map, --map-file or --pcap".into()
            }
            _ if unrepeated > 0 => format!("{unrepeated} packets differed, and didn't again from fresh maps"),
            _ if self.unsteady > 0 => format!(
                "two copies of the original differ on {} packets, so those couldn't be compared",
                self.unsteady
            ),
            _ => return Answer::Agree,
        })
    }
}
