//! Does around a rewritten entry function what the kernel does around a generic XDP program: it makes
//! the packet readable with its VLAN tag, classes the skb anew and acts on the verdict.
//!
//! The kernel reads only the low half of a program's result. The high half of ours holds the XDP
//! verdict, for an instrument, and for another export that has tail-called this one.

use libbpf_sys as k;

use super::body::{Body, Needs};
use super::dataflow::Dataflow;
use super::op::{self, FP, Op, R0, R1, R2, R3, R4, R5, R6, Reg, Target, sk_buff, tc, xdp};
use super::usage::{ETHER_TYPE_AT, IPV4_AS_LOADED, Usage};
use super::{Code, Shim, Shims};
use hookbench_record::model::{Act, Family, HookDifference};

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
    /// At its start, up to the pull. These end with the context in r1, so an instrument can follow them.
    pub pull: usize,
    /// At its start, with the pull.
    pub before: usize,
    pub after: usize,
}

/// Which of the things that the kernel does a program can tell from their absence.
struct Steps {
    has_stages: bool,
    /// What puts a VLAN tag back in the frame.
    tag: Option<Shim>,
    keeps_state: bool,
    reclassifies: bool,
    checks_target: bool,
    may_bounce: bool,
}

impl Steps {
    fn for_program(usage: &Usage) -> Self {
        let has_stages = usage.meets(HookDifference::TailCalls);
        let reshapes = usage.meets(HookDifference::LongFrames);
        let redirects = usage.meets(HookDifference::RedirectTarget);
        let tag = if reshapes {
            Shim::MoveTagIntoFrame
        } else {
            Shim::ShowTag
        };
        Self {
            has_stages,
            tag: usage.meets(HookDifference::VlanTags).then_some(tag),
            keeps_state: has_stages || redirects || usage.meets(HookDifference::RemovedBytes),
            reclassifies: reshapes || usage.meets(HookDifference::Readdressing),
            // Such a program gets here only by force.
            checks_target: redirects && !usage.meets(HookDifference::Licence),
            // A stage from another object may return anything.
            may_bounce: usage.may(Act::Bounces) || has_stages,
        }
    }

    fn hides_tag(&self) -> bool {
        self.tag == Some(Shim::ShowTag)
    }

    /// Those that run while the stack holds the context.
    fn shims_after(&self) -> impl Iterator<Item = Shim> {
        let all = [
            (self.has_stages, Shim::EndRun),
            (self.checks_target, Shim::HoldToMtu),
            (self.reclassifies, Shim::Reclassify),
            (self.hides_tag(), Shim::HideTag),
            (self.checks_target, Shim::KeepLinkHeader),
        ];
        all.into_iter()
            .filter_map(|(is_needed, shim)| is_needed.then_some(shim))
    }
}

pub fn adapt(code: &mut Code, usage: &Usage, pulled: Pulled, shims: &Shims) -> Margins {
    let steps = Steps::for_program(usage);
    let stack_bytes = steps
        .shims_after()
        .map(|shim| stack_bytes(shims, shim))
        .max();
    let needs = Needs {
        context: stack_bytes.is_some() || steps.may_bounce,
        stack_bytes: stack_bytes.unwrap_or(0),
        survives_tail_calls_at: steps.has_stages.then_some(Family::Tc),
    };
    let body = Body::take(code, 0, needs);
    let on_context = |shim| op::concat([shims.get(shim).inlined(), vec![op::mov(R1, R0)]]);

    let mut start = Vec::new();
    if steps.has_stages {
        // As a stage, the entry leaves all this to the run that called it.
        let only_body = vec![op::call_function(code.functions.len() - 1), op::exit()];
        start.push(when_running(shims, only_body));
    }
    if let Some(shim) = steps.tag {
        start.push(when_tagged(op::concat([on_context(shim), drop_if_null()])));
    }
    start.push(pull(pulled));
    if steps.has_stages && usage.may(Act::Writes) {
        // The kernel unclones at the start of a tc program that writes, and returns TC_ACT_SHOT if it
        // can't. From a stage that number would mean XDP_PASS, so the entry leaves it nothing to do.
        start.extend([vec![op::set(R2, 0)], pull_or_drop()]);
    }
    let start = op::concat(start);
    let before = [
        (steps.keeps_state, Shim::BeginRun),
        (steps.reclassifies, Shim::NoteAddressing),
    ];
    let before = before.into_iter().filter(|(is_needed, _)| *is_needed);
    let before = op::concat(before.map(|(_, shim)| on_context(shim)));
    let after = after(&steps, shims, body.context_slot);

    let margins = Margins {
        pull: start.len(),
        before: start.len() + before.len() + body.margins[0],
        after: after.len() + body.margins[1],
    };
    code.functions[0].ops = op::concat([start, before, body.ops, after]);
    margins
}

