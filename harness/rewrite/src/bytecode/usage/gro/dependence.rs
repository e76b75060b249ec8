//! The abstract domain for a program that runs once for each segment: which bits of a value may differ
//! from one run to the next, and into which maps a pointer leads.

use std::collections::BTreeMap;

use libbpf_sys as k;

use crate::bytecode::Position;
use crate::bytecode::dataflow::{Domain, RegValue, Registers};
use crate::bytecode::op::{Alu, Op, Relocation};
use crate::bytecode::usage::Interval;
use crate::bytecode::usage::numbers::spread;

/// A bit for each map and each global. Several may share one.
pub type Maps = u128;

/// Some bytes of the values of some maps.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Place {
    pub maps: Maps,
    pub bytes: Interval,
}

impl Place {
    pub const ANYWHERE: Self = Self {
        maps: Maps::MAX,
        bytes: Interval::ANY,
    };

    /// The start of a value of this map, or of any map if it isn't known.
    pub fn in_map(symbol: Option<i32>) -> Self {
        Self {
            maps: symbol.map_or(Maps::MAX, |symbol| {
                1 << (symbol.unsigned_abs() % Maps::BITS)
            }),
            bytes: Interval::exactly(0),
        }
    }

    pub fn plus(self, more: Interval) -> Self {
        Self {
            bytes: self.bytes.plus(more),
            ..self
        }
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.maps & other.maps != 0 && self.bytes.overlaps(other.bytes)
    }
}

/// The bits that may differ, and an op that makes them differ.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Differing {
    pub bits: u64,
    pub cause: Position,
}

impl Differing {
    pub fn wholly(cause: Position) -> Self {
        let bits = u64::MAX;
        Self { bits, cause }
    }

    pub fn or(self, other: Self) -> Self {
        Self {
            bits: self.bits | other.bits,
            cause: self.cause.min(other.cause),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Dependence {
    pub differing: Option<Differing>,
    pub place: Option<Place>,
}

impl Dependence {
    fn merge(self, other: Self, by: fn(Interval, Interval) -> Interval) -> Self {
        let either = |a: Place, b: Place| Place {
            maps: a.maps | b.maps,
            bytes: by(a.bytes, b.bytes),
        };
        Self {
            differing: self
                .differing
                .into_iter()
                .chain(other.differing)
                .reduce(Differing::or),
            place: self.place.into_iter().chain(other.place).reduce(either),
        }
    }

    fn calculated(op: &Op, regs: &Registers<Self>) -> Self {
        let constant = |reg: usize| match regs[reg].value {
            RegValue::Constant(number) => Some(number),
            _ => None,
        };
        let (operand, number) = match op.reads_source() {
            true => (regs[op.src].detail, constant(op.src)),
            false => (Self::UNKNOWN, op.immediate().map(i64::from)),
        };
        let own = if op.alu().is_some_and(Alu::is_a_move) {
            Self::UNKNOWN
        } else {
            regs[op.dst].detail
        };
        let bits = [own, operand].map(|of| of.differing.map_or(0, |of| of.bits));
        let bits = spread(
            op,
            bits,
            [constant(op.dst), number].map(|n| n.map(|n| n as u64)),
        );
        let both = own.join(operand);
        let step = number.filter(|_| op.alu() == Some(Alu::Add));
        Self {
            differing: both
                .differing
                .filter(|_| bits != 0)
                .map(|of| Differing { bits, ..of }),
            // Unlike any other pointer, an arena's survives all arithmetic.
            place: (op.alu() == Some(Alu::Cast))
                .then_some(Place::ANYWHERE)
                .or(both.place)
                .map(|at| at.plus(step.map_or(Interval::ANY, Interval::exactly))),
        }
    }
}

impl Domain for Dependence {
    /// The ops whose results differ for a reason that isn't in their registers.
    type Assumptions = BTreeMap<Position, Differing>;

    const UNSET: Self = Self::UNKNOWN;
    const UNKNOWN: Self = Self {
        differing: None,
        place: None,
    };

    fn join(self, other: Self) -> Self {
        self.merge(other, Interval::hull)
    }

    fn widen(self, other: Self) -> Self {
        self.merge(other, Interval::widen)
    }

    fn result(op: &Op, regs: &Registers<Self>, _: &Self::Assumptions) -> Self {
        let place = match (op.helper(), op.relocation) {
            _ if op.is_copy() => return regs[op.src].detail,
            _ if op.alu().is_some() => return Self::calculated(op, regs),
            (Some(k::BPF_FUNC_map_lookup_elem), _) => Some(Place::in_map(regs[1].value.map_fd())),
            (Some(k::BPF_FUNC_ringbuf_reserve), _) => Some(Place::in_map(regs[1].value.map_fd())),
            // A static variable is an offset from its section's symbol.
            (_, Some(Relocation::Symbol(_, insn))) if op.pseudo() == k::BPF_PSEUDO_MAP_VALUE => {
                Some(Place::in_map(Some(op.imm)).plus(Interval::exactly(insn.imm.into())))
            }
            _ => None,
        };
        let address = op.base().and_then(|base| regs[base].detail.differing);
        let differing = address.map(|of| Differing::wholly(of.cause));
        Self { differing, place }
    }

    fn assigned_at(self, position: Position, sources: &Self::Assumptions) -> Self {
        self.join(Self {
            differing: sources.get(&position).copied(),
            place: None,
        })
    }
}
