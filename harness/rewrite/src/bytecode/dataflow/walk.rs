//! Interprets a program to a fixed point, through calls and callbacks.

use std::collections::{BTreeMap, BTreeSet};

use libbpf_sys as k;

use super::state::{Domain, RegState, Registers, State};
use super::value::{CONTEXT, RegValue, RegValue::*};
use crate::bytecode::op::{self, BranchTarget, Op, Opcode};
use crate::bytecode::{Bytecode, Function, Position, Refusal};

/// The verifier's `MAX_CALL_FRAMES` is 8, or 16 on new kernels.
const MAX_FRAMES: usize = 16;
const MAX_STEPS: usize = 5_000_000;
/// How many iterations of a loop are interpreted before its bounds are widened.
const ITERATIONS_BEFORE_WIDENING: u32 = 4;

/// An op that is about to be interpreted. It is visited again whenever its input state grows.
pub struct InsnVisit<'v, D> {
    pub function: usize,
    pub at: usize,
    pub op: &'v Op,
    pub regs: &'v Registers<D>,
    /// The function that owns each live frame.
    pub callers: &'v [usize],
}

impl<D> InsnVisit<'_, D> {
    pub fn position(&self) -> Position {
        (self.function, self.at)
    }
}

pub fn walk<D: Domain<Assumptions: Default>>(
    code: &Bytecode,
    visit: impl FnMut(InsnVisit<D>),
) -> Result<(), Refusal> {
    walk_assuming(code, &Default::default(), visit)
}

pub fn walk_assuming<D: Domain>(
    code: &Bytecode,
    assumed: &D::Assumptions,
    mut visit: impl FnMut(InsnVisit<D>),
) -> Result<(), Refusal> {
    let mut walk = Walk {
        code,
        assumed,
        leaders: code.functions.iter().map(|f| f.leaders()).collect(),
        visit: &mut visit,
        callers: Vec::new(),
        steps: 0,
    };
    let mut entry = State::frame_below(&[]);
    entry.regs[1] = RegState::unknown(CONTEXT);
    walk.function(0, entry).map(drop)
}

struct Walk<'w, D: Domain> {
    code: &'w Bytecode,
    assumed: &'w D::Assumptions,
    leaders: Vec<BTreeSet<usize>>,
    visit: &'w mut dyn FnMut(InsnVisit<D>),
    callers: Vec<usize>,
    steps: usize,
}

/// The input state of each of a function's basic blocks, and the worklist.
struct Blocks<'f, D> {
    function: &'f Function,
    states: BTreeMap<usize, State<D>>,
    pending: BTreeSet<usize>,
    /// How often each back edge has changed its target's state, by the index of the jump.
    iterations: BTreeMap<usize, u32>,
    unrolled: u32,
}

impl<D: Domain> Blocks<'_, D> {
    fn flow(&mut self, from: usize, to: usize, state: State<D>) {
        let iterations = self.iterations.get(&from).copied().unwrap_or(0);
        let is_backward = to <= from;
        // Compilers also jump backwards to share a block, which makes no loop.
        let is_a_loop = || self.function.reachable(to)[from];
        let widens =
            is_backward && iterations >= self.unrolled + ITERATIONS_BEFORE_WIDENING && is_a_loop();
        // A state that has been interpreted already is kept only so that the analysis ends.
        if is_backward && iterations < self.unrolled {
            self.states.retain(|at, _| self.pending.contains(at));
        }
        let has_changed = match self.states.get_mut(&to) {
            Some(known) => known.join(&state, widens),
            None => self.states.insert(to, state).is_none(),
        };
        if has_changed {
            self.pending.insert(to);
            if is_backward {
                self.iterations.insert(from, iterations + 1);
            }
        }
    }
}

