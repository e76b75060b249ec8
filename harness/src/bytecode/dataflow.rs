//! Follows the context pointer through registers, stack slots, calls and callbacks.
//!
//! The verifier is no safety net for a missed access: offsets 12 and 16 are
//! valid in both contexts. So whatever may or may not be the context is
//! [`Value::Doubt`], and a pass refuses to go on when one is used.

use std::collections::{BTreeMap, BTreeSet};

use libbpf_sys as k;

use super::op::{FP, Op, STACK_BYTES, Target};
use super::{Code, Refusal};

/// The verifier allows 8 call frames, or 16 on new kernels.
const MAX_FRAMES: usize = 16;
const MAX_STEPS: usize = 5_000_000;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Value {
    #[default]
    Unset,
    Constant(i64),
    /// A number. The verifier lets none be dereferenced, so it joins any pointer freely.
    Scalar,
    /// A number or a pointer, but no pointer that is followed here.
    Other,
    /// May derive from a field of the context, as a packet pointer does. Otherwise like `Other`.
    Packet,
    Context {
        offset: i64,
    },
    /// If not `exact`, the offset is a lower bound.
    Stack {
        frame: usize,
        offset: i64,
        exact: bool,
    },
    Map {
        fd: i32,
    },
    Callback(usize),
    Doubt,
}
use Value::*;

pub const CONTEXT: Value = Context { offset: 0 };

impl Value {
    pub fn may_be_context(self) -> bool {
        matches!(self, Context { .. } | Doubt)
    }

    fn is_number(self) -> bool {
        matches!(self, Unset | Constant(_) | Scalar)
    }

    fn join(self, other: Self) -> Self {
        match (self, other) {
            (a, b) if a == b => a,
            (Unset, a) | (a, Unset) => a,
            (a, b) if a.is_number() && b.is_number() => Scalar,
            (number, a) | (a, number) if number.is_number() => a,
            (a, b) if a.may_be_context() || b.may_be_context() => Doubt,
            (
                Stack { frame, offset, .. },
                Stack {
                    frame: f,
                    offset: o,
                    ..
                },
            ) => {
                if frame == f {
                    Stack {
                        frame,
                        offset: offset.min(o),
                        exact: false,
                    }
                } else {
                    Doubt
                }
            }
            (Stack { frame, offset, .. }, _) | (_, Stack { frame, offset, .. }) => Stack {
                frame,
                offset,
                exact: false,
            },
            (Packet, _) | (_, Packet) => Packet,
            _ => Other,
        }
    }

    fn plus(self, other: Self) -> Self {
        match (self, other) {
            (Constant(a), Constant(b)) => Constant(a.wrapping_add(b)),
            (Context { offset }, Constant(n)) | (Constant(n), Context { offset }) => Context {
                offset: offset.wrapping_add(n),
            },
            (
                Stack {
                    frame,
                    offset,
                    exact,
                },
                n,
            )
            | (
                n,
                Stack {
                    frame,
                    offset,
                    exact,
                },
            ) => match n {
                Constant(n) => {
                    let limit = 4 * i64::from(STACK_BYTES);
                    Stack {
                        frame,
                        offset: offset.saturating_add(n).clamp(-limit, 0),
                        exact,
                    }
                }
                _ => Stack {
                    frame,
                    offset,
                    exact: false,
                },
            },
            (a, b) if a.is_number() && b.is_number() => Scalar,
            (a, n) | (n, a) if a.may_be_context() && n.is_number() => Doubt,
            (Packet, _) | (_, Packet) => Packet,
            _ => Other,
        }
    }
}

#[derive(Clone, PartialEq)]
struct State {
    regs: [Value; 11],
    /// The 8-byte slots of every live frame. One that is absent holds a scalar.
    stacks: Vec<BTreeMap<i64, Value>>,
}

