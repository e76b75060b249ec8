//! The code that runs a program's body: again after each pull, and once for each segment.

use libbpf_sys as k;

use super::patch::Patches;
use super::plan::Plan;
use crate::bytecode::adapter::widen_past_a_segment;
use crate::bytecode::op::{self, FP, Op, R0, R1, R2, R3, R4, R6, R7, R8, Reg, sk_buff, xdp};
use crate::bytecode::usage::Reach;
use crate::bytecode::{Bytecode, Function, Shims};

/// After this many pulls of just what was asked for, one takes all the headers and the next all that
/// the program can need.
const EXACT_PULLS: i32 = 3;

/// What a program makes of an skb that GRO has merged.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Segments {
    /// It runs once.
    #[default]
    Together,
    /// It runs once for each segment.
    Each,
    /// It is also given each segment's length.
    EachWithLength,
}

impl Segments {
    /// The offset in the context of the length that the program is to see.
    pub fn length_at(self) -> i16 {
        match self {
            Self::EachWithLength => sk_buff::SEGMENT_LENGTH,
            _ => sk_buff::LEN,
        }
    }
}

pub struct Driver<'d> {
    pub plan: &'d Plan,
    pub patches: &'d Patches,
    pub segments: Segments,
    /// Whether the first run is a copy of the body in the entry, which spares most packets a call.
    pub has_copy: bool,
    pub shims: &'d Shims,
}

impl Driver<'_> {
    /// Moves the entry's ops into a global function, which the verifier checks once however often it
    /// is called. The new entry takes the context and returns the verdict, as the old one did.
    pub fn drive(&self, code: &mut Bytecode) {
        let (may_pull, is_by_segment) = (self.plan.may_pull(), self.segments != Segments::Together);
        if !may_pull && !is_by_segment {
            return;
        }
        let mut body = code.functions[0].split_off(0);
        body.is_global = true;
        let copy = body.ops.clone();
        let call = vec![op::mov(R1, R6), op::call_function(code.add(body))];
        let first_run = [op::only_if(may_pull, clear_wanted(R6)), call.clone()].concat();
        let retry = op::only_if(may_pull, retry(call, self.plan.most));

        let set_length = vec![op::load(k::BPF_W, R2, R1, sk_buff::LEN), set_length(R1, R2)];
        let mut start = op::only_if(self.segments == Segments::EachWithLength, set_length);
        let count = op::load(k::BPF_W, R2, R1, sk_buff::GSO_SEGS);
        let mut called = vec![op::mov(R6, R1)];
        if is_by_segment {
            let run = op::concat([first_run.clone(), retry.clone()]);
            let earlier = earlier_segments(code, run, self.segments, self.shims);
            op::append(
                &mut called,
                op::guarded(vec![count, op::jump_if(k::BPF_JLE, R2, 1, 0)], earlier),
            );
        }
        op::append(&mut called, first_run);

        if self.has_copy {
            let clear = op::only_if(may_pull, clear_wanted(R1));
            let if_merged = op::only_if(
                is_by_segment,
                vec![count, op::jump_if(k::BPF_JGT, R2, 1, 0)],
            );
            let called_at = start.len() + if_merged.len() + clear.len() + copy.len();
            let called = op::only_if(is_by_segment, called);
            let retry_at = called_at + called.len();
            start.extend(
                if_merged
                    .into_iter()
                    .map(|op| op.jump_target().map_or(op, |_| op.to(called_at))),
            );
            let mut ops = op::concat([start, clear, copy]);
            let (slow_paths, end) = (
                called_at - self.patches.slow_path_ops(0),
                retry_at + retry.len(),
            );
            for (at, op) in ops.iter_mut().enumerate().filter(|(_, op)| op.is_exit()) {
                *op = op::jump(if at < slow_paths { end } else { retry_at }).with_line(op.line);
            }
            code.functions[0].ops = op::concat([ops, called, retry, vec![op::exit()]]);
        } else {
            code.functions[0].ops = op::concat([start, called, retry, vec![op::exit()]]);
        }
    }
}

