//! Follows the context pointer through registers, stack slots, calls and callbacks.
//!
//! The verifier is no safety net for a missed access: offsets 12 and 16 are
//! valid in both contexts. So whatever may or may not be the context is
//! [`Value::Doubt`], and a pass refuses to go on when one is used.

mod state;
mod value;
mod walk;

pub use state::{Detail, Registers};
pub use value::{CONTEXT, Value};
pub use walk::{Visit, walk, walk_given};

use super::op::{Op, STACK_BYTES};
use super::{Code, Refusal};
use Value::{Stack, Unset};

/// What the registers can hold before each op, over every path and caller.
pub struct Dataflow {
    regs: Vec<Vec<[Value; 11]>>,
    stack_used: Vec<i64>,
}

impl Dataflow {
    pub fn of(code: &Code) -> Result<Self, Refusal> {
        let regs = code
            .functions
            .iter()
            .map(|f| vec![[Unset; 11]; f.ops.len()])
            .collect();
        let mut flow = Self {
            regs,
            stack_used: vec![0; code.functions.len()],
        };
        walk(code, |visit| flow.note(visit))?;
        Ok(flow)
    }

    fn note(&mut self, visit: Visit<()>) {
        for (reg, cell) in visit.regs.iter().enumerate() {
            let known = &mut self.regs[visit.function][visit.at][reg];
            *known = match (*known, cell.value) {
                // Frames are numbered per call chain, so two of them say nothing here.
                (
                    Stack { exact: a, .. },
                    Stack {
                        frame,
                        offset,
                        exact: b,
                    },
                ) => Stack {
                    frame,
                    offset,
                    exact: a && b,
                },
                _ => known.join(cell.value),
            };
            if let Stack { frame, offset, .. } = cell.value
                && let Some(&owner) = visit.callers.get(frame)
            {
                let is_base = visit.op.base().map(usize::from) == Some(reg);
                let lowest = offset + if is_base { i64::from(visit.op.off) } else { 0 };
                self.stack_used[owner] = self.stack_used[owner].max(-lowest);
            }
        }
    }

    pub fn regs(&self, function: usize, op: usize) -> &[Value; 11] {
        &self.regs[function][op]
    }

    /// The offsets of unused stack slots, if the function leaves room for them.
    pub fn spare_slots<const N: usize>(&self, function: usize) -> Option<[i16; N]> {
        let used = i16::try_from((self.stack_used[function] + 7) & !7).ok()?;
        (used <= STACK_BYTES - 8 * N as i16)
            .then(|| std::array::from_fn(|index| -used - 8 * (index as i16 + 1)))
    }

    /// The offset in the context that a load or store touches, if it touches the context.
    pub fn context_field(regs: &[Value; 11], op: &Op) -> Result<Option<i64>, Refusal> {
        let Some(base) = op.base() else {
            return Ok(None);
        };
        match regs[usize::from(base)] {
            CONTEXT => match op.offset() {
                Some(offset) => Ok(Some(offset.into())),
                None => Err(Refusal::at(
                    op,
                    "it reads the context as another struct, whose offsets the loader relocates",
                )),
            },
            base if base.may_be_context() => Err(Refusal::at(
                op,
                "a pointer here may or may not be the context",
            )),
            _ => Ok(None),
        }
    }
}
