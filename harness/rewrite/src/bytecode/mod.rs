//! Passes over BPF bytecode. Nothing here touches the kernel.
//!
//! [`Bytecode`] holds jumps and calls as indexes, so a pass can insert instructions freely.
//! [`Bytecode::encode`] computes the offsets at the end.
//!
//! - [`usage`] and [`passthrough`] analyse a program, by the abstract interpreter in `dataflow`.
//! - [`to_tc`], [`adapter`] and [`to_xdp`] translate it for the other hook.
//! - [`frame`], [`coverage`], [`calls`], [`trace`] and [`steady`] instrument it, for `run` and `check`.

pub mod adapter;
mod body;
pub mod calls;
mod code;
pub mod coverage;
mod dataflow;
pub mod deterministic;
mod far_jumps;
pub mod frame;
pub mod fuzz;
pub(crate) mod helpers;
mod insn;
mod liveness;
pub mod marks;
pub mod op;
pub mod passthrough;
mod scratch;
pub(crate) mod shims;
#[cfg(test)]
mod tests;
pub mod to_tc;
pub mod to_xdp;
pub mod trace;
pub mod usage;

pub use code::{Bytecode, Encoded, Function};
pub use op::{Insn, LineInfo, Refusal};
pub use shims::Shims;

use std::collections::BTreeMap;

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
}

/// Returns the index of `item` in `list`, after appending it if it is new.
pub(crate) fn intern<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|old| *old == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}