fn clear_wanted(context: Reg) -> Vec<Op> {
    vec![
        op::set(R3, 0),
        op::store(k::BPF_W, context, sk_buff::WANTED, R3),
    ]
}

fn set_length(context: Reg, length: Reg) -> Op {
    op::store(k::BPF_W, context, sk_buff::SEGMENT_LENGTH, length)
}

/// Follows a run, with the context in r6. Like generic XDP, it drops the packet if a pull fails.
fn retry(call: Vec<Op>, most: u32) -> Vec<Op> {
    const AGAIN: usize = 1;
    let at_least = |bytes: u32| {
        let test = vec![op::jump_if(k::BPF_JGE, R2, bytes as i32, 0)];
        op::guarded(test, vec![op::set32(R2, bytes)])
    };
    let within_packet = vec![
        op::load(k::BPF_W, R3, R6, sk_buff::LEN),
        op::jump_if_reg(k::BPF_JLE, R2, R3, 3),
        op::mov(R2, R3),
    ];
    let pull = vec![
        op::mov(R1, R6),
        op::call_helper(k::BPF_FUNC_skb_pull_data),
        op::jump_if(k::BPF_JNE, R0, 0, 0),
    ];
    let next = vec![op::alu_imm(k::BPF_ADD, R7, 1), op::jump(0).out_to(AGAIN)];
    let pull_and_run = op::concat([
        op::when(R7, EXACT_PULLS, at_least(most.min(Reach::HEADERS.bytes()))),
        op::when(R7, EXACT_PULLS + 1, at_least(most)),
        within_packet,
        widen_past_a_segment(R6),
        op::guarded(pull, [call, next].concat()),
    ]);
    let slow = op::concat([
        clear_wanted(R6),
        op::guarded(
            vec![op::jump_if(k::BPF_JGT, R7, EXACT_PULLS + 1, 0)],
            pull_and_run,
        ),
        vec![op::set(R0, xdp::ABORTED)],
    ]);
    let test = vec![
        op::set(R7, 0),
        op::load(k::BPF_W, R2, R6, sk_buff::WANTED),
        op::jump_if(k::BPF_JEQ, R2, 0, 0),
    ];
    op::guarded(test, slow)
        .into_iter()
        .map(Op::resolved)
        .collect()
}

/// Takes the context in r6, and runs the program for all segments but the last. Those are of one size.
fn earlier_segments(
    code: &mut Bytecode,
    run: Vec<Op>,
    segments: Segments,
    shims: &Shims,
) -> Vec<Op> {
    const CONTEXT_SLOT: i16 = -8;
    let callback = code.add(Function::new(op::concat([
        vec![op::load(k::BPF_DW, R6, R2, 0)],
        run,
        vec![op::set(R0, 0), op::exit()],
    ])));
    let mut on_context = |name: &str| {
        let shim = code.add(shims[name].clone());
        vec![op::mov(R1, R6), op::call_function(shim)]
    };
    let count = on_context("count_earlier_segments");
    let (mut full, mut last) = (Vec::new(), Vec::new());
    if segments == Segments::EachWithLength {
        full = [on_context("segment_length"), vec![set_length(R6, R0)]].concat();
        last = vec![
            op::load(k::BPF_W, R3, R6, sk_buff::GSO_SIZE),
            op::alu(k::BPF_MUL, R3, R8),
            op::load(k::BPF_W, R2, R6, sk_buff::LEN),
            op::alu(k::BPF_SUB, R2, R3),
            set_length(R6, R2),
        ];
    }
    let each = vec![
        op::store(k::BPF_DW, FP, CONTEXT_SLOT, R6),
        op::mov(R1, R8),
        op::function_pointer(R2, callback),
        op::mov(R3, FP),
        op::alu_imm(k::BPF_ADD, R3, CONTEXT_SLOT.into()),
        op::set(R4, 0),
        op::call_helper(k::BPF_FUNC_loop),
    ];
    let any = vec![op::mov(R8, R0), op::jump_if(k::BPF_JEQ, R8, 0, 0)];
    op::concat([count, op::guarded(any, op::concat([full, each, last]))])
}
