//! Turns an entry function into a snippet, so that other code can run before and after it.
//!
//! That code is inlined and shares the entry's stack frame, where the program's calls leave room for it.
//! Otherwise it is called from the entry, and so adds nothing to the program's own chains of calls.

use libbpf_sys as k;

use super::call_stack::CallStack;
use super::dataflow::Dataflow;
use super::op::{self, FP, Op, R0, R1, R2, R6, R9, Reg, STACK_BYTES, sk_buff, xdp_md};
use super::{Bytecode, Function};
use hookbench_record::model::Family;

/// What the code around a body requires of it.
pub struct Needs<'a> {
    /// Whether the code after it reads the context.
    pub context: bool,
    /// The functions that are to run after it.
    pub after: &'a [&'a Function],
    /// The hook, if those must also run after a tail call or a failed `LD_ABS`.
    pub survives_returns_at: Option<Family>,
    /// Whether other code calls it too.
    pub function: bool,
}

/// Where the context is kept.
#[derive(Clone, Copy)]
enum Home {
    Nowhere,
    Slot(i16),
    Register(Reg),
}

/// The entry's frame, as the code around the body may use it.
#[derive(Clone, Copy)]
pub struct EntryFrame {
    bytes: i16,
    context: Home,
}

pub struct Body {
    /// These take the context in r1, and end with the program's result in r0.
    pub ops: Vec<Op>,
    /// How many ops were added, at the start and at the end.
    pub margins: [usize; 2],
    /// Its index, unless it is inlined.
    pub function: Option<usize>,
    pub frame: EntryFrame,
}

impl Body {
    /// Moves the entry function's ops, from `start` on, out of `code`.
    ///
    /// Inlining them costs no stack frame and no call. But a successful tail call would then skip
    /// the code that follows, whereas one from a subprogram returns to that subprogram's caller.
    pub fn take(code: &mut Bytecode, start: usize, needs: Needs) -> Self {
        let hidden_at = (needs.survives_returns_at).filter(|_| code.ops().any(Op::may_return));
        let keeps_context = needs.context || hidden_at.is_some();
        let is_simple = code.functions.len() == 1 && !keeps_context;
        let stack = (!is_simple).then(|| CallStack::of(code).ok()).flatten();
        let room = |of: fn(&CallStack) -> i16| stack.as_ref().map_or(STACK_BYTES, of);
        let after_bytes = needs.after.iter().copied().map(stack_bytes).max();
        let slot_below = |bytes: i16, room: i16| {
            let with_slot = bytes.max(after_bytes.unwrap_or(0)) + 8;
            (with_slot <= room).then_some(Home::Slot(-with_slot))
        };

        let body = code.functions[0].split_off(start);
        let may_return = hidden_at.is_some() && body.ops.iter().any(Op::may_return);
        let in_a_slot = |stack: &CallStack| slot_below(stack.entry_bytes, stack.room_in_entry());
        let if_inlined = match keeps_context {
            _ if needs.function || may_return => None,
            true => (stack.as_ref().and_then(in_a_slot)).or_else(|| unused_register(&body)),
            false => Some(Home::Nowhere),
        };
        let (bytes, function, program) = match if_inlined {
            Some(_) => (room(CallStack::room_in_entry), None, body.inlined()),
            None => {
                let index = code.add(body);
                (
                    room(CallStack::room_in_caller),
                    Some(index),
                    vec![op::call_function(index)],
                )
            }
        };

        // Once the program has ended, its stack and its registers are free.
        let afterwards = slot_below(0, bytes).unwrap_or(Home::Register(R9));
        let (keep, moved, context) = match if_inlined.unwrap_or(afterwards) {
            Home::Register(reg) => (Home::Register(reg).put(R1), afterwards.put(reg), afterwards),
            home => (home.put(R1), Vec::new(), home),
        };
        let frame = EntryFrame { bytes, context };
        let hide = hidden_at.map_or(Vec::new(), |hook| hide_result(hook, frame));
        Self {
            margins: [keep.len(), moved.len() + hide.len()],
            ops: op::concat([keep, program, moved, hide]),
            function,
            frame,
        }
    }
}

fn unused_register(function: &Function) -> Option<Home> {
    let is_unused = |&reg: &Reg| function.ops.iter().all(|op| op.destination() != Some(reg));
    (R6..=R9).find(is_unused).map(Home::Register)
}

fn stack_bytes(function: &Function) -> i16 {
    let functions = vec![function.clone()];
    let flow = Dataflow::of(&Bytecode { functions }).expect("our own functions are simple");
    flow.stack_bytes(0) as i16
}

impl Home {
    fn put(self, from: Reg) -> Vec<Op> {
        match self {
            Self::Nowhere => Vec::new(),
            Self::Slot(slot) => vec![op::store(k::BPF_DW, FP, slot, from)],
            Self::Register(reg) => op::only_if(reg != from, vec![op::mov(reg, from)]),
        }
    }
}

impl EntryFrame {
    /// After the body. The code there must leave r9 alone.
    pub fn context(self, to: Reg) -> Op {
        match self.context {
            Home::Nowhere => unreachable!("`Needs` didn't ask for the context"),
            Home::Slot(slot) => op::load(k::BPF_DW, to, FP, slot),
            Home::Register(reg) => op::mov(to, reg),
        }
    }

    /// Runs a function that takes and returns the context, and puts that back in r1.
    pub fn before(self, code: &mut Bytecode, function: &Function) -> Vec<Op> {
        op::concat([self.run(code, function), vec![op::mov(R1, R0)]])
    }

    /// Runs one of [`Needs::after`]. It may clobber any register that doesn't hold the context.
    pub fn after(self, code: &mut Bytecode, function: &Function) -> Vec<Op> {
        match self.context {
            Home::Register(_) => call(code, function),
            Home::Nowhere | Home::Slot(_) => self.run(code, function),
        }
    }

    fn run(self, code: &mut Bytecode, function: &Function) -> Vec<Op> {
        match stack_bytes(function) <= self.bytes {
            true => function.detached().inlined(),
            false => call(code, function),
        }
    }
}

fn call(code: &mut Bytecode, function: &Function) -> Vec<Op> {
    vec![op::call_function(code.add(function.detached()))]
}

/// Before commit e3245f899043, the verifier assumes that a subprogram returns what it would after a
/// failed tail call, and removes the code for other results as dead. So this XORs r0 with a zero
/// that the verifier can't prove to be zero: the XOR of two reads of one field.
fn hide_result(hook: Family, frame: EntryFrame) -> Vec<Op> {
    let field = match hook {
        Family::Xdp => xdp_md::INGRESS_IFINDEX,
        Family::Tc => sk_buff::LEN,
    };
    vec![
        frame.context(R1),
        op::load(k::BPF_W, R2, R1, field),
        op::load(k::BPF_W, R1, R1, field),
        op::alu(k::BPF_XOR, R1, R2),
        op::alu(k::BPF_XOR, R0, R1),
        op::alu_imm(k::BPF_LSH, R1, 32),
        op::alu(k::BPF_XOR, R0, R1),
    ]
}
