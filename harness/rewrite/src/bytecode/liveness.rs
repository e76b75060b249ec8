//! Finds the registers whose values are still needed.

use std::collections::BTreeSet;

use super::op::{BranchTarget, Op, Opcode, R0, R1, R5, R6, R9, Reg};
use super::{Bytecode, ObjectSymbols, Position};

/// A bit for each register.
type RegSet = u16;

const ARGUMENTS: RegSet = 0b11_1110;

/// The registers that are live before each op. An exit counts as reading r0.
pub struct Liveness(Vec<Vec<RegSet>>);

fn set_of(regs: impl IntoIterator<Item = Reg>) -> RegSet {
    regs.into_iter().fold(0, |set, reg| set | 1 << reg)
}

impl Liveness {
    pub fn of(code: &Bytecode, symbols: &ObjectSymbols) -> Self {
        Self::given(code, |call, live| match call.callee() {
            Some(callee) => live.0[callee][0] & ARGUMENTS,
            None => set_of(symbols.arguments(call)),
        })
    }

    /// For linked code, where any subprogram may be global. The verifier then checks even those of
    /// its arguments that it doesn't read.
    pub fn with_all_arguments(code: &Bytecode) -> Self {
        let unknown = ObjectSymbols::default();
        Self::given(code, |call, _| set_of(unknown.arguments(call)))
    }

    fn given(code: &Bytecode, read_by: impl Fn(&Op, &Self) -> RegSet) -> Self {
        let none = code.functions.iter().map(|of| vec![0; of.ops.len()]);
        let (mut live, mut has_changed) = (Self(none.collect()), true);
        while std::mem::take(&mut has_changed) {
            for (index, function) in code.functions.iter().enumerate().rev() {
                for (at, op) in function.ops.iter().enumerate().rev() {
                    let after = function.successors(at).map(|to| live.0[index][to]);
                    let read = match op.opcode {
                        Opcode::Call => read_by(op, &live),
                        Opcode::Exit => set_of([R0]),
                        _ => set_of(op.operands()),
                    };
                    let clobbered = if op.clobbers_arguments() {
                        ARGUMENTS
                    } else {
                        0
                    };
                    let written = set_of(op.destination()) | clobbered;
                    let before = after.fold(0, |all, one| all | one) & !written | read;
                    has_changed |= std::mem::replace(&mut live.0[index][at], before) != before;
                }
            }
        }
        live
    }

    /// After a function's last op, only r0 is.
    pub fn is_live(&self, (function, at): Position, reg: Reg) -> bool {
        let live = self.0[function].get(at).copied();
        live.unwrap_or(set_of([R0])) & 1 << reg != 0
    }

    /// The registers that are dead before each of these ops. Those that cost a push come last.
    pub fn dead_at(&self, positions: &[Position]) -> impl Iterator<Item = Reg> {
        let all = (R1..=R5).chain([R0]).chain(R6..=R9);
        all.filter(|&reg| !positions.iter().any(|&at| self.is_live(at, reg)))
    }
}

/// If a call's result isn't read, the compiler may have left r0 unset in the callee, and the verifier
/// rejects any read of it.
///
/// `call` is the index of the call in `function`. A returned result is followed into the callers.
pub fn is_result_read(code: &Bytecode, function: usize, call: usize) -> bool {
    let mut seen = BTreeSet::new();
    let mut pending = vec![(function, call + 1)];
    while let Some((function, at)) = pending.pop() {
        let Some(op) = code.functions[function].ops.get(at) else {
            continue;
        };
        if !seen.insert((function, at)) {
            continue;
        }
        if op.operands().any(|reg| reg == R0) || op.is_exit() && function == 0 {
            return true;
        }
        if op.is_exit() {
            let callee = BranchTarget::Function(function);
            let calls = code.indexed_ops().filter(|(.., op)| op.target == callee);
            pending.extend(calls.map(|(caller, at, _)| (caller, at + 1)));
        } else if op.destination() != Some(R0) {
            let successors = code.functions[function].successors(at);
            pending.extend(successors.map(|to| (function, to)));
        }
    }
    false
}
