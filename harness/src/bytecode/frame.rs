//! Puts code before and after an entry program: the pull, the clock reads, the verdict mapping.

use libbpf_sys as k;

use super::dataflow::Dataflow;
use super::op::{self, FP, Op, R0, R1, R2, R3, R6, sk_buff, tc, xdp, xdp_md};
use super::{Code, Function};
use crate::model::Family;

/// Our own spliced functions use no more of the stack than this.
const SPLICED_STACK_BYTES: i16 = 64;

/// Two functions to splice around a program, compiled for the hook at hand. The prologue takes and
/// returns the context. The epilogue takes the return code and the verdict, and returns the first.
pub struct Wrapping<'a> {
    pub prologue: &'a Function,
    pub epilogue: &'a Function,
}

/// What is put around the entry function.
#[derive(Default)]
pub struct Variant<'a> {
    /// Where XDP_TX sends to at tc. A constant spares the program a slot for its context.
    pub ifindex: u32,
    pub pull: bool,
    /// At tc, "pass" is to mean "next filter", so that no one else's is skipped.
    pub pass_on: bool,
    /// An array whose one value counts packets and bytes. Only one CPU may run the program.
    pub count_in: Option<i32>,
    /// Counts what arrives at an existing device. It takes and returns the context.
    pub counter: Option<&'a Function>,
    /// An xskmap that takes what an XDP hook would pass.
    pub pass_to_xskmap: Option<i32>,
    /// Finishes the marker's samples.
    pub timing: Option<Wrapping<'a>>,
    /// Counts outcomes. Its epilogue takes the context as a third argument.
    pub audit: Option<Wrapping<'a>>,
    /// The device's address. A test run has none, and needs no reclassifying.
    pub mac: Option<[u8; 6]>,
    /// For a program that is to run on any device: the shim of that name. `ifindex` and `mac` are
    /// then taken from each skb.
    pub own_mac: Option<&'a Function>,
}

pub struct Frame<'a> {
    /// Whose verdicts the program returns.
    pub written_for: Family,
    pub runs_at: Family,
    pub variant: Variant<'a>,
    /// The shim of that name, for a rewritten program that may edit the Ethernet header.
    pub reclassify: Option<&'a Function>,
}

