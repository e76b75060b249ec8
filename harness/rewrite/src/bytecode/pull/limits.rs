//! Checks a program against the limits that the oldest supported verifier puts on its calls.

use libbpf_sys as k;

use crate::bytecode::dataflow::Dataflow;
use crate::bytecode::frame::WRAPPED_STACK_BYTES;
use crate::bytecode::op::{BranchTarget, STACK_BYTES};
use crate::bytecode::{Bytecode, Refusal};

/// These are from `check_max_stack_depth` in Linux 6.1.
const MAX_FRAMES: usize = 8;
const FRAME_ALIGNMENT: u64 = 32;
const STACK_BELOW_A_TAIL_CALL: u64 = 256;

/// Leaves room in the entry's frame for the instruments of `run`.
pub fn require_room(code: &Bytecode) -> Result<(), Refusal> {
    let flow = Dataflow::of(code)?;
    let mut deepest = vec![(0, 0); code.functions.len()];
    let mut pending = vec![(0, 0, 1)];
    while let Some((index, below, frames)) = pending.pop() {
        let function = &code.functions[index];
        let least = if index == 0 {
            WRAPPED_STACK_BYTES.into()
        } else {
            1
        };
        let own = flow.stack_bytes(index).max(least) as u64;
        let depth = below + own.next_multiple_of(FRAME_ALIGNMENT);
        let refuse = |reason| {
            let line = function.ops.iter().find_map(|op| op.source_line());
            Err(Refusal {
                line,
                ..Refusal::new(reason)
            })
        };
        if frames > MAX_FRAMES {
            return refuse("it nests calls too deeply for one more; inline a function");
        }
        if depth > STACK_BYTES as u64
            || below >= STACK_BELOW_A_TAIL_CALL && function.calls_helper(k::BPF_FUNC_tail_call)
        {
            return refuse(
                "it has too little stack to spare; move a large variable into a per-CPU array",
            );
        }
        let known = deepest[index];
        deepest[index] = (known.0.max(depth), known.1.max(frames));
        for op in function.ops.iter().filter(|_| deepest[index] != known) {
            if let BranchTarget::Function(callee) = op.target {
                pending.push((callee, depth, frames + 1));
            }
        }
    }
    Ok(())
}
