//! The abstract domain of where a packet pointer comes from, and of how the verifier sees it.

use std::collections::BTreeSet;

use crate::bytecode::Position;
use crate::bytecode::dataflow::{Domain, RegState, Registers};
use crate::bytecode::op::{Alu, Op};
use crate::bytecode::usage::{Extent, Interval};

/// The verifier gives a packet pointer a new id whenever a variable is added to it, and a bounds
/// check covers only the pointers that share its id. Here each addition has a bit, or shares one.
pub type Ids = u128;

const OF_DATA: Ids = 1;
/// Marks a new id, or a number that was just read from the packet, until the op's position is known.
const NEW: Ids = 2;

#[derive(Clone, Copy, PartialEq)]
pub struct Provenance {
    pub extent: Extent,
    pub ids: Ids,
    /// A packet pointer's distance from where its id began.
    pub fixed: Option<Interval>,
    /// Whether the verifier can't know this number, as it comes from the packet.
    is_variable: bool,
    /// Whether it may depend on a byte that a loop has read, as in a chain of headers.
    pub is_chained: bool,
    /// Whether the packet may have moved since this was loaded.
    pub is_stale: bool,
    /// Whether it may have moved before that.
    pub is_after_move: bool,
}

pub struct Landmarks {
    pub moves: BTreeSet<Position>,
    pub in_loops: BTreeSet<Position>,
}

fn extents(regs: &Registers<Provenance>) -> Registers<Extent> {
    regs.map(|cell| RegState {
        value: cell.value,
        detail: cell.detail.extent,
    })
}

impl Provenance {
    const fn of(extent: Extent, is_variable: bool) -> Self {
        Self {
            extent,
            ids: 0,
            fixed: None,
            is_variable,
            is_chained: false,
            is_stale: false,
            is_after_move: false,
        }
    }

    fn merge(self, other: Self, extent: Extent, by: fn(Interval, Interval) -> Interval) -> Self {
        Self {
            extent,
            ids: self.ids | other.ids,
            fixed: self.fixed.into_iter().chain(other.fixed).reduce(by),
            is_variable: self.is_variable && other.is_variable,
            is_chained: self.is_chained || other.is_chained,
            is_stale: self.is_stale || other.is_stale,
            is_after_move: self.is_after_move || other.is_after_move,
        }
    }

    /// The id and the fixed offset, once `by` has been added.
    fn advanced(self, by: Self, is_subtracted: bool) -> (Ids, Option<Interval>) {
        let number = by.extent.as_number();
        let step = match is_subtracted {
            true => Interval::exactly(0).minus(number),
            false => number,
        };
        let fixed = self.fixed.map(|fixed| fixed.plus(step));
        match step.constant() {
            Some(_) => (self.ids, fixed),
            None if by.is_variable => (NEW, Some(Interval::exactly(0))),
            // The verifier may know the number on each path, or may not.
            None => (self.ids | NEW, fixed.map(|_| Interval::ANY)),
        }
    }

    fn calculated(op: &Op, regs: &Registers<Self>, extent: Extent) -> Self {
        let mut result = Self::of(extent, false);
        for RegState { value, detail } in op.operands().map(|reg| regs[reg]) {
            result.is_variable |= detail.is_variable || detail.extent.is_end;
            result.is_chained |= detail.is_chained;
            if detail.extent.is_packet_pointer() || value.may_be_context() {
                result.is_stale |= detail.is_stale;
            }
        }
        if extent.packet.is_some() {
            let own = regs[op.dst].detail;
            let operand = match op.reads_source() {
                true => regs[op.src].detail,
                false => Self::of(Extent::operand(op, &extents(regs)), false),
            };
            (result.ids, result.fixed) = match (own.fixed, operand.fixed) {
                (_, None) => own.advanced(operand, op.alu() == Some(Alu::Sub)),
                (None, _) => operand.advanced(own, false),
                _ => (own.ids | operand.ids | NEW, Some(Interval::ANY)),
            };
        }
        result
    }
}

impl Domain for Provenance {
    type Assumptions = Landmarks;

    const UNSET: Self = Self::of(Extent::UNSET, true);
    const UNKNOWN: Self = Self::of(Extent::UNKNOWN, false);

    fn join(self, other: Self) -> Self {
        self.merge(other, self.extent.join(other.extent), Interval::hull)
    }

    fn widen(self, other: Self) -> Self {
        self.merge(other, self.extent.widen(other.extent), Interval::widen)
    }

    fn result(op: &Op, regs: &Registers<Self>, _: &Landmarks) -> Self {
        let extent = Extent::result(op, &extents(regs), &Default::default());
        match op.base().map(|base| regs[base]) {
            _ if op.is_copy() => regs[op.src].detail,
            _ if op.alu().is_some() => Self::calculated(op, regs, extent),
            Some(base) if base.value.may_be_context() => Self {
                ids: extent.packet.map_or(0, |_| OF_DATA),
                fixed: extent.packet,
                is_after_move: base.detail.is_stale,
                ..Self::of(extent, false)
            },
            Some(base) if base.detail.extent.packet.is_some() => Self {
                ids: NEW,
                ..Self::of(extent, true)
            },
            _ => Self::of(extent, false),
        }
    }

    fn assigned_at(mut self, position: Position, landmarks: &Landmarks) -> Self {
        if self.ids & NEW != 0 {
            self.ids &= !NEW;
            match self.fixed {
                Some(_) => self.ids |= 4 << ((position.1 + 31 * position.0) % 126),
                None => self.is_chained = landmarks.in_loops.contains(&position),
            }
        }
        self
    }

    fn effect_of_call(position: Position, landmarks: &Landmarks) -> Option<fn(Self) -> Self> {
        let stale = |value| Self {
            is_stale: true,
            ..value
        };
        landmarks.moves.contains(&position).then_some(stale)
    }

    fn low_word(self) -> Self {
        Self {
            is_chained: self.is_chained,
            ..Self::of(self.extent.low_word(), self.is_variable)
        }
    }

    fn narrow(jump: &Op, is_taken: bool, regs: &mut Registers<Self>) {
        let mut narrowed = extents(regs);
        Extent::narrow(jump, is_taken, &mut narrowed);
        for reg in jump.operands() {
            regs[reg].detail.extent = narrowed[reg].detail;
        }
    }
}
