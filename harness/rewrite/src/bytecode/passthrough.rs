//! Proves, where it can, that a program passes every packet unchanged.

use super::Bytecode;
use super::dataflow::{Dataflow, RegValue};
use super::helpers::leaves_packet_alone;
use super::op::{tc, xdp};
use hookbench_record::model::Family;

/// How the program might drop or change a packet. `None` is a proof that it doesn't.
pub fn possible_harm(code: &Bytecode, hook: Family) -> Option<&'static str> {
    let Ok(flow) = Dataflow::of(code) else {
        return Some("is too complex to be shown harmless");
    };
    let passes = |verdict| match (hook, verdict) {
        (Family::Xdp, RegValue::Constant(code)) => code as i32 == xdp::PASS,
        (Family::Tc, RegValue::Constant(code)) => [tc::OK, tc::UNSPEC].contains(&(code as i32)),
        _ => false,
    };
    code.indexed_ops().find_map(|(function, at, op)| {
        let regs = flow.regs(function, at);
        if op.is_store() && regs[op.dst] != RegValue::Other && !regs[op.dst].is_exact_stack() {
            Some("may write to packets")
        } else if op.is_kfunc_call() || op.helper().is_some_and(|id| !leaves_packet_alone(id)) {
            Some("calls a helper or kfunc that may change or redirect packets")
        } else if function == 0 && op.is_exit() && !passes(regs[0]) {
            Some("may drop or redirect packets")
        } else {
            None
        }
    })
}
