//! Finds how far a program reads into the packet, and which parts it writes.
//!
//! The verifier requires a comparison with `data_end` before any direct access. So a program can
//! observe the length of the linear area only through `data_end` and dynptr slices.

use std::collections::BTreeMap;

use libbpf_sys as k;

use super::context::address_read_by;
use super::extent::{Extent, RELOCATED, Unrolled};
use super::interval::Interval;
use super::summary::{PacketUsage, Reach, TailCallSite};
use crate::bytecode::dataflow::{CONTEXT, Registers, walk, walk_assuming};
use crate::bytecode::effects::has_side_effect;
use crate::bytecode::op::{Op, Opcode, Test, xdp, xdp_md};
use crate::bytecode::{Bytecode, ObjectSymbols, Position, Refusal, helpers};
use hookbench_record::model::Act;

/// The verifier's limit of the same name.
const MAX_PACKET_OFF: i64 = 0xffff;
const ANYWHERE: Interval = Interval::new(0, i64::MAX);

/// `BPF_FIB_LOOKUP_VLAN`, which only XDP's helper takes.
const FIB_LOOKUP_VLAN: i64 = 1 << 6;

// Byte ranges in the Ethernet header.
const DESTINATION: Interval = Interval::new(0, 5);
const ETHER_TYPE: Interval = Interval::new(12, 13);

/// The first call of `bpf_redirect_map` whose flags may include `BPF_F_BROADCAST`.
pub fn first_broadcast(code: &Bytecode) -> Result<Option<Op>, Refusal> {
    let mut first = None;
    if code.calls_helper(k::BPF_FUNC_redirect_map) {
        walk::<Extent>(code, |visit| {
            if visit.op.helper() == Some(k::BPF_FUNC_redirect_map)
                && argument(visit.regs, 3).may_have_bit(k::BPF_F_BROADCAST.into())
            {
                first.get_or_insert(*visit.op);
            }
        })?;
    }
    Ok(first)
}

/// The bounds of a `u32` argument.
fn argument(regs: &Registers<Extent>, reg: usize) -> Interval {
    regs[reg].detail.as_number().low_half()
}

/// How far into the packet each op can look, if it depends on the length of the linear area.
pub type Reaches = BTreeMap<Position, Reach>;

/// Also returns bounds on the verdict.
pub(super) fn analyse(
    code: &Bytecode,
    symbols: &ObjectSymbols,
    usage: &mut PacketUsage,
) -> Result<(Reaches, Interval), Refusal> {
    const MAX_TURNS: Unrolled = Unrolled(512);
    let (mut reaches, verdicts) = interpret(code, symbols, usage, Unrolled(0))?;
    // Widening loses the bound that a loop's count puts on its pointer.
    if reaches.values().any(|&reach| reach == Reach::Unbounded)
        && let Ok((closer, _)) = interpret(code, symbols, &mut PacketUsage::new(), MAX_TURNS)
    {
        for (at, reach) in &mut reaches {
            *reach = closer.get(at).map_or(*reach, |closer| *closer.min(reach));
        }
    }
    for (&at, &reach) in &reaches {
        usage.extend_reach(reach, code.op(at));
    }
    Ok((reaches, verdicts))
}

