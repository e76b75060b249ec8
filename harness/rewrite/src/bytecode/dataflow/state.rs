//! The registers and the stack at one point of a program.

use std::collections::BTreeMap;

use super::value::RegValue::{self, *};
use super::value::StackPointer;
use crate::bytecode::Position;
use crate::bytecode::op::{FP, Op, Opcode, Reg};

/// An abstract domain: what an analysis tracks alongside each [`RegValue`]. The interpreter carries
/// it through spills, fills and calls.
pub trait Domain: Copy + PartialEq {
    /// Facts that hold throughout one walk.
    type Assumptions;

    /// The value of an unwritten register.
    const UNSET: Self;
    /// The value of an arbitrary scalar.
    const UNKNOWN: Self;

    /// How many iterations of a loop are interpreted one by one, before their states are joined.
    fn unrolled(_: &Self::Assumptions) -> u32 {
        0
    }

    fn join(self, other: Self) -> Self;

    /// A join that converges in a few steps, so that the analysis of a loop terminates.
    fn widen(self, other: Self) -> Self {
        self.join(other)
    }

    /// The transfer function for an ALU op, a load or a helper call. It isn't called for a fill.
    fn result(op: &Op, regs: &Registers<Self>, assumed: &Self::Assumptions) -> Self;

    /// Whether a comparison's jump is taken, if that is known. The other branch is then pruned.
    fn is_taken(_jump: &Op, _regs: &Registers<Self>, _: &Self::Assumptions) -> Option<bool> {
        None
    }

    /// Refines the operands of a comparison, given its outcome.
    fn narrow(_jump: &Op, _is_taken: bool, _regs: &mut Registers<Self>) {}

    /// Adjusts what the op at a position has just put in a register.
    fn assigned_at(self, _: Position, _: &Self::Assumptions) -> Self {
        self
    }

    /// How the call at a position changes every value that outlives it, if it does.
    fn effect_of_call(_: Position, _: &Self::Assumptions) -> Option<fn(Self) -> Self> {
        None
    }

    /// What is known of its low 32 bits, once they are stored on the stack.
    fn low_word(self) -> Self {
        Self::UNKNOWN
    }
}

impl Domain for () {
    type Assumptions = ();

    const UNSET: Self = ();
    const UNKNOWN: Self = ();

    fn join(self, _: Self) -> Self {}

    fn result(_: &Op, _: &Registers<Self>, _: &()) -> Self {}
}

#[derive(Clone, Copy, PartialEq)]
pub struct RegState<D> {
    pub value: RegValue,
    pub detail: D,
}

pub type Registers<D> = [RegState<D>; 11];

impl<D: Domain> RegState<D> {
    pub(super) const UNSET: Self = Self {
        value: Unset,
        detail: D::UNSET,
    };
    pub(super) const SCALAR: Self = Self::unknown(Scalar);

    pub(super) const fn unknown(value: RegValue) -> Self {
        Self {
            value,
            detail: D::UNKNOWN,
        }
    }

    fn join(self, other: Self) -> Self {
        self.join_by(other, D::join)
    }

    fn join_by(self, other: Self, join_details: fn(D, D) -> D) -> Self {
        Self {
            value: self.value.join(other.value),
            detail: join_details(self.detail, other.detail),
        }
    }
}

/// What a frame holds, by offset and width, which is 4 or 8. Anything else is an unknown scalar.
type Slots<D> = BTreeMap<(i64, i16), RegState<D>>;

#[derive(Clone, PartialEq)]
pub(super) struct State<D> {
    pub regs: Registers<D>,
    /// One for each live frame.
    pub stacks: Vec<Slots<D>>,
}

impl<D: Domain> State<D> {
    pub fn frame_below(stacks: &[Slots<D>]) -> Self {
        let mut regs = [RegState::UNSET; 11];
        regs[FP] = RegState::unknown(Stack(StackPointer {
            frame: stacks.len(),
            offset: 0,
            is_exact: true,
        }));
        let stacks = [stacks, &[Slots::new()]].concat();
        Self { regs, stacks }
    }

