//! Borrows registers in the middle of someone else's function.

use libbpf_sys as k;

use super::Function;
use super::op::{self, FP, Op, R6, R9, Reg};

/// The verifier won't let a register be spilled before it has been written.
pub fn with_saved_registers_set(function: Function) -> Function {
    let zeros = (R6..=R9).map(|reg| op::set(reg, 0)).collect();
    Function {
        ops: op::concat([zeros, function.ops]),
        ..function
    }
}

/// Runs `body` with two registers free for its use.
pub fn borrowing(regs: [Reg; 2], slots: [i16; 2], body: Vec<Op>) -> Vec<Op> {
    let save = (0..2).map(|i| op::store(k::BPF_DW, FP, slots[i], regs[i]));
    let restore = (0..2).map(|i| op::load(k::BPF_DW, regs[i], FP, slots[i]));
    op::concat([save.collect(), body, restore.collect()])
}
