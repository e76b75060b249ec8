//! Passes over BPF bytecode. Nothing here touches the kernel.
//!
//! [`Bytecode`] holds jumps and calls as indexes, so a pass can insert instructions freely.
//! [`Bytecode::encode`] computes the offsets at the end.
//!
//! - [`usage`] and [`passthrough`] analyse a program, by the abstract interpreter in `dataflow`.
//! - [`to_tc`], [`pull`], [`adapter`] and [`to_xdp`] translate it for the other hook. [`chain`] puts
//!   the first three in order.
//! - [`frame`], [`coverage`], [`calls`], [`trace`] and [`deterministic`] instrument it, for `run` and `check`.

pub mod adapter;
mod body;
mod call_stack;
pub mod calls;
pub mod chain;
mod code;
pub mod coverage;
pub(crate) mod dataflow;
pub mod deterministic;
mod effects;
mod far_jumps;
pub mod frame;
pub mod fuzz;
mod graph;
pub(crate) mod helpers;
mod insn;
mod liveness;
pub mod marks;
pub mod op;
mod opcode;
pub mod passthrough;
pub mod pull;
mod scratch;
pub(crate) mod shims;
#[cfg(test)]
mod tests;
pub mod to_tc;
pub mod to_xdp;
pub mod trace;
pub mod usage;

pub use code::{Bytecode, Encoded, Function, Position};
pub use op::{Insn, LineInfo, Refusal};
pub use shims::Shims;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

/// How a call instruction names a kfunc: a slot in the fd array (0 is vmlinux) and a BTF id.
pub type KfuncId = (i16, i32);

/// The maps and kfuncs that instructions refer to.
#[derive(Debug, Default)]
pub struct ObjectSymbols {
    /// `enum bpf_map_type`, by map descriptor.
    pub map_types: BTreeMap<i32, u32>,
    pub key_bytes: BTreeMap<i32, u32>,
    pub kfuncs: BTreeMap<String, KfuncId>,
    /// The number of parameters that each kfunc is declared with.
    pub kfunc_arguments: BTreeMap<String, usize>,
}

impl ObjectSymbols {
    fn kfunc_name(&self, op: &op::Op) -> Option<&str> {
        let mut all = self.kfuncs.iter();
        all.find(|(_, id)| op.is_kfunc_call() && **id == (op.off, op.imm))
            .map(|(name, _)| name.as_str())
    }

    /// The registers that a call of a helper or a kfunc may read.
    fn arguments(&self, op: &op::Op) -> RangeInclusive<op::Reg> {
        let of_kfunc = || self.kfunc_arguments.get(self.kfunc_name(op)?).copied();
        let count = op.helper().map_or_else(of_kfunc, helpers::argument_count);
        1..=count.unwrap_or(op::R5).min(op::R5)
    }
}

/// Returns the index of `item` in `list`, after appending it if it is new.
pub(crate) fn intern<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|old| *old == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}
