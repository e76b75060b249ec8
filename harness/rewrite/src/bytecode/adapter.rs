//! Wraps a translated entry function in what the kernel does around generic XDP: it makes the
//! packet readable with its VLAN tag, reclassifies the skb and acts on the verdict.
//!
//! The kernel reads only the low 32 bits of a program's result. An export puts the XDP verdict in
//! the high 32, for our instrumentation and for any export that has tail-called it.

use libbpf_sys as k;

use super::body::{Body, EntryFrame, Needs};
use super::op::{self, Op, R0, R1, R2, R3, R6, Reg, only_if, sk_buff, tc, xdp};
use super::pull::Segments;
use super::usage::{PacketUsage, WHOLE_PACKET};
use super::{Bytecode, Shims};
use hookbench_record::model::{Act, Family, HookDifference};

/// Identifies the high half of a result as an export's. The verdict goes in its low byte.
const MARK: i32 = 0x6862_7800;

/// How many ops the adapter added to an entry function.
#[derive(Debug, Clone, Copy, Default)]
pub struct AddedOps {
    /// At the start, through the pull. These leave the context in r1, so a prologue can follow.
    pub pull: usize,
    /// At the start, including `pull`.
    pub before: usize,
    pub after: usize,
    /// Whether the code between them may pull too.
    pub pulls_late: bool,
}

/// Which of the kernel's steps the program can observe, and so must be emulated.
struct Steps {
    has_stages: bool,
    /// Whether the VLAN tag is pushed into the frame before the program, and popped after it.
    shows_tag: bool,
    reclassifies: bool,
    checks_target: bool,
    may_bounce: bool,
}

/// `first_pull` is from [`pull`], or empty. The quoted names in this file are functions of `adapter.bpf.c`.
pub fn adapt(
    code: &mut Bytecode,
    usage: &PacketUsage,
    first_pull: Vec<Op>,
    shims: &Shims,
) -> AddedOps {
    let has_stages = usage.meets(HookDifference::TailCalls);
    let reshapes = usage.meets(HookDifference::LongFrames);
    let redirects = usage.meets(HookDifference::RedirectTarget);
    let sees_tags = usage.meets(HookDifference::VlanTags);
    let steps = Steps {
        has_stages,
        shows_tag: sees_tags && !reshapes,
        reclassifies: reshapes || usage.meets(HookDifference::Readdressing),
        // A program without a GPL-compatible licence gets here only by --force.
        checks_target: redirects && !usage.meets(HookDifference::Licence),
        // A stage from another object may return anything.
        may_bounce: usage.may(Act::Bounces) || has_stages,
    };
    let shims_after = [
        (steps.checks_target, "hold_to_mtu"),
        (steps.reclassifies, "reclassify"),
        (steps.shows_tag, "hide_tag"),
        (steps.checks_target, "keep_link_header"),
    ];
    let used_after = shims_after.into_iter().filter(|(is_used, _)| *is_used);
    let used_after = Vec::from_iter(used_after.map(|(_, name)| &shims[name]));
    let needs = Needs {
        context: !used_after.is_empty() || steps.may_bounce,
        after: &used_after,
        survives_returns_at: has_stages.then_some(Family::Tc),
        function: has_stages,
    };
    let mark = RunMark::of(code);
    let body = Body::take(code, 0, needs);
    let mut on_context = |is_used: bool, name: &str| match is_used {
        true => body.frame.before(code, &shims[name]),
        false => Vec::new(),
    };

    let mut start = Vec::new();
    if let Some(function) = body.function.filter(|_| has_stages) {
        // When it is tail-called, the entry skips all of this: the outer run does it.
        let only_body = vec![op::call_function(function), op::exit()];
        start.push(mark.when_set(only_body));
    }
    if sees_tags {
        let restore = if reshapes {
            "move_tag_into_frame"
        } else {
            "show_tag"
        };
        let drop_if_null = op::guarded(vec![op::jump_unless_null(R1, 0)], abort());
        start.push(when_tagged(op::concat([
            on_context(true, restore),
            drop_if_null,
        ])));
    }
    start.push(first_pull);
    if has_stages && usage.may(Act::Writes) {
        // bpf_unclone_prologue returns TC_ACT_SHOT if it fails. From a stage, that value would mean
        // XDP_PASS. So the entry unclones the skb itself, and the prologue can't fail.
        let unclone = pull_or_drop(Segments::Together.pull_data(shims));
        start.extend([vec![op::set(R2, 0)], unclone]);
    }
    let start = op::concat(start);
    let keeps_state = redirects || usage.meets(HookDifference::RemovedBytes);
    let before = op::concat([
        only_if(has_stages, mark.set()),
        on_context(keeps_state, "begin_run"),
        on_context(steps.reclassifies, "note_addressing"),
    ]);
    let after = after(&steps, shims, code, body.frame);

    let margins = AddedOps {
        pull: start.len(),
        before: start.len() + before.len() + body.margins[0],
        after: after.len() + body.margins[1],
        pulls_late: false,
    };
    code.functions[0].ops = op::concat([start, before, body.ops, after]);
    margins
}

