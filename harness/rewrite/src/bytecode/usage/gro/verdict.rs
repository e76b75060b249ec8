//! Tries to prove that a program which runs once for each segment gives them all one verdict.
//!
//! The runs differ in the length, in the clocks and random numbers, and in what earlier runs wrote.
//! The verdict must depend on none of these, through data or through control flow.

use std::collections::{BTreeMap, BTreeSet};

use libbpf_sys as k;

use super::dependence::{Dependence, Differing, Maps, Place};
use crate::bytecode::dataflow::{Dataflow, InsnVisit, RegValue, walk_assuming};
use crate::bytecode::graph::{Graph, callees};
use crate::bytecode::liveness::Liveness;
use crate::bytecode::op::{FP, Op, Opcode, R1, R2, Reg};
use crate::bytecode::usage::Interval;
use crate::bytecode::{Bytecode, ObjectSymbols, Position, Refusal, effects, helpers};

/// Bytes in the frame of a function.
#[derive(Clone, Copy, PartialEq)]
struct StackBytes(usize, Interval);

#[derive(Default, Clone, PartialEq)]
struct Facts {
    sources: BTreeMap<Position, Differing>,
    /// The branches that may go different ways in two runs.
    branches: BTreeSet<Position>,
    /// The ops that run or not by one of those, with that branch.
    controlled: BTreeMap<Position, Position>,
    /// What each store or update may change: a place and, if it is exactly that, which bits.
    written: BTreeMap<Position, Vec<(Place, u64)>>,
    /// The maps that may gain or lose a key.
    updated: Maps,
    stack_reads: BTreeMap<Position, Vec<StackBytes>>,
    stack_writes: BTreeMap<Position, Vec<StackBytes>>,
    /// The stores to the stack that may differ between runs, with the cause.
    differing_writes: BTreeMap<Position, Position>,
    unproved: Option<Position>,
}

struct Proof<'p> {
    code: &'p Bytecode,
    symbols: &'p ObjectSymbols,
    length_uses: &'p BTreeSet<Position>,
    undecided: &'p BTreeSet<Position>,
    flow: Dataflow,
    live: Liveness,
    local: Graph,
    graph: Graph,
    post_dominators: BTreeMap<Position, Position>,
}

/// An op that may make the verdicts differ. Only the `undecided` branches can go either way.
pub fn first_unproved(
    code: &Bytecode,
    symbols: &ObjectSymbols,
    length_uses: &BTreeSet<Position>,
    undecided: &BTreeSet<Position>,
) -> Result<Option<Op>, Refusal> {
    let (flow, local) = (Dataflow::of(code)?, Graph::within_functions(code));
    let proof = Proof {
        code,
        symbols,
        length_uses,
        undecided,
        live: Liveness::of(code, symbols),
        graph: Graph::across_calls(code, &flow),
        post_dominators: local.post_dominators(code),
        flow,
        local,
    };
    let mut facts = Facts::default();
    loop {
        let before = facts.clone();
        walk_assuming(code, &before.sources, |visit| {
            proof.visit(&visit, &mut facts)
        })?;
        for branch in &facts.branches - &before.branches {
            proof.follow_control(branch, &mut facts);
        }
        proof.follow_stack(&mut facts);
        if facts.unproved.is_some() || facts == before {
            return Ok(facts.unproved.map(|at| code.located(at)));
        }
    }
}

fn add<T: PartialEq>(lists: &mut BTreeMap<Position, Vec<T>>, at: Position, item: T) {
    crate::bytecode::intern(lists.entry(at).or_default(), item);
}

impl Facts {
    fn add_source(&mut self, at: Position, differing: Differing) {
        let known = self.sources.entry(at).or_insert(differing);
        *known = known.or(differing);
    }
}

