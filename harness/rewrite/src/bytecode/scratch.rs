//! Finds registers for code that is inserted in the middle of a function. It takes those that the
//! program doesn't need there, and only failing that borrows some, by spilling them to unused stack slots.

use std::collections::BTreeSet;

use libbpf_sys as k;

use super::dataflow::{Dataflow, RegValue};
use super::liveness::Liveness;
use super::op::{self, FP, Op, R0, R6, R9, Reg};
use super::{Bytecode, Position, Refusal};

pub struct Scratch<'c> {
    code: &'c Bytecode,
    flow: &'c Dataflow,
    live: Liveness,
    /// The functions in which registers have been borrowed.
    lenders: BTreeSet<usize>,
}

impl<'c> Scratch<'c> {
    pub fn new(code: &'c Bytecode, flow: &'c Dataflow) -> Self {
        Self {
            code,
            flow,
            live: Liveness::with_all_arguments(code),
            lenders: BTreeSet::new(),
        }
    }

    /// The dataflow knows nothing of a function that runs later, such as a timer's callback.
    fn is_followed(&self, (function, at): Position) -> bool {
        self.flow.regs(function, at)[FP] != RegValue::Unset
    }

    fn free(&self, position: Position) -> impl Iterator<Item = Reg> {
        let (regs, is_followed) = (
            self.flow.regs(position.0, position.1),
            self.is_followed(position),
        );
        let is_unset = move |reg: Reg| is_followed && regs[reg] == RegValue::Unset;
        (R0..=R9).filter(move |&reg| is_unset(reg) || !self.live.is_live(position, reg))
    }

    /// The ops that stand for the basic blocks with these leaders: each runs whenever its block begins, before
    /// any other block does. It is the first of those that has two registers free, if one has.
    pub fn places_in_blocks(&self, function: usize, leaders: &BTreeSet<usize>) -> Vec<usize> {
        let ops = &self.code.functions[function].ops;
        let is_last = |&at: &usize| {
            let op = &ops[at];
            op.is_jump() || op.is_exit() || op.clobbers_arguments() || leaders.contains(&(at + 1))
        };
        let place = |&start: &usize| {
            let last = (start..ops.len()).find(is_last).unwrap_or(start);
            let has_two = |&at: &usize| self.free((function, at)).nth(1).is_some();
            (start..=last).find(has_two).unwrap_or(start)
        };
        leaders.iter().map(place).collect()
    }

    /// Gives `body` two registers, other than at most two `in_use`, for code that goes before this op.
    /// `purpose` is for the refusal.
    pub fn with_two(
        &mut self,
        position: Position,
        in_use: &[Reg],
        purpose: &str,
        body: impl FnOnce([Reg; 2]) -> Vec<Op>,
    ) -> Result<Vec<Op>, Refusal> {
        let free = self.free(position).filter(|reg| !in_use.contains(reg));
        let mut regs = Vec::from_iter(free.take(2));
        let others = (R6..=R9).filter(|reg| !in_use.contains(reg) && !regs.contains(reg));
        let borrowed = Vec::from_iter(others.take(2 - regs.len()));
        let slots = self.flow.spare_slots(position.0);
        let spills = Vec::from_iter(
            borrowed
                .iter()
                .zip(slots.filter(|_| self.is_followed(position))),
        );
        if spills.len() < borrowed.len() {
            let reason = format!("it leaves hookbench no register and no stack for {purpose}");
            return Err(self.code.located(position).refuse(reason));
        }
        self.lenders
            .extend((!spills.is_empty()).then_some(position.0));
        let save = spills
            .iter()
            .map(|&(&reg, slot)| op::store(k::BPF_DW, FP, slot, reg));
        let restore = spills
            .iter()
            .map(|&(&reg, slot)| op::load(k::BPF_DW, reg, FP, slot));
        regs.extend(&borrowed);
        Ok(op::concat([
            save.collect(),
            body([regs[0], regs[1]]),
            restore.collect(),
        ]))
    }

    /// Zeroes r6 to r9 on entry to each lender, since the verifier rejects a spill of an unwritten register.
    pub fn finish(self, mut edited: Bytecode) -> Bytecode {
        for function in self.lenders {
            edited.functions[function].prepend((R6..=R9).map(|reg| op::set(reg, 0)).collect());
        }
        edited
    }
}