/// Marks an skb while its run lasts, so that the entry can tell whether it has been tail-called. What
/// earlier layers leave in `cb` doesn't hold both the skb's own address and this program's hash.
#[derive(Clone, Copy)]
struct RunMark(i32);

impl RunMark {
    fn of(code: &Bytecode) -> Self {
        let mix = |hash: i32, op: &Op| hash.wrapping_mul(31) ^ op.imm ^ i32::from(op.code);
        Self(code.ops().fold(MARK, mix) | 1)
    }

    /// These three take and leave the context in r1.
    fn when_set(self, body: Vec<Op>) -> Vec<Op> {
        let [hash, address] = sk_buff::RUN_MARK.map(|at| op::load(k::BPF_W, R2, R1, at));
        let same_skb = vec![
            address,
            op::mov32(R3, R1),
            op::jump_if_reg(k::BPF_JNE, R2, R3, 0),
        ];
        op::concat([
            vec![hash],
            op::when(R2, self.0, op::guarded(same_skb, body)),
        ])
    }

    fn set(self) -> Vec<Op> {
        let [hash, address] = sk_buff::RUN_MARK.map(|at| op::store(k::BPF_W, R1, at, R2));
        vec![op::set(R2, self.0), hash, op::mov32(R2, R1), address]
    }

    fn clear() -> Vec<Op> {
        let [hash, address] = sk_buff::RUN_MARK.map(|at| op::store(k::BPF_W, R1, at, R2));
        vec![op::set(R2, 0), hash, address]
    }
}

/// Tests `vlan_proto`, since `vlan_present` would cost a second branch. Linux 6.1 may leave
/// `vlan_proto` set without a tag, so `body` must test `vlan_present` too.
fn when_tagged(body: Vec<Op>) -> Vec<Op> {
    let load = op::load(k::BPF_W, R2, R1, sk_buff::VLAN_PROTO);
    op::guarded(vec![load, op::jump_if(k::BPF_JEQ, R2, 0, 0)], body)
}

