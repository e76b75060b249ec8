//! Tells whether anything reads the result of a call. Where nothing does, the compiler may have
//! left r0 unset in the callee, and the verifier rejects a read of it.

use std::collections::BTreeSet;

use libbpf_sys as k;

use super::Code;
use super::op::{Op, R0, Target};

/// Of the call at this op of this function. A result that is returned is followed into the callers.
pub fn is_result_read(code: &Code, function: usize, call: usize) -> bool {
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
            pending.extend(places_after_calls_to(code, function));
        } else if !sets_r0(op) {
            pending.extend(op.falls_through().then_some((function, at + 1)));
            if let Target::Op(to) = op.target {
                pending.push((function, to));
            }
        }
    }
    false
}

fn places_after_calls_to(code: &Code, callee: usize) -> Vec<(usize, usize)> {
    let mut places = Vec::new();
    for (index, function) in code.functions.iter().enumerate() {
        for (at, op) in function.ops.iter().enumerate() {
            if op.target == Target::Function(callee) {
                places.push((index, at + 1));
            }
        }
    }
    places
}

fn reads_r0(op: &Op) -> bool {
    if op.is_arithmetic() || op.is_conditional_jump() {
        let is_move = op.is_arithmetic() && op.operation() == k::BPF_MOV;
        return op.dst == R0 && !is_move || op.reads_source() && op.src == R0;
    }
    let stores_it = op.class() == k::BPF_STX && op.is_store() && op.src == R0;
    op.base() == Some(R0) || stores_it || op.atomic() == Some(k::BPF_CMPXCHG)
}

fn sets_r0(op: &Op) -> bool {
    let has_result = op.is_arithmetic() || op.is_wide() || op.base().is_some() && !op.is_store();
    op.is_call() || has_result && op.dst == R0
}
