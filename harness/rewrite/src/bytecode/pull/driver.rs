//! The code that runs a program's body: again after each pull, and once for each segment.

use libbpf_sys as k;

use super::plan::Plan;
use crate::bytecode::op::{self, FP, Op, R0, R1, R2, R3, R4, R6, R7, R8, sk_buff, xdp};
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

/// Moves the entry's ops into a global function, which the verifier checks once however often it is
/// called. The new entry takes the context and returns the verdict, as the old one did.
pub fn drive(code: &mut Bytecode, plan: &Plan, segments: Segments, shims: &Shims) {
    if !plan.may_pull() && segments == Segments::Together {
        return;
    }
    let mut body = code.functions[0].split_off(0);
    body.is_global = true;
    let call = vec![op::mov(R1, R6), op::call_function(code.add(body))];
    let run = match plan.may_pull() {
        true => until_done(call, plan.most),
        false => call,
    };
    let earlier = match segments {
        Segments::Together => Vec::new(),
        _ => earlier_segments(code, &run, segments, shims),
    };
    code.functions[0].ops = op::concat([vec![op::mov(R6, R1)], earlier, run, vec![op::exit()]]);
}

/// Takes the context in r6. Like generic XDP, it drops the packet if a pull fails.
fn until_done(call: Vec<Op>, most: u32) -> Vec<Op> {
    let clear = [op::set(R3, 0), op::store(k::BPF_W, R6, sk_buff::WANTED, R3)];
    let at_least = |bytes: u32| {
        let test = vec![op::jump_if(k::BPF_JGE, R2, bytes as i32, 0)];
        op::guarded(test, vec![op::set32(R2, bytes)])
    };
    let within_packet = vec![
        op::load(k::BPF_W, R3, R6, sk_buff::LEN),
        op::jump_if_reg(k::BPF_JLE, R2, R3, 3),
        op::mov(R2, R3),
    ];
    let mut ops = op::concat([
        clear.into(),
        vec![op::set(R7, 0)],
        call,
        vec![op::load(k::BPF_W, R2, R6, sk_buff::WANTED)],
    ]);
    let again = clear.len() + 1;
    let pull = op::concat([
        op::when(R7, EXACT_PULLS, at_least(most.min(Reach::HEADERS.bytes()))),
        op::when(R7, EXACT_PULLS + 1, at_least(most)),
        within_packet,
        vec![op::alu_imm(k::BPF_ADD, R7, 1), op::mov(R1, R6)],
        vec![op::call_helper(k::BPF_FUNC_skb_pull_data)],
        vec![op::jump_if(k::BPF_JEQ, R0, 0, 0).out_to(again)],
    ]);
    let slow = op::concat([
        clear.into(),
        op::guarded(vec![op::jump_if(k::BPF_JGT, R7, EXACT_PULLS + 1, 0)], pull),
        vec![op::set(R0, xdp::ABORTED)],
    ]);
    op::append(
        &mut ops,
        op::guarded(vec![op::jump_if(k::BPF_JEQ, R2, 0, 0)], slow),
    );
    ops.into_iter().map(Op::resolved).collect()
}

/// Takes the context in r6, and runs the program for all segments but the last. Those are of one size.
fn earlier_segments(code: &mut Bytecode, run: &[Op], segments: Segments, shims: &Shims) -> Vec<Op> {
    const CONTEXT_SLOT: i16 = -8;
    let callback = code.add(Function::new(op::concat([
        vec![op::load(k::BPF_DW, R6, R2, 0)],
        run.to_vec(),
        vec![op::set(R0, 0), op::exit()],
    ])));
    let mut on_context = |name: &str| {
        let shim = code.add(shims[name].clone());
        vec![op::mov(R1, R6), op::call_function(shim)]
    };
    let count = on_context("count_earlier_segments");
    let set_length = |reg| op::store(k::BPF_W, R6, sk_buff::SEGMENT_LENGTH, reg);
    let (mut whole, mut full, mut last) = (Vec::new(), Vec::new(), Vec::new());
    if segments == Segments::EachWithLength {
        whole = vec![op::load(k::BPF_W, R2, R6, sk_buff::LEN), set_length(R2)];
        full = [on_context("segment_length"), vec![set_length(R0)]].concat();
        last = vec![
            op::load(k::BPF_W, R3, R6, sk_buff::GSO_SIZE),
            op::alu(k::BPF_MUL, R3, R8),
            op::load(k::BPF_W, R2, R6, sk_buff::LEN),
            op::alu(k::BPF_SUB, R2, R3),
            set_length(R2),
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
    let merged = op::concat([count, op::guarded(any, op::concat([full, each, last]))]);
    let is_gso = vec![
        op::load(k::BPF_W, R2, R6, sk_buff::GSO_SEGS),
        op::jump_if(k::BPF_JLE, R2, 1, 0),
    ];
    op::concat([whole, op::guarded(is_gso, merged)])
}
