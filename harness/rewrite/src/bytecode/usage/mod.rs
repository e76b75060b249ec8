//! Works out, without running it, what an XDP program does with a packet.

mod context;
mod extent;
mod flags;
mod interval;
mod ipv4;
mod layout;
mod merging;
mod packet;
mod verdicts;

use std::collections::{BTreeMap, BTreeSet};

pub use self::flags::first_broadcast;
pub use self::ipv4::{ETHER_TYPE_AT, IPV4_AS_LOADED};
use super::op::Op;
use super::{Code, Line, Refusal, Symbols};
use hookbench_record::model::{Act, HookDifference};

/// How far into the linear part a program may look.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Bytes(u32),
    /// It compares `data_end` with a pointer for which no bound was found.
    Unbounded,
    /// It calculates with `data_end`, as in `data_end - data`.
    Length,
}

impl Reach {
    /// Room for a tunnel's headers and the inner ones. Drivers that copy only headers commonly copy this much.
    pub const HEADERS: Self = Self::Bytes(256);
}

/// A call of `bpf_tail_call`, as far as its arguments are known.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TailCallSite {
    pub map: Option<i32>,
    pub index: Option<u32>,
}

/// Of a program together with those that it may tail-call.
#[derive(Debug)]
pub struct Usage {
    /// Never too short.
    pub reach: Reach,
    pub reach_line: Option<Line>,
    /// In a frame whose EtherType is IPv4's. Never too short either.
    pub ipv4_reach: Reach,
    /// Each with the first line that does it.
    pub acts: BTreeMap<Act, Option<Line>>,
    pub tail_calls: BTreeSet<TailCallSite>,
    /// Whether it reads or writes the packet through a helper or a kfunc.
    pub has_indirect_access: bool,
}

impl Usage {
    pub fn of(programs: &[&Code], symbols: &Symbols) -> Result<Self, Refusal> {
        let mut usage = Self::of_nothing();
        for code in programs {
            packet::survey(code, symbols, &mut usage)?;
            verdicts::survey(code, &mut usage)?;
        }
        context::survey(programs, symbols, &mut usage)?;
        usage.acts.insert(Act::Runs, None);
        if usage.may(Act::ShrinksHead) && usage.may(Act::GrowsHead) {
            let line = usage.acts[&Act::GrowsHead];
            usage.acts.insert(Act::MovesHeadBothWays, line);
        }
        // A program that only passes, or only drops, needs no proof.
        if !usage.meets(HookDifference::Gro) && usage.may(Act::Passes) && usage.may(Act::Stops) {
            for code in programs {
                if let Some(op) = merging::first_unproved(code, symbols)? {
                    usage.note(Act::ReadsWhatVaries, &op);
                }
            }
        }
        usage.ipv4_reach = usage.reach;
        if !usage.may_change_ether_type() {
            let mut in_ipv4 = Self::of_nothing();
            for code in programs {
                packet::survey(&ipv4::paths_of(code)?, symbols, &mut in_ipv4)?;
            }
            usage.ipv4_reach = usage.reach.min(in_ipv4.reach);
        }
        Ok(usage)
    }

    fn of_nothing() -> Self {
        Self {
            reach: Reach::Bytes(0),
            reach_line: None,
            ipv4_reach: Reach::Bytes(0),
            acts: BTreeMap::new(),
            tail_calls: BTreeSet::new(),
            has_indirect_access: false,
        }
    }

    pub fn may(&self, act: Act) -> bool {
        self.acts.contains_key(&act)
    }

    /// The first of that row's acts that the program may do.
    pub fn cause_of(&self, difference: HookDifference) -> Option<Act> {
        let mut acts = difference.row().acts.iter().copied();
        acts.find(|&act| self.may(act))
    }

    pub fn meets(&self, difference: HookDifference) -> bool {
        self.cause_of(difference).is_some()
    }

    /// Whether bytes 12 and 13 may be others than those it was given.
    fn may_change_ether_type(&self) -> bool {
        [Act::WritesEtherType, Act::GrowsHead, Act::ShrinksHead]
            .iter()
            .any(|act| self.may(*act))
    }

    fn note(&mut self, act: Act, op: &Op) {
        let line = self.acts.entry(act).or_default();
        *line = line.or(line_of(op));
    }

    fn extend_reach(&mut self, reach: Reach, op: &Op) {
        if reach > self.reach || reach == self.reach && self.reach_line.is_none() {
            (self.reach, self.reach_line) = (reach, line_of(op));
        }
    }
}

fn line_of(op: &Op) -> Option<Line> {
    op.line.filter(|line| line.number().is_some())
}