    /// Returns whether anything changed.
    pub fn join(&mut self, other: &Self, widens: bool) -> bool {
        let join_details = if widens { D::widen } else { D::join };
        let before = self.clone();
        for (mine, theirs) in self.regs.iter_mut().zip(other.regs) {
            *mine = mine.join_by(theirs, join_details);
        }
        for (mine, theirs) in self.stacks.iter_mut().zip(&other.stacks) {
            let offsets: Vec<_> = mine.keys().chain(theirs.keys()).copied().collect();
            for offset in offsets {
                let cell = |slots: &Slots<D>| *slots.get(&offset).unwrap_or(&RegState::SCALAR);
                mine.insert(offset, cell(mine).join_by(cell(theirs), join_details));
            }
            mine.retain(|_, cell| *cell != RegState::SCALAR);
        }
        *self != before
    }

    /// What a load or an atomic op fetches.
    pub fn load(&self, op: &Op, base: Reg, assumed: &D::Assumptions) -> RegState<D> {
        let value = match self.regs[base].value {
            // The packet pointers are 32-bit fields.
            base if base.may_be_context() => Packet,
            Stack(base) if op.width() == 4 && op.opcode == Opcode::Load => {
                let (slots, at) = (self.stacks.get(base.frame), base.accessed_by(op));
                match slots.and_then(|slots| slots.get(&(at.offset, 4))) {
                    Some(&word) if at.is_exact && word.detail != D::UNKNOWN => return word,
                    _ => Scalar,
                }
            }
            _ if op.width() < 8 => Scalar,
            Stack(base) if base.frame < self.stacks.len() => {
                let (slots, at) = (&self.stacks[base.frame], base.accessed_by(op));
                if at.is_exact {
                    return *slots.get(&(at.offset, 8)).unwrap_or(&RegState::SCALAR);
                }
                let reachable = slots.range((at.offset, 0)..);
                return reachable.fold(RegState::unknown(Other), |all, (_, cell)| all.join(*cell));
            }
            _ => Other,
        };
        self.result(op, value, assumed)
    }

    pub fn result(&self, op: &Op, value: RegValue, assumed: &D::Assumptions) -> RegState<D> {
        let detail = D::result(op, &self.regs, assumed);
        RegState { value, detail }
    }

    pub fn store(&mut self, op: &Op, cell: RegState<D>) {
        let Stack(base) = self.regs[op.dst].value else {
            return;
        };
        let Some(slots) = self.stacks.get_mut(base.frame) else {
            return;
        };
        let at = base.accessed_by(op);
        let cell = match op.width() {
            8 => cell,
            4 => RegState {
                value: Scalar,
                detail: cell.detail.low_word(),
            },
            _ => RegState::SCALAR,
        };
        if at.is_exact {
            let last = at.offset + i64::from(op.width()) - 1;
            for overlapped in [(at.offset & !7, 8), (at.offset & !3, 4), (last & !3, 4)] {
                slots.remove(&overlapped);
            }
            slots.extend((cell != RegState::SCALAR).then_some(((at.offset, op.width()), cell)));
            return;
        }
        clobber(slots, None);
        if !cell.value.is_number() {
            for offset in (at.offset & !7..0).step_by(8) {
                let slot = slots.entry((offset, 8)).or_insert(RegState::SCALAR);
                *slot = slot.join(cell);
            }
        }
    }

    pub fn change_all(&mut self, change: fn(D) -> D) {
        let slots = self.stacks.iter_mut().flat_map(Slots::values_mut);
        for cell in self.regs.iter_mut().chain(slots) {
            cell.detail = change(cell.detail);
        }
    }

    /// A helper may write scalars through any argument that points into the stack.
    pub fn clobber_arguments(&mut self) {
        for argument in &self.regs[1..6] {
            for (frame, slots) in self.stacks.iter_mut().enumerate() {
                match argument.value {
                    Stack(pointer) if pointer.frame == frame => clobber(slots, Some(pointer)),
                    // It may point into any frame.
                    Ambiguous => clobber(slots, None),
                    _ => {}
                }
            }
        }
    }
}

/// Joins an unknown scalar into every slot that a write through `pointer` may reach. An inexact
/// pointer may have had a negative number added, so it reaches the whole frame.
fn clobber<D: Domain>(slots: &mut Slots<D>, pointer: Option<StackPointer>) {
    let exact = pointer.filter(|pointer| pointer.is_exact);
    let lowest = exact.map_or(i64::MIN, |at| at.offset & !7);
    for (_, slot) in slots.range_mut((lowest, 0)..) {
        *slot = slot.join(RegState::SCALAR);
    }
}
