//! The abstract domain for GRO: constant propagation from known header bytes, and taint tracking of the
//! bits in which a merged skb may not show what a segment had.

use itertools::Itertools;
use libbpf_sys as k;

use super::headers::{Byte, Headers, Offset};
use crate::bytecode::dataflow::{CONTEXT, Domain, Registers};
use crate::bytecode::op::{Alu, Bits, Op, Opcode, Test, xdp_md};
use crate::bytecode::usage::Interval;
use crate::bytecode::usage::numbers::{compare, evaluate, spread};

/// No skb is longer, without BIG TCP.
const LONGEST: i64 = 1 << 17;

pub struct Merged {
    pub headers: Headers,
    /// Whether the program is given each segment's own length.
    pub has_lengths: bool,
}

/// `times * units + plus` for the extra units of a sized header, ORed with some unknown bits.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Size {
    header: u8,
    times: u16,
    plus: u16,
    unknown: u32,
    varying: u32,
}

/// What a register holds. Anything untracked, such as a narrow stack slot, counts as the same in
/// all segments. So an analysis must check that no varying value is ever stored.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Taint {
    Unset,
    Number(u64),
    /// The same for all segments.
    OneOf([u64; 3]),
    /// A number, or a pointer to something other than the packet, in which these bits may vary.
    Varies(u64),
    Sized(Size),
    /// A length within these bounds, and whether it varies.
    Length(Interval, bool),
    /// A header's length field in network byte order, which is at least this.
    LengthField(u8),
    /// A pointer at this offset. Without an offset, it may also be any invariant value.
    Packet(Option<Offset>),
    /// `data_end`.
    End,
}
use Taint::*;

impl Taint {
    const SAME: Self = Varies(0);
    const VARYING: Self = Varies(u64::MAX);

    /// Whether it is a number, or a pointer to something other than the packet, that doesn't vary.
    pub fn is_invariant(self) -> bool {
        self.varying_bits() == 0
    }

    fn varying_bits(self) -> u64 {
        match self {
            Unset | Number(_) | OneOf(_) | Length(_, false) => 0,
            Varies(bits) => bits,
            Sized(size) => size.varying.into(),
            Length(_, true) | LengthField(_) | Packet(_) | End => u64::MAX,
        }
    }

    fn constant(self) -> Option<u64> {
        if let Number(n) = self { Some(n) } else { None }
    }

    /// All that it can be, if that is known.
    fn choices(self) -> Option<[u64; 3]> {
        match self {
            OneOf(choices) => Some(choices),
            other => other.constant().map(|number| [number; 3]),
        }
    }

    fn among(choices: impl IntoIterator<Item = u64>) -> Self {
        match choices.into_iter().sorted().dedup().collect_vec()[..] {
            [a] => Number(a),
            [a, b] => OneOf([a, b, b]),
            [a, b, c] => OneOf([a, b, c]),
            _ => Self::SAME,
        }
    }

    /// The second operand of an ALU op or a jump.
    pub fn operand(op: &Op, regs: &Registers<Self>) -> Self {
        if op.reads_source() {
            return regs[op.src].detail;
        }
        op.immediate()
            .map_or(Self::SAME, |value| Number(i64::from(value) as u64))
    }

    fn of_bytes(bytes: &[Byte], headers: &Headers) -> Self {
        let little_endian = |bytes: &[Byte], bits: fn(Byte) -> Option<u8>| {
            let mut from_the_top = bytes.iter().rev();
            from_the_top.try_fold(0, |high: u64, &byte| {
                Some(high << 8 | u64::from(bits(byte)?))
            })
        };
        let varying = little_endian(bytes, |byte| Some(byte.varying_bits())).unwrap_or(u64::MAX);
        match *bytes {
            [Byte::OneOf(protocols)] => Self::among(protocols.map(|of| of.0.into())),
            [Byte::Length(least), _] => LengthField(least),
            [Byte::Size(header), ref later @ ..] if later.len() < 4 => {
                let of = headers.sized[usize::from(header)];
                Sized(Size {
                    header,
                    times: of.times,
                    plus: of.plus,
                    unknown: u32::MAX << 8 & u32::MAX >> (24 - 8 * later.len())
                        | u32::from(of.other_bits),
                    varying: varying as u32,
                })
            }
            _ => {
                let known = |byte| {
                    if let Byte::Is(value) = byte {
                        Some(value)
                    } else {
                        None
                    }
                };
                little_endian(bytes, known).map_or(Varies(varying), Number)
            }
        }
    }