fn interpret(
    code: &Bytecode,
    symbols: &ObjectSymbols,
    usage: &mut PacketUsage,
    turns: Unrolled,
) -> Result<(Reaches, Interval), Refusal> {
    let mut analysis = PacketAnalysis {
        usage,
        symbols,
        at: (0, 0),
        reaches: Reaches::new(),
        has_dynptr: code.calls_kfunc("bpf_dynptr_from_xdp", symbols),
        moves_dynptr: code.calls_kfunc("bpf_dynptr_adjust", symbols),
    };
    let mut verdicts = Interval::exactly(xdp::PASS.into());
    walk_assuming::<Extent>(code, &turns, |visit| {
        let (op, regs) = (visit.op, visit.regs);
        analysis.at = visit.position();
        // bpf_probe_read_kernel and the like need no comparison with `data_end`.
        if address_read_by(op, symbols).is_some_and(|reg| regs[reg].detail.is_packet_pointer()) {
            analysis.read_up_to(op, i64::MAX);
        }
        match op.opcode {
            Opcode::Load | Opcode::LoadSigned => analysis.access(op, op.src, regs),
            Opcode::Store | Opcode::StoreImmediate | Opcode::Atomic(_) => {
                analysis.access(op, op.dst, regs)
            }
            Opcode::LoadLegacy { .. } => analysis.read_up_to(op, i64::MAX),
            Opcode::Alu(..) => analysis.arithmetic(op, regs),
            Opcode::Branch(test, _) => analysis.comparison(op, test, regs),
            Opcode::Call => {
                if let Some(id) = op.helper() {
                    analysis.helper(op, id, regs);
                } else if let Some(name) = symbols.kfunc_name(op) {
                    analysis.kfunc(op, name, regs);
                }
            }
            Opcode::Exit if visit.function == 0 => verdicts = verdicts.hull(argument(regs, 0)),
            Opcode::Exit | Opcode::LoadWide | Opcode::Jump | Opcode::LongJump | Opcode::MayGoto => {
            }
        }
    })?;
    Ok((analysis.reaches, verdicts))
}

struct PacketAnalysis<'u> {
    usage: &'u mut PacketUsage,
    symbols: &'u ObjectSymbols,
    at: Position,
    reaches: Reaches,
    /// Whether it makes a dynptr for the packet. Every dynptr is then assumed to be that one.
    has_dynptr: bool,
    moves_dynptr: bool,
}

