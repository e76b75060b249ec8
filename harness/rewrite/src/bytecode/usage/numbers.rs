//! What an op makes of two numbers, and of the bits in which they vary.

use libbpf_sys as k;

use crate::bytecode::op::Op;

/// `None` for an operation that header parsers don't use.
pub fn evaluate(op: &Op, a: u64, b: u64) -> Option<u64> {
    if op.operation() == k::BPF_END {
        // In the 32-bit class, only the conversion to big-endian swaps.
        let swaps = op.class() == k::BPF_ALU64 || op.has_register_source();
        let unused = 64_u32.checked_sub(op.imm as u32)?;
        let high = a.checked_shl(unused)?;
        let unswapped = high >> unused;
        return Some(if swaps { high.swap_bytes() } else { unswapped });
    }
    let bits = if op.class() == k::BPF_ALU64 { 64 } else { 32 };
    let cut = |value: u64| value & u64::MAX >> (64 - bits);
    let (a, b) = (cut(a), cut(b));
    // An offset makes a move or a division signed.
    Some(cut(match (op.off == 0).then(|| op.operation())? {
        k::BPF_MOV => b,
        k::BPF_ADD => a.wrapping_add(b),
        k::BPF_SUB => a.wrapping_sub(b),
        k::BPF_MUL => a.wrapping_mul(b),
        k::BPF_AND => a & b,
        k::BPF_OR => a | b,
        k::BPF_XOR => a ^ b,
        k::BPF_LSH => a << (b % bits),
        k::BPF_RSH => a >> (b % bits),
        _ => return None,
    }))
}

/// The bits of an ALU op's result that may vary, given those of its operands and any that is constant.
pub fn spread(op: &Op, [a, b]: [u64; 2], [own, operand]: [Option<u64>; 2]) -> u64 {
    let a = if op.operation() == k::BPF_MOV { 0 } else { a };
    let by_bits = match (op.operation(), own, operand) {
        _ if a | b == 0 => Some(0),
        (k::BPF_AND | k::BPF_LSH | k::BPF_RSH, _, Some(fixed)) => evaluate(op, a, fixed),
        (k::BPF_AND, Some(fixed), _) => evaluate(op, fixed, b),
        (k::BPF_MOV | k::BPF_END, ..) => evaluate(op, a, b),
        (k::BPF_AND | k::BPF_OR | k::BPF_XOR, ..) => Some(a | b),
        _ => None,
    };
    by_bits.unwrap_or(u64::MAX)
}

/// Whether a conditional jump is taken with these two numbers.
pub fn compare(jump: &Op, a: u64, b: u64) -> Option<bool> {
    let unused = if jump.class() == k::BPF_JMP32 { 32 } else { 0 };
    let (a, b) = (a << unused, b << unused);
    let (signed_a, signed_b) = (a as i64, b as i64);
    Some(match jump.operation() {
        k::BPF_JEQ => a == b,
        k::BPF_JNE => a != b,
        k::BPF_JSET => a & b != 0,
        k::BPF_JGT => a > b,
        k::BPF_JGE => a >= b,
        k::BPF_JLT => a < b,
        k::BPF_JLE => a <= b,
        k::BPF_JSGT => signed_a > signed_b,
        k::BPF_JSGE => signed_a >= signed_b,
        k::BPF_JSLT => signed_a < signed_b,
        k::BPF_JSLE => signed_a <= signed_b,
        _ => return None,
    })
}