    fn loaded(op: &Op, regs: &Registers<Self>, headers: &Headers) -> Self {
        let base = regs[op.base().unwrap_or(op.src)];
        let field = op.offset().filter(|_| base.value == CONTEXT);
        match (base.detail, op.offset()) {
            _ if field == Some(xdp_md::DATA) => Packet(Some(Offset::default())),
            _ if field == Some(xdp_md::DATA_END) => End,
            _ if matches!(
                field,
                Some(xdp_md::INGRESS_IFINDEX | xdp_md::RX_QUEUE_INDEX)
            ) =>
            {
                Self::SAME
            }
            _ if base.value.may_be_context() => Self::VARYING,
            (Packet(Some(mut at)), Some(offset)) => {
                at.bytes = at.bytes.saturating_add(offset.into());
                let bytes = headers.part(at, op.width() as u64);
                match bytes.map_or(Self::VARYING, |bytes| Self::of_bytes(bytes, headers)) {
                    loaded if op.opcode == Opcode::Load => loaded,
                    loaded if loaded.is_invariant() => Self::SAME,
                    _ => Self::VARYING,
                }
            }
            (pointer, _) if pointer.is_invariant() => Self::SAME,
            _ => Self::VARYING,
        }
    }

    /// The bytes from this offset to the packet's end.
    fn length_from(start: Option<Offset>, merged: &Merged) -> Self {
        let least = start.and_then(|at| (merged.headers.shortest as i64).checked_sub(at.bytes));
        match least.filter(|least| (0..=merged.headers.shortest as i64).contains(least)) {
            Some(least) => Length(Interval::new(least, LONGEST), !merged.has_lengths),
            None if merged.has_lengths => Self::SAME,
            None => Self::VARYING,
        }
    }

    fn moved(at: Option<Offset>, by: Self, sign: i64, headers: &Headers) -> Self {
        let plus = |bytes: i64, sizes: u8| {
            let at = at?;
            Some(Offset {
                bytes: at.bytes.checked_add(bytes.checked_mul(sign)?)?,
                sizes: at.sizes + sizes,
            })
        };
        let is_next = |size: Size| {
            let is_in_bytes = size.times == headers.sized[usize::from(size.header)].unit;
            is_in_bytes
                && size.unknown == 0
                && sign > 0
                && at.is_some_and(|at| at.sizes == size.header)
        };
        match by {
            Number(by) => Packet(plus(by as i64, 0)),
            Sized(size) if is_next(size) => Packet(plus(size.plus.into(), 1)),
            // The operands may be the other way round, with `by` as the pointer.
            _ if by.is_invariant() || by == Packet(None) => Packet(None),
            _ => Self::VARYING,
        }
    }

    fn calculated(op: &Op, own: Self, operand: Self, merged: &Merged) -> Self {
        let Opcode::Alu(alu, bits) = op.opcode else {
            return Self::VARYING;
        };
        let (is_wide, headers) = (bits == Bits::B64, &merged.headers);
        let own = if alu.is_a_move() { Number(0) } else { own };
        let known = match (alu, own, operand) {
            _ if op.is_copy() => Some(operand),
            (Alu::Sub, Packet(_), End) if merged.has_lengths => Some(Self::SAME),
            (Alu::Sub, End, Packet(at)) => Some(Self::length_from(at, merged)),
            (Alu::Sub, Packet(Some(a)), Packet(Some(b))) if is_wide => {
                Some(match a.sizes == b.sizes {
                    true => Number(a.bytes.wrapping_sub(b.bytes) as u64),
                    false => Self::SAME,
                })
            }
            (Alu::Add, Packet(at), by) | (Alu::Add, by, Packet(at)) if is_wide => {
                Some(Self::moved(at, by, 1, headers))
            }
            (Alu::Sub, Packet(at), by) if is_wide => Some(Self::moved(at, by, -1, headers)),
            (Alu::Swap(16), LengthField(least), _) => {
                Some(Length(Interval::new(least.into(), u16::MAX.into()), true))
            }
            (_, Length(bounds, varies), Number(n)) => Some(Length(
                bounds.after(op, Interval::exactly(n as i64)),
                varies,
            )),
            (Alu::Mov | Alu::MovSigned(_), _, Length(bounds, varies)) => {
                Some(Length(bounds.after(op, bounds), varies))
            }
            (_, Sized(size), Number(n)) => size.after(op, headers, |value| evaluate(op, value, n)),
            (Alu::Mov | Alu::MovSigned(_), _, Sized(size)) => {
                size.after(op, headers, |value| evaluate(op, 0, value))
            }
            (_, Number(a), Number(b)) => evaluate(op, a, b).map(Number),
            _ => own.choices().zip(operand.choices()).and_then(|(a, b)| {
                let results = a
                    .into_iter()
                    .cartesian_product(b)
                    .map(|(a, b)| evaluate(op, a, b));
                results.collect::<Option<Vec<u64>>>().map(Self::among)
            }),
        };
        let both = [own, operand];
        known.unwrap_or_else(|| {
            Varies(spread(
                op,
                both.map(Self::varying_bits),
                both.map(Self::constant),
            ))
        })
    }
}

