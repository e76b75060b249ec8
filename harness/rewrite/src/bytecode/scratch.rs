//! Borrows registers in the middle of a function, by spilling them to unused stack slots.

use libbpf_sys as k;

use super::Function;
use super::op::{self, FP, Op, R6, R9, Reg};

/// Zeroes r6 to r9 on entry, since the verifier rejects a spill of an unwritten register.
pub fn init_callee_saved(function: &mut Function) {
    function.prepend((R6..=R9).map(|reg| op::set(reg, 0)).collect());
}

/// Two callee-saved registers that aren't among at most two `in_use`.
pub fn free_registers(in_use: &[Reg]) -> [Reg; 2] {
    let free = Vec::from_iter((R6..=R9).filter(|reg| !in_use.contains(reg)));
    [free[0], free[1]]
}

/// Runs `body` with two registers free for its use.
pub fn borrowing(regs: [Reg; 2], slots: [i16; 2], body: Vec<Op>) -> Vec<Op> {
    let save = (0..2).map(|i| op::store(k::BPF_DW, FP, slots[i], regs[i]));
    let restore = (0..2).map(|i| op::load(k::BPF_DW, regs[i], FP, slots[i]));
    op::concat([save.collect(), body, restore.collect()])
}