/// Takes the program's result in r0, and exits.
fn after(steps: &Steps, shims: &Shims, code: &mut Bytecode, frame: EntryFrame) -> Vec<Op> {
    let context = |reg| frame.context(reg);
    let mut on_verdict = |name: &str| {
        let arguments = vec![context(R1), op::mov(R2, R6)];
        op::concat([
            arguments,
            frame.after(code, &shims[name]),
            vec![op::mov(R6, R0)],
        ])
    };
    let mut slow_path = vec![
        op::jump_if(k::BPF_JLE, R6, xdp::REDIRECT, 2),
        op::set(R6, xdp::ABORTED),
    ];
    if steps.shows_tag {
        // A VLAN protocol is greater than every verdict, so one branch tests for both.
        let test = vec![
            context(R1),
            op::load(k::BPF_W, R1, R1, sk_buff::VLAN_PROTO),
            op::alu(k::BPF_OR, R1, R6),
            op::jump_if(k::BPF_JLE, R1, xdp::REDIRECT, 0),
        ];
        slow_path = op::guarded(test, op::concat([slow_path, on_verdict("hide_tag")]));
    }
    let mut ops = Vec::new();
    if steps.has_stages {
        // A stage may be another export, whose verdict is in the high half.
        ops.extend([
            marked_verdict(R6),
            vec![op::jump_if(k::BPF_JLE, R6, xdp::REDIRECT, 2)],
        ]);
    }
    ops.push(vec![op::mov32(R6, R0)]);
    if steps.has_stages {
        ops.extend([vec![context(R1)], RunMark::clear()]);
    }
    if steps.checks_target {
        ops.push(op::when(R6, xdp::REDIRECT, on_verdict("hold_to_mtu")));
    }
    if steps.reclassifies {
        ops.push(on_verdict("reclassify"));
    }
    if steps.may_bounce {
        let bounce = vec![
            context(R1),
            op::load(k::BPF_W, R1, R1, sk_buff::IFINDEX),
            op::set(R2, 0),
            op::call_helper(k::BPF_FUNC_redirect),
        ];
        ops.push(op::when(R6, xdp::TX, bounce));
    }
    ops.push(slow_path);
    if steps.checks_target {
        ops.push(op::when(R6, xdp::REDIRECT, on_verdict("keep_link_header")));
    }
    ops.push(exit_with_verdict());
    op::concat(ops)
}

/// Makes this many bytes linear, or all of a shorter packet. Like generic XDP, it drops the packet
/// on failure. It takes and leaves the context in r1.
pub fn pull(bytes: u32, segments: Segments, shims: &Shims) -> Vec<Op> {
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
    ops.push(op::load(k::BPF_W, R2, R1, sk_buff::LEN));
    shortcuts.push(ops.len());
    ops.push(op::jump_if_reg(k::BPF_JGE, R3, R2, 0));
    let wanted = vec![op::set32(R2, bytes)];
    ops = op::concat([ops, wanted, pull_or_drop(segments.pull_data(shims))]);
    for at in shortcuts {
        ops[at] = ops[at].to(ops.len());
    }
    ops
}

/// [`Segments::pull_data`], with the context in r1.
fn pull_or_drop(pull_data: Vec<Op>) -> Vec<Op> {
    let (save, restore) = (vec![op::mov(R6, R1)], vec![op::mov(R1, R6)]);
    let drop_if_failed = op::guarded(vec![op::jump_if(k::BPF_JEQ, R0, 0, 0)], abort());
    op::concat([save, pull_data, drop_if_failed, restore])
}

fn abort() -> Vec<Op> {
    vec![op::set_wide(R0, MARK | xdp::ABORTED, tc::SHOT), op::exit()]
}

/// Follows a call to a subprogram that makes a tail call. If an export returned r0, this replaces it
/// with the XDP verdict. The byte swaps hide r0 from older verifiers, as `body::hide_result` does.
pub(super) fn unmark_result() -> Vec<Op> {
    op::concat([
        vec![op::swap_bytes(R0), op::swap_bytes(R0)],
        marked_verdict(R1),
        vec![
            op::jump_if(k::BPF_JGT, R1, xdp::REDIRECT, 2),
            op::mov32(R0, R1),
        ],
    ])
}

/// Extracts the XDP verdict into `reg` from an export's result in r0.
pub(super) fn marked_verdict(reg: Reg) -> Vec<Op> {
    vec![
        op::mov(reg, R0),
        op::alu_imm(k::BPF_RSH, reg, 32),
        op::alu_imm(k::BPF_XOR, reg, MARK),
    ]
}

/// Maps the verdict through a constant with four bits per entry, which is cheaper than branching.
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
