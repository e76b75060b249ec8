//! Puts code before and after an entry program: the pull, the clock reads, the verdict mapping.

use libbpf_sys as k;

use super::op::{self, Op, R0, R1, R2, R3, R6, sk_buff, tc, xdp, xdp_md};
use super::{Code, Function};
use crate::model::Family;

/// The functions of `probe.bpf.c` that finish a sample, compiled for the hook at hand.
pub struct Timing<'a> {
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
    /// An xskmap that takes what an XDP hook would pass.
    pub pass_to_xskmap: Option<i32>,
    pub timing: Option<Timing<'a>>,
}

pub struct Frame<'a> {
    /// Whose verdicts the program returns.
    pub written_for: Family,
    pub runs_at: Family,
    pub variant: Variant<'a>,
}

impl Frame<'_> {
    pub fn around(&self, mut code: Code) -> Code {
        let before = self.before();
        let after = self.after();
        if before.is_empty() && after.is_empty() {
            return code;
        }
        // Inlined, the frame takes no stack and no call. But a taken tail call would skip
        // the rest of it, while one from a subprogram returns here.
        let body = if code.calls_helper(k::BPF_FUNC_tail_call) {
            code.functions
                .push(Function::new(code.functions[0].ops.clone()));
            vec![op::call_function(code.functions.len() - 1)]
        } else {
            code.functions[0].inlined()
        };
        code.functions[0].ops = op::concat([before, body, after, vec![op::exit()]]);
        code
    }

    /// Leaves the context in r1.
    fn before(&self) -> Vec<Op> {
        let mut snippets = Vec::new();
        if let Some(fd) = self.variant.count_in {
            snippets.push(self.count(fd));
        }
        if self.variant.pull {
            snippets.push(vec![
                op::mov(R6, R1),
                op::load(k::BPF_W, R2, R1, sk_buff::LEN),
                op::call_helper(k::BPF_FUNC_skb_pull_data),
                op::mov(R1, R6),
            ]);
        }
        if let Some(timing) = &self.variant.timing {
            snippets.extend([timing.prologue.detached().inlined(), vec![op::mov(R1, R0)]]);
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
    fn after(&self) -> Vec<Op> {
        let to_socket = match self.runs_at {
            Family::Xdp => self.variant.pass_to_xskmap,
            Family::Tc => None,
        };
        let pass_on = self.variant.pass_on && self.runs_at == Family::Tc;
        if self.written_for == self.runs_at
            && self.variant.timing.is_none()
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
            (Family::Xdp, Family::Tc) => snippets.push(self.xdp_as_tc()),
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
        }
        op::concat(snippets)
    }

    fn xdp_as_tc(&self) -> Vec<Op> {
        let table = [(xdp::PASS, tc::OK), (xdp::REDIRECT, tc::REDIRECT)];
        let bounce = vec![
            op::jump_if(k::BPF_JNE, R6, xdp::TX, 4),
            op::set(R1, self.variant.ifindex as i32),
            op::set(R2, 0),
            op::call_helper(k::BPF_FUNC_redirect),
        ];
        op::concat([op::translate(R0, R6, &table, tc::SHOT), bounce])
    }
}

/// Any other code lets the packet go on, to the next filter or to the stack.
pub const TC_AS_XDP: [(i32, i32); 5] = [
    (tc::SHOT, xdp::DROP),
    (tc::REDIRECT, xdp::REDIRECT),
    (tc::STOLEN, xdp::DROP),
    (tc::QUEUED, xdp::DROP),
    (tc::TRAP, xdp::DROP),
];
