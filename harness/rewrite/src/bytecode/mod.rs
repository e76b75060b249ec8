//! Pure passes over relocated BPF bytecode. Nothing here touches the kernel.
//!
//! [`Code`] holds jumps and calls as indexes, so a pass can insert instructions
//! freely and [`Code::encode`] works out the offsets once at the end.

pub mod adapter;
mod body;
pub mod calls;
mod code;
pub mod coverage;
mod dataflow;
mod far_jumps;
pub mod frame;
mod liveness;
pub mod marks;
pub mod op;
pub mod passthrough;
mod scratch;
pub mod shims;
pub mod steady;
pub mod to_tc;
pub mod to_xdp;
pub mod trace;
pub mod usage;

pub use code::{Code, Encoded, Function, Insn};
pub use op::Line;
pub use shims::{Shim, Shims};

use std::collections::BTreeMap;

/// Why a program can't be rewritten, and where in its source.
#[derive(Debug, Clone, PartialEq)]
pub struct Refusal {
    pub reason: String,
    pub line: Option<Line>,
}

impl Refusal {
    fn new(reason: impl Into<String>) -> Self {
        Self {
            reason: reason.into(),
            line: None,
        }
    }

    fn at(op: &op::Op, reason: impl Into<String>) -> Self {
        Self {
            reason: reason.into(),
            line: op.line,
        }
    }
}

/// How a call instruction names a kfunc: a slot in the fd array (0 is vmlinux) and a BTF id.
pub type KfuncId = (i16, i32);

/// What the passes need to know about the things that instructions refer to.
#[derive(Debug, Default)]
pub struct Symbols {
    /// `enum bpf_map_type`, by the number that the code knows a map by.
    pub map_types: BTreeMap<i32, u32>,
    pub key_bytes: BTreeMap<i32, u32>,
    pub kfuncs: BTreeMap<String, KfuncId>,
    /// How many each kfunc is declared with.
    pub kfunc_arguments: BTreeMap<String, usize>,
}

impl Symbols {
    fn kfunc_name(&self, op: &op::Op) -> Option<&str> {
        let mut all = self.kfuncs.iter();
        all.find(|(_, id)| op.is_kfunc_call() && **id == (op.off, op.imm))
            .map(|(name, _)| name.as_str())
    }
}

/// Whether the rewrite swaps this kfunc for the skb's, or refuses it by its name.
fn takes_either_context(kfunc: &str) -> bool {
    kfunc.contains("xdp")
}

pub mod fuzz;
#[cfg(test)]
mod tests;
