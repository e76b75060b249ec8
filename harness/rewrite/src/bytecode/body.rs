//! Turns an entry function into a snippet, so that other code can run before and after it.

use libbpf_sys as k;

use super::Bytecode;
use super::dataflow::Dataflow;
use super::op::{self, FP, Op, R0, R1, R2, sk_buff, xdp_md};
use hookbench_record::model::Family;

/// What the code around a body requires of it.
pub struct Needs {
    /// Whether the code after it reads the context.
    pub context: bool,
    /// How much of the stack that code uses itself.
    pub stack_bytes: i16,
    /// The hook, if the code after it must also run after a tail call.
    pub survives_tail_calls_at: Option<Family>,
}

pub struct Body {
    /// These take the context in r1, and end with the program's result in r0.
    pub ops: Vec<Op>,
    /// How many ops were added, at the start and at the end.
    pub margins: [usize; 2],
    /// A stack slot that the program leaves alone, in which `ops` keeps the context.
    pub context_slot: i16,
}

impl Body {
    /// Moves the entry function's ops, from `start` on, out of `code`.
    ///
    /// Inlining them costs no stack frame and no call. But a successful tail call would then skip
    /// the code that follows, whereas one from a subprogram returns to that subprogram's caller.
    pub fn take(code: &mut Bytecode, start: usize, needs: Needs) -> Self {
        let first_free_slot = -needs.stack_bytes - 8;
        let tail_calls_at = needs
            .survives_tail_calls_at
            .filter(|_| code.calls_helper(k::BPF_FUNC_tail_call));
        let slot_if_inlined = match (tail_calls_at, needs.context) {
            (Some(_), _) => None,
            (None, false) => Some(first_free_slot),
            (None, true) => first_spare_slot(code).map(|spare| spare.min(first_free_slot)),
        };
        let context_slot = slot_if_inlined.unwrap_or(first_free_slot);
        let function = code.functions[0].split_off(start);
        let program = if slot_if_inlined.is_some() {
            function.inlined()
        } else {
            vec![op::call_function(code.add(function))]
        };
        let keeps_context = needs.context || tail_calls_at.is_some();
        let keep =
            Vec::from_iter(keeps_context.then(|| op::store(k::BPF_DW, FP, context_slot, R1)));
        let hide = tail_calls_at.map_or(Vec::new(), |hook| hide_result(hook, context_slot));
        Self {
            margins: [keep.len(), hide.len()],
            ops: op::concat([keep, program, hide]),
            context_slot,
        }
    }
}

/// The highest stack slot that the entry function doesn't use.
pub fn first_spare_slot(code: &Bytecode) -> Option<i16> {
    let [slot] = Dataflow::of(code).ok()?.spare_slots(0)?;
    Some(slot)
}

/// Before commit e3245f899043, the verifier assumes that a subprogram returns what it would after a
/// failed tail call, and removes the code for other results as dead. So this XORs r0 with a zero
/// that the verifier can't prove to be zero: the XOR of two reads of one field.
fn hide_result(hook: Family, context_slot: i16) -> Vec<Op> {
    let field = match hook {
        Family::Xdp => xdp_md::INGRESS_IFINDEX,
        Family::Tc => sk_buff::LEN,
    };
    vec![
        op::load(k::BPF_DW, R1, FP, context_slot),
        op::load(k::BPF_W, R2, R1, field),
        op::load(k::BPF_W, R1, R1, field),
        op::alu(k::BPF_XOR, R1, R2),
        op::alu(k::BPF_XOR, R0, R1),
        op::alu_imm(k::BPF_LSH, R1, 32),
        op::alu(k::BPF_XOR, R0, R1),
    ]
}
