//! How much stack a program's chains of calls leave, by the rules of `check_max_stack_depth` in Linux 6.1.
//! Those of later kernels are no stricter.

use libbpf_sys as k;

use super::dataflow::Dataflow;
use super::op::{BranchTarget, STACK_BYTES};
use super::{Bytecode, Refusal};

const MAX_FRAMES: usize = 8;
const FRAME_ALIGNMENT: i64 = 32;
/// That of a JIT since Linux 6.9, where an empty frame also takes nothing.
const LEAST_ALIGNMENT: i64 = 16;
/// The callers of a function that makes a tail call must have under 256 bytes.
const MAX_BELOW_A_TAIL_CALL: i64 = 256 - FRAME_ALIGNMENT;

pub struct CallStack {
    /// What the entry function uses.
    pub entry_bytes: i16,
    /// By function: the frames of its longest chain, and how many more bytes its callers could use.
    functions: Vec<(usize, i64)>,
    entry_makes_tail_calls: bool,
}

fn aligned(bytes: i64, alignment: i64) -> i64 {
    (bytes.max(0) + alignment - 1) & -alignment
}

fn frame_bytes(used: i64) -> i64 {
    aligned(used.max(1), FRAME_ALIGNMENT)
}

fn clamped(bytes: i64) -> i16 {
    bytes.clamp(0, STACK_BYTES.into()) as i16
}

impl CallStack {
    pub fn of(code: &Bytecode) -> Result<Self, Refusal> {
        let flow = Dataflow::of(code)?;
        let own = |function| frame_bytes(flow.stack_bytes(function));
        let calls = Vec::from_iter(code.indexed_ops().filter_map(
            |(caller, _, op)| match op.target {
                BranchTarget::Function(callee) => Some((caller, callee)),
                _ => None,
            },
        ));
        let mut deepest = vec![(1, 0); code.functions.len()];
        for _ in 0..MAX_FRAMES {
            for &(caller, callee) in &calls {
                let ((frames, below), known) = (deepest[caller], deepest[callee]);
                deepest[callee] = (known.0.max(frames + 1), known.1.max(below + own(caller)));
            }
        }
        let makes_tail_calls =
            |index: usize| code.functions[index].calls_helper(k::BPF_FUNC_tail_call);
        let with_slack = |(index, (frames, below)): (usize, (usize, i64))| {
            let mut allowed = i64::from(STACK_BYTES) - own(index);
            if index != 0 && makes_tail_calls(index) {
                allowed = allowed.min(MAX_BELOW_A_TAIL_CALL);
            }
            (frames, allowed - below)
        };
        Ok(Self {
            entry_bytes: clamped(flow.stack_bytes(0)),
            functions: deepest.into_iter().enumerate().map(with_slack).collect(),
            entry_makes_tail_calls: makes_tail_calls(0),
        })
    }

    fn slack(&self) -> i64 {
        let all = self.functions.iter().map(|&(_, slack)| slack);
        all.min().expect("there is an entry")
    }

    /// How large the entry's frame can become, on every kernel that takes it as it is.
    pub fn room_in_entry(&self) -> i16 {
        let used = self.entry_bytes.into();
        match self.slack() {
            slack @ 0.. => clamped(frame_bytes(used) + slack),
            _ => clamped(aligned(used, LEAST_ALIGNMENT)),
        }
    }

    /// The same for the frame of a new function that calls the entry.
    pub fn room_in_caller(&self) -> i16 {
        let limit = self.entry_makes_tail_calls.then_some(MAX_BELOW_A_TAIL_CALL);
        clamped(self.slack().min(limit.unwrap_or(i64::MAX)))
    }

    /// Fails at the first function of `code` that is past a limit.
    pub fn require_within_limits(&self, code: &Bytecode) -> Result<(), Refusal> {
        for (function, &(frames, slack)) in code.functions.iter().zip(&self.functions) {
            let reason = if frames > MAX_FRAMES {
                "it nests calls too deeply for one more; inline a function"
            } else if slack < 0 {
                "it has too little stack to spare; move a large variable into a per-CPU array"
            } else {
                continue;
            };
            return Err(Refusal {
                line: function.ops.iter().find_map(|op| op.source_line()),
                ..Refusal::new(reason)
            });
        }
        Ok(())
    }
}
