//! Runs a program on what is known of its values, through calls and callbacks, until that stops changing.

use std::collections::{BTreeMap, BTreeSet};

use libbpf_sys as k;

use super::state::{Cell, Detail, Registers, State};
use super::{CONTEXT, Value, Value::*};
use crate::bytecode::op::{Op, Target};
use crate::bytecode::{Code, Function, Refusal};

/// The verifier allows 8 call frames, or 16 on new kernels.
const MAX_FRAMES: usize = 16;
const MAX_STEPS: usize = 5_000_000;
/// How often a loop is followed round before its bounds are given up.
const TURNS_BEFORE_WIDENING: u32 = 4;

/// An op that is about to run. It comes again whenever more is known to reach it.
pub struct Visit<'v, D> {
    pub function: usize,
    pub at: usize,
    pub op: &'v Op,
    pub regs: &'v Registers<D>,
    /// The function that owns each live frame.
    pub callers: &'v [usize],
}

pub fn walk<D: Detail<Given = ()>>(
    code: &Code,
    visit: impl FnMut(Visit<D>),
) -> Result<(), Refusal> {
    walk_given(code, &(), visit)
}

pub fn walk_given<D: Detail>(
    code: &Code,
    given: &D::Given,
    mut visit: impl FnMut(Visit<D>),
) -> Result<(), Refusal> {
    let mut walk = Walk {
        code,
        given,
        leaders: code.functions.iter().map(|f| f.leaders()).collect(),
        visit: &mut visit,
        callers: Vec::new(),
        steps: 0,
    };
    let mut entry = State::frame_below(&[]);
    entry.regs[1] = Cell::unknown(CONTEXT);
    walk.function(0, entry).map(drop)
}

struct Walk<'w, D: Detail> {
    code: &'w Code,
    given: &'w D::Given,
    leaders: Vec<BTreeSet<usize>>,
    visit: &'w mut dyn FnMut(Visit<D>),
    callers: Vec<usize>,
    steps: usize,
}

/// The state at the start of each of a function's blocks, and the blocks to run again.
struct Blocks<'f, D> {
    function: &'f Function,
    states: BTreeMap<usize, State<D>>,
    pending: BTreeSet<usize>,
    /// How often the jump at each op has changed the state of an earlier block.
    turns: BTreeMap<usize, u32>,
}

impl<D: Detail> Blocks<'_, D> {
    fn flow(&mut self, from: usize, to: usize, state: State<D>) {
        let turns = self.turns.get(&from).copied().unwrap_or(0);
        let is_backward = to <= from;
        // A compiler also jumps back to share a block, and that makes no loop.
        let is_a_loop = || self.function.reachable(to, |_, _| true)[from];
        let widens = is_backward && turns >= TURNS_BEFORE_WIDENING && is_a_loop();
        let has_changed = match self.states.get_mut(&to) {
            Some(known) => known.join(&state, widens),
            None => self.states.insert(to, state).is_none(),
        };
        if has_changed {
            self.pending.insert(to);
            if is_backward {
                self.turns.insert(from, turns + 1);
            }
        }
    }
}

