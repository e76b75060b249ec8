//! Cuts a program down to the paths that it takes for a frame whose EtherType is IPv4's.
//!
//! Unlike `frames`, this is never wrong: it decides a jump only if one side is a constant and the
//! other was loaded from bytes 12 and 13, on every path.

use std::collections::BTreeMap;

use libbpf_sys as k;

use super::frames::IPV4;
use crate::bytecode::dataflow::{CONTEXT, Detail, Registers, walk};
use crate::bytecode::op::{self, Op, xdp_md};
use crate::bytecode::{Code, Refusal, Symbols};

pub const ETHER_TYPE_AT: i16 = crate::packets::ETHER_TYPE_AT as i16;
/// As a little-endian load gives it.
pub const IPV4_AS_LOADED: u16 = IPV4.swap_bytes();

/// Holds for a program that leaves the Ethernet header where and as it is.
pub(super) fn paths_of(code: &Code, symbols: &Symbols) -> Result<Code, Refusal> {
    let mut cut = code.clone();
    // No kernel has moved this field, so a loader leaves a load that already has its offset.
    for op in cut.functions.iter_mut().flat_map(|f| &mut f.ops) {
        let is_ether_type = |index: &u32| symbols.ether_type_relocations.contains(index);
        op.relocation
            .take_if(|index| op.off == ETHER_TYPE_AT && is_ether_type(index));
    }
    let mut outcomes = BTreeMap::new();
    walk(&cut, |visit| {
        if visit.op.is_conditional_jump() {
            let now = is_taken(visit.op, visit.regs);
            let always = outcomes.entry((visit.function, visit.at)).or_insert(now);
            *always = always.filter(|_| *always == now);
        }
    })?;
    for ((function, at), outcome) in outcomes {
        let jump = &mut cut.functions[function].ops[at];
        match outcome {
            Some(true) => jump.code = op::jump(0).code,
            Some(false) => *jump = op::jump(at + 1),
            None => {}
        }
    }
    Ok(cut)
}

fn is_taken(jump: &Op, regs: &Registers<Known>) -> Option<bool> {
    let Known::FromType(left) = regs[usize::from(jump.dst)].detail else {
        return None;
    };
    // Two numbers of 16 bits compare alike at either width, signed or not.
    let right = constant(jump)?;
    match jump.operation() {
        k::BPF_JEQ => Some(left == right),
        k::BPF_JNE => Some(left != right),
        k::BPF_JGT | k::BPF_JSGT => Some(left > right),
        k::BPF_JGE | k::BPF_JSGE => Some(left >= right),
        k::BPF_JLT | k::BPF_JSLT => Some(left < right),
        k::BPF_JLE | k::BPF_JSLE => Some(left <= right),
        _ => None,
    }
}

/// The second operand, if it is a constant of 16 bits.
fn constant(op: &Op) -> Option<u16> {
    u16::try_from(op.imm).ok().filter(|_| !op.reads_source())
}

#[derive(Clone, Copy, PartialEq)]
enum Known {
    Unset,
    /// A pointer at this offset from `data`.
    Packet(u16),
    /// A number that follows from the EtherType alone.
    FromType(u16),
    Nothing,
}

impl Known {
    fn loaded(op: &Op, regs: &Registers<Self>) -> Option<Self> {
        let base = regs[usize::from(op.src)];
        if base.value == CONTEXT && op.off == xdp_md::DATA {
            return Some(Self::Packet(0));
        }
        let Self::Packet(offset) = base.detail else {
            return None;
        };
        let in_type = i32::from(offset) + i32::from(op.off) - i32::from(ETHER_TYPE_AT);
        match (in_type, op.width()) {
            (0, 2) => Some(Self::FromType(IPV4_AS_LOADED)),
            (0, 1) => Some(Self::FromType(IPV4_AS_LOADED & 0xff)),
            (1, 1) => Some(Self::FromType(IPV4_AS_LOADED >> 8)),
            _ => None,
        }
    }

    fn calculated(op: &Op, regs: &Registers<Self>) -> Option<Self> {
        let [own, source] = [op.dst, op.src].map(|reg| regs[usize::from(reg)].detail);
        let operand = || match source {
            Self::FromType(number) if op.reads_source() => Some(number),
            _ => constant(op),
        };
        let number = match (op.operation(), own) {
            _ if op.is_copy() => return Some(source),
            (k::BPF_ADD, Self::Packet(offset)) if op.class() == k::BPF_ALU64 => {
                return offset.checked_add(constant(op)?).map(Self::Packet);
            }
            (k::BPF_MOV, _) if op.reads_source() => operand()?,
            (k::BPF_END, Self::FromType(own)) if op.imm == 16 => {
                // In the 32-bit class, only the conversion to big-endian swaps.
                let swaps = op.class() == k::BPF_ALU64 || op.has_register_source();
                if swaps { own.swap_bytes() } else { own }
            }
            (k::BPF_AND, Self::FromType(own)) => own & operand()?,
            (k::BPF_OR, Self::FromType(own)) => own | operand()?,
            (k::BPF_LSH, Self::FromType(own)) => {
                own.checked_mul(1_u16.checked_shl(operand()?.into())?)?
            }
            _ => return None,
        };
        Some(Self::FromType(number))
    }
}

impl Detail for Known {
    const UNSET: Self = Self::Unset;
    const UNKNOWN: Self = Self::Nothing;

    fn join(self, other: Self) -> Self {
        match (self, other) {
            (Self::Unset, known) | (known, Self::Unset) => known,
            _ if self == other => self,
            _ => Self::Nothing,
        }
    }

    fn result(op: &Op, regs: &Registers<Self>) -> Self {
        let known = match op.class() {
            _ if op.relocation.is_some() => None,
            k::BPF_LDX if op.mode() == k::BPF_MEM => Self::loaded(op, regs),
            // An offset makes a move signed.
            k::BPF_ALU | k::BPF_ALU64 if op.off == 0 => Self::calculated(op, regs),
            _ => None,
        };
        known.unwrap_or(Self::Nothing)
    }
}