impl Size {
    /// `None` unless the op, which computes `apply`, keeps it of this form.
    fn after(
        self,
        op: &Op,
        headers: &Headers,
        apply: impl Fn(u64) -> Option<u64>,
    ) -> Option<Taint> {
        let is_bitwise = matches!(
            op.alu(),
            Some(Alu::And | Alu::Lsh | Alu::Rsh | Alu::Mov | Alu::MovSigned(_))
        );
        let bits = |bits: u32| match is_bitwise {
            true => u32::try_from(apply(bits.into())?).ok(),
            false => (bits == 0).then_some(0),
        };
        let result = |units: u64| apply(u64::from(self.times) * units + u64::from(self.plus));
        let plus = result(0)?;
        let times = u16::try_from(result(1)?.checked_sub(plus)?).ok()?;
        let size = Self {
            times,
            plus: plus.try_into().ok()?,
            unknown: bits(self.unknown)?,
            varying: bits(self.varying)?,
            ..self
        };
        let mut all = 2..=u64::from(headers.sized[usize::from(self.header)].most);
        all.all(|units| result(units) == Some(u64::from(times) * units + plus))
            .then_some(Sized(size))
    }
}

/// Whether a jump is taken with `number` on one side and anything within `bounds` on the other.
fn compare_with_all(jump: &Op, bounds: Interval, number: u64, is_left: bool) -> Option<bool> {
    let number = Interval::exactly(number as i64);
    let is_decided_by_ends = match jump.opcode {
        Opcode::Branch(Test::Set, _) => false,
        Opcode::Branch(Test::Eq | Test::Ne, _) => !bounds.overlaps(number),
        _ => true,
    };
    let [at_min, at_max] = [bounds.min, bounds.max].map(|end| match is_left {
        true => compare(jump, end as u64, number.min as u64),
        false => compare(jump, number.min as u64, end as u64),
    });
    let is_small = bounds.hull(number).is_within(Interval::SMALL);
    at_min.filter(|_| is_small && is_decided_by_ends && at_min == at_max)
}

impl Domain for Taint {
    type Assumptions = Merged;

    const UNSET: Self = Unset;
    const UNKNOWN: Self = Self::SAME;

    fn unrolled(_: &Merged) -> u32 {
        16
    }

    fn join(self, other: Self) -> Self {
        match (self, other) {
            (Unset, known) | (known, Unset) => known,
            _ if self == other => self,
            (Packet(_), Packet(_)) => Packet(None),
            (Packet(_), plain) | (plain, Packet(_)) if plain.is_invariant() => Packet(None),
            _ => match self.choices().zip(other.choices()) {
                Some((a, b)) => Self::among(a.into_iter().chain(b)),
                None => Varies(self.varying_bits() | other.varying_bits()),
            },
        }
    }

    fn result(op: &Op, regs: &Registers<Self>, merged: &Merged) -> Self {
        use Opcode::*;
        match op.opcode {
            Load | LoadSigned | Atomic(_) => Self::loaded(op, regs, &merged.headers),
            Alu(..) => Self::calculated(op, regs[op.dst].detail, Self::operand(op, regs), merged),
            Call if op.helper() == Some(k::BPF_FUNC_xdp_get_buff_len) => {
                Self::length_from(Some(Offset::default()), merged)
            }
            Call => Self::SAME,
            LoadWide => op
                .wide_constant()
                .map_or(Self::SAME, |value| Number(value as u64)),
            LoadLegacy { .. } => Self::VARYING,
            Store | StoreImmediate | Jump | LongJump | Branch(..) | MayGoto | Exit => Unset,
        }
    }

