//! The control-flow graph, with a node for each op.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::Direction;
use petgraph::algo::{dominators, kosaraju_scc};
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::Reversed;

use super::dataflow::{Dataflow, RegValue};
use super::{Bytecode, Position};

/// Each function also has a node after its last op, to which its exits lead.
pub struct Graph {
    graph: DiGraph<Position, ()>,
    /// Each function's first node.
    starts: Vec<usize>,
}

/// The functions that run during the op at a position: its callee, or a helper's callback.
pub fn callees(code: &Bytecode, flow: &Dataflow, (function, at): Position) -> Vec<usize> {
    let op = code.op((function, at));
    let as_callback = |value: &RegValue| match *value {
        RegValue::Callback(callee) if op.is_call() => Some(callee),
        _ => None,
    };
    match op.callee() {
        Some(callee) => vec![callee],
        None => Vec::from_iter(flow.regs(function, at)[1..6].iter().filter_map(as_callback)),
    }
}

impl Graph {
    /// A call leads only to the op after it.
    pub fn within_functions(code: &Bytecode) -> Self {
        let (mut graph, mut starts) = (DiGraph::default(), Vec::new());
        for (index, function) in code.functions.iter().enumerate() {
            starts.push(graph.node_count());
            for at in 0..=function.ops.len() {
                graph.add_node((index, at));
            }
        }
        let mut graph = Self { graph, starts };
        for (index, at, op) in code.indexed_ops() {
            let function = &code.functions[index];
            let may_leave = op.is_exit() || op.may_return();
            let exit = may_leave.then_some(function.ops.len());
            for to in function.successors(at).chain(exit) {
                graph.connect((index, at), (index, to));
            }
        }
        graph
    }

    /// A call also leads into its callee, whose exits lead to all its callers.
    pub fn across_calls(code: &Bytecode, flow: &Dataflow) -> Self {
        let mut graph = Self::within_functions(code);
        for (function, at, op) in code.indexed_ops() {
            for callee in callees(code, flow, (function, at)) {
                // A callback may run again.
                let back = at + usize::from(op.callee().is_some());
                graph.connect((function, at), (callee, 0));
                graph.connect((callee, code.functions[callee].ops.len()), (function, back));
            }
        }
        graph
    }

    fn node(&self, (function, at): Position) -> NodeIndex {
        NodeIndex::new(self.starts[function] + at)
    }

    fn connect(&mut self, from: Position, to: Position) {
        self.graph.add_edge(self.node(from), self.node(to), ());
    }

    fn neighbours(&self, of: Position, direction: Direction) -> impl Iterator<Item = Position> {
        let nodes = self.graph.neighbors_directed(self.node(of), direction);
        nodes.map(|node| self.graph[node])
    }

    pub fn successors(&self, of: Position) -> impl Iterator<Item = Position> {
        self.neighbours(of, Direction::Outgoing)
    }

    pub fn predecessors(&self, of: Position) -> impl Iterator<Item = Position> {
        self.neighbours(of, Direction::Incoming)
    }

    /// The starts and all that can follow them. A position that `stops` is included, but not passed.
    pub fn reached(
        &self,
        starts: impl IntoIterator<Item = Position>,
        stops: impl Fn(Position) -> bool,
    ) -> BTreeSet<Position> {
        let (mut reached, mut pending) = (BTreeSet::new(), Vec::from_iter(starts));
        while let Some(at) = pending.pop() {
            if reached.insert(at) && !stops(at) {
                pending.extend(self.successors(at));
            }
        }
        reached
    }

    /// For each position, the first of `targets` that it is or can reach, if there is one.
    pub fn first_ahead(
        &self,
        targets: impl IntoIterator<Item = Position>,
    ) -> BTreeMap<Position, Position> {
        let mut ahead = BTreeMap::new();
        for target in targets {
            let mut pending = vec![target];
            while let Some(at) = pending.pop() {
                ahead.entry(at).or_insert_with(|| {
                    pending.extend(self.predecessors(at));
                    target
                });
            }
        }
        ahead
    }

    /// The positions that lie on a cycle.
    pub fn in_loops(&self) -> BTreeSet<Position> {
        let components = kosaraju_scc(&self.graph).into_iter();
        let cyclic = components.filter(|nodes| nodes.len() > 1).flatten();
        cyclic.map(|node| self.graph[node]).collect()
    }

    /// The immediate post-dominator of each op that can reach its function's exit.
    pub fn post_dominators(&self, code: &Bytecode) -> BTreeMap<Position, Position> {
        let mut all = BTreeMap::new();
        for (index, function) in code.functions.iter().enumerate() {
            let exit = self.node((index, function.ops.len()));
            let tree = dominators::simple_fast(Reversed(&self.graph), exit);
            all.extend((0..function.ops.len()).filter_map(|at| {
                let after = tree.immediate_dominator(self.node((index, at)))?;
                Some(((index, at), self.graph[after]))
            }));
        }
        all
    }
}
