//! An abstract interpreter that tracks the context pointer through registers, stack slots, calls
//! and callbacks. An analysis can track more by implementing [`Domain`].
//!
//! The verifier wouldn't catch a missed context access, since offsets 12 and 16 are valid in both
//! context types. So a value that may or may not be the context is [`RegValue::Ambiguous`], and a
//! program that dereferences one is refused.

mod state;
mod value;
mod walk;

pub use state::{Domain, RegState, Registers};
pub use value::{CONTEXT, RegValue};
pub use walk::{InsnVisit, walk, walk_assuming};

use super::op::{Op, Opcode, STACK_BYTES};
use super::{Bytecode, Function, Refusal};
use RegValue::{Stack, Unset};

/// What the registers can hold before each op, over every path and caller.
pub struct Dataflow {
    regs: Vec<Vec<[RegValue; 11]>>,
    stack_used: Vec<i64>,
}

impl Dataflow {
    pub fn of(code: &Bytecode) -> Result<Self, Refusal> {
        let unset = |function: &Function| vec![[Unset; 11]; function.ops.len()];
        let mut flow = Self {
            regs: code.functions.iter().map(unset).collect(),
            stack_used: vec![0; code.functions.len()],
        };
        walk(code, |visit| flow.note(visit))?;
        Ok(flow)
    }

    fn note(&mut self, visit: InsnVisit<()>) {
        for (reg, cell) in visit.regs.iter().enumerate() {
            let known = &mut self.regs[visit.function][visit.at][reg];
            *known = match (*known, cell.value) {
                // Frame numbers depend on the call chain, so they can't be compared here.
                (Stack(old), Stack(mut new)) => {
                    new.is_exact &= old.is_exact;
                    Stack(new)
                }
                _ => known.join(cell.value),
            };
            if let Stack(pointer) = cell.value
                && let Some(&owner) = visit.callers.get(pointer.frame)
            {
                let is_base = visit.op.base() == Some(reg);
                let lowest = pointer.offset + if is_base { i64::from(visit.op.off) } else { 0 };
                self.stack_used[owner] = self.stack_used[owner].max(-lowest);
            }
        }
    }

    pub fn regs(&self, function: usize, op: usize) -> &[RegValue; 11] {
        &self.regs[function][op]
    }

    /// A multiple of 8.
    pub fn stack_bytes(&self, function: usize) -> i64 {
        (self.stack_used[function] + 7) & !7
    }

    /// The offsets of the stack slots that the function doesn't use, from the top.
    pub fn spare_slots(&self, function: usize) -> impl Iterator<Item = i16> + use<> {
        let used = self.stack_bytes(function).min(STACK_BYTES.into()) as i16;
        (used + 8..=STACK_BYTES).step_by(8).map(|bytes| -bytes)
    }
}

/// The offset of the context field that a load or store accesses, if it accesses one.
pub fn context_field(regs: &[RegValue; 11], op: &Op) -> Result<Option<i16>, Refusal> {
    match op.base().map(|base| regs[base]) {
        Some(CONTEXT) => op.offset().map(Some).ok_or_else(|| {
            op.refuse("it reads the context as another struct, whose offsets the loader relocates")
        }),
        Some(base) if base.may_be_context() => {
            Err(op.refuse("a pointer here may or may not be the context"))
        }
        _ => Ok(None),
    }
}

/// For a load of a packet pointer from the context. `xdp_is_valid_access` and `bpf_skb_is_valid_access`
/// have the same rule.
pub fn require_unextended(load: &Op) -> Result<(), Refusal> {
    match load.opcode == Opcode::LoadSigned {
        true => Err(load.refuse("it reads a packet pointer by a sign-extending load")),
        false => Ok(()),
    }
}