impl PacketAnalysis<'_> {
    fn access(&mut self, op: &Op, base: usize, regs: &Registers<Extent>) {
        let base = regs[base];
        if base.value == CONTEXT && op.offset() == Some(xdp_md::RX_QUEUE_INDEX) {
            self.usage.note(Act::ReadsQueue, op);
        }
        // Only a spill of a whole register is tracked further.
        let is_spill = base.value.is_exact_stack() && op.stores_whole_register();
        if op.stored().is_some_and(|reg| regs[reg].detail.is_end) && !is_spill {
            self.take_length_from_pointers(op);
        }
        match base.detail.packet {
            _ if !op.is_store() => {}
            Some(pointer) => {
                let offset = op.offset().map(|offset| Interval::exactly(offset.into()));
                let start = pointer.plus(offset.unwrap_or(RELOCATED));
                self.write(op, start, Interval::exactly(op.width().into()));
            }
            None if base.value.is_exact_stack() => {}
            None => self.usage.note(Act::Records, op),
        }
    }

    fn arithmetic(&mut self, op: &Op, regs: &Registers<Extent>) {
        if !op.is_copy() && op.operands().any(|reg| regs[reg].detail.is_end) {
            self.take_length_from_pointers(op);
        }
    }

    fn extend_reach(&mut self, reach: Reach) {
        let own = self.reaches.entry(self.at).or_insert(reach);
        *own = reach.max(*own);
    }

    fn take_length_from_pointers(&mut self, op: &Op) {
        self.extend_reach(Reach::Length);
        self.usage.note(Act::TakesLength, op);
    }

    fn comparison(&mut self, op: &Op, test: Test, regs: &Registers<Extent>) {
        let (left, right) = (regs[op.dst].detail, Extent::operand(op, regs));
        // `pointer > end` and `pointer <= end` test for the bytes before the pointer. Other
        // comparisons also depend on the byte at it.
        let (pointer, asks_for_no_more) = match (left.is_end, right.is_end) {
            (false, false) => return,
            (true, true) => return self.extend_reach(Reach::Unbounded),
            (false, true) => (left, [Test::Gt, Test::Le]),
            (true, false) => (right, [Test::Lt, Test::Ge]),
        };
        let one_more = i64::from(!asks_for_no_more.contains(&test));
        match pointer.packet {
            Some(offset) => self.read_up_to(op, offset.max.saturating_add(one_more)),
            // A test for null.
            None if pointer.as_number() == Interval::exactly(0) => {}
            None => self.extend_reach(Reach::Unbounded),
        }
    }

    fn read_up_to(&mut self, op: &Op, end: i64) {
        let reach = match end {
            ..=MAX_PACKET_OFF => Reach::Bytes(end.max(0) as u32),
            _ => Reach::Unbounded,
        };
        self.extend_reach(reach);
        self.usage.note(Act::Reads, op);
    }

    fn write(&mut self, op: &Op, start: Interval, length: Interval) {
        self.usage.note(Act::Writes, op);
        let last = start.max.saturating_add(length.max.saturating_sub(1));
        let bytes = Interval::new(start.min, last);
        if bytes.overlaps(DESTINATION) {
            self.usage.note(Act::WritesDestination, op);
        }
        if bytes.overlaps(ETHER_TYPE) {
            self.usage.note(Act::WritesEtherType, op);
        }
    }

    fn helper(&mut self, op: &Op, id: u32, regs: &Registers<Extent>) {
        let (argument, delta) = (|reg| argument(regs, reg), regs[2].detail.as_number());
        self.usage.has_indirect_access |=
            matches!(id, k::BPF_FUNC_xdp_load_bytes | k::BPF_FUNC_xdp_store_bytes);
        match id {
            k::BPF_FUNC_dynptr_write if self.has_dynptr => {
                return self.write(op, self.in_dynptr(argument(2)), argument(4));
            }
            k::BPF_FUNC_xdp_store_bytes => self.write(op, argument(2), argument(4)),
            k::BPF_FUNC_xdp_adjust_head => self.resize(op, delta, Act::GrowsHead, Act::ShrinksHead),
            k::BPF_FUNC_xdp_adjust_tail => self.resize(op, delta, Act::ShrinksTail, Act::GrowsTail),
            k::BPF_FUNC_fib_lookup if argument(4).may_have_bit(FIB_LOOKUP_VLAN) => {
                self.usage.note(Act::UsesFibLookupVlan, op);
            }
            k::BPF_FUNC_tail_call => {
                let map = regs[2].value.map_fd();
                let index = argument(3).constant().map(|index| index as u32);
                self.usage.tail_calls.insert(TailCallSite { map, index });
            }
            _ => {}
        }
        // Its buffer may be in a map.
        if matches!(id, k::BPF_FUNC_xdp_load_bytes | k::BPF_FUNC_map_peek_elem)
            && has_side_effect(op, &regs.map(|cell| cell.value), self.symbols)
        {
            self.usage.note(Act::Records, op);
        }
        for &act in helpers::describe(id).1 {
            self.usage.note(act, op);
        }
    }

    /// The helpers read `by` as an int.
    fn resize(&mut self, op: &Op, by: Interval, if_negative: Act, if_positive: Act) {
        let lies_in = |min, max| by.is_within(Interval::new(min, max));
        if !lies_in(0, i32::MAX.into()) || by == Interval::exactly(0) {
            self.usage.note(if_negative, op);
        }
        if !lies_in(i32::MIN.into(), 0) && !lies_in(1 << 31, u32::MAX.into()) {
            self.usage.note(if_positive, op);
        }
    }

    fn kfunc(&mut self, op: &Op, name: &str, regs: &Registers<Extent>) {
        self.usage.note(Act::CallsImpure, op);
        match name {
            "bpf_dynptr_from_xdp" | "bpf_xdp_pull_data" => {
                self.usage.has_indirect_access = true;
                self.usage.note(Act::Reads, op);
            }
            _ if !self.has_dynptr => {}
            // Outside the linear area, a slice is a copy or fails.
            "bpf_dynptr_slice" | "bpf_dynptr_slice_rdwr" => {
                let (start, length) = (self.in_dynptr(argument(regs, 2)), argument(regs, 4));
                self.read_up_to(op, start.plus(length).max);
                if name.ends_with("rdwr") {
                    self.write(op, start, length);
                }
            }
            "bpf_dynptr_size" | "bpf_dynptr_adjust" | "bpf_dynptr_clone" => {}
            "bpf_dynptr_is_null" | "bpf_dynptr_is_rdonly" => {}
            _ if name.contains("dynptr") || name.contains("crypt") => {
                self.write(op, ANYWHERE, Interval::exactly(1));
            }
            _ => {}
        }
    }

    fn in_dynptr(&self, offset: Interval) -> Interval {
        if self.moves_dynptr { ANYWHERE } else { offset }
    }
}
