//! The abstract domain of packet offsets, and of the scalars that are added to them.

use super::interval::Interval;
use super::numbers::compare;
use crate::bytecode::dataflow::{Domain, Registers};
use crate::bytecode::op::{Alu, Bits, Op, Opcode, xdp_md};

/// The range of a CO-RE relocation's value: an offset, a size, a shift or an id.
pub const RELOCATED: Interval = Interval::new(0, i32::MAX as i64);

/// Everything that a register may hold. Any other pointer counts as an unknown scalar.
#[derive(Clone, Copy, PartialEq)]
pub struct Extent {
    pub number: Option<Interval>,
    /// A pointer at this offset from `data`.
    pub packet: Option<Interval>,
    /// `data_end` itself.
    pub is_end: bool,
}

impl Extent {
    pub const END: Self = Self {
        is_end: true,
        ..Self::UNSET
    };

    const fn number(bounds: Interval) -> Self {
        Self {
            number: Some(bounds),
            ..Self::UNSET
        }
    }

    pub fn is_packet_pointer(self) -> bool {
        self.packet.is_some() || self.is_end
    }

    /// Its bounds when it is used as a scalar, which a pointer can be too.
    pub fn as_number(self) -> Interval {
        let number = self.number.filter(|_| !self.is_packet_pointer());
        number.unwrap_or(Interval::ANY)
    }

    fn merge(self, other: Self, merge: fn(Interval, Interval) -> Interval) -> Self {
        let either = |a: Option<Interval>, b| a.into_iter().chain(b).reduce(merge);
        Self {
            number: either(self.number, other.number),
            packet: either(self.packet, other.packet),
            is_end: self.is_end || other.is_end,
        }
    }

    /// The second operand of an ALU op or a jump.
    pub fn operand(op: &Op, regs: &Registers<Self>) -> Self {
        if op.reads_source() {
            return regs[op.src].detail;
        }
        let immediate = op.immediate().map(|imm| Interval::exactly(imm.into()));
        Self::number(immediate.unwrap_or(RELOCATED))
    }

    fn arithmetic(op: &Op, regs: &Registers<Self>) -> Self {
        let (own, operand) = (regs[op.dst].detail, Self::operand(op, regs));
        let sum = |a: Option<Interval>, b: Option<Interval>| Some(a?.plus(b?));
        let difference = |a: Option<Interval>, b: Option<Interval>| Some(a?.minus(b?));
        let either = |a: Option<Interval>, b| a.into_iter().chain(b).reduce(Interval::hull);
        let as_numbers = own.as_number().after(op, operand.as_number());
        let (number, packet) = match op.opcode {
            _ if op.is_copy() => return operand,
            _ if own.is_end || operand.is_end => (Some(as_numbers), None),
            Opcode::Alu(Alu::Add, Bits::B64) => (
                sum(own.number, operand.number),
                either(
                    sum(own.packet, operand.number),
                    sum(own.number, operand.packet),
                ),
            ),
            Opcode::Alu(Alu::Sub, Bits::B64) => (
                either(
                    own.number.map(|_| as_numbers),
                    difference(own.packet, operand.packet),
                ),
                difference(own.packet, operand.number),
            ),
            _ => (Some(as_numbers), None),
        };
        Self {
            number,
            packet,
            is_end: false,
        }
    }

    fn loaded(op: &Op, regs: &Registers<Self>) -> Self {
        let is_context = regs[op.src].value.may_be_context();
        let bits = 8 * op.width() as u32;
        match op.off {
            // Generic XDP gives a program no metadata.
            xdp_md::DATA | xdp_md::DATA_META if is_context => Self {
                packet: Some(Interval::exactly(0)),
                ..Self::UNSET
            },
            xdp_md::DATA_END if is_context => Self::END,
            _ if op.offset().is_none() => Self::UNKNOWN,
            _ if op.opcode == Opcode::LoadSigned => Self::number(Interval::of_signed_bits(bits)),
            _ => Self::number(Interval::of_bits(bits)),
        }
    }
}

/// How many turns of a loop to follow one by one. With 0, a branch that seems dead is followed too.
#[derive(Clone, Copy, Default)]
pub struct Unrolled(pub u32);

impl Domain for Extent {
    type Assumptions = Unrolled;

    const UNSET: Self = Self {
        number: None,
        packet: None,
        is_end: false,
    };
    const UNKNOWN: Self = Self::number(Interval::ANY);

    fn join(self, other: Self) -> Self {
        self.merge(other, Interval::hull)
    }

    fn widen(self, other: Self) -> Self {
        self.merge(other, Interval::widen)
    }

    fn result(op: &Op, regs: &Registers<Self>, _: &Unrolled) -> Self {
        use Opcode::*;
        match op.opcode {
            Alu(..) => Self::arithmetic(op, regs),
            Load | LoadSigned => Self::loaded(op, regs),
            LoadWide => Self::number(op.wide_constant().map_or(Interval::ANY, Interval::exactly)),
            Atomic(_) | LoadLegacy { .. } | Call => Self::UNKNOWN,
            Store | StoreImmediate | Jump | LongJump | Branch(..) | MayGoto | Exit => Self::UNSET,
        }
    }

    fn unrolled(turns: &Unrolled) -> u32 {
        turns.0
    }

    fn is_taken(jump: &Op, regs: &Registers<Self>, turns: &Unrolled) -> Option<bool> {
        let sides = [regs[jump.dst].detail, Self::operand(jump, regs)];
        let [a, b] = sides.map(|side| side.as_number().constant().filter(|_| turns.0 > 0));
        compare(jump, a? as u64, b? as u64)
    }

    fn low_word(self) -> Self {
        Self::number(self.as_number().low_half())
    }

    fn narrow(jump: &Op, is_taken: bool, regs: &mut Registers<Self>) {
        let sides = [regs[jump.dst].detail, Self::operand(jump, regs)];
        if sides.into_iter().any(Self::is_packet_pointer) {
            return;
        }
        let [left, right] = Interval::narrowed(jump, is_taken, sides.map(Self::as_number));
        regs[jump.dst].detail = Self::number(left);
        if jump.reads_source() {
            regs[jump.src].detail = Self::number(right);
        }
    }
}