    fn is_taken(jump: &Op, regs: &Registers<Self>, merged: &Merged) -> Option<bool> {
        let sides = [regs[jump.dst].detail, Self::operand(jump, regs)];
        match sides {
            [Number(a), Number(b)] => return compare(jump, a, b),
            [Length(bounds, _), Number(n)] => return compare_with_all(jump, bounds, n, true),
            [Number(n), Length(bounds, _)] => return compare_with_all(jump, bounds, n, false),
            _ => {}
        }
        if let [Some(a), Some(b)] = sides.map(Self::choices) {
            let outcomes = a
                .into_iter()
                .cartesian_product(b)
                .map(|(a, b)| compare(jump, a, b));
            return outcomes.dedup().exactly_one().ok()?;
        }
        // A pointer within the shortest segment compares the same with its end as with any later
        // end.
        let shortest = merged.headers.shortest as u64;
        let with_end_at = |end: u64| {
            let [a, b] = sides.map(|side| match side {
                Packet(Some(at)) => u64::try_from(at.bytes).ok().filter(|&at| at <= shortest),
                End => Some(end),
                _ => None,
            });
            compare(jump, a?, b?)
        };
        let is_an_order =
            matches!(jump.opcode, Opcode::Branch(test, Bits::B64) if test != Test::Set);
        let are_comparable =
            !matches!(sides, [Packet(Some(a)), Packet(Some(b))] if a.sizes != b.sizes);
        with_end_at(shortest).filter(|&taken| {
            is_an_order && are_comparable && with_end_at(shortest + 1) == Some(taken)
        })
    }

    fn narrow(jump: &Op, is_taken: bool, regs: &mut Registers<Self>) {
        if let [OneOf(choices), Number(n)] = [regs[jump.dst].detail, Self::operand(jump, regs)] {
            let fitting = choices
                .into_iter()
                .filter(|&a| compare(jump, a, n) != Some(!is_taken));
            regs[jump.dst].detail = Self::among(fitting);
        }
    }

    fn low_word(self) -> Self {
        match self {
            Sized(_) => self,
            Length(bounds, varies) => Length(bounds.low_half(), varies),
            _ => match self.choices() {
                Some(choices) => Self::among(choices.map(|number| u64::from(number as u32))),
                None => Self::SAME,
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bytecode::tests::instructions;

    /// What is known of a register, and its value in each of two segments.
    fn register(rng: &mut fastrand::Rng) -> (Taint, [u64; 2]) {
        let mut bits = || (rng.u64(..256) << rng.u32(..57)) | (rng.u64(..64) * rng.u64(..2));
        let (value, varying, flipped) = (bits(), bits(), bits());
        match rng.u8(..3) {
            0 => (Number(value), [value; 2]),
            1 => (Taint::SAME, [value; 2]),
            _ => (Varies(varying), [value, value ^ varying & !flipped]),
        }
    }

    #[test]
    fn a_result_differs_only_in_the_bits_that_are_said_to_vary() {
        let mut rng = fastrand::Rng::with_seed(33);
        let mut narrow = 0;
        let merged = Merged {
            headers: Headers::default(),
            has_lengths: false,
        };
        let mut all = instructions::all();
        all.retain(|op| evaluate(op, 0, 0).is_some());
        for _ in 0..50_000 {
            let op = all[rng.usize(..all.len())];
            let [(own, a), (operand, b)] = [(); 2].map(|()| register(&mut rng));
            let [first, second] = [0, 1].map(|at| evaluate(&op, a[at], b[at]).unwrap());
            let known = Taint::calculated(&op, own, operand, &merged);
            let unforeseen = (first ^ second) & !known.varying_bits();
            assert_eq!(unforeseen, 0, "{op:?} of {own:?} and {operand:?}");
            narrow += u32::from(first != second && known != Taint::VARYING);
        }
        assert!(narrow > 1000, "{narrow}");
    }
}
