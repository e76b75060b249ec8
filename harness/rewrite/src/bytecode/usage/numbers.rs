//! What an op makes of two numbers, and of the bits in which they vary.

use crate::bytecode::op::{Alu, Op, Opcode, Test};

fn unsigned(value: u64, bits: u32) -> u64 {
    value << (64 - bits) >> (64 - bits)
}

fn signed(value: u64, bits: u32) -> i64 {
    (value << (64 - bits)) as i64 >> (64 - bits)
}

/// The result of an ALU op, as RFC 9669 defines it. `None` for any other op, and for an arena's address.
pub fn evaluate(op: &Op, a: u64, b: u64) -> Option<u64> {
    let Opcode::Alu(alu, bits) = op.opcode else {
        return None;
    };
    let bits = bits as u32;
    let (a, b) = (unsigned(a, bits), unsigned(b, bits));
    let (signed_a, signed_b) = (signed(a, bits), signed(b, bits));
    let shift = b % u64::from(bits);
    let result = match alu {
        Alu::Mov => b,
        Alu::MovSigned(from) => signed(b, from) as u64,
        Alu::Cast => return None,
        Alu::Add => a.wrapping_add(b),
        Alu::Sub => a.wrapping_sub(b),
        Alu::Mul => a.wrapping_mul(b),
        Alu::Div | Alu::SignedDiv if b == 0 => 0,
        Alu::Mod | Alu::SignedMod if b == 0 => a,
        Alu::Div => a / b,
        Alu::Mod => a % b,
        Alu::SignedDiv => signed_a.wrapping_div(signed_b) as u64,
        Alu::SignedMod => signed_a.wrapping_rem(signed_b) as u64,
        Alu::And => a & b,
        Alu::Or => a | b,
        Alu::Xor => a ^ b,
        Alu::Lsh => a << shift,
        Alu::Rsh => a >> shift,
        Alu::Arsh => (signed_a >> shift) as u64,
        Alu::Neg => a.wrapping_neg(),
        Alu::Swap(of) => a.swap_bytes() >> (64 - of),
        Alu::Truncate(to) => unsigned(a, to),
    };
    Some(unsigned(result, bits))
}

/// The bits of an ALU op's result that may vary, given those of its operands and any that is constant.
pub fn spread(op: &Op, [a, b]: [u64; 2], [own, operand]: [Option<u64>; 2]) -> u64 {
    use Alu::*;
    let by_bits = op.alu().and_then(|alu| match (alu, own, operand) {
        _ if b == 0 && (a == 0 || alu.is_a_move()) => Some(0),
        (And | Lsh | Rsh | Arsh, _, Some(fixed)) => evaluate(op, a, fixed),
        (And, Some(fixed), _) => evaluate(op, fixed, b),
        (Mov | MovSigned(_) | Swap(_) | Truncate(_), ..) => evaluate(op, a, b),
        (And | Or | Xor, ..) => Some(a | b),
        (Add | Sub | Mul | Div | SignedDiv | Mod | SignedMod, ..) => None,
        (Lsh | Rsh | Arsh | Neg | Cast, ..) => None,
    });
    by_bits.unwrap_or(u64::MAX)
}

/// Whether a comparison's jump is taken with these two numbers. `None` for any other op.
pub fn compare(jump: &Op, a: u64, b: u64) -> Option<bool> {
    let Opcode::Branch(test, bits) = jump.opcode else {
        return None;
    };
    let [signed_a, signed_b] = [a, b].map(|side| signed(side, bits as u32));
    let [a, b] = [a, b].map(|side| unsigned(side, bits as u32));
    Some(match test {
        Test::Eq => a == b,
        Test::Ne => a != b,
        Test::Set => a & b != 0,
        Test::Gt => a > b,
        Test::Ge => a >= b,
        Test::Lt => a < b,
        Test::Le => a <= b,
        Test::SignedGt => signed_a > signed_b,
        Test::SignedGe => signed_a >= signed_b,
        Test::SignedLt => signed_a < signed_b,
        Test::SignedLe => signed_a <= signed_b,
    })
}