impl<D: Domain> Walk<'_, D> {
    /// Runs a function to its fixed point. Returns the state at its exits, if it has any.
    fn function(&mut self, index: usize, entry: State<D>) -> Result<Option<State<D>>, Refusal> {
        if entry.stacks.len() > MAX_FRAMES {
            return Err(Refusal::new("its calls nest too deeply"));
        }
        self.callers.push(index);
        let mut blocks = Blocks {
            function: &self.code.functions[index],
            states: [(0, entry)].into(),
            pending: [0].into(),
            iterations: BTreeMap::new(),
            unrolled: D::unrolled(self.assumed),
        };
        // Exits flow to a virtual op after the last.
        let end = self.code.functions[index].ops.len();
        while let Some(start) = blocks.pending.pop_first().filter(|&at| at < end) {
            self.block(index, start, &mut blocks)?;
        }
        self.callers.pop();
        Ok(blocks.states.remove(&end))
    }

    fn block(&mut self, index: usize, start: usize, blocks: &mut Blocks<D>) -> Result<(), Refusal> {
        let ops = &self.code.functions[index].ops;
        let mut state = blocks.states[&start].clone();
        for (at, op) in ops.iter().enumerate().skip(start) {
            self.steps += 1;
            if self.steps > MAX_STEPS {
                return Err(Refusal::new("it is too complex to follow"));
            }
            (self.visit)(InsnVisit {
                function: index,
                at,
                op,
                regs: &state.regs,
                callers: &self.callers,
            });
            if !self.step(op, &mut state)? {
                break;
            }
            if let Some(change) = D::effect_of_call((index, at), self.assumed) {
                state.change_all(change);
            }
            if let Some(reg) = op.destination() {
                let assigned = &mut state.regs[reg].detail;
                *assigned = assigned.assigned_at((index, at), self.assumed);
            }
            if op.may_return() {
                blocks.flow(at, ops.len(), state.clone());
            }
            let outcome = || D::is_taken(op, &state.regs, self.assumed);
            let is_taken = op.is_comparison().then(outcome).flatten();
            if let BranchTarget::Op(to) = op.target
                && is_taken != Some(false)
            {
                let mut taken = state.clone();
                if op.is_comparison() {
                    D::narrow(op, true, &mut taken.regs);
                    D::narrow(op, false, &mut state.regs);
                }
                blocks.flow(at, to, taken);
            }
            if op.is_exit() {
                blocks.flow(at, ops.len(), state);
                break;
            }
            if !op.falls_through() || is_taken == Some(true) {
                break;
            }
            if self.leaders[index].contains(&(at + 1)) {
                blocks.flow(at, at + 1, state);
                break;
            }
        }
        Ok(())
    }

    /// Interprets one op. Returns false if execution can't continue after it.
    fn step(&mut self, op: &Op, state: &mut State<D>) -> Result<bool, Refusal> {
        let Op { dst, src, .. } = *op;
        match op.opcode {
            Opcode::Alu(..) => {
                let value = RegValue::arithmetic(op, state.regs[dst].value, state.regs[src].value);
                state.regs[dst] = state.result(op, value, self.assumed);
            }
            Opcode::Load | Opcode::LoadSigned => {
                state.regs[dst] = state.load(op, src, self.assumed)
            }
            Opcode::StoreImmediate => {
                let as_move = op::set(dst, op.imm);
                state.store(
                    op,
                    state.result(&as_move, Constant(op.imm.into()), self.assumed),
                );
            }
            Opcode::Store => state.store(op, state.regs[src]),
            Opcode::Atomic(_) => {
                // As in the verifier, what it fetches from the stack may be a spilled pointer.
                let fetched = state.load(op, dst, self.assumed);
                state.store(op, RegState::SCALAR);
                if let Some(reg) = op.destination() {
                    state.regs[reg] = fetched;
                }
            }
            Opcode::LoadWide => {
                let value = match (op.target, op.pseudo()) {
                    (BranchTarget::Function(index), _) => Callback(index),
                    (_, 0) => op.wide_constant().map_or(Scalar, Constant),
                    (_, k::BPF_PSEUDO_MAP_FD) => Map(op.imm),
                    _ => Other,
                };
                state.regs[dst] = state.result(op, value, self.assumed);
            }
            Opcode::LoadLegacy { .. } => {
                state.regs[1..6].fill(RegState::UNSET);
                state.regs[0] = RegState::SCALAR;
            }
            Opcode::Call => return self.call(op, state),
            Opcode::Jump
            | Opcode::LongJump
            | Opcode::Branch(..)
            | Opcode::MayGoto
            | Opcode::Exit => {}
        }
        Ok(true)
    }

    fn call(&mut self, op: &Op, state: &mut State<D>) -> Result<bool, Refusal> {
        let result;
        if let BranchTarget::Function(callee) = op.target {
            let mut entry = State::frame_below(&state.stacks);
            entry.regs[1..6].copy_from_slice(&state.regs[1..6]);
            let Some(mut exit) = self.function(callee, entry)? else {
                return Ok(false);
            };
            exit.stacks.pop();
            result = exit.regs[0];
            state.stacks = exit.stacks;
        } else {
            result = state.result(op, Other, self.assumed);
            if op.helper() != Some(k::BPF_FUNC_map_lookup_elem) {
                state.clobber_arguments();
            }
            self.callback(op, state)?;
        }
        state.regs[..6].fill(RegState::UNSET);
        state.regs[0] = result;
        Ok(true)
    }

    /// A helper may run its callback any number of times, and it may write to our stack.
    fn callback(&mut self, op: &Op, state: &mut State<D>) -> Result<(), Refusal> {
        // The register that holds the callback, and the callback's register for the argument after
        // it.
        let (function, receives) = match op.helper() {
            Some(k::BPF_FUNC_loop | k::BPF_FUNC_user_ringbuf_drain) => (2, 2),
            Some(k::BPF_FUNC_for_each_map_elem) => (2, 4),
            Some(k::BPF_FUNC_find_vma) => (3, 3),
            // Timers and the like run later, when this packet's context is gone.
            _ => return Ok(()),
        };
        let Callback(callee) = state.regs[function].value else {
            return Err(op.refuse("this helper's callback isn't one known function"));
        };
        for iteration in 0.. {
            let mut entry = State::frame_below(&state.stacks);
            entry.regs[1..6].fill(RegState::unknown(Other));
            entry.regs[receives] = state.regs[function + 1];
            let Some(exit) = self.function(callee, entry)? else {
                break;
            };
            let after = State {
                regs: state.regs,
                stacks: exit.stacks,
            };
            if !state.join(&after, iteration >= ITERATIONS_BEFORE_WIDENING) {
                break;
            }
        }
        Ok(())
    }
}
