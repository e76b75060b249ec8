//! Wraps an entry program in the harness's prologues and epilogues, and maps a tc program's return
//! code for XDP.

use libbpf_sys as k;

use super::adapter::AddedOps;
use super::body::{Body, EntryFrame, Needs};
use super::op::{self, Op, R0, R1, R2, R3, R6, sk_buff, tc, xdp, xdp_md};
use super::{Bytecode, Function, LineInfo, adapter};
use hookbench_record::model::Family;

/// Two functions to splice around a program, compiled for the hook at hand. The prologue takes and
/// returns the context. The epilogue takes the return code and the verdict, and returns the first.
pub struct Wrapping<'a> {
    pub prologue: &'a Function,
    pub epilogue: &'a Function,
}

/// What to add around the entry function.
#[derive(Default)]
pub struct Instrumentation<'a> {
    /// At tc, turns `TC_ACT_OK` into `TC_ACT_UNSPEC`, so that later filters still run.
    pub pass_on: bool,
    /// TCX knows fewer return codes than cls_bpf.
    pub is_at_tcx: bool,
    /// An array whose one value counts packets and bytes. Only one CPU may run the program.
    pub count_in: Option<i32>,
    /// Counts what arrives at an existing device. It takes and returns the context.
    pub counter: Option<&'a Function>,
    /// An xskmap to which passed packets are redirected, at XDP.
    pub pass_to_xskmap: Option<i32>,
    /// Completes the timing sample that the tracepoint began. Its epilogue's third argument is the
    /// context if the program may have pulled, and otherwise null.
    pub timing: Option<Wrapping<'a>>,
    /// Counts outcomes. Its epilogue takes the context as a third argument.
    pub audit: Option<Wrapping<'a>>,
}

/// What an entry function returns.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Returns {
    Codes(Family),
    /// tc's codes, with the XDP verdict in the high half. See [`adapter`].
    MarkedCodes,
}

pub struct EntryWrapper<'a> {
    pub returns: Returns,
    pub runs_at: Family,
    /// The prologues run after the entry's first pull, as they do after generic XDP's copy.
    pub margins: AddedOps,
    pub variant: Instrumentation<'a>,
}

