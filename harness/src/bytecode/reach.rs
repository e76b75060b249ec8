//! Works out, without running it, how far into a packet an XDP program may read.
//!
//! It follows an upper bound for each number and packet pointer, and ignores the program's own
//! comparisons, so it errs on the far side. It loses a pointer that goes through memory other than
//! its function's own stack, and so is no proof that a program stays within the headers.

use std::collections::{BTreeMap, BTreeSet};

use libbpf_sys as k;

use super::dataflow::Dataflow;
use super::op::{FP, Op, Target, xdp_md};
use super::{Code, Refusal};

/// Ethernet, two VLAN tags, and IPv4 and TCP with the most options.
const LONGEST_HEADERS: u64 = 14 + 8 + 60 + 60;
/// A bound that is still growing after this many visits is in a loop.
const MOST_VISITS: u32 = 16;

#[derive(Clone, Copy, PartialEq)]
enum Bound {
    Number(u64),
    /// An offset from the start of the packet.
    Packet(u64),
}
use Bound::{Number, Packet};

const UNKNOWN: Bound = Number(u64::MAX);

impl Bound {
    fn join(self, other: Self, is_in_a_loop: bool) -> Self {
        let larger = |old: u64, new: u64| {
            if new > old && is_in_a_loop {
                u64::MAX
            } else {
                old.max(new)
            }
        };
        match (self, other) {
            (Number(old), Number(new)) => Number(larger(old, new)),
            (Packet(old), Packet(new)) => Packet(larger(old, new)),
            (Packet(offset), Number(_)) | (Number(_), Packet(offset)) => Packet(offset),
        }
    }
}

#[derive(Clone, PartialEq)]
struct State {
    regs: [Bound; 11],
    /// By offset. A slot that isn't here is unknown.
    stack: BTreeMap<i16, Bound>,
}

impl State {
    fn join(&self, other: &Self, is_in_a_loop: bool) -> Self {
        let slot = |state: &Self, at| state.stack.get(at).copied().unwrap_or(UNKNOWN);
        let slots = self.stack.keys().chain(other.stack.keys());
        Self {
            regs: std::array::from_fn(|reg| self.regs[reg].join(other.regs[reg], is_in_a_loop)),
            stack: slots
                .map(|at| (*at, slot(self, at).join(slot(other, at), is_in_a_loop)))
                .collect(),
        }
    }

    fn step(&mut self, op: &Op, context_field: Option<i64>) {
        let (dst, src) = (usize::from(op.dst), usize::from(op.src));
        let widest = || Number(u64::MAX >> (64 - 8 * op.width()));
        match op.class() {
            k::BPF_LDX if context_field == Some(xdp_md::DATA.into()) => self.regs[dst] = Packet(0),
            k::BPF_LDX if op.src == FP => {
                self.regs[dst] = self.stack.get(&op.off).copied().unwrap_or_else(widest)
            }
            k::BPF_LDX => self.regs[dst] = widest(),
            k::BPF_STX if op.dst == FP => drop(self.stack.insert(op.off, self.regs[src])),
            k::BPF_ST if op.dst == FP => drop(self.stack.remove(&op.off)),
            k::BPF_ALU | k::BPF_ALU64 => {
                let operand = if op.has_register_source() {
                    self.regs[src]
                } else {
                    Number(op.imm as u64)
                };
                self.regs[dst] = arithmetic(op, self.regs[dst], operand);
            }
            k::BPF_LD => self.regs[dst] = UNKNOWN,
            _ if op.is_call() => self.regs[..6].fill(UNKNOWN),
            _ => {}
        }
    }
}

fn arithmetic(op: &Op, own: Bound, operand: Bound) -> Bound {
    let is_constant = !op.has_register_source();
    match (op.operation(), own, operand) {
        (k::BPF_MOV, _, operand) => operand,
        (k::BPF_ADD, Packet(offset), _) if is_constant => {
            Packet(offset.saturating_add_signed(op.imm.into()))
        }
        (k::BPF_ADD, Number(most), _) if is_constant && op.imm < 0 => Number(most),
        (k::BPF_ADD, Packet(a), Number(b)) | (k::BPF_ADD, Number(a), Packet(b)) => {
            Packet(a.saturating_add(b))
        }
        (k::BPF_ADD | k::BPF_OR | k::BPF_XOR, Number(a), Number(b)) => Number(a.saturating_add(b)),
        (k::BPF_SUB, own, Number(_)) => own,
        (k::BPF_AND, Number(a), Number(b)) => Number(a.min(b)),
        (k::BPF_MUL, Number(a), Number(b)) => Number(a.saturating_mul(b)),
        (k::BPF_LSH, Number(a), Number(by @ ..64)) => Number(a.saturating_mul(1 << by)),
        (k::BPF_RSH | k::BPF_ARSH, Number(a), Number(by @ ..64)) if is_constant => Number(a >> by),
        _ => UNKNOWN,
    }
}

pub fn may_pass_the_headers(code: &Code) -> Result<bool, Refusal> {
    let flow = Dataflow::of(code)?;
    let start = State {
        regs: [UNKNOWN; 11],
        stack: BTreeMap::new(),
    };
    // By function and op, with the number of times that each has changed.
    let mut states = BTreeMap::from([((0, 0), (start, 0))]);
    let mut pending = BTreeSet::from([(0, 0)]);
    while let Some((function, at)) = pending.pop_first() {
        let op = &code.functions[function].ops[at];
        let mut state = states[&(function, at)].0.clone();
        let base = match op.class() {
            k::BPF_LDX => Some(op.src),
            k::BPF_ST | k::BPF_STX => Some(op.dst),
            _ => None,
        };
        if let Some(Packet(offset)) = base.map(|reg| state.regs[usize::from(reg)])
            && offset.saturating_add_signed(i64::from(op.off) + i64::from(op.width()))
                > LONGEST_HEADERS
        {
            return Ok(true);
        }
        let mut successors = Vec::new();
        if let Target::Function(callee) = op.target {
            let mut regs = [UNKNOWN; 11];
            if op.is_call() {
                regs[1..6].copy_from_slice(&state.regs[1..6]);
            }
            successors.push((
                (callee, 0),
                State {
                    regs,
                    stack: BTreeMap::new(),
                },
            ));
        }
        state.step(op, Dataflow::context_field(flow.regs(function, at), op)?);
        if let Target::Op(to) = op.target {
            successors.push(((function, to), state.clone()));
        }
        if op.falls_through() {
            successors.push(((function, at + 1), state));
        }
        for (place, state) in successors {
            let (joined, visits) = match states.get(&place) {
                Some((known, visits)) => (known.join(&state, *visits >= MOST_VISITS), visits + 1),
                None => (state, 0),
            };
            if states.get(&place).is_none_or(|(known, _)| *known != joined) {
                states.insert(place, (joined, visits));
                pending.insert(place);
            }
        }
    }
    Ok(false)
}