impl State {
    fn frame_below(stacks: &[BTreeMap<i64, Value>]) -> Self {
        let mut state = Self {
            regs: [Unset; 11],
            stacks: stacks.to_vec(),
        };
        state.regs[usize::from(FP)] = Stack {
            frame: stacks.len(),
            offset: 0,
            exact: true,
        };
        state.stacks.push(BTreeMap::new());
        state
    }

    /// Returns whether anything changed.
    fn join(&mut self, other: &Self) -> bool {
        let before = self.clone();
        for (mine, theirs) in self.regs.iter_mut().zip(other.regs) {
            *mine = mine.join(theirs);
        }
        for (mine, theirs) in self.stacks.iter_mut().zip(&other.stacks) {
            let offsets: Vec<i64> = mine.keys().chain(theirs.keys()).copied().collect();
            for offset in offsets {
                let value = |slots: &BTreeMap<_, Value>| *slots.get(&offset).unwrap_or(&Scalar);
                mine.insert(offset, value(mine).join(value(theirs)));
            }
            mine.retain(|_, value| *value != Scalar);
        }
        *self != before
    }

    fn load(&self, op: &Op) -> Value {
        match self.regs[usize::from(op.src)] {
            // The packet pointers are 32-bit fields.
            base if base.may_be_context() => Packet,
            _ if op.width() < 8 => Scalar,
            Stack {
                frame,
                offset,
                exact,
            } if frame < self.stacks.len() => {
                let slots = &self.stacks[frame];
                let at = offset + i64::from(op.off);
                if exact {
                    return *slots.get(&at).unwrap_or(&Scalar);
                }
                slots
                    .range(at..)
                    .fold(Other, |all, (_, value)| all.join(*value))
            }
            _ => Other,
        }
    }

    fn store(&mut self, op: &Op, value: Value) {
        let Stack {
            frame,
            offset,
            exact,
        } = self.regs[usize::from(op.dst)]
        else {
            return;
        };
        let Some(slots) = self.stacks.get_mut(frame) else {
            return;
        };
        let at = offset + i64::from(op.off);
        let value = if op.width() == 8 { value } else { Scalar };
        if exact {
            slots.remove(&(at & !7));
            if value != Scalar {
                slots.insert(at, value);
            }
        } else if value.is_number() {
            for (_, slot) in slots.range_mut(at & !7..) {
                *slot = slot.join(Scalar);
            }
        } else {
            for at in (at & !7..0).step_by(8) {
                let slot = slots.entry(at).or_insert(Scalar);
                *slot = slot.join(value);
            }
        }
    }

    fn arithmetic(&self, op: &Op) -> Value {
        let dst = self.regs[usize::from(op.dst)];
        let src = if op.has_register_source() {
            self.regs[usize::from(op.src)]
        } else {
            Constant(op.imm.into())
        };
        match (op.class(), op.operation(), src) {
            (k::BPF_ALU64, k::BPF_MOV, _) if op.off == 0 => src,
            // Arena address casts are moves with an offset.
            (k::BPF_ALU64, k::BPF_MOV, _) => Other,
            (k::BPF_ALU64, k::BPF_ADD, _) => dst.plus(src),
            (k::BPF_ALU64, k::BPF_SUB, Constant(n)) => dst.plus(Constant(n.wrapping_neg())),
            (k::BPF_ALU64, k::BPF_SUB, Packet) => Scalar,
            (k::BPF_ALU64, k::BPF_SUB, _) => dst.plus(Scalar),
            (k::BPF_ALU, k::BPF_MOV, Constant(n)) if op.off == 0 => Constant((n as u32).into()),
            // LLVM turns an addition to an aligned stack address into an or.
            (k::BPF_ALU64, k::BPF_OR, _) if matches!(dst, Stack { .. }) => dst.plus(Scalar),
            _ => Scalar,
        }
    }
}

/// What the registers can hold before each op, over every path and caller.
pub struct Dataflow {
    regs: Vec<Vec<[Value; 11]>>,
    stack_used: Vec<i64>,
}

