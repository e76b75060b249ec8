//! What an op does besides computing, and so whether it can run a second time unnoticed.

use std::collections::BTreeSet;

use libbpf_sys as k;

use super::dataflow::RegValue;
use super::graph::Graph;
use super::helpers::CLOCKS;
use super::op::{Alu, Atomic, Bits, Op, Opcode, R1, R2, R3, Reg};
use super::{Bytecode, ObjectSymbols, Position};

const READ_ONLY_KFUNCS: [&str; 5] = [
    "bpf_dynptr_from_xdp",
    "bpf_dynptr_slice",
    "bpf_dynptr_size",
    "bpf_dynptr_is_null",
    "bpf_dynptr_is_rdonly",
];

/// Whether it may change anything but the registers and the stack. What a callee does isn't counted.
pub fn has_side_effect(op: &Op, regs: &[RegValue; 11], symbols: &ObjectSymbols) -> bool {
    let output = match op.helper() {
        None if op.is_store() => op.dst,
        None if op.is_kfunc_call() => {
            return !READ_ONLY_KFUNCS.contains(&symbols.kfunc_name(op).unwrap_or_default());
        }
        Some(k::BPF_FUNC_dynptr_read) => R1,
        Some(k::BPF_FUNC_map_peek_elem | k::BPF_FUNC_fib_lookup) => R2,
        Some(k::BPF_FUNC_xdp_load_bytes | k::BPF_FUNC_check_mtu) => R3,
        None
        | Some(
            k::BPF_FUNC_map_lookup_elem
            | k::BPF_FUNC_get_smp_processor_id
            | k::BPF_FUNC_get_prandom_u32
            | k::BPF_FUNC_xdp_get_buff_len
            | k::BPF_FUNC_csum_diff
            | k::BPF_FUNC_loop,
        ) => return false,
        Some(helper) => return !CLOCKS.contains(&helper),
    };
    !regs[output].is_exact_stack()
}

/// Whether its result is as good as random. Only the packets that went on to need a pull would draw a
/// second time, which would make that path rarer than it should be.
pub fn is_a_draw(op: &Op) -> bool {
    op.helper()
        .is_some_and(|id| id == k::BPF_FUNC_get_prandom_u32 || CLOCKS.contains(&id))
}

/// Whether, at tc, it may reallocate the packet or change how much of it is linear.
pub fn moves_packet(op: &Op, symbols: &ObjectSymbols, has_dynptr: bool) -> bool {
    match (op.helper(), symbols.kfunc_name(op)) {
        (Some(k::BPF_FUNC_xdp_adjust_head | k::BPF_FUNC_xdp_adjust_tail), _) => true,
        (Some(k::BPF_FUNC_xdp_store_bytes), _) | (_, Some("bpf_xdp_pull_data")) => true,
        (Some(k::BPF_FUNC_dynptr_write), _) => has_dynptr,
        (_, Some(name)) => has_dynptr && !READ_ONLY_KFUNCS.contains(&name),
        _ => false,
    }
}

/// Whether it may take a lock or a reference, which the verifier lets no exit leave behind.
pub fn may_acquire(op: &Op, symbols: &ObjectSymbols) -> bool {
    const ACQUIRING: [u32; 7] = [
        k::BPF_FUNC_spin_lock,
        k::BPF_FUNC_ringbuf_reserve,
        k::BPF_FUNC_ringbuf_reserve_dynptr,
        k::BPF_FUNC_sk_lookup_tcp,
        k::BPF_FUNC_sk_lookup_udp,
        k::BPF_FUNC_skc_lookup_tcp,
        k::BPF_FUNC_kptr_xchg,
    ];
    let name = symbols.kfunc_name(op).unwrap_or_default();
    op.helper().is_some_and(|id| ACQUIRING.contains(&id))
        || op.is_kfunc_call() && !name.contains("dynptr") && name != "bpf_xdp_pull_data"
}

/// If the store at this position only adds to what was there: the bits that it may change.
pub fn increment(code: &Bytecode, graph: &Graph, position: Position) -> Option<u64> {
    let store = code.op(position);
    let value = store.stored().filter(|_| store.offset().is_some())?;
    if store.opcode == Opcode::Store {
        return Increment { code, graph, store }.since_load(position, value, 0);
    }
    (store.opcode == Opcode::Atomic(Atomic::Add)).then_some(u64::MAX)
}

struct Increment<'i> {
    code: &'i Bytecode,
    graph: &'i Graph,
    store: &'i Op,
}

impl Increment<'_> {
    /// Succeeds if, on every path to `position`, `value` is a sum with a load from the store's address.
    fn since_load(&self, position: Position, value: Reg, terms: usize) -> Option<u64> {
        const MAX_TERMS: usize = 4;
        let (mut seen, mut pending, mut changed) = (BTreeSet::new(), vec![position], 0);
        while let Some(later) = pending.pop() {
            if later.1 == 0 || terms > MAX_TERMS {
                return None;
            }
            for at in self.graph.predecessors(later).filter(|&at| seen.insert(at)) {
                let op = self.code.op(at);
                match op.destination() {
                    reg if op.is_call() || reg == Some(self.store.dst) => return None,
                    reg if reg == Some(value) => changed |= self.defined_by(at, terms)?,
                    _ => pending.push(at),
                }
            }
        }
        Some(changed)
    }

    fn defined_by(&self, at: Position, terms: usize) -> Option<u64> {
        let (op, store) = (self.code.op(at), self.store);
        let earlier = |reg| self.since_load(at, reg, terms + 1);
        // The store drops the bits that a sign extension has set.
        if op.is_load() {
            let [from, to] = [op, store].map(|of| (of.base(), of.offset(), of.width()));
            return (from == to).then_some(0);
        }
        let Opcode::Alu(alu, bits) = op.opcode else {
            return None;
        };
        match (alu, op.immediate().filter(|_| !op.reads_source())) {
            _ if bits == Bits::B32 && store.width() > 4 => None,
            _ if op.is_copy() => earlier(op.src),
            (Alu::Add | Alu::Sub, Some(step)) => {
                Some(earlier(op.dst)? | u64::MAX << step.trailing_zeros())
            }
            (Alu::Add, _) if op.reads_source() => earlier(op.dst)
                .or_else(|| earlier(op.src))
                .and(Some(u64::MAX)),
            (Alu::Sub, _) => earlier(op.dst).and(Some(u64::MAX)),
            _ => None,
        }
    }
}
