//! Does around a rewritten entry function what the kernel does around a generic XDP program: it makes
//! the packet readable, classes the skb anew and acts on the verdict.
//!
//! The kernel reads only the low half of a program's result. The high half of ours holds the XDP
//! verdict, for an instrument, and for another export that has tail-called this one.

use libbpf_sys as k;

use super::body::{Body, Needs};
use super::op::{self, FP, Op, R0, R1, R2, R3, R6, Reg, sk_buff, tc, xdp};
use super::usage::{Act, Usage};
use super::{Code, Shims};
use crate::model::Family;

/// Tells our high half from another program's. The verdict goes in its last byte.
const MARK: i32 = 0x6862_7800;

/// As a number of bytes to pull.
pub const WHOLE_PACKET: u32 = u32::MAX;

/// How many of an entry function's ops aren't the program's own.
#[derive(Debug, Clone, Copy, Default)]
pub struct Margins {
    /// At its start. These end with the context in r1, so an instrument can follow them.
    pub pull: usize,
    /// At its start, with the pull.
    pub before: usize,
    pub after: usize,
}

pub fn adapt(code: &mut Code, usage: &Usage, pulled: u32, shims: &Shims) -> Margins {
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

    let mut pull = pull(pulled, shims);
    if has_stages && usage.may(Act::Writes) {
        pull = op::concat([pull, unclone()]);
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
    after.push(returning(xdp::PASS, tc::UNSPEC, Vec::new()));
    after.push(returning(xdp::DROP, tc::SHOT, Vec::new()));
    after.push(returning(xdp::REDIRECT, tc::REDIRECT, Vec::new()));
    if may_bounce {
        let bounce = vec![
            context(R1),
            op::load(k::BPF_W, R1, R1, sk_buff::IFINDEX),
            op::set(R2, 0),
            op::call_helper(k::BPF_FUNC_redirect),
        ];
        after.push(returning(xdp::TX, tc::REDIRECT, bounce));
    }
    after.push(exit_with(xdp::ABORTED, tc::SHOT));

    let (before, after) = (op::concat(before), op::concat(after));
    let margins = Margins {
        pull: pull.len(),
        before: before.len() + body.margins[0],
        after: after.len() + body.margins[1],
    };
    code.functions[0].ops = op::concat([before, body.ops, after]);
    margins
}

/// Makes this many bytes linear, or all of a shorter packet. Like generic XDP, it drops the packet
/// if it can't. It takes and leaves the context in r1.
pub fn pull(bytes: u32, shims: &Shims) -> Vec<Op> {
    if bytes == 0 {
        return Vec::new();
    }
    let give_up = exit_with(xdp::ABORTED, tc::SHOT);
    op::concat([
        vec![op::set32(R2, bytes)],
        shims.pull.detached().inlined(),
        [vec![op::jump_unless_null(R0, 1 + give_up.len())], give_up].concat(),
        vec![op::mov(R1, R0)],
    ])
}

/// The kernel does this at the start of a tc program that writes, and returns TC_ACT_SHOT if it
/// fails. From a stage that number would mean XDP_PASS, so the entry leaves it nothing to do.
fn unclone() -> Vec<Op> {
    let give_up = exit_with(xdp::ABORTED, tc::SHOT);
    op::concat([
        vec![
            op::mov(R6, R1),
            op::set(R2, 0),
            op::call_helper(k::BPF_FUNC_skb_pull_data),
        ],
        [
            vec![op::jump_if(k::BPF_JEQ, R0, 0, 1 + give_up.len())],
            give_up,
        ]
        .concat(),
        vec![op::mov(R1, R6)],
    ])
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

/// Puts the XDP verdict behind an export's result, which is in r0, in `reg`.
pub fn marked_verdict(reg: Reg) -> Vec<Op> {
    vec![
        op::mov(reg, R0),
        op::alu_imm(k::BPF_RSH, reg, 32),
        op::alu_imm(k::BPF_XOR, reg, MARK),
    ]
}

fn returning(verdict: i32, code: i32, first: Vec<Op>) -> Vec<Op> {
    op::when(R6, verdict, [first, exit_with(verdict, code)].concat())
}

fn exit_with(verdict: i32, code: i32) -> Vec<Op> {
    vec![op::set_wide(R0, MARK | verdict, code), op::exit()]
}