fn stack_bytes(shims: &Shims, shim: Shim) -> i16 {
    let code = Code {
        functions: vec![shims.get(shim)],
    };
    let spare = Dataflow::of(&code)
        .ok()
        .and_then(|flow| flow.spare_slots(0));
    spare.map_or(op::STACK_BYTES, |[slot]| -slot - 8)
}

/// Runs `if_running` if the entry has been tail-called. Either way the context is in r1.
fn when_running(shims: &Shims, if_running: Vec<Op>) -> Vec<Op> {
    let slot = -stack_bytes(shims, Shim::IsRunning) - 8;
    op::concat([
        vec![op::store(k::BPF_DW, FP, slot, R1)],
        shims.get(Shim::IsRunning).inlined(),
        vec![op::load(k::BPF_DW, R1, FP, slot)],
        op::when(R0, 1, if_running),
    ])
}

/// `vlan_present` would cost a second branch. Linux 6.1 may leave this field set without a tag, so
/// `body` tests that one too.
fn when_tagged(body: Vec<Op>) -> Vec<Op> {
    let test = vec![
        op::load(k::BPF_W, R2, R1, sk_buff::VLAN_PROTO),
        op::jump_if(k::BPF_JEQ, R2, 0, 2 + body.len()),
    ];
    op::concat([test, body])
}

/// Takes the program's result in r0, and exits.
fn after(steps: &Steps, shims: &Shims, context_slot: i16) -> Vec<Op> {
    let context = |reg| op::load(k::BPF_DW, reg, FP, context_slot);
    let on_verdict = |shim| {
        let arguments = vec![context(R1), op::mov(R2, R6)];
        op::concat([arguments, shims.get(shim).inlined(), vec![op::mov(R6, R0)]])
    };
    let only_if = |is_needed: bool, ops: Vec<Op>| if is_needed { ops } else { Vec::new() };
    let after_redirect = |shim| {
        only_if(
            steps.checks_target,
            op::when(R6, xdp::REDIRECT, on_verdict(shim)),
        )
    };
    let bounce = vec![
        context(R1),
        op::load(k::BPF_W, R1, R1, sk_buff::IFINDEX),
        op::set(R2, 0),
        op::call_helper(k::BPF_FUNC_redirect),
    ];
    let mut unusual = vec![
        op::jump_if(k::BPF_JLE, R6, xdp::REDIRECT, 2),
        op::set(R6, xdp::ABORTED),
    ];
    if steps.hides_tag() {
        // A tag's protocol is above every verdict, so one branch serves for both.
        let slow = op::concat([unusual, on_verdict(Shim::HideTag)]);
        let test = vec![
            context(R1),
            op::load(k::BPF_W, R1, R1, sk_buff::VLAN_PROTO),
            op::alu(k::BPF_OR, R1, R6),
            op::jump_if(k::BPF_JLE, R1, xdp::REDIRECT, 4 + slow.len()),
        ];
        unusual = op::concat([test, slow]);
    }
    op::concat([
        verdict(steps.has_stages),
        only_if(steps.has_stages, on_verdict(Shim::EndRun)),
        after_redirect(Shim::HoldToMtu),
        only_if(steps.reclassifies, on_verdict(Shim::Reclassify)),
        only_if(steps.may_bounce, op::when(R6, xdp::TX, bounce)),
        unusual,
        after_redirect(Shim::KeepLinkHeader),
        exit_with_verdict(),
    ])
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
    let drop_if_failed = [vec![op::jump_if(k::BPF_JEQ, R0, 0, 3)], abort()].concat();
    op::concat([call, drop_if_failed, vec![op::mov(R1, R6)]])
}

fn drop_if_null() -> Vec<Op> {
    [vec![op::jump_unless_null(R1, 3)], abort()].concat()
}

fn abort() -> Vec<Op> {
    vec![op::set_wide(R0, MARK | xdp::ABORTED, tc::SHOT), op::exit()]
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
