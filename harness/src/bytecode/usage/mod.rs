//! Works out, without running it, what an XDP program does with a packet.

mod extent;
mod frames;
mod interval;
mod ipv4;
mod packet;
mod state;
mod verdicts;

use std::collections::{BTreeMap, BTreeSet};

pub use self::ipv4::{ETHER_TYPE_AT, IPV4_AS_LOADED};
use super::op::Op;
use super::{Code, Line, Refusal, Symbols};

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

/// Something that a program may do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Act {
    Reads,
    /// From a helper, from its pointers or from the IP header.
    TakesLength,
    /// What can differ between the packets of a flow: IP's length, id and checksum, and all behind the ports.
    ReadsWhatVaries,
    /// Behind the UDP header, or the fixed part of TCP's.
    ReadsPayload,
    ComparesWithVlanType,
    WritesDestination,
    WritesEtherType,
    /// Behind the Ethernet header.
    WritesNetworkData,
    /// Anywhere, through a pointer or otherwise.
    Writes,
    GrowsHead,
    ShrinksHead,
    MovesTail,
    Redirects,
    JudgesMtu,
    /// In a map or a global, or by sending an event.
    Records,
    /// Its path depends on a map or a global that it also writes.
    DecidesByRecord,
    Passes,
    Bounces,
    /// Returns anything but a pass.
    Stops,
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
}

impl Usage {
    pub fn of(programs: &[&Code], symbols: &Symbols) -> Result<Self, Refusal> {
        let mut usage = Self::of_nothing();
        for code in programs {
            packet::survey(code, symbols, &mut usage)?;
            verdicts::survey(code, &mut usage)?;
        }
        state::survey(programs, &mut usage)?;
        usage.ipv4_reach = usage.reach;
        // A field that the loader relocates may turn out to be the EtherType.
        let is_moved = |op: &Op| op.relocation.is_some() && !op.is_wide();
        let has_moved_fields = programs.iter().any(|code| code.ops().any(is_moved));
        if !(usage.may_change_ether_type() || usage.may(Act::Writes) && has_moved_fields) {
            let mut in_ipv4 = Self::of_nothing();
            for code in programs {
                packet::survey(&ipv4::paths_of(code, symbols)?, symbols, &mut in_ipv4)?;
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
        }
    }

    pub fn may(&self, act: Act) -> bool {
        self.acts.contains_key(&act)
    }

    /// Whether generic XDP might class the skb anew after it.
    pub fn may_change_ethernet_header(&self) -> bool {
        self.may(Act::WritesDestination) || self.may_change_ether_type()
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