impl EntryWrapper<'_> {
    pub fn around(&self, mut code: Bytecode) -> Bytecode {
        let Instrumentation { audit, timing, .. } = &self.variant;
        let has_epilogue = self.has_epilogue();
        if self.variant.count_in.is_none() && self.variant.counter.is_none() && !has_epilogue {
            return code;
        }
        let last = timing.as_ref().or(audit.as_ref()).map(|of| of.epilogue);
        let is_an_export = self.returns == Returns::MarkedCodes;
        let needs = Needs {
            context: audit.is_some() || timing.is_some() && self.margins.pulls_late,
            after: last.as_slice(),
            survives_returns_at: (has_epilogue && !is_an_export).then_some(self.runs_at),
            function: false,
        };
        let Body { ops, frame, .. } = Body::take(&mut code, self.margins.pull, needs);
        let pull = std::mem::take(&mut code.functions[0].ops);
        let mut snippets = vec![self.counting(&mut code, frame), pull];
        let wrappings = audit.iter().chain(timing);
        snippets.extend(wrappings.map(|wrapping| frame.before(&mut code, wrapping.prologue)));
        snippets.push(ops);
        snippets.extend(has_epilogue.then(|| self.epilogue(frame)));
        snippets.extend(last.map(|epilogue| frame.after(&mut code, epilogue)));
        snippets.push(vec![op::exit()]);
        code.functions[0].ops = op::concat(snippets);
        code
    }

    /// Leaves the context in r1, as the prologues do.
    fn counting(&self, code: &mut Bytecode, frame: EntryFrame) -> Vec<Op> {
        let first_added = code.functions.len();
        let into_map = self.variant.count_in.map(|fd| self.count(fd));
        let by_counter = self
            .variant
            .counter
            .map(|counter| frame.before(code, counter));
        let mut ops = op::concat(into_map.into_iter().chain(by_counter));
        let called = code.functions[first_added..]
            .iter_mut()
            .flat_map(|added| &mut added.ops);
        for op in ops.iter_mut().chain(called) {
            op.line = Some(LineInfo::OF_COUNTER);
        }
        ops
    }

    fn count(&self, fd: i32) -> Vec<Op> {
        let mut ops = match self.runs_at {
            Family::Tc => vec![op::load(k::BPF_W, R2, R1, sk_buff::LEN)],
            Family::Xdp => vec![
                op::load(k::BPF_W, R2, R1, xdp_md::DATA_END),
                op::load(k::BPF_W, R3, R1, xdp_md::DATA),
                op::alu(k::BPF_SUB, R2, R3),
            ],
        };
        ops.push(op::map_value_pointer(R3, fd, 0));
        for (at, add) in [
            (0, op::alu_imm(k::BPF_ADD, R0, 1)),
            (8, op::alu(k::BPF_ADD, R0, R2)),
        ] {
            let load = op::load(k::BPF_DW, R0, R3, at);
            ops.extend([load, add, op::store(k::BPF_DW, R3, at, R0)]);
        }
        ops
    }

    fn is_tc_at_xdp(&self) -> bool {
        (self.returns, self.runs_at) == (Returns::Codes(Family::Tc), Family::Xdp)
    }

    /// An export already returns `TC_ACT_UNSPEC`.
    fn must_pass_on(&self) -> bool {
        self.variant.pass_on && self.runs_at == Family::Tc && self.returns != Returns::MarkedCodes
    }

    fn socket_map(&self) -> Option<i32> {
        let is_at_xdp = self.runs_at == Family::Xdp;
        self.variant.pass_to_xskmap.filter(|_| is_at_xdp)
    }

    fn has_epilogue(&self) -> bool {
        self.is_tc_at_xdp()
            || self.must_pass_on()
            || self.socket_map().is_some()
            || self.variant.timing.is_some()
            || self.variant.audit.is_some()
    }

    /// Leaves the hook's return code in r0, and the arguments of a [`Wrapping`]'s epilogue. Meanwhile r6
    /// holds the verdict as an `xdp_action`.
    fn epilogue(&self, frame: EntryFrame) -> Vec<Op> {
        let known_codes = if self.variant.is_at_tcx { 2 } else { 4 };
        let mut snippets = vec![match self.returns {
            Returns::Codes(Family::Xdp) => vec![op::mov32(R6, R0)],
            Returns::Codes(Family::Tc) => {
                op::translate(R6, R0, &TC_AS_XDP[..known_codes], xdp::PASS)
            }
            Returns::MarkedCodes => adapter::marked_verdict(R6),
        }];
        if self.is_tc_at_xdp() {
            snippets.push(vec![op::mov(R0, R6)]);
        }
        if self.must_pass_on() {
            snippets.push(op::when(R0, tc::OK, vec![op::set(R0, tc::UNSPEC)]));
        }
        if let Some(fd) = self.socket_map() {
            let to_socket = vec![
                op::map_pointer(R1, fd),
                op::set(R2, 0),
                op::set(R3, xdp::ABORTED),
                op::call_helper(k::BPF_FUNC_redirect_map),
            ];
            snippets.push(op::when(R6, xdp::PASS, to_socket));
        }
        let Instrumentation { audit, timing, .. } = &self.variant;
        if timing.is_some() || audit.is_some() {
            let mut arguments = vec![op::mov(R1, R0), op::mov(R2, R6)];
            arguments.push(match timing.is_none() || self.margins.pulls_late {
                true => frame.context(R3),
                false => op::set(R3, 0),
            });
            snippets.push(arguments);
        }
        op::concat(snippets)
    }
}

/// TCX knows only the first two. Any other code passes the packet to the next filter or the stack.
const TC_AS_XDP: [(i32, i32); 4] = [
    (tc::SHOT, xdp::DROP),
    (tc::REDIRECT, xdp::REDIRECT),
    (tc::STOLEN, xdp::DROP),
    (tc::TRAP, xdp::DROP),
];