impl<D: Detail> Walk<'_, D> {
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
            turns: BTreeMap::new(),
        };
        // Exits flow to an imagined op past the end.
        let end = self.code.functions[index].ops.len();
        while let Some(start) = blocks.pending.pop_first().filter(|&at| at < end) {
            self.block(index, start, &mut blocks)?;
        }
        self.callers.pop();
        Ok(blocks.states.remove(&end))
    }

    fn block(
        &mut self,
        function: usize,
        start: usize,
        blocks: &mut Blocks<D>,
    ) -> Result<(), Refusal> {
        let ops = &self.code.functions[function].ops;
        let mut state = blocks.states[&start].clone();
        for (at, op) in ops.iter().enumerate().skip(start) {
            self.steps += 1;
            if self.steps > MAX_STEPS {
                return Err(Refusal::new("it is too complex to follow"));
            }
            (self.visit)(Visit {
                function,
                at,
                op,
                regs: &state.regs,
                callers: &self.callers,
            });
            if !self.step(op, &mut state)? {
                break;
            }
            // A tail call that is taken returns to this function's caller, with any result.
            if op.helper() == Some(k::BPF_FUNC_tail_call) {
                blocks.flow(at, ops.len(), state.clone());
            }
            let is_taken = op
                .is_conditional_jump()
                .then(|| D::is_taken(op, &state.regs, self.given))
                .flatten();
            if let Target::Op(to) = op.target
                && is_taken != Some(false)
            {
                let mut taken = state.clone();
                D::narrow(op, true, &mut taken.regs);
                D::narrow(op, false, &mut state.regs);
                blocks.flow(at, to, taken);
            }
            if op.is_exit() {
                blocks.flow(at, ops.len(), state);
                break;
            }
            if !op.falls_through() || is_taken == Some(true) {
                break;
            }
            if self.leaders[function].contains(&(at + 1)) {
                blocks.flow(at, at + 1, state);
                break;
            }
        }
        Ok(())
    }

    /// Applies one op. Returns false if execution can't get past it.
    fn step(&mut self, op: &Op, state: &mut State<D>) -> Result<bool, Refusal> {
        let dst = usize::from(op.dst);
        let src = usize::from(op.src);
        match op.class() {
            k::BPF_ALU | k::BPF_ALU64 => {
                let value = Value::arithmetic(op, state.regs[dst].value, state.regs[src].value);
                state.regs[dst] = state.result(op, value, self.given);
            }
            k::BPF_LDX => state.regs[dst] = state.load(op, self.given),
            k::BPF_ST => state.store(op, Cell::unknown(Constant(op.imm.into()))),
            k::BPF_STX if op.is_load_acquire() => state.regs[dst] = state.load(op, self.given),
            k::BPF_STX if matches!(op.atomic(), None | Some(k::BPF_STORE_REL)) => {
                state.store(op, state.regs[src]);
            }
            k::BPF_STX => {
                let fetched = state.result(op, Other, self.given);
                state.store(op, Cell::SCALAR);
                match op.imm as u32 {
                    k::BPF_CMPXCHG => state.regs[0] = fetched,
                    atomic if atomic & k::BPF_FETCH != 0 => state.regs[src] = fetched,
                    _ => {}
                }
            }
            k::BPF_LD if op.is_wide() => {
                let value = match (op.target, u32::from(op.src)) {
                    (Target::Function(index), _) => Callback(index),
                    (_, 0) => op.wide_constant().map_or(Scalar, Constant),
                    (_, k::BPF_PSEUDO_MAP_FD) => Map { fd: op.imm },
                    _ => Other,
                };
                state.regs[dst] = state.result(op, value, self.given);
            }
            k::BPF_LD => state.regs[..6].fill(Cell::SCALAR),
            _ if op.is_call() => return self.call(op, state),
            _ => {}
        }
        Ok(true)
    }

    fn call(&mut self, op: &Op, state: &mut State<D>) -> Result<bool, Refusal> {
        let result;
        if let Target::Function(callee) = op.target {
            let mut entry = State::frame_below(&state.stacks);
            entry.regs[1..6].copy_from_slice(&state.regs[1..6]);
            let Some(mut exit) = self.function(callee, entry)? else {
                return Ok(false);
            };
            exit.stacks.pop();
            result = exit.regs[0];
            state.stacks = exit.stacks;
        } else {
            result = state.result(op, Other, self.given);
            if op.helper() != Some(k::BPF_FUNC_map_lookup_elem) {
                state.forget_what_arguments_point_at();
            }
            self.callback(op, state)?;
        }
        state.regs[..6].fill(Cell::UNSET);
        state.regs[0] = result;
        Ok(true)
    }

    /// A helper may run its callback any number of times, and it may write to our stack.
    fn callback(&mut self, op: &Op, state: &mut State<D>) -> Result<(), Refusal> {
        // The helper's argument that is the callback, and the callback's that is the next one.
        let (function, receives) = match op.helper() {
            Some(k::BPF_FUNC_loop | k::BPF_FUNC_user_ringbuf_drain) => (2, 2),
            Some(k::BPF_FUNC_for_each_map_elem) => (2, 4),
            Some(k::BPF_FUNC_find_vma) => (3, 3),
            // Timers and the like run later, when this packet's context is gone.
            _ => return Ok(()),
        };
        let Callback(callee) = state.regs[function].value else {
            return Err(Refusal::at(
                op,
                "this helper's callback isn't one known function",
            ));
        };
        for turn in 0.. {
            let mut entry = State::frame_below(&state.stacks);
            entry.regs[1..6].fill(Cell::unknown(Other));
            entry.regs[receives] = state.regs[function + 1];
            let Some(exit) = self.function(callee, entry)? else {
                break;
            };
            let after = State {
                regs: state.regs,
                stacks: exit.stacks,
            };
            if !state.join(&after, turn >= TURNS_BEFORE_WIDENING) {
                break;
            }
        }
        Ok(())
    }
}
