//! Tells a program that only counts from one that acts on what it has counted, as a rate limiter does.
//!
//! It loses a value that goes through less than 8 bytes of the stack, so it proves nothing.

use libbpf_sys as k;

use super::{Act, Usage};
use crate::bytecode::dataflow::{Detail, Registers, walk};
use crate::bytecode::op::Op;
use crate::bytecode::{Code, Refusal};

/// A set of maps and globals, by their symbols. Two of them may share a bit.
type Places = u128;

#[derive(Clone, Copy, PartialEq)]
struct Origin {
    points_at: Places,
    was_read_from: Places,
}

impl Detail for Origin {
    const UNSET: Self = Self {
        points_at: 0,
        was_read_from: 0,
    };
    const UNKNOWN: Self = Self::UNSET;

    fn join(self, other: Self) -> Self {
        Self {
            points_at: self.points_at | other.points_at,
            was_read_from: self.was_read_from | other.was_read_from,
        }
    }

    fn result(op: &Op, regs: &Registers<Self>) -> Self {
        let pointer = |points_at| Self {
            points_at,
            ..Self::UNSET
        };
        if let Some(base) = op.base() {
            Self {
                was_read_from: regs[usize::from(base)].detail.points_at,
                ..Self::UNSET
            }
        } else if op.is_arithmetic() && op.operation() == k::BPF_MOV {
            source(op, regs)
        } else if op.is_arithmetic() {
            regs[usize::from(op.dst)].detail.join(source(op, regs))
        } else if op.is_wide() && op.src != 0 {
            pointer(1 << (op.imm as u32 % Places::BITS))
        } else if op.helper() == Some(k::BPF_FUNC_map_lookup_elem) {
            pointer(regs[1].detail.points_at)
        } else {
            Self::UNKNOWN
        }
    }
}

fn source(op: &Op, regs: &Registers<Origin>) -> Origin {
    if op.reads_source() {
        regs[usize::from(op.src)].detail
    } else {
        Origin::UNSET
    }
}

pub(super) fn survey(programs: &[&Code], usage: &mut Usage) -> Result<(), Refusal> {
    let mut written: Places = 0;
    let mut decisions = Vec::new();
    for code in programs {
        walk::<Origin>(code, |visit| {
            let (op, regs) = (visit.op, visit.regs);
            let places = match op.helper() {
                Some(k::BPF_FUNC_map_update_elem) => regs[1].detail.points_at,
                None if op.is_store() => regs[usize::from(op.dst)].detail.points_at,
                _ => 0,
            };
            written |= places;
            if places != 0 || op.helper().is_some_and(leaves_a_record) {
                usage.note(Act::Records, op);
            }
            if op.is_conditional_jump() {
                let operands = regs[usize::from(op.dst)].detail.join(source(op, regs));
                if operands.was_read_from != 0 {
                    decisions.push((operands.was_read_from, *op));
                }
            }
        })?;
    }
    if let Some((_, op)) = decisions.iter().find(|(read, _)| read & written != 0) {
        usage.note(Act::DecidesByRecord, op);
    }
    Ok(())
}

fn leaves_a_record(helper: u32) -> bool {
    matches!(
        helper,
        k::BPF_FUNC_perf_event_output
            | k::BPF_FUNC_ringbuf_output
            | k::BPF_FUNC_ringbuf_reserve
            | k::BPF_FUNC_ringbuf_reserve_dynptr
            | k::BPF_FUNC_map_push_elem
    )
}