impl Dataflow {
    pub fn of(code: &Code) -> Result<Self, Refusal> {
        let regs = code
            .functions
            .iter()
            .map(|f| vec![[Unset; 11]; f.ops.len()])
            .collect();
        let flow = Self {
            regs,
            stack_used: vec![0; code.functions.len()],
        };
        let leaders = code
            .functions
            .iter()
            .map(|function| function.leaders())
            .collect();
        let mut walk = Walk {
            code,
            leaders,
            flow,
            callers: Vec::new(),
            steps: 0,
        };
        let mut entry = State::frame_below(&[]);
        entry.regs[1] = CONTEXT;
        walk.function(0, entry)?;
        Ok(walk.flow)
    }

    pub fn regs(&self, function: usize, op: usize) -> &[Value; 11] {
        &self.regs[function][op]
    }

    /// The offsets of two unused stack slots, if the function leaves room for them.
    pub fn spare_slots(&self, function: usize) -> Option<[i16; 2]> {
        let used = i16::try_from((self.stack_used[function] + 7) & !7).ok()?;
        (used <= STACK_BYTES - 16).then(|| [-used - 8, -used - 16])
    }

    /// The offset in the context that a load or store touches, if it touches the context.
    pub fn context_field(regs: &[Value; 11], op: &Op) -> Result<Option<i64>, Refusal> {
        let base = match op.class() {
            k::BPF_LDX => op.src,
            k::BPF_ST | k::BPF_STX => op.dst,
            _ => return Ok(None),
        };
        match regs[usize::from(base)] {
            CONTEXT => Ok(Some(op.off.into())),
            base if base.may_be_context() => Err(Refusal::at(
                op,
                "a pointer here may or may not be the context",
            )),
            _ => Ok(None),
        }
    }
}

struct Walk<'a> {
    code: &'a Code,
    leaders: Vec<BTreeSet<usize>>,
    flow: Dataflow,
    /// The function that owns each live frame.
    callers: Vec<usize>,
    steps: usize,
}

