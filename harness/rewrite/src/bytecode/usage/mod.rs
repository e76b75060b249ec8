//! Static analysis of what an XDP program does with a packet.

mod context;
mod extent;
mod gro;
mod interval;
pub mod numbers;
mod packet;
mod summary;
mod verdicts;

pub(super) use self::extent::Extent;
pub(super) use self::interval::Interval;
pub use self::packet::Reaches;
pub(crate) use self::packet::first_broadcast;
pub use self::summary::{PacketUsage, Reach, WHOLE_PACKET};
use super::{Bytecode, ObjectSymbols, Refusal};
use hookbench_record::model::Act::*;

impl PacketUsage {
    /// Analyses an entry program and its stages together.
    pub fn of(programs: &[&Bytecode], symbols: &ObjectSymbols) -> Result<Self, Refusal> {
        let mut usage = Self::new();
        for code in programs {
            let (reaches, verdicts) = packet::analyse(code, symbols, &mut usage)?;
            usage.reaches.push(reaches);
            verdicts::analyse(code, verdicts, &mut usage)?;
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
        usage.prove_filter(programs, symbols)?;
        Ok(usage)
    }
}
