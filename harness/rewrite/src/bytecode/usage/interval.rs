//! Interval arithmetic on a register's value, read as a signed 64-bit number.

use crate::bytecode::op::{Alu, Bits, Op, Opcode, Test};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Interval {
    pub min: i64,
    pub max: i64,
}

impl Interval {
    pub const ANY: Self = Self::new(i64::MIN, i64::MAX);
    const WORD: Self = Self::new(0, u32::MAX as i64);
    /// Values that compare the same as 32 or 64 bits, signed or unsigned.
    pub const SMALL: Self = Self::new(0, i32::MAX as i64);

    pub const fn new(min: i64, max: i64) -> Self {
        Self { min, max }
    }

    pub const fn exactly(value: i64) -> Self {
        Self::new(value, value)
    }

    pub fn of_bits(bits: u32) -> Self {
        match bits {
            0..64 => Self::new(0, (u64::MAX >> 1 >> (63 - bits)) as i64),
            _ => Self::ANY,
        }
    }

    /// For 1 to 64 bits.
    pub fn of_signed_bits(bits: u32) -> Self {
        Self::new(i64::MIN >> (64 - bits), i64::MAX >> (64 - bits))
    }

    pub fn constant(self) -> Option<i64> {
        (self.min == self.max).then_some(self.min)
    }

    /// For an interval without negative values.
    pub fn may_have_bit(self, bit: i64) -> bool {
        self.max >= bit && self.constant().is_none_or(|flags| flags & bit != 0)
    }

    pub fn hull(self, other: Self) -> Self {
        Self::new(self.min.min(other.min), self.max.max(other.max))
    }

    /// Drops each bound that `other` exceeds.
    pub fn widen(mut self, other: Self) -> Self {
        if other.min < self.min {
            self.min = i64::MIN;
        }
        if other.max > self.max {
            self.max = i64::MAX;
        }
        self
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.min <= other.max && other.min <= self.max
    }

    pub fn is_within(self, other: Self) -> bool {
        self.hull(other) == other
    }

    pub fn low_half(self) -> Self {
        if self.is_within(Self::WORD) {
            self
        } else {
            Self::WORD
        }
    }

    /// For an operation whose extremes lie at its operands' bounds.
    fn by_corners(self, other: Self, apply: fn(i64, i64) -> Option<i64>) -> Self {
        let corner = |a, b| apply(a, b).map_or(Self::ANY, Self::exactly);
        let edge = |a| corner(a, other.min).hull(corner(a, other.max));
        edge(self.min).hull(edge(self.max))
    }

    pub fn plus(self, other: Self) -> Self {
        self.by_corners(other, i64::checked_add)
    }

    pub fn minus(self, other: Self) -> Self {
        self.by_corners(other, i64::checked_sub)
    }

    /// The result of an ALU op on `self` and `operand`.
    pub fn after(self, op: &Op, operand: Self) -> Self {
        use Alu::*;
        let Opcode::Alu(alu, bits) = op.opcode else {
            return Self::ANY;
        };
        match (bits, alu) {
            (Bits::B64, _) => self.combine(alu, operand, 64),
            (Bits::B32, Arsh) if !self.is_within(Self::SMALL) => Self::WORD,
            (Bits::B32, SignedDiv | SignedMod) if !self.hull(operand).is_within(Self::SMALL) => {
                Self::WORD
            }
            (Bits::B32, Rsh | Arsh | Div | Mod | SignedDiv | SignedMod) => {
                self.low_half().combine(alu, operand.low_half(), 32)
            }
            // The low half of these depends only on the operands' low halves.
            (Bits::B32, Add | Sub | Mul | And | Or | Xor | Lsh | Neg | Mov | MovSigned(_)) => {
                self.combine(alu, operand, 32).low_half()
            }
            (Bits::B32, Cast | Swap(_) | Truncate(_)) => Self::ANY,
        }
    }

    fn combine(self, alu: Alu, operand: Self, bits: i64) -> Self {
        use Alu::*;
        let shift = operand.constant().filter(|by| (0..bits).contains(by));
        let [is_positive, operand_is_positive] = [self, operand].map(|side| side.min >= 0);
        let are_positive = is_positive && operand_is_positive;
        let kept_within = |value: Self, range| if value.is_within(range) { value } else { range };
        match (alu, shift) {
            (Mov, _) => operand,
            (MovSigned(from), _) => kept_within(operand, Self::of_signed_bits(from)),
            (Truncate(to), _) => kept_within(self, Self::of_bits(to)),
            (Swap(of), _) => Self::of_bits(of),
            (Add, _) => self.plus(operand),
            (Sub, _) => self.minus(operand),
            (Mul, _) => self.by_corners(operand, i64::checked_mul),
            (And, _) if are_positive => Self::new(0, self.max.min(operand.max)),
            (And, _) if operand_is_positive => Self::new(0, operand.max),
            (Or | Xor, _) if are_positive => {
                Self::of_bits(64 - (self.max | operand.max).leading_zeros())
            }
            (Lsh, Some(by @ ..63)) => self.by_corners(Self::exactly(1 << by), i64::checked_mul),
            (Rsh, Some(by)) if !is_positive => Self::of_bits(64 - by as u32),
            (Rsh | Arsh, Some(by)) => Self::new(self.min >> by, self.max >> by),
            (SignedDiv, _) if are_positive => self.combine(Div, operand, bits),
            (SignedMod, _) if are_positive => self.combine(Mod, operand, bits),
            (Mod, _) if operand.min > 0 => Self::new(0, operand.max - 1),
            (And | Rsh | Div | Mod, _) if is_positive => Self::new(0, self.max),
            (And | Or | Xor | Lsh | Rsh | Arsh | Div | Mod, _) => Self::ANY,
            (SignedDiv | SignedMod | Neg | Cast, _) => Self::ANY,
        }
    }

