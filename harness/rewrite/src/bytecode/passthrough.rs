//! Proves, where it can, that a program passes every packet unchanged.

use libbpf_sys as k;

use super::Code;
use super::dataflow::{Dataflow, Value};
use super::op::{tc, xdp};
use hookbench_record::model::Family;

/// Helpers that leave the packet and its fate alone.
const READ_ONLY: [u32; 26] = [
    k::BPF_FUNC_map_lookup_elem,
    k::BPF_FUNC_map_update_elem,
    k::BPF_FUNC_map_delete_elem,
    k::BPF_FUNC_ktime_get_ns,
    k::BPF_FUNC_ktime_get_boot_ns,
    k::BPF_FUNC_ktime_get_coarse_ns,
    k::BPF_FUNC_jiffies64,
    k::BPF_FUNC_get_prandom_u32,
    k::BPF_FUNC_get_smp_processor_id,
    k::BPF_FUNC_trace_printk,
    k::BPF_FUNC_trace_vprintk,
    k::BPF_FUNC_perf_event_output,
    k::BPF_FUNC_ringbuf_output,
    k::BPF_FUNC_ringbuf_reserve,
    k::BPF_FUNC_ringbuf_submit,
    k::BPF_FUNC_ringbuf_discard,
    k::BPF_FUNC_spin_lock,
    k::BPF_FUNC_spin_unlock,
    k::BPF_FUNC_csum_diff,
    k::BPF_FUNC_fib_lookup,
    k::BPF_FUNC_loop,
    k::BPF_FUNC_xdp_load_bytes,
    k::BPF_FUNC_xdp_get_buff_len,
    k::BPF_FUNC_skb_load_bytes,
    k::BPF_FUNC_skb_pull_data,
    // Its targets are checked in their turn.
    k::BPF_FUNC_tail_call,
];

/// How the program might drop or change a packet. `None` is a proof that it doesn't.
pub fn possible_harm(code: &Code, hook: Family) -> Option<&'static str> {
    let Ok(flow) = Dataflow::of(code) else {
        return Some("is too complex to be shown harmless");
    };
    let passes = |verdict| match (hook, verdict) {
        (Family::Xdp, Value::Constant(code)) => code as i32 == xdp::PASS,
        (Family::Tc, Value::Constant(code)) => [tc::OK, tc::UNSPEC].contains(&(code as i32)),
        _ => false,
    };
    for (index, function) in code.functions.iter().enumerate() {
        for (at, op) in function.ops.iter().enumerate() {
            let regs = flow.regs(index, at);
            let is_own_memory = matches!(
                regs[usize::from(op.dst)],
                Value::Other | Value::Stack { exact: true, .. }
            );
            if op.is_store() && !is_own_memory {
                return Some("may write to packets");
            }
            if op.is_kfunc_call() || op.helper().is_some_and(|id| !READ_ONLY.contains(&id)) {
                return Some("calls a helper or kfunc that may change or redirect packets");
            }
            if index == 0 && op.is_exit() && !passes(regs[0]) {
                return Some("may drop or redirect packets");
            }
        }
    }
    None
}
