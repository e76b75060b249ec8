//! Cuts a program down to the paths that it takes for a frame whose EtherType is IPv4's.
//!
//! Unlike `frames`, this is never wrong: it decides a jump only if one side is a constant and the
//! other was loaded from bytes 12 and 13, on every path.

use std::collections::BTreeMap;

use libbpf_sys as k;

use crate::bytecode::dataflow::{CONTEXT, Detail, Registers, walk};
use crate::bytecode::op::{self, Op, xdp_md};
use crate::bytecode::{Code, Refusal, Symbols};

pub const ETHER_TYPE_AT: i16 = 12;
/// As a little-endian load gives it.
pub const IPV4_AS_LOADED: u16 = 0x0800_u16.swap_bytes();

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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bytecode::op::{R0, R1, R2, R3, R4, R5};
    use crate::bytecode::tests::{load, single};
    use crate::bytecode::usage::{Reach, Usage};
    use crate::model::Family;

    /// Returns `bytes` if the frame has that many, and 0 if not.
    fn asks_for(bytes: i32) -> Vec<Op> {
        vec![
            op::set(R0, 0),
            op::alu_imm(k::BPF_ADD, R2, bytes),
            op::jump_if_above(R2, R3, 4),
            op::set(R0, bytes),
            op::exit(),
        ]
    }

    /// Runs `fetch`, and asks for 90 bytes if `test` then jumps, and for 50 if not.
    fn program(fetch: Vec<Op>, test: Op) -> Code {
        let start = vec![
            op::load(k::BPF_W, R2, R1, xdp_md::DATA),
            op::load(k::BPF_W, R3, R1, xdp_md::DATA_END),
            op::set(R0, 0),
            op::mov(R4, R2),
            op::alu_imm(k::BPF_ADD, R4, 16),
            op::jump_if_at_least(R3, R4, 7),
            op::exit(),
        ];
        let choice = op::concat([vec![test], asks_for(50), asks_for(90)]);
        single(op::concat([start, fetch, choice]))
    }

    fn if_r4(test: u32, constant: i32) -> Op {
        op::jump_if(test, R4, constant, 1 + asks_for(0).len())
    }

    fn ipv4_reach(code: &Code) -> Reach {
        Usage::of(&[code], &Symbols::default()).unwrap().ipv4_reach
    }

    #[test]
    fn as_root_the_reach_in_ipv4_is_what_the_kernel_runs_into() {
        let whole = op::load(k::BPF_H, R4, R2, 12);
        let fetches = [
            vec![whole],
            vec![
                whole,
                Op {
                    imm: 16,
                    ..op::swap_bytes(R4)
                },
            ],
            vec![
                whole,
                op::mov32(R4, R4),
                op::alu_imm(k::BPF_AND, R4, 0xff00),
            ],
            vec![op::load(k::BPF_H, R4, R4, -4)],
            vec![
                op::load(k::BPF_B, R4, R2, 13),
                op::load(k::BPF_B, R5, R2, 12),
                op::alu_imm(k::BPF_LSH, R5, 8),
                op::alu(k::BPF_OR, R4, R5),
            ],
        ];
        let tests = [
            [k::BPF_JEQ, k::BPF_JGT, k::BPF_JGE, k::BPF_JLT, k::BPF_JLE],
            [
                k::BPF_JNE,
                k::BPF_JSGT,
                k::BPF_JSGE,
                k::BPF_JSLT,
                k::BPF_JSLE,
            ],
        ];
        let mut frame = [0xff; 100];
        frame[12..14].copy_from_slice(&[8, 0]);
        for fetch in fetches {
            for test in tests.concat() {
                for constant in [0, 8, 0x800, 0xdd86] {
                    let code = program(fetch.clone(), if_r4(test, constant));
                    let found = ipv4_reach(&code);
                    let asked = load(code, Family::Xdp).test_run(&frame).unwrap().returned;
                    assert_eq!(found, Reach::Bytes(asked), "{fetch:?} {test:x} {constant}");
                }
            }
        }
    }

    #[test]
    fn a_path_is_kept_unless_the_ether_type_alone_rules_it_out() {
        let whole = op::load(k::BPF_H, R4, R2, 12);
        let reach = |fetch| ipv4_reach(&program(fetch, if_r4(k::BPF_JNE, 8)));
        assert_eq!(reach(vec![whole]), Reach::Bytes(50));
        for fetch in [
            vec![op::load(k::BPF_H, R4, R2, 14)],
            vec![op::load(k::BPF_W, R4, R2, 12)],
            vec![op::set(R4, 8)],
            vec![op::store(k::BPF_B, R2, 13, R0), whole],
            vec![Op {
                relocation: Some(0),
                ..whole
            }],
            vec![
                Op {
                    relocation: Some(0),
                    ..op::store(k::BPF_H, R2, 0, R0)
                },
                whole,
            ],
            // Behind a tag on one path.
            vec![
                whole,
                op::load(k::BPF_B, R5, R2, 0),
                op::jump_if(k::BPF_JEQ, R5, 0, 4),
                op::load(k::BPF_H, R4, R2, 14),
            ],
        ] {
            assert_eq!(reach(fetch.clone()), Reach::Bytes(90), "{fetch:?}");
        }
    }
}
