//! Static analysis of what an XDP program does with a packet.

mod context;
mod extent;
mod gro;
mod interval;
mod ipv4;
mod packet;
mod segments;
mod summary;
mod verdicts;

pub(super) use self::ipv4::{ETHER_TYPE_AT, IPV4_AS_LOADED};
pub(super) use self::packet::first_broadcast;
pub use self::summary::{PacketUsage, Reach};
use super::{Bytecode, ObjectSymbols, Refusal};
use hookbench_record::model::Act::*;
use hookbench_record::model::HookDifference;

impl PacketUsage {
    /// Analyses an entry program and its stages together.
    pub fn of(programs: &[&Bytecode], symbols: &ObjectSymbols) -> Result<Self, Refusal> {
        let mut usage = Self::new();
        for code in programs {
            packet::analyse(code, symbols, &mut usage)?;
            verdicts::analyse(code, &mut usage)?;
        }
        context::analyse(programs, symbols, &mut usage)?;
        usage.acts.insert(Runs, None);
        let resizes = [GrowsHead, ShrinksHead, GrowsTail, ShrinksTail];
        if let Some(&line) = resizes.iter().find_map(|act| usage.acts.get(act)) {
            usage.acts.insert(Resizes, line);
        }
        if usage.may(ShrinksHead) && usage.may(GrowsHead) {
            usage.acts.insert(MovesHeadBothWays, usage.acts[&GrowsHead]);
        }
        // A program that only passes, or only drops, needs no proof.
        if !usage.meets(HookDifference::Gro) && usage.may(Passes) && usage.may(Stops) {
            for code in programs {
                if let Some(op) = gro::first_unproved(code, symbols)? {
                    usage.note(DependsOnSegment, &op);
                }
            }
        }
        usage.ipv4_reach = usage.reach;
        let changes_ether_type = [WritesEtherType, GrowsHead, ShrinksHead];
        if !changes_ether_type.iter().any(|&act| usage.may(act)) {
            let mut in_ipv4 = Self::new();
            for code in programs {
                packet::analyse(&ipv4::specialise(code)?, symbols, &mut in_ipv4)?;
            }
            usage.ipv4_reach = usage.reach.min(in_ipv4.reach);
        }
        Ok(usage)
    }
}
