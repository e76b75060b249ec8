//! Does around a rewritten entry function what the kernel does around a generic XDP program: it makes
//! the packet readable, classes the skb anew and acts on the verdict.
//!
//! The kernel reads only the low half of a program's result. The high half of ours holds the XDP
//! verdict, for an instrument, and for another export that has tail-called this one.

use libbpf_sys as k;

use super::body::{Body, Needs};
use super::op::{self, FP, Op, R0, R1, R2, R3, R4, R5, R6, Reg, Target, sk_buff, tc, xdp};
use super::usage::{Act, ETHER_TYPE_AT, IPV4_AS_LOADED, Usage};
use super::{Code, Shims};
use crate::model::Family;

/// Tells our high half from another program's. The verdict goes in its last byte.
const MARK: i32 = 0x6862_7800;

/// As a number of bytes to pull.
pub const WHOLE_PACKET: u32 = u32::MAX;

/// How much of a packet a program is to find linear.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Pulled {
    pub bytes: u32,
    /// Fewer bytes with which an IPv4 frame is left as it is. Drivers copy a frame's own headers
    /// and no more, so a pull as far as IPv6's would go would cost every such frame.
    pub enough_for_ipv4: Option<u32>,
}

impl Pulled {
    pub const fn always(bytes: u32) -> Self {
        Self {
            bytes,
            enough_for_ipv4: None,
        }
    }
}

/// How many of an entry function's ops aren't the program's own.
#[derive(Debug, Clone, Copy, Default)]
pub struct Margins {
    /// At its start. These end with the context in r1, so an instrument can follow them.
    pub pull: usize,
    /// At its start, with the pull.
    pub before: usize,
    pub after: usize,
}

pub fn adapt(code: &mut Code, usage: &Usage, pulled: Pulled, shims: &Shims) -> Margins {
    let has_stages = code.calls_helper(k::BPF_FUNC_tail_call);
    let reclassifies = usage.may_change_ethernet_header();
    // A stage from another object may return anything.
    let may_bounce = usage.may(Act::Bounces) || has_stages;
    let needs = Needs {
        slots: reclassifies || may_bounce,
        survives_tail_calls_at: Some(Family::Tc),
    };
    let body = Body::take(code, 0, needs);
    let context = |reg| op::load(k::BPF_DW, reg, FP, body.context_slot);

    let mut pull = pull(pulled);
    if has_stages && usage.may(Act::Writes) {
        // The kernel unclones at the start of a tc program that writes, and returns TC_ACT_SHOT if it
        // can't. From a stage that number would mean XDP_PASS, so the entry leaves it nothing to do.
        pull = op::concat([pull, vec![op::set(R2, 0)], pull_or_drop()]);
    }
    let mut before = vec![pull.clone()];
    let mut after = vec![verdict(has_stages)];
    if reclassifies {
        before.extend([
            vec![op::store(k::BPF_DW, FP, body.context_slot, R1)],
            shims.addressing.detached().inlined(),
            vec![op::store(k::BPF_DW, FP, body.spare_slot, R0), context(R1)],
        ]);
        after.extend([
            vec![
                context(R1),
                op::load(k::BPF_DW, R2, FP, body.spare_slot),
                op::mov(R3, R6),
            ],
            shims.reclassify.detached().inlined(),
            vec![op::mov(R6, R0)],
        ]);
    }
    if may_bounce {
        let bounce = vec![
            context(R1),
            op::load(k::BPF_W, R1, R1, sk_buff::IFINDEX),
            op::set(R2, 0),
            op::call_helper(k::BPF_FUNC_redirect),
        ];
        after.push(op::when(R6, xdp::TX, bounce));
    }
    after.push(exit_with_verdict());

    let (before, after) = (op::concat(before), op::concat(after));
    let margins = Margins {
        pull: pull.len(),
        before: before.len() + body.margins[0],
        after: after.len() + body.margins[1],
    };
    code.functions[0].ops = op::concat([before, body.ops, after]);
    margins
}

