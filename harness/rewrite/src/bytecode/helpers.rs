//! What each BPF helper and kfunc means to the rewrite.
//!
//! To translate another helper, add a row to [`describe`]. Every other list here is optional: a
//! helper that it lacks is treated conservatively.

use libbpf_sys as k;

use super::op::{self, Op, R0, R1, R2, R4, R5, sk_buff};
use hookbench_record::model::Act::{self, *};

/// What a call of an XDP helper becomes at tc.
pub enum AtTc {
    Unchanged,
    /// A call of this replacement in `shims.bpf.c`, with the same arguments.
    Shim(&'static str),
    /// These instructions, which may clobber r1 to r5 as the call did.
    Inline(fn() -> Vec<Op>),
    /// A read of the packet's length.
    Length,
    /// tc has no counterpart, so the program is refused. This is the name for the error.
    Refused(&'static str),
}

/// How a helper is translated, and what any call of it implies. `usage::packet` adds the acts that
/// depend on the arguments.
pub fn describe(helper: u32) -> (AtTc, &'static [Act]) {
    use AtTc::*;
    match helper {
        k::BPF_FUNC_redirect => (Shim("redirect"), &[Redirects]),
        k::BPF_FUNC_redirect_map => (Shim("redirect_map"), &[Redirects, RedirectsByMap]),
        k::BPF_FUNC_fib_lookup => (Shim("fib_lookup"), &[ChecksMtu]),
        k::BPF_FUNC_check_mtu => (Shim("check_mtu"), &[ChecksMtu]),
        k::BPF_FUNC_xdp_adjust_head => (Shim("adjust_head"), &[]),
        k::BPF_FUNC_xdp_adjust_tail => (Shim("adjust_tail"), &[]),
        k::BPF_FUNC_xdp_adjust_meta => (Refused("bpf_xdp_adjust_meta"), &[CallsImpure]),
        k::BPF_FUNC_xdp_load_bytes => (
            Inline(|| bounds_checked(k::BPF_FUNC_skb_load_bytes)),
            &[Reads, LoadsBytes],
        ),
        k::BPF_FUNC_xdp_store_bytes => (
            Inline(|| bounds_checked(k::BPF_FUNC_skb_store_bytes)),
            &[Writes],
        ),
        k::BPF_FUNC_xdp_get_buff_len => (Length, &[TakesLength]),
        k::BPF_FUNC_tail_call => (Unchanged, &[TailCalls]),
        // It can append the packet to the event.
        k::BPF_FUNC_perf_event_output => (Unchanged, &[Records, Reads]),
        k::BPF_FUNC_map_update_elem
        | k::BPF_FUNC_map_delete_elem
        | k::BPF_FUNC_map_push_elem
        | k::BPF_FUNC_ringbuf_output
        | k::BPF_FUNC_ringbuf_reserve
        | k::BPF_FUNC_trace_printk => (Unchanged, &[Records]),
        _ if is_pure(helper) => (Unchanged, &[]),
        _ => (Unchanged, &[CallsImpure]),
    }
}

/// Checks the range as `bpf_xdp_pointer` does, since a failing skb helper would zero the buffer.
fn bounds_checked(helper: u32) -> Vec<Op> {
    const MAX_OFFSET: i32 = 0xffff;
    let (done, too_far, past_the_end) = (14, 11, 13);
    vec![
        op::mov32(R0, R2),
        op::alu(k::BPF_OR, R0, R4),
        op::jump_if(k::BPF_JGT, R0, MAX_OFFSET, too_far),
        op::mov32(R0, R2),
        op::mov32(R5, R4),
        op::alu(k::BPF_ADD, R0, R5),
        op::load(k::BPF_W, R5, R1, sk_buff::LEN),
        op::jump_if_reg(k::BPF_JGT, R0, R5, past_the_end),
        op::set(R5, 0),
        op::call_helper(helper),
        op::jump(done),
        op::set(R0, -libc::EFAULT),
        op::jump(done),
        op::set(R0, -libc::EINVAL),
    ]
}

/// XDP kfuncs, and the skb kfuncs that replace them.
pub const SKB_KFUNCS: [(&str, &str); 3] = [
    ("bpf_xdp_ct_lookup", "bpf_skb_ct_lookup"),
    ("bpf_xdp_ct_alloc", "bpf_skb_ct_alloc"),
    ("bpf_dynptr_from_xdp", "bpf_dynptr_from_skb"),
];

/// The rewrite replaces or refuses every such kfunc, so none is passed the wrong context type.
pub fn is_xdp_kfunc(name: &str) -> bool {
    name.contains("xdp")
}

pub const CLOCKS: [u32; 5] = [
    k::BPF_FUNC_ktime_get_ns,
    k::BPF_FUNC_ktime_get_coarse_ns,
    k::BPF_FUNC_ktime_get_boot_ns,
    k::BPF_FUNC_ktime_get_tai_ns,
    k::BPF_FUNC_jiffies64,
];

/// Whether a helper has no side effects, and a result that depends only on its arguments. That
/// includes the clocks, since a GRO skb's segments could all have arrived at once.
pub fn is_pure(helper: u32) -> bool {
    const PURE: [u32; 7] = [
        k::BPF_FUNC_get_smp_processor_id,
        k::BPF_FUNC_xdp_get_buff_len,
        k::BPF_FUNC_map_lookup_elem,
        k::BPF_FUNC_map_peek_elem,
        k::BPF_FUNC_tail_call,
        k::BPF_FUNC_xdp_load_bytes,
        k::BPF_FUNC_loop,
    ];
    PURE.contains(&helper) || CLOCKS.contains(&helper)
}

/// `None` where it isn't known, or is five.
pub fn argument_count(helper: u32) -> Option<usize> {
    Some(match helper {
        k::BPF_FUNC_get_smp_processor_id | k::BPF_FUNC_get_prandom_u32 => 0,
        k::BPF_FUNC_xdp_get_buff_len | k::BPF_FUNC_spin_lock | k::BPF_FUNC_spin_unlock => 1,
        k::BPF_FUNC_map_lookup_elem
        | k::BPF_FUNC_map_peek_elem
        | k::BPF_FUNC_map_delete_elem
        | k::BPF_FUNC_redirect
        | k::BPF_FUNC_ringbuf_submit
        | k::BPF_FUNC_ringbuf_discard
        | k::BPF_FUNC_xdp_adjust_head
        | k::BPF_FUNC_xdp_adjust_tail => 2,
        k::BPF_FUNC_tail_call | k::BPF_FUNC_redirect_map | k::BPF_FUNC_ringbuf_reserve => 3,
        k::BPF_FUNC_map_update_elem
        | k::BPF_FUNC_ringbuf_output
        | k::BPF_FUNC_fib_lookup
        | k::BPF_FUNC_xdp_load_bytes
        | k::BPF_FUNC_xdp_store_bytes
        | k::BPF_FUNC_loop => 4,
        _ => return CLOCKS.contains(&helper).then_some(0),
    })
}

/// Whether a helper leaves the packet and its verdict alone. A tail call does, as its targets are
/// checked separately.
pub fn leaves_packet_alone(helper: u32) -> bool {
    const IMPURE_BUT_PACKET_SAFE: [u32; 16] = [
        k::BPF_FUNC_map_update_elem,
        k::BPF_FUNC_map_delete_elem,
        k::BPF_FUNC_get_prandom_u32,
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
        k::BPF_FUNC_skb_load_bytes,
        k::BPF_FUNC_skb_pull_data,
    ];
    is_pure(helper) || IMPURE_BUT_PACKET_SAFE.contains(&helper)
}

/// The name of a helper whose result can depend on the hook. `check` traces the calls of these.
pub fn helper_name(helper: u32) -> Option<&'static str> {
    Some(match helper {
        k::BPF_FUNC_xdp_adjust_head => "bpf_xdp_adjust_head",
        k::BPF_FUNC_xdp_adjust_tail => "bpf_xdp_adjust_tail",
        k::BPF_FUNC_xdp_load_bytes => "bpf_xdp_load_bytes",
        k::BPF_FUNC_skb_adjust_room => "bpf_skb_adjust_room",
        k::BPF_FUNC_skb_change_head => "bpf_skb_change_head",
        k::BPF_FUNC_skb_change_tail => "bpf_skb_change_tail",
        k::BPF_FUNC_skb_pull_data => "bpf_skb_pull_data",
        k::BPF_FUNC_fib_lookup => "bpf_fib_lookup",
        k::BPF_FUNC_check_mtu => "bpf_check_mtu",
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_shim_that_a_row_names_exists() {
        let shims = crate::export::shims().unwrap();
        for helper in 0..k::__BPF_FUNC_MAX_ID {
            if let (AtTc::Shim(name), _) = describe(helper) {
                assert!(shims.contains_key(name), "{name} is not in shims.bpf.c");
            }
        }
    }
}
