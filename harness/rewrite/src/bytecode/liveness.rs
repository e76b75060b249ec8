//! Finds whether a call's result is live. If it isn't, the compiler may have left r0 unset in the
//! callee, and the verifier rejects any read of it.

use std::collections::BTreeSet;

use libbpf_sys as k;

use super::Bytecode;
use super::op::{BranchTarget, Op, R0};

/// `call` is the index of the call in `function`. A returned result is followed into the callers.
pub fn is_result_read(code: &Bytecode, function: usize, call: usize) -> bool {
    let mut seen = BTreeSet::new();
    let mut pending = vec![(function, call + 1)];
    while let Some((function, at)) = pending.pop() {
        let Some(op) = code.functions[function].ops.get(at) else {
            continue;
        };
        if !seen.insert((function, at)) {
            continue;
        }
        if reads_r0(op) || op.is_exit() && function == 0 {
            return true;
        }
        if op.is_exit() {
            let callee = BranchTarget::Function(function);
            let calls = code.indexed_ops().filter(|(.., op)| op.target == callee);
            pending.extend(calls.map(|(caller, at, _)| (caller, at + 1)));
        } else if !sets_r0(op) {
            let successors = code.functions[function].successors(at);
            pending.extend(successors.map(|to| (function, to)));
        }
    }
    false
}

fn reads_r0(op: &Op) -> bool {
    if op.is_arithmetic() || op.is_conditional_jump() {
        let is_move = op.is_arithmetic() && op.operation() == k::BPF_MOV;
        return op.dst == R0 && !is_move || op.reads_source() && op.src == R0;
    }
    op.base() == Some(R0) || op.stored() == Some(R0) || op.atomic() == Some(k::BPF_CMPXCHG)
}

fn sets_r0(op: &Op) -> bool {
    let has_result = op.is_arithmetic() || op.is_wide() || op.base().is_some() && !op.is_store();
    op.is_call() || has_result && op.dst == R0
}
