//! Finds how far a program looks into the packet, and which parts it reads and writes.
//!
//! The verifier allows no direct access that a comparison with `data_end` hasn't covered. So the
//! length of the linear part reaches a program only through `data_end` and through dynptr slices.

use libbpf_sys as k;

use super::context::address_read_by;
use super::extent::{Extent, RELOCATED};
use super::flags::may_have_bit;
use super::interval::Interval;
use super::merging::arguments_of_pure;
use super::{Act, Reach, TailCallSite, Usage};
use crate::bytecode::dataflow::{CONTEXT, Registers, Value, walk};
use crate::bytecode::op::{Op, xdp_md};
use crate::bytecode::{Code, Refusal, Symbols};

/// The verifier follows a packet pointer no further.
const FURTHEST_OFFSET: i64 = 0xffff;
const ANYWHERE: Interval = Interval::new(0, i64::MAX);

/// `BPF_FIB_LOOKUP_VLAN`, which only XDP's helper takes.
const FIB_LOOKUP_VLAN: i64 = 1 << 6;

// Bytes of an Ethernet frame.
const DESTINATION: Interval = Interval::new(0, 5);
const ETHER_TYPE: Interval = Interval::new(12, 13);

pub(super) fn survey(code: &Code, symbols: &Symbols, usage: &mut Usage) -> Result<(), Refusal> {
    let calls = |name| code.ops().any(|op| symbols.kfunc_name(op) == Some(name));
    let mut survey = Survey {
        usage,
        has_dynptr: calls("bpf_dynptr_from_xdp"),
        moves_dynptr: calls("bpf_dynptr_adjust"),
    };
    walk(code, |visit| {
        let (op, regs) = (visit.op, visit.regs);
        if let Some(address) = address_read_by(op, symbols) {
            survey.read_unchecked(op, regs[address].detail);
        }
        if op.base().is_some() {
            survey.access(op, regs);
        } else if op.is_arithmetic() {
            survey.arithmetic(op, regs);
        } else if op.is_conditional_jump() {
            survey.comparison(op, regs);
        } else if let Some(id) = op.helper() {
            survey.helper(op, id, regs);
        } else if let Some(name) = symbols.kfunc_name(op) {
            survey.kfunc(op, name, regs);
        }
    })
}

struct Survey<'u> {
    usage: &'u mut Usage,
    /// Whether it has one for the packet. Every dynptr is then taken for that.
    has_dynptr: bool,
    moves_dynptr: bool,
}

