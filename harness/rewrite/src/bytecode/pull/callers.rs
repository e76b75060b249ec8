//! Which functions can be rewritten to start the program over, and how each gets at the skb.

use std::collections::BTreeSet;

use crate::bytecode::dataflow::{CONTEXT, Dataflow};
use crate::bytecode::graph::callees;
use crate::bytecode::liveness::Liveness;
use crate::bytecode::op::{R1, R5, Reg};
use crate::bytecode::{Bytecode, Position};

/// How a function finds the variables that the rewrite adds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Access {
    /// The entry and global functions have their own, and are passed the context in this register.
    Own(Reg),
    /// A static function is passed a pointer to its caller's, in this unused argument.
    Passed(Reg),
}

pub struct CallGraph {
    /// Each call, and a function that runs during it.
    pub calls: Vec<(Position, usize)>,
    /// `None` for a callback, for a function that can be passed neither, and for all that those call.
    pub access: Vec<Option<Access>>,
}

impl CallGraph {
    pub fn of(code: &Bytecode, flow: &Dataflow, live: &Liveness) -> Self {
        let calling = code.positions().filter(|&at| code.op(at).is_call());
        let calls =
            calling.flat_map(|at| callees(code, flow, at).into_iter().map(move |f| (at, f)));
        let access = |index: usize| {
            let is_live = |reg: &Reg| live.is_live((index, 0), *reg);
            let is_context = |reg: &Reg| flow.regs(index, 0)[*reg] == CONTEXT;
            match code.functions[index].is_global {
                _ if index == 0 => Some(Access::Own(R1)),
                _ if code.is_callback(index) => None,
                true => (R1..=R5).filter(is_live).find(is_context).map(Access::Own),
                false => (R1..=R5).rev().find(|r| !is_live(r)).map(Access::Passed),
            }
        };
        let mut graph = Self {
            calls: calls.collect(),
            access: (0..code.functions.len()).map(access).collect(),
        };
        let lacking = (0..code.functions.len()).filter(|&index| graph.access[index].is_none());
        for index in graph.with_callees(lacking) {
            graph.access[index] = None;
        }
        graph
    }

    fn closure(
        &self,
        functions: impl IntoIterator<Item = usize>,
        edge: impl Fn(usize, usize) -> Option<(usize, usize)>,
    ) -> BTreeSet<usize> {
        let (mut all, mut pending) = (BTreeSet::new(), Vec::from_iter(functions));
        while let Some(function) = pending.pop() {
            if all.insert(function) {
                let edges = self
                    .calls
                    .iter()
                    .filter_map(|&((from, _), to)| edge(from, to));
                pending.extend(edges.filter(|edge| edge.0 == function).map(|edge| edge.1));
            }
        }
        all
    }

    /// These functions, and all that run during them.
    pub fn with_callees(&self, functions: impl IntoIterator<Item = usize>) -> BTreeSet<usize> {
        self.closure(functions, |caller, callee| Some((caller, callee)))
    }

    /// These functions, and all during which they run.
    pub fn with_callers(&self, functions: impl IntoIterator<Item = usize>) -> BTreeSet<usize> {
        self.closure(functions, |caller, callee| Some((callee, caller)))
    }

    /// These functions, and those whose variables they use.
    pub fn with_lenders(&self, functions: impl IntoIterator<Item = usize>) -> BTreeSet<usize> {
        self.closure(functions, |caller, callee| {
            matches!(self.access[callee], Some(Access::Passed(_))).then_some((callee, caller))
        })
    }

    /// Whether the function's variables are always the entry's.
    pub fn shares_with_entry(&self, function: usize) -> bool {
        let mut all = self.with_callers([function]).into_iter();
        all.all(|index| index == 0 || matches!(self.access[index], Some(Access::Passed(_))))
    }

    /// The calls during which one of these functions runs.
    pub fn calls_into(&self, functions: impl IntoIterator<Item = usize>) -> Vec<(Position, usize)> {
        let running = self.with_callers(functions);
        let calls = self.calls.iter().copied();
        calls
            .filter(|(_, callee)| running.contains(callee))
            .collect()
    }
}
