//! The result of the analysis.

use std::collections::{BTreeMap, BTreeSet};

use super::packet::Reaches;
use crate::bytecode::op::{LineInfo, Op};
use hookbench_record::model::{Act, HookDifference};

/// The pull length that means all of the packet.
pub const WHOLE_PACKET: u32 = u32::MAX;

/// How far into the linear area a program may read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Bytes(u32),
    /// It compares `data_end` with a pointer for which no bound was found.
    Unbounded,
    /// It does arithmetic on `data_end`, as in `data_end - data`.
    Length,
}

impl Reach {
    /// Room for a tunnel's headers and the inner ones. Drivers that copy only headers commonly copy this much.
    pub const HEADERS: Self = Self::Bytes(256);

    /// The pull that covers it.
    pub fn bytes(self) -> u32 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Unbounded | Self::Length => WHOLE_PACKET,
        }
    }
}

/// A call of `bpf_tail_call`, with those arguments that are constant.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TailCallSite {
    pub map: Option<i32>,
    pub index: Option<u32>,
}

/// What a program and its stages may do. Everything is an over-approximation.
#[derive(Debug, Clone)]
pub struct PacketUsage {
    pub reach: Reach,
    pub reach_line: Option<LineInfo>,
    /// For the entry, and then for each stage.
    pub reaches: Vec<Reaches>,
    /// Each with the first line that does it.
    pub acts: BTreeMap<Act, Option<LineInfo>>,
    pub tail_calls: BTreeSet<TailCallSite>,
    /// Whether it reads or writes the packet through a helper or a kfunc.
    pub has_indirect_access: bool,
    /// Whether some path returns the constant `XDP_TX`. A verdict that is computed doesn't count.
    pub has_literal_tx: bool,
}

impl PacketUsage {
    pub(super) fn new() -> Self {
        Self {
            reach: Reach::Bytes(0),
            reach_line: None,
            reaches: Vec::new(),
            acts: BTreeMap::new(),
            tail_calls: BTreeSet::new(),
            has_indirect_access: false,
            has_literal_tx: false,
        }
    }

    pub fn may(&self, act: Act) -> bool {
        self.acts.contains_key(&act)
    }

    /// The first act in that difference's row that the program may do.
    pub fn cause_of(&self, difference: HookDifference) -> Option<Act> {
        let mut acts = difference.row().acts.iter().copied();
        acts.find(|&act| self.may(act))
    }

    pub fn meets(&self, difference: HookDifference) -> bool {
        self.cause_of(difference).is_some()
    }

    pub(super) fn note(&mut self, act: Act, op: &Op) {
        let line = self.acts.entry(act).or_default();
        *line = line.or(op.source_line());
    }

    pub(super) fn extend_reach(&mut self, reach: Reach, op: &Op) {
        if reach > self.reach || reach == self.reach && self.reach_line.is_none() {
            (self.reach, self.reach_line) = (reach, op.source_line());
        }
    }
}