impl Proof<'_> {
    fn visit(&self, visit: &InsnVisit<Dependence>, facts: &mut Facts) {
        let (op, at) = (visit.op, visit.position());
        let differing = |reg: Reg| visit.regs[reg].detail.differing.map(|of| of.cause);
        let controlled_by = facts.controlled.get(&at).copied();
        if op.is_comparison() {
            let differs =
                self.length_uses.contains(&at) || op.operands().any(|r| differing(r).is_some());
            facts
                .branches
                .extend((differs && self.undecided.contains(&at)).then_some(at));
        } else if self.length_uses.contains(&at) {
            facts.add_source(at, Differing::wholly(at));
        } else if let Some(base) = op.base() {
            let offset = op
                .offset()
                .map_or(Interval::ANY, |at| Interval::exactly(at.into()));
            let bytes = offset.plus(Interval::new(0, i64::from(op.width()) - 1));
            if op.destination().is_some() {
                self.read(visit, base, bytes, facts);
            }
            if op.is_store() {
                let cause = op.operands().find_map(differing).or(controlled_by);
                self.write(visit, bytes, cause, facts);
            }
        } else if let Some(helper) = op.helper() {
            let cause = self.symbols.arguments(op).find_map(differing);
            self.helper(helper, visit, cause, facts);
        } else if op.is_exit() {
            let result = differing(0)
                .filter(|_| visit.function == 0 || self.code.is_callback(visit.function));
            facts.unproved = facts.unproved.or(result);
        }
    }

    fn helper(
        &self,
        helper: u32,
        visit: &InsnVisit<Dependence>,
        cause: Option<Position>,
        facts: &mut Facts,
    ) {
        let (at, map) = (visit.position(), visit.regs[R1].value.map_fd());
        let values = Place::in_map(map).plus(Interval::ANY);
        let result = match helper {
            k::BPF_FUNC_get_smp_processor_id => None,
            _ if helpers::is_pure(helper)
                && effects::has_side_effect(
                    visit.op,
                    &visit.regs.map(|cell| cell.value),
                    self.symbols,
                ) =>
            {
                add(&mut facts.written, at, (Place::ANYWHERE, u64::MAX));
                facts.unproved = facts.unproved.or(cause);
                None
            }
            // These write to the stack.
            k::BPF_FUNC_xdp_load_bytes | k::BPF_FUNC_map_peek_elem | k::BPF_FUNC_loop => {
                let controlled_by = facts
                    .controlled
                    .get(&at)
                    .filter(|_| helper != k::BPF_FUNC_loop);
                facts.unproved = facts.unproved.or(cause).or(controlled_by.copied());
                None
            }
            k::BPF_FUNC_map_lookup_elem => {
                let key_bytes = map.and_then(|fd| self.symbols.key_bytes.get(&fd));
                let last = key_bytes.map_or(i64::MAX, |&bytes| i64::from(bytes) - 1);
                self.read(visit, R2, Interval::new(0, last), facts);
                let kind = map.and_then(|fd| self.symbols.map_types.get(&fd));
                let is_array = matches!(
                    kind,
                    Some(&k::BPF_MAP_TYPE_ARRAY | &k::BPF_MAP_TYPE_PERCPU_ARRAY)
                );
                let may_appear = !is_array && facts.updated & values.maps != 0;
                cause.or(may_appear.then_some(at))
            }
            k::BPF_FUNC_map_update_elem | k::BPF_FUNC_map_delete_elem => {
                facts.updated |= values.maps;
                add(&mut facts.written, at, (values, u64::MAX));
                Some(at)
            }
            _ => Some(at),
        };
        if let Some(cause) = result {
            facts.add_source(at, Differing::wholly(cause));
        }
    }

    /// `None` unless the register may point into the stack.
    fn on_stack(visit: &InsnVisit<Dependence>, reg: Reg, bytes: Interval) -> Option<StackBytes> {
        let RegValue::Stack(pointer) = visit.regs[reg].value else {
            return None;
        };
        let start = if pointer.is_exact {
            Interval::exactly(pointer.offset)
        } else {
            Interval::ANY
        };
        Some(StackBytes(
            *visit.callers.get(pointer.frame)?,
            start.plus(bytes),
        ))
    }

    /// `None` unless it may point into a map.
    fn in_maps(visit: &InsnVisit<Dependence>, reg: Reg, bytes: Interval) -> Option<Place> {
        let cell = visit.regs[reg];
        let unknown = matches!(cell.value, RegValue::Other).then_some(Place::ANYWHERE);
        cell.detail.place.map(|place| place.plus(bytes)).or(unknown)
    }

    fn read(
        &self,
        visit: &InsnVisit<Dependence>,
        pointer: Reg,
        bytes: Interval,
        facts: &mut Facts,
    ) {
        let at = visit.position();
        if let Some(bytes) = Self::on_stack(visit, pointer, bytes) {
            add(&mut facts.stack_reads, at, bytes);
        }
        let Some(place) = Self::in_maps(visit, pointer, bytes) else {
            return;
        };
        let is_plain = visit.op.opcode == Opcode::Load;
        let is_exact = is_plain
            && place.bytes.max.checked_sub(place.bytes.min)
                == Some(i64::from(visit.op.width()) - 1);
        let written = facts
            .written
            .values()
            .flatten()
            .filter(|(to, _)| to.overlaps(place));
        let changed = written.map(|&(to, bits)| {
            if is_exact && to.bytes == place.bytes {
                bits
            } else {
                u64::MAX
            }
        });
        if let Some(bits) = changed.reduce(|a, b| a | b) {
            facts.add_source(at, Differing { bits, cause: at });
        }
    }

    fn write(
        &self,
        visit: &InsnVisit<Dependence>,
        bytes: Interval,
        cause: Option<Position>,
        facts: &mut Facts,
    ) {
        let (at, op) = (visit.position(), visit.op);
        facts.unproved = facts
            .unproved
            .or((visit.regs[op.dst].value == RegValue::Ambiguous).then_some(at));
        if let Some(bytes) = Self::on_stack(visit, op.dst, bytes) {
            add(&mut facts.stack_writes, at, bytes);
            facts
                .differing_writes
                .extend(cause.map(|cause| (at, cause)));
        }
        if let Some(place) = Self::in_maps(visit, op.dst, bytes) {
            let bits = effects::increment(self.code, &self.local, at).unwrap_or(u64::MAX);
            add(&mut facts.written, at, (place, bits));
        }
    }

    /// A store to the stack that differs makes every read differ, up to the next plain store there.
    fn follow_stack(&self, facts: &mut Facts) {
        for (store, cause) in facts.differing_writes.clone() {
            for &StackBytes(frame, bytes) in &facts.stack_writes[&store].clone() {
                let overwrites = |at: Position| {
                    let op = self.code.op(at);
                    let is_plain = op.dst == FP
                        && op.offset().is_some()
                        && matches!(op.opcode, Opcode::Store | Opcode::StoreImmediate);
                    let covers = |to: &StackBytes| to.0 == frame && bytes.is_within(to.1);
                    is_plain && facts.stack_writes[&at].iter().all(covers)
                };
                let stops = |at| facts.stack_writes.contains_key(&at) && overwrites(at);
                let mut reads = self.graph.reached(self.graph.successors(store), stops);
                let overlaps = |from: &StackBytes| from.0 == frame && from.1.overlaps(bytes);
                reads.retain(|at| {
                    facts
                        .stack_reads
                        .get(at)
                        .is_some_and(|all| all.iter().any(overlaps))
                });
                for read in reads {
                    facts.add_source(read, Differing::wholly(cause));
                }
            }
        }
    }

    /// Where the two sides of a branch meet again, a register that either has set differs too, unless
    /// all paths leave one constant in it.
    fn follow_control(&self, branch: Position, facts: &mut Facts) {
        let Some(&meeting) = self.post_dominators.get(&branch) else {
            facts.unproved = facts.unproved.or(Some(branch));
            return;
        };
        let mut between = self
            .local
            .reached(self.local.successors(branch), |at| at == meeting);
        between.remove(&meeting);
        let last = self.local.predecessors(meeting);
        let last = Vec::from_iter(last.filter(|at| *at == branch || between.contains(at)));
        let is_constant = |reg: Reg| {
            let mut values = last.iter().map(|&at| self.value_after(at, reg));
            let first = values.next();
            matches!(first, Some(RegValue::Constant(_))) && values.all(|value| Some(value) == first)
        };
        let mut pending = Vec::from_iter(between.iter().copied());
        for &at in &between {
            let set = self.code.op(at).destination();
            if set.is_some_and(|reg| self.live.is_live(meeting, reg) && !is_constant(reg)) {
                facts.add_source(at, Differing::wholly(branch));
            }
        }
        while let Some(at) = pending.pop() {
            if facts.controlled.insert(at, branch).is_none() {
                for callee in callees(self.code, &self.flow, at) {
                    pending
                        .extend((0..self.code.functions[callee].ops.len()).map(|at| (callee, at)));
                }
            }
        }
    }

    fn value_after(&self, at: Position, reg: Reg) -> RegValue {
        let (op, regs) = (self.code.op(at), self.flow.regs(at.0, at.1));
        match op.destination() {
            Some(set) if set == reg && op.alu().is_some() => {
                RegValue::arithmetic(op, regs[op.dst], regs[op.src])
            }
            Some(set) if set == reg => RegValue::Other,
            _ => regs[reg],
        }
    }
}