    /// Refines a comparison's two operands, given its outcome.
    pub fn narrowed(jump: &Op, is_taken: bool, [left, right]: [Self; 2]) -> [Self; 2] {
        let Opcode::Branch(test, bits) = jump.opcode else {
            return [left, right];
        };
        if bits == Bits::B32 && !left.hull(right).is_within(Self::SMALL) {
            return [left, right];
        }
        let (is_signed, left_is_less, is_strict) = match test {
            Test::Eq | Test::Ne if is_taken == (test == Test::Eq) => {
                return [left.cut_to(right), right.cut_to(left)];
            }
            Test::Lt => (false, true, true),
            Test::Le => (false, true, false),
            Test::Gt => (false, false, true),
            Test::Ge => (false, false, false),
            Test::SignedLt => (true, true, true),
            Test::SignedLe => (true, true, false),
            Test::SignedGt => (true, false, true),
            Test::SignedGe => (true, false, false),
            Test::Eq | Test::Ne | Test::Set => return [left, right],
        };
        let gap = i64::from(is_strict == is_taken);
        if left_is_less == is_taken {
            Self::ordered(left, right, gap, is_signed)
        } else {
            let [right, left] = Self::ordered(right, left, gap, is_signed);
            [left, right]
        }
    }

    /// Refines both, given that `lower + gap <= upper`.
    fn ordered(mut lower: Self, upper: Self, gap: i64, is_signed: bool) -> [Self; 2] {
        if !is_signed {
            // As an unsigned number, a negative one is larger than any other.
            if upper.min < 0 {
                return [lower, upper];
            }
            lower = lower.cut_to(Self::new(0, i64::MAX));
        }
        [
            lower.cut_to(Self::new(i64::MIN, upper.max.saturating_sub(gap))),
            upper.cut_to(Self::new(lower.min.saturating_add(gap), i64::MAX)),
        ]
    }

    /// Never returns an empty interval. A branch that seems dead is still followed, since a loader
    /// may change a constant.
    fn cut_to(self, limits: Self) -> Self {
        if self.overlaps(limits) {
            Self::new(self.min.max(limits.min), self.max.min(limits.max))
        } else {
            self
        }
    }
}

#[cfg(test)]
mod tests {
    use libbpf_sys as k;

    use super::*;
    use crate::bytecode::tests::instructions;
    use crate::bytecode::usage::numbers::evaluate;

    /// A value, and an interval that holds it.
    fn sample(rng: &mut fastrand::Rng) -> (i64, Interval) {
        let centre = [
            0,
            0,
            32,
            1 << 7,
            1 << 15,
            1 << 31,
            1 << 32,
            i64::MAX,
            i64::MIN,
        ][rng.usize(..9)];
        let mut near = || centre.wrapping_add(rng.i64(-40..40) * rng.i64(0..2));
        let [value, a, b] = [near(), near(), near()];
        let interval = [a, b].map(Interval::exactly).into_iter();
        let hull = interval.fold(Interval::exactly(value), Interval::hull);
        (value, [hull, Interval::exactly(value)][rng.usize(..2)])
    }

    fn op(class: u32, operation: u32) -> Op {
        Op::new(class | operation | k::BPF_X, 0, 0, 0, 0)
    }

    /// As unsigned and as signed numbers of that many bits.
    fn read(value: i64, bits: u32) -> (u64, i64) {
        let high = value << (64 - bits);
        (high as u64 >> (64 - bits), high >> (64 - bits))
    }

    fn holds(interval: Interval, value: i64) -> bool {
        interval.overlaps(Interval::exactly(value))
    }

    #[test]
    fn every_result_lies_within_its_bounds() {
        let mut rng = fastrand::Rng::with_seed(20);
        let all = instructions::all();
        for _ in 0..20_000 {
            let ((left, own), (right, operand)) = (sample(&mut rng), sample(&mut rng));
            for op in &all {
                if let Some(result) = evaluate(op, left as u64, right as u64) {
                    let bounds = own.after(op, operand);
                    assert!(
                        holds(bounds, result as i64),
                        "{op:?} {own:?} {operand:?}: {result} {bounds:?}"
                    );
                }
            }
        }
    }

    #[test]
    fn a_branch_never_rules_out_the_values_that_took_it() {
        let mut rng = fastrand::Rng::with_seed(21);
        for _ in 0..20_000 {
            let ((left, own), (right, other)) = (sample(&mut rng), sample(&mut rng));
            for (class, bits) in [(k::BPF_JMP32, 32), (k::BPF_JMP, 64)] {
                let ((a, signed_a), (b, signed_b)) = (read(left, bits), read(right, bits));
                for (test, is_taken) in [
                    (k::BPF_JEQ, a == b),
                    (k::BPF_JNE, a != b),
                    (k::BPF_JSET, a & b != 0),
                    (k::BPF_JLT, a < b),
                    (k::BPF_JLE, a <= b),
                    (k::BPF_JGT, a > b),
                    (k::BPF_JGE, a >= b),
                    (k::BPF_JSLT, signed_a < signed_b),
                    (k::BPF_JSLE, signed_a <= signed_b),
                    (k::BPF_JSGT, signed_a > signed_b),
                    (k::BPF_JSGE, signed_a >= signed_b),
                ] {
                    let narrowed = Interval::narrowed(&op(class, test), is_taken, [own, other]);
                    assert!(
                        holds(narrowed[0], left) && holds(narrowed[1], right),
                        "{bits} {test:#x} {left} {right}: {narrowed:?}"
                    );
                }
            }
        }
    }
}
