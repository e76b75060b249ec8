//! Decides where a program can start over after a pull, and what it must pull beforehand elsewhere.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use libbpf_sys as k;

use super::callers::CallGraph;
use super::provenance::Landmarks;
use super::uses::{self, Use};
use crate::bytecode::dataflow::{Dataflow, RegValue};
use crate::bytecode::graph::Graph;
use crate::bytecode::liveness::Liveness;
use crate::bytecode::op::{Alu, Op};
use crate::bytecode::usage::Reaches;
use crate::bytecode::{Bytecode, ObjectSymbols, Position, Refusal, effects};

/// Each takes 16 bytes of stack, and doubles the states that the verifier may have to keep apart.
const MAX_UNDONE: usize = 4;

/// An op after which the program can't start over, though it may still need more of the packet.
#[derive(Debug, Clone, Copy)]
pub struct EarlyPull {
    pub bytes: u32,
    pub cause: Cause,
    pub at: Op,
    /// The op that may need those bytes.
    pub needed_by: Op,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Cause {
    SideEffect,
    /// It reads a clock or a random number.
    Draw,
    /// The op uses `data_end` or the packet in a way that can't be rewritten.
    Use,
    /// It calls a function that can't be.
    Call,
}

pub struct Plan {
    pub(super) flow: Dataflow,
    pub(super) live: Liveness,
    pub(super) functions: CallGraph,
    /// The uses that are rewritten.
    pub(super) uses: BTreeMap<Position, Use>,
    pub(super) early_pulls: BTreeMap<Position, EarlyPull>,
    /// Increments that are taken back before the program starts over.
    pub(super) undone: Vec<Position>,
    /// The calls that may move the packet, and that a rewritten use may follow.
    pub(super) moves: BTreeSet<Position>,
    /// The most that the program can need.
    pub(super) most: u32,
    /// The most that it can need once the packet has been moved.
    pub most_after_move: u32,
}

impl Plan {
    /// A refusal says why the program has to pull before it starts.
    pub fn new(
        code: &Bytecode,
        symbols: &ObjectSymbols,
        reaches: &Reaches,
    ) -> Result<Self, Refusal> {
        let (flow, live) = (Dataflow::of(code)?, Liveness::of(code, symbols));
        let functions = CallGraph::of(code, &flow, &live);
        let (local, graph) = (
            Graph::within_functions(code),
            Graph::across_calls(code, &flow),
        );
        let landmarks = Landmarks {
            moves: moves(code, symbols, &functions),
            in_loops: local.in_loops(),
        };
        let mut uses = uses::classify(code, symbols, reaches, &landmarks)?;
        for (&(function, _), found) in &mut uses {
            let is_stale = matches!(found, Use::Length { is_stale: true, .. });
            if functions.access[function].is_none()
                || is_stale && !functions.shares_with_entry(function)
            {
                *found = Use::Other;
            }
        }

        let needs = |at: &Position| uses[at].needs(reaches[at].bytes());
        let needing = uses.keys().copied().filter(|at| needs(at) > 0);
        let neediest_ahead = graph.first_ahead(needing.sorted_by_key(|at| Reverse(needs(at))));
        let most_ahead = |at: &Position| neediest_ahead.get(at).map_or(0, needs);

        let mut barriers = barriers(code, symbols, &flow, &functions, &uses);
        let (repeated, mut undone) = (graph.in_loops(), Vec::new());
        // An address of 0 means that no increment was made, but is a valid one in an arena.
        let has_arena = code.ops().any(|op| op.alu() == Some(Alu::Cast));
        barriers.retain(|&at, _| {
            let is_undone = undone.len() < MAX_UNDONE
                && !has_arena
                && most_ahead(&at) > 0
                && code.op(at).is_store()
                && flow.regs(at.0, at.1)[code.op(at).dst] == RegValue::Other
                && !repeated.contains(&at)
                && functions.shares_with_entry(at.0)
                && effects::increment(code, &local, at).is_some();
            undone.extend(is_undone.then_some(at));
            !is_undone
        });

        let may_start_over = graph.reached([(0, 0)], |at| barriers.contains_key(&at));
        let early_pull = |(at, &cause): (&Position, &Cause)| {
            let needed_by = neediest_ahead
                .get(at)
                .filter(|_| may_start_over.contains(at))?;
            let pull = EarlyPull {
                bytes: needs(needed_by),
                cause,
                at: code.located(*at),
                needed_by: code.located(*needed_by),
            };
            Some((*at, pull))
        };
        let early_pulls = BTreeMap::from_iter(barriers.iter().filter_map(early_pull));
        let most = most_ahead(&(0, 0));
        let most_after_move = landmarks.moves.iter().map(most_ahead).max();
        undone.retain(|at| may_start_over.contains(at));
        uses.retain(|at, found| match found {
            Use::BoundsCheck(..) => may_start_over.contains(at),
            found => *found != Use::Other,
        });
        let precedes_a_use = graph.first_ahead(uses.keys().copied());
        let mut moves = landmarks.moves;
        moves.retain(|at| precedes_a_use.contains_key(at));

        let plan = Self {
            flow,
            live,
            functions,
            uses,
            early_pulls,
            undone,
            moves,
            most,
            most_after_move: most_after_move.unwrap_or(0),
        };
        let precedes_a_restart = graph.first_ahead(plan.restarts());
        let holds = |at: &Position| {
            let mut after = graph.successors(*at);
            effects::may_acquire(code.op(*at), symbols)
                && after.any(|next| precedes_a_restart.contains_key(&next))
        };
        match code.positions().find(holds) {
            Some(at) => Err(code.op(at).refuse(
                "it may take a lock or a reference before a bounds check; make its checks first",
            )),
            None => Ok(plan),
        }
    }