impl Walk<'_> {
    /// Runs a function to its fixed point. Returns the state at its exits, if it has any.
    fn function(&mut self, index: usize, entry: State) -> Result<Option<State>, Refusal> {
        if entry.stacks.len() > MAX_FRAMES {
            return Err(Refusal::new("its calls nest too deeply"));
        }
        self.callers.push(index);
        let mut states = BTreeMap::from([(0, entry)]);
        let mut pending = BTreeSet::from([0]);
        // Exits flow to an imagined op past the end.
        let end = self.code.functions[index].ops.len();
        while let Some(mut at) = pending.pop_first().filter(|&at| at < end) {
            let mut state = states[&at].clone();
            let mut flow_to = |to: usize, state: &State| {
                let changed = states.get_mut(&to).map(|known| known.join(state));
                if changed.is_none() {
                    states.insert(to, state.clone());
                }
                if changed != Some(false) {
                    pending.insert(to);
                }
            };
            loop {
                let op = self.code.functions[index].ops[at];
                self.note(index, at, &op, &state)?;
                if !self.step(&op, &mut state)? {
                    break;
                }
                match op.target {
                    Target::Op(to) => flow_to(to, &state),
                    _ if op.is_exit() => flow_to(end, &state),
                    _ => {}
                }
                at += 1;
                if !op.falls_through() {
                    break;
                }
                if self.leaders[index].contains(&at) {
                    flow_to(at, &state);
                    break;
                }
            }
        }
        self.callers.pop();
        Ok(states.remove(&end))
    }

    fn note(&mut self, function: usize, at: usize, op: &Op, state: &State) -> Result<(), Refusal> {
        self.steps += 1;
        if self.steps > MAX_STEPS {
            return Err(Refusal::new("it is too complex to follow"));
        }
        for (reg, &value) in state.regs.iter().enumerate() {
            let known = &mut self.flow.regs[function][at][reg];
            *known = match (*known, value) {
                // Frames are numbered per call chain, so two of them say nothing here.
                (
                    Stack { exact: a, .. },
                    Stack {
                        frame,
                        offset,
                        exact: b,
                    },
                ) => Stack {
                    frame,
                    offset,
                    exact: a && b,
                },
                _ => known.join(value),
            };
            if let Stack { frame, offset, .. } = value
                && let Some(&owner) = self.callers.get(frame)
            {
                let is_base = match op.class() {
                    k::BPF_LDX => reg == usize::from(op.src),
                    k::BPF_ST | k::BPF_STX => reg == usize::from(op.dst),
                    _ => false,
                };
                let lowest = offset + if is_base { i64::from(op.off) } else { 0 };
                self.flow.stack_used[owner] = self.flow.stack_used[owner].max(-lowest);
            }
        }
        Ok(())
    }

    /// Applies one op. Returns false if execution can't get past it.
    fn step(&mut self, op: &Op, state: &mut State) -> Result<bool, Refusal> {
        let dst = usize::from(op.dst);
        let src = usize::from(op.src);
        match op.class() {
            k::BPF_ALU | k::BPF_ALU64 => state.regs[dst] = state.arithmetic(op),
            k::BPF_LDX => state.regs[dst] = state.load(op),
            k::BPF_ST => state.store(op, Constant(op.imm.into())),
            k::BPF_STX if op.mode() == k::BPF_MEM => state.store(op, state.regs[src]),
            k::BPF_STX => {
                state.store(op, Scalar);
                match op.imm as u32 {
                    k::BPF_CMPXCHG => state.regs[0] = Other,
                    atomic if atomic & k::BPF_FETCH != 0 => state.regs[src] = Other,
                    _ => {}
                }
            }
            k::BPF_LD if op.is_wide() => {
                state.regs[dst] = match (op.target, u32::from(op.src)) {
                    (Target::Function(index), _) => Callback(index),
                    (_, 0) => Constant(i64::from(op.imm_high) << 32 | i64::from(op.imm as u32)),
                    (_, k::BPF_PSEUDO_MAP_FD) => Map { fd: op.imm },
                    _ => Other,
                }
            }
            k::BPF_LD => state.regs[..6].fill(Scalar),
            _ if op.is_call() => return self.call(op, state),
            _ => {}
        }
        Ok(true)
    }

    fn call(&mut self, op: &Op, state: &mut State) -> Result<bool, Refusal> {
        let mut result = Other;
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
            self.callback(op, state)?;
        }
        state.regs[..6].fill(Unset);
        state.regs[0] = result;
        Ok(true)
    }

    /// A helper may run its callback any number of times, and it may write to our stack.
    fn callback(&mut self, op: &Op, state: &mut State) -> Result<(), Refusal> {
        // The helper's argument that is the callback, and the callback's that is the next one.
        let (function, receives) = match op.helper() {
            Some(k::BPF_FUNC_loop | k::BPF_FUNC_user_ringbuf_drain) => (2, 2),
            Some(k::BPF_FUNC_for_each_map_elem) => (2, 4),
            Some(k::BPF_FUNC_find_vma) => (3, 3),
            // Timers and the like run later, when this packet's context is gone.
            _ => return Ok(()),
        };
        let Callback(callee) = state.regs[function] else {
            return Err(Refusal::at(
                op,
                "this helper's callback isn't one known function",
            ));
        };
        loop {
            let mut entry = State::frame_below(&state.stacks);
            entry.regs[1..6].fill(Other);
            entry.regs[receives] = state.regs[function + 1];
            let Some(exit) = self.function(callee, entry)? else {
                return Ok(());
            };
            if !state.join(&State {
                regs: state.regs,
                stacks: exit.stacks,
            }) {
                return Ok(());
            }
        }
    }
}