impl Frame<'_> {
    pub fn around(&self, mut code: Code) -> Code {
        let first_free_slot = -SPLICED_STACK_BYTES - 8;
        let mut context_slot = first_free_slot;
        // Inlined, the frame takes no stack and no call. But a taken tail call would skip
        // the rest of it, while one from a subprogram returns here.
        let mut is_called = code.calls_helper(k::BPF_FUNC_tail_call);
        if self.needs_context_afterwards() && !is_called {
            match Dataflow::of(&code)
                .ok()
                .and_then(|flow| flow.spare_slots(0))
            {
                Some([spare, _]) => context_slot = spare.min(first_free_slot),
                None => is_called = true,
            }
        }
        let before = self.before(context_slot);
        let after = self.after(context_slot);
        if before.is_empty() && after.is_empty() {
            return code;
        }
        let body = if is_called {
            code.functions
                .push(Function::new(code.functions[0].ops.clone()));
            vec![op::call_function(code.functions.len() - 1)]
        } else {
            code.functions[0].inlined()
        };
        code.functions[0].ops = op::concat([before, body, after, vec![op::exit()]]);
        code
    }

    fn needs_context_afterwards(&self) -> bool {
        self.variant.audit.is_some()
            || self.variant.own_mac.is_some()
            || (self.reclassify.is_some() && self.variant.mac.is_some())
    }

    /// Leaves the context in r1, and on the stack if it is needed again.
    fn before(&self, context_slot: i16) -> Vec<Op> {
        let mut snippets = Vec::new();
        if let Some(fd) = self.variant.count_in {
            snippets.push(self.count(fd));
        }
        if let Some(counter) = self.variant.counter {
            snippets.extend([counter.detached().inlined(), vec![op::mov(R1, R0)]]);
        }
        if self.variant.pull {
            snippets.push(vec![
                op::mov(R6, R1),
                op::load(k::BPF_W, R2, R1, sk_buff::LEN),
                op::call_helper(k::BPF_FUNC_skb_pull_data),
                op::mov(R1, R6),
            ]);
        }
        for wrapping in self.variant.audit.iter().chain(&self.variant.timing) {
            snippets.extend([
                wrapping.prologue.detached().inlined(),
                vec![op::mov(R1, R0)],
            ]);
        }
        if self.needs_context_afterwards() {
            snippets.push(vec![op::store(k::BPF_DW, FP, context_slot, R1)]);
        }
        if let (Some(shim), Some(_)) = (self.variant.own_mac, self.reclassify) {
            snippets.push(shim.detached().inlined());
            snippets.push(vec![
                op::store(k::BPF_DW, FP, mac_slot(context_slot), R0),
                op::load(k::BPF_DW, R1, FP, context_slot),
            ]);
        }
        op::concat(snippets)
    }

    fn count(&self, fd: i32) -> Vec<Op> {
        let length = match self.runs_at {
            Family::Tc => vec![op::load(k::BPF_W, R2, R1, sk_buff::LEN)],
            Family::Xdp => vec![
                op::load(k::BPF_W, R2, R1, xdp_md::DATA_END),
                op::load(k::BPF_W, R3, R1, xdp_md::DATA),
                op::alu(k::BPF_SUB, R2, R3),
            ],
        };
        let add = |at, addition| {
            vec![
                op::load(k::BPF_DW, R0, R3, at),
                addition,
                op::store(k::BPF_DW, R3, at, R0),
            ]
        };
        let counters = vec![op::map_value_pointer(R3, fd, 0)];
        op::concat([
            length,
            counters,
            add(0, op::alu_imm(k::BPF_ADD, R0, 1)),
            add(8, op::alu(k::BPF_ADD, R0, R2)),
        ])
    }

    /// Leaves the hook's return code in r0. On the way, r6 holds the verdict as an xdp_action.
    fn after(&self, context_slot: i16) -> Vec<Op> {
        let to_socket = match self.runs_at {
            Family::Xdp => self.variant.pass_to_xskmap,
            Family::Tc => None,
        };
        let pass_on = self.variant.pass_on && self.runs_at == Family::Tc;
        if self.written_for == self.runs_at
            && self.variant.timing.is_none()
            && self.variant.audit.is_none()
            && to_socket.is_none()
            && !pass_on
        {
            return Vec::new();
        }
        let mut snippets = vec![match self.written_for {
            Family::Xdp => vec![op::mov32(R6, R0)],
            Family::Tc => op::translate(R6, R0, &TC_AS_XDP, xdp::PASS),
        }];
        match (self.written_for, self.runs_at) {
            (Family::Xdp, Family::Tc) => snippets.extend([
                self.reclassify_if_passed(context_slot),
                self.xdp_as_tc(context_slot),
            ]),
            (Family::Tc, Family::Xdp) => snippets.push(vec![op::mov(R0, R6)]),
            _ => {}
        }
        if pass_on {
            snippets.push(vec![
                op::jump_if(k::BPF_JNE, R0, tc::OK, 2),
                op::set(R0, tc::UNSPEC),
            ]);
        }
        if let Some(fd) = to_socket {
            snippets.push(vec![
                op::jump_if(k::BPF_JNE, R6, xdp::PASS, 5),
                op::map_pointer(R1, fd),
                op::set(R2, 0),
                op::set(R3, xdp::ABORTED),
                op::call_helper(k::BPF_FUNC_redirect_map),
            ]);
        }
        if let Some(timing) = &self.variant.timing {
            snippets.push(vec![op::mov(R1, R0), op::mov(R2, R6)]);
            snippets.push(timing.epilogue.detached().inlined());
        } else if let Some(audit) = &self.variant.audit {
            snippets.push(vec![
                op::mov(R1, R0),
                op::mov(R2, R6),
                op::load(k::BPF_DW, R3, FP, context_slot),
            ]);
            snippets.push(audit.epilogue.detached().inlined());
        }
        op::concat(snippets)
    }

    fn reclassify_if_passed(&self, context_slot: i16) -> Vec<Op> {
        let Some(shim) = self.reclassify else {
            return Vec::new();
        };
        let mut arguments = match (self.variant.own_mac, self.variant.mac) {
            (Some(_), _) => vec![
                op::load(k::BPF_DW, R3, FP, mac_slot(context_slot)),
                op::mov32(R2, R3),
                op::alu_imm(k::BPF_RSH, R3, 32),
            ],
            (None, Some([a, b, c, d, e, f])) => vec![
                op::set(R2, i32::from_ne_bytes([a, b, c, d])),
                op::mov32(R2, R2),
                op::set(R3, u16::from_ne_bytes([e, f]).into()),
            ],
            (None, None) => return Vec::new(),
        };
        arguments.push(op::load(k::BPF_DW, R1, FP, context_slot));
        let call = op::concat([
            arguments,
            shim.detached().inlined(),
            vec![op::set(R6, xdp::PASS)],
        ]);
        op::concat([
            vec![op::jump_if(k::BPF_JNE, R6, xdp::PASS, 1 + call.len())],
            call,
        ])
    }

    fn xdp_as_tc(&self, context_slot: i16) -> Vec<Op> {
        let table = [(xdp::PASS, tc::OK), (xdp::REDIRECT, tc::REDIRECT)];
        let mut bounce = match self.variant.own_mac {
            Some(_) => vec![
                op::load(k::BPF_DW, R1, FP, context_slot),
                op::load(k::BPF_W, R1, R1, sk_buff::IFINDEX),
            ],
            None => vec![op::set(R1, self.variant.ifindex as i32)],
        };
        bounce.extend([op::set(R2, 0), op::call_helper(k::BPF_FUNC_redirect)]);
        bounce.insert(0, op::jump_if(k::BPF_JNE, R6, xdp::TX, 1 + bounce.len()));
        op::concat([op::translate(R0, R6, &table, tc::SHOT), bounce])
    }
}

/// The second of the two spare slots.
fn mac_slot(context_slot: i16) -> i16 {
    context_slot - 8
}

/// Any other code lets the packet go on, to the next filter or to the stack.
pub const TC_AS_XDP: [(i32, i32); 5] = [
    (tc::SHOT, xdp::DROP),
    (tc::REDIRECT, xdp::REDIRECT),
    (tc::STOLEN, xdp::DROP),
    (tc::QUEUED, xdp::DROP),
    (tc::TRAP, xdp::DROP),
];