/// Makes these bytes linear, or all of a shorter packet. Like generic XDP, it drops the packet
/// if it can't. It takes and leaves the context in r1.
pub fn pull(pulled: Pulled) -> Vec<Op> {
    let bytes = pulled.bytes;
    if bytes == 0 {
        return Vec::new();
    }
    let mut ops = vec![
        op::load(k::BPF_W, R3, R1, sk_buff::DATA_END),
        op::load(k::BPF_W, R2, R1, sk_buff::DATA),
        op::alu(k::BPF_SUB, R3, R2),
    ];
    let mut shortcuts = Vec::new();
    if bytes != WHOLE_PACKET {
        shortcuts.push(ops.len());
        ops.push(op::jump_if(k::BPF_JGE, R3, bytes as i32, 0));
    }
    if let Some(enough) = pulled.enough_for_ipv4 {
        let is_ipv4 = vec![
            op::load(k::BPF_W, R4, R1, sk_buff::DATA_END),
            op::mov(R5, R2),
            op::alu_imm(k::BPF_ADD, R5, (enough as i32).max(libc::ETH_HLEN)),
            op::jump_if_above(R5, R4, 6),
            op::load(k::BPF_H, R2, R2, ETHER_TYPE_AT),
            op::jump_if(k::BPF_JEQ, R2, IPV4_AS_LOADED.into(), 0),
        ];
        op::append(&mut ops, is_ipv4);
        shortcuts.push(ops.len() - 1);
    }
    ops.push(op::load(k::BPF_W, R2, R1, sk_buff::LEN));
    shortcuts.push(ops.len());
    ops.push(op::jump_if_at_least(R3, R2, 0));
    let at_most = vec![
        op::jump_if(k::BPF_JLE, R2, bytes as i32, 2),
        op::set32(R2, bytes),
    ];
    ops = op::concat([ops, at_most, pull_or_drop()]);
    for at in shortcuts {
        ops[at].target = Target::Op(ops.len());
    }
    ops
}

/// As many bytes as r2 says. With 0, that only gives a cloned skb a buffer of its own.
fn pull_or_drop() -> Vec<Op> {
    let call = vec![op::mov(R6, R1), op::call_helper(k::BPF_FUNC_skb_pull_data)];
    let drop_if_failed = vec![
        op::jump_if(k::BPF_JEQ, R0, 0, 3),
        op::set_wide(R0, MARK | xdp::ABORTED, tc::SHOT),
        op::exit(),
    ];
    op::concat([call, drop_if_failed, vec![op::mov(R1, R6)]])
}

/// Puts the XDP verdict in r6.
fn verdict(may_be_from_an_export: bool) -> Vec<Op> {
    let plain = vec![op::mov32(R6, R0)];
    if !may_be_from_an_export {
        return plain;
    }
    let is_marked = vec![op::jump_if(k::BPF_JLE, R6, xdp::REDIRECT, 2)];
    op::concat([marked_verdict(R6), [is_marked, plain].concat()])
}

/// For after a call to a subprogram that makes a tail call: makes r0 the XDP verdict if an export
/// has returned it. The verifiers that mistake such a result (see `body`) lose track of it in a byte swap.
pub fn unmark_result() -> Vec<Op> {
    op::concat([
        vec![op::swap_bytes(R0), op::swap_bytes(R0)],
        marked_verdict(R1),
        vec![
            op::jump_if(k::BPF_JGT, R1, xdp::REDIRECT, 2),
            op::mov32(R0, R1),
        ],
    ])
}

/// Puts the XDP verdict behind an export's result, which is in r0, in `reg`.
pub fn marked_verdict(reg: Reg) -> Vec<Op> {
    vec![
        op::mov(reg, R0),
        op::alu_imm(k::BPF_RSH, reg, 32),
        op::alu_imm(k::BPF_XOR, reg, MARK),
    ]
}

/// Looks the code up in a constant, four bits for each verdict. A branch that is taken would cost more.
fn exit_with_verdict() -> Vec<Op> {
    let entry = |(verdict, code): (i32, i32)| (code - tc::UNSPEC) << (4 * verdict);
    let table = [
        (xdp::ABORTED, tc::SHOT),
        (xdp::DROP, tc::SHOT),
        (xdp::PASS, tc::UNSPEC),
        (xdp::TX, tc::REDIRECT),
        (xdp::REDIRECT, tc::REDIRECT),
    ];
    vec![
        op::jump_if(k::BPF_JLE, R6, xdp::REDIRECT, 2),
        op::set(R6, xdp::ABORTED),
        op::mov(R1, R6),
        op::alu_imm(k::BPF_LSH, R1, 2),
        op::set(R0, table.map(entry).iter().sum()),
        op::alu(k::BPF_RSH, R0, R1),
        op::alu_imm(k::BPF_AND, R0, 0xf),
        op::alu_imm(k::BPF_ADD, R0, tc::UNSPEC),
        op::mov32(R0, R0),
        op::alu_imm(k::BPF_OR, R6, MARK),
        op::alu_imm(k::BPF_LSH, R6, 32),
        op::alu(k::BPF_OR, R0, R6),
        op::exit(),
    ]
}