impl Survey<'_> {
    fn access(&mut self, op: &Op, regs: &Registers<Extent>) {
        let Some(base) = op.base().map(|reg| regs[usize::from(reg)]) else {
            return;
        };
        if base.value == CONTEXT && op.offset() == Some(xdp_md::RX_QUEUE_INDEX) {
            self.usage.note(Act::ReadsQueue, op);
        }
        // Only a whole register on the stack is followed further.
        let is_spill = matches!(base.value, Value::Stack { exact: true, .. })
            && op.width() == 8
            && op.offset().is_some();
        let stores_register = op.class() == k::BPF_STX && op.is_store();
        if stores_register && regs[usize::from(op.src)].detail.is_end && !is_spill {
            self.take_length_from_pointers(op);
        }
        match base.detail.packet {
            _ if !op.is_store() => {}
            Some(pointer) => {
                let offset = op.offset().map(|offset| Interval::exactly(offset.into()));
                let start = pointer.plus(offset.unwrap_or(RELOCATED));
                self.write(op, start, Interval::exactly(op.width().into()));
            }
            None if matches!(base.value, Value::Stack { exact: true, .. }) => {}
            None => self.usage.note(Act::Records, op),
        }
    }

    /// Such a read takes no comparison with `data_end`.
    fn read_unchecked(&mut self, op: &Op, address: Extent) {
        if address.packet.is_some() || address.is_end {
            self.look_up_to(op, i64::MAX);
        }
    }

    fn arithmetic(&mut self, op: &Op, regs: &Registers<Extent>) {
        let uses_own = op.operation() != k::BPF_MOV && regs[usize::from(op.dst)].detail.is_end;
        if uses_own || Extent::operand(op, regs).is_end && !op.is_copy() {
            self.take_length_from_pointers(op);
        }
    }

    fn take_length_from_pointers(&mut self, op: &Op) {
        self.usage.extend_reach(Reach::Length, op);
        self.usage.note(Act::TakesLength, op);
    }

    fn comparison(&mut self, op: &Op, regs: &Registers<Extent>) {
        let (left, right) = (regs[usize::from(op.dst)].detail, Extent::operand(op, regs));
        // Both `pointer > end` and `pointer <= end` ask whether the bytes up to the pointer exist.
        let (pointer, asks_for_no_more) = match (left.is_end, right.is_end) {
            (false, false) => return,
            (true, true) => return self.usage.extend_reach(Reach::Unbounded, op),
            (false, true) => (left, [k::BPF_JGT, k::BPF_JLE]),
            (true, false) => (right, [k::BPF_JLT, k::BPF_JGE]),
        };
        let one_more = i64::from(!asks_for_no_more.contains(&op.operation()));
        match pointer.packet {
            Some(offset) => self.look_up_to(op, offset.most.saturating_add(one_more)),
            // A test for null.
            None if pointer.as_number() == Interval::exactly(0) => {}
            None => self.usage.extend_reach(Reach::Unbounded, op),
        }
    }

    fn look_up_to(&mut self, op: &Op, end: i64) {
        let reach = match end {
            ..=FURTHEST_OFFSET => Reach::Bytes(end.max(0) as u32),
            _ => Reach::Unbounded,
        };
        self.usage.extend_reach(reach, op);
        self.usage.note(Act::Reads, op);
    }

    fn write(&mut self, op: &Op, start: Interval, length: Interval) {
        self.usage.note(Act::Writes, op);
        for (part, act) in [
            (DESTINATION, Act::WritesDestination),
            (ETHER_TYPE, Act::WritesEtherType),
        ] {
            if bytes_at(start, length).overlaps(part) {
                self.usage.note(act, op);
            }
        }
    }

    fn helper(&mut self, op: &Op, id: u32, regs: &Registers<Extent>) {
        let argument = |reg: usize| regs[reg].detail.as_number().low_half();
        let change = regs[2].detail.as_number();
        self.usage.has_indirect_access |=
            matches!(id, k::BPF_FUNC_xdp_load_bytes | k::BPF_FUNC_xdp_store_bytes);
        let acts: &[Act] = match id {
            k::BPF_FUNC_xdp_store_bytes => return self.write(op, argument(2), argument(4)),
            k::BPF_FUNC_dynptr_write if self.has_dynptr => {
                return self.write(op, self.in_dynptr(argument(2)), argument(4));
            }
            k::BPF_FUNC_tail_call => return self.tail_call(op, regs),
            k::BPF_FUNC_xdp_adjust_head => {
                return self.resize(op, change, [Act::GrowsHead, Act::ShrinksHead]);
            }
            k::BPF_FUNC_xdp_adjust_tail => {
                return self.resize(op, change, [Act::ShrinksTail, Act::GrowsTail]);
            }
            k::BPF_FUNC_xdp_load_bytes => &[Act::Reads, Act::LoadsBytes],
            k::BPF_FUNC_xdp_get_buff_len => &[Act::TakesLength],
            k::BPF_FUNC_redirect => &[Act::Redirects],
            k::BPF_FUNC_redirect_map => &[Act::Redirects, Act::RedirectsByMap],
            k::BPF_FUNC_fib_lookup if may_have_bit(argument(4), FIB_LOOKUP_VLAN) => {
                &[Act::JudgesMtu, Act::AsksForVlanRoute]
            }
            k::BPF_FUNC_fib_lookup | k::BPF_FUNC_check_mtu => &[Act::JudgesMtu],
            // It can append the packet to the event.
            k::BPF_FUNC_perf_event_output => &[Act::Records, Act::Reads],
            k::BPF_FUNC_map_update_elem
            | k::BPF_FUNC_map_delete_elem
            | k::BPF_FUNC_map_push_elem
            | k::BPF_FUNC_ringbuf_output
            | k::BPF_FUNC_ringbuf_reserve
            | k::BPF_FUNC_trace_printk => &[Act::Records],
            _ if arguments_of_pure(id).is_some() => &[],
            _ => &[Act::AsksTheKernel],
        };
        for &act in acts {
            self.usage.note(act, op);
        }
    }

    /// The helpers read their argument as an int.
    fn resize(&mut self, op: &Op, by: Interval, [if_negative, if_positive]: [Act; 2]) {
        let lies_in = |least, most| by.is_within(Interval::new(least, most));
        if !lies_in(0, i32::MAX.into()) || by == Interval::exactly(0) {
            self.usage.note(if_negative, op);
        }
        if !lies_in(i32::MIN.into(), 0) && !lies_in(1 << 31, u32::MAX.into()) {
            self.usage.note(if_positive, op);
        }
    }

    fn kfunc(&mut self, op: &Op, name: &str, regs: &Registers<Extent>) {
        self.usage.note(Act::AsksTheKernel, op);
        let argument = |reg: usize| regs[reg].detail.as_number().low_half();
        match name {
            "bpf_dynptr_from_xdp" | "bpf_xdp_pull_data" => {
                self.usage.has_indirect_access = true;
                self.usage.note(Act::Reads, op);
            }
            _ if !self.has_dynptr => {}
            // Outside the linear part a slice is a copy, or fails.
            "bpf_dynptr_slice" | "bpf_dynptr_slice_rdwr" => {
                let (start, length) = (self.in_dynptr(argument(2)), argument(4));
                self.look_up_to(op, start.plus(length).most);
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

    fn tail_call(&mut self, op: &Op, regs: &Registers<Extent>) {
        self.usage.note(Act::TailCalls, op);
        let Interval { least, most } = regs[3].detail.as_number().low_half();
        self.usage.tail_calls.insert(TailCallSite {
            map: match regs[2].value {
                Value::Map { fd } => Some(fd),
                _ => None,
            },
            index: (least == most).then_some(least as u32),
        });
    }
}

/// From the first byte that an access may touch to the last.
fn bytes_at(start: Interval, length: Interval) -> Interval {
    let last = start.most.saturating_add(length.most.saturating_sub(1));
    Interval::new(start.least, last)
}