    /// The ops at which the program may start over.
    pub(super) fn restarts(&self) -> impl Iterator<Item = Position> {
        let may_restart =
            |found| matches!(found, Use::BoundsCheck(..) | Use::LengthCheck(_, Some(_)));
        let checks = self
            .uses
            .iter()
            .filter(move |(_, found)| may_restart(**found));
        checks
            .map(|(at, _)| *at)
            .chain(self.early_pulls.keys().copied())
    }

    /// Whether any packet can make it pull.
    pub fn may_pull(&self) -> bool {
        self.restarts().next().is_some()
    }

    /// The largest pull that a packet may get without needing it.
    pub fn largest_early_pull(&self) -> Option<EarlyPull> {
        self.early_pulls
            .values()
            .rev()
            .max_by_key(|pull| pull.bytes)
            .copied()
    }

    /// The ops that can be given the length of a segment in place of the skb's.
    pub fn length_uses(&self) -> BTreeSet<Position> {
        self.uses.keys().copied().collect()
    }

    /// Makes these bounds checks fail on a segment that is too short, even if the skb has the bytes.
    pub fn check_length_at(&mut self, positions: &BTreeSet<Position>) {
        for (at, found) in &mut self.uses {
            if let Use::BoundsCheck(comparison) = *found
                && positions.contains(at)
            {
                *found = Use::LengthCheck(comparison, Some(-i32::from(comparison.is_strict)));
            }
        }
    }

    /// Whether any op other than a bounds check looks at the length.
    pub fn uses_length(&self) -> bool {
        self.uses
            .values()
            .any(|found| !matches!(found, Use::BoundsCheck(..)))
    }
}

/// The calls that may move the packet. A tail call can do that only to its function's caller.
fn moves(code: &Bytecode, symbols: &ObjectSymbols, functions: &CallGraph) -> BTreeSet<Position> {
    let has_dynptr = code.calls_kfunc("bpf_dynptr_from_xdp", symbols);
    let is_a_move = |at: &Position| effects::moves_packet(code.op(*at), symbols, has_dynptr);
    let mut moves = BTreeSet::from_iter(code.positions().filter(is_a_move));
    let is_a_tail_call = |at: &Position| code.op(*at).helper() == Some(k::BPF_FUNC_tail_call);
    let inside = code.positions().filter(is_a_tail_call).chain(moves.clone());
    let calls = functions.calls_into(inside.map(|(function, _)| function));
    moves.extend(calls.into_iter().map(|(at, _)| at));
    moves
}

/// The ops during and after which the program can't start over.
fn barriers(
    code: &Bytecode,
    symbols: &ObjectSymbols,
    flow: &Dataflow,
    functions: &CallGraph,
    uses: &BTreeMap<Position, Use>,
) -> BTreeMap<Position, Cause> {
    let cause = |at: Position| match uses.get(&at) {
        Some(Use::Other) => Some((at, Cause::Use)),
        _ if effects::is_a_draw(code.op(at)) => Some((at, Cause::Draw)),
        _ => effects::has_side_effect(code.op(at), flow.regs(at.0, at.1), symbols)
            .then_some((at, Cause::SideEffect)),
    };
    let mut barriers = BTreeMap::from_iter(code.positions().filter_map(cause));
    let is_closed = |function: usize| functions.access[function].is_none();
    let inside = barriers.keys().map(|(function, _)| *function).dedup();
    for (at, callee) in functions.calls_into(inside.collect_vec()) {
        if is_closed(callee) {
            barriers.insert(at, Cause::Call);
        }
    }
    barriers.retain(|(function, _), _| !is_closed(*function));
    barriers
}
