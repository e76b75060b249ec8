//! The registers and the stack at one point of a program.

use std::collections::BTreeMap;

use super::Value::{self, *};
use crate::bytecode::op::{FP, Op};

/// What an analysis follows beside each [`Value`]. The walk moves it through the stack and through calls.
pub trait Detail: Copy + PartialEq {
    /// What is taken as known for a whole walk.
    type Given;

    /// Of a register that hasn't been written.
    const UNSET: Self;
    /// Of a number about which nothing is known.
    const UNKNOWN: Self;

    fn join(self, other: Self) -> Self;

    /// A join that stops changing after a few more, so that the walk gets out of a loop.
    fn widen(self, other: Self) -> Self {
        self.join(other)
    }

    /// What an ALU op, a load or a helper leaves in its destination. A fill from the stack isn't asked about.
    fn result(op: &Op, regs: &Registers<Self>, given: &Self::Given) -> Self;

    /// How a conditional jump comes out, if that is known. The walk then follows no other way.
    fn is_taken(_jump: &Op, _regs: &Registers<Self>, _given: &Self::Given) -> Option<bool> {
        None
    }

    /// Applies what one outcome of a conditional jump says about its operands.
    fn narrow(_jump: &Op, _is_taken: bool, _regs: &mut Registers<Self>) {}
}

impl Detail for () {
    type Given = ();

    const UNSET: Self = ();
    const UNKNOWN: Self = ();

    fn join(self, _: Self) -> Self {}

    fn result(_: &Op, _: &Registers<Self>, _: &()) -> Self {}
}

#[derive(Clone, Copy, PartialEq)]
pub struct Cell<D> {
    pub value: Value,
    pub detail: D,
}

pub type Registers<D> = [Cell<D>; 11];

impl<D: Detail> Cell<D> {
    pub(super) const UNSET: Self = Self {
        value: Unset,
        detail: D::UNSET,
    };
    pub(super) const SCALAR: Self = Self::unknown(Scalar);

    pub(super) const fn unknown(value: Value) -> Self {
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

/// A frame's 8-byte slots, by offset. One that is absent holds an unknown number.
type Slots<D> = BTreeMap<i64, Cell<D>>;

#[derive(Clone, PartialEq)]
pub(super) struct State<D> {
    pub regs: Registers<D>,
    /// Of every live frame.
    pub stacks: Vec<Slots<D>>,
}

impl<D: Detail> State<D> {
    pub fn frame_below(stacks: &[Slots<D>]) -> Self {
        let mut state = Self {
            regs: [Cell::UNSET; 11],
            stacks: stacks.to_vec(),
        };
        state.regs[usize::from(FP)] = Cell::unknown(Stack {
            frame: stacks.len(),
            offset: 0,
            exact: true,
        });
        state.stacks.push(BTreeMap::new());
        state
    }

    /// Returns whether anything changed.
    pub fn join(&mut self, other: &Self, widens: bool) -> bool {
        let join_details = if widens { D::widen } else { D::join };
        let before = self.clone();
        for (mine, theirs) in self.regs.iter_mut().zip(other.regs) {
            *mine = mine.join_by(theirs, join_details);
        }
        for (mine, theirs) in self.stacks.iter_mut().zip(&other.stacks) {
            let offsets: Vec<i64> = mine.keys().chain(theirs.keys()).copied().collect();
            for offset in offsets {
                let cell = |slots: &Slots<D>| *slots.get(&offset).unwrap_or(&Cell::SCALAR);
                mine.insert(offset, cell(mine).join_by(cell(theirs), join_details));
            }
            mine.retain(|_, cell| *cell != Cell::SCALAR);
        }
        *self != before
    }

    pub fn load(&self, op: &Op, given: &D::Given) -> Cell<D> {
        let value = match self.regs[usize::from(op.src)].value {
            // The packet pointers are 32-bit fields.
            base if base.may_be_context() => Packet,
            _ if op.width() < 8 => Scalar,
            Stack {
                frame,
                offset,
                exact,
            } if frame < self.stacks.len() => {
                let slots = &self.stacks[frame];
                let (at, exact) = place(op, offset, exact);
                if exact {
                    return *slots.get(&at).unwrap_or(&Cell::SCALAR);
                }
                let reachable = slots.range(at..);
                return reachable.fold(Cell::unknown(Other), |all, (_, cell)| all.join(*cell));
            }
            _ => Other,
        };
        self.result(op, value, given)
    }

    pub fn result(&self, op: &Op, value: Value, given: &D::Given) -> Cell<D> {
        let detail = D::result(op, &self.regs, given);
        Cell { value, detail }
    }

    pub fn store(&mut self, op: &Op, cell: Cell<D>) {
        let Stack {
            frame,
            offset,
            exact,
        } = self.regs[usize::from(op.dst)].value
        else {
            return;
        };
        let Some(slots) = self.stacks.get_mut(frame) else {
            return;
        };
        let (at, exact) = place(op, offset, exact);
        let cell = if op.width() == 8 { cell } else { Cell::SCALAR };
        if !exact {
            forget_numbers(slots, i64::MIN);
        }
        if exact {
            slots.remove(&(at & !7));
            if cell != Cell::SCALAR {
                slots.insert(at, cell);
            }
        } else if cell.value.is_number() {
            for (_, slot) in slots.range_mut(at & !7..) {
                *slot = slot.join(Cell::SCALAR);
            }
        } else {
            for at in (at & !7..0).step_by(8) {
                let slot = slots.entry(at).or_insert(Cell::SCALAR);
                *slot = slot.join(cell);
            }
        }
    }

    /// A helper may write numbers through each argument that points into the stack.
    pub fn forget_what_arguments_point_at(&mut self) {
        for argument in &self.regs[1..6] {
            // It may be a pointer into either of two frames.
            if argument.value == Doubt {
                for slots in &mut self.stacks {
                    forget_numbers(slots, i64::MIN);
                }
            }
            if let Stack {
                frame,
                offset,
                exact,
            } = argument.value
                && let Some(slots) = self.stacks.get_mut(frame)
            {
                forget_numbers(slots, if exact { offset & !7 } else { i64::MIN });
            }
        }
    }
}

/// A pointer that isn't exact may have had a negative number added, so it can reach the whole frame.
fn forget_numbers<D: Detail>(slots: &mut Slots<D>, from: i64) {
    for (_, slot) in slots.range_mut(from..) {
        *slot = slot.join(Cell::SCALAR);
    }
}

/// Where on the stack a load or store goes, and whether that is exact. A relocated offset isn't negative.
fn place(op: &Op, base: i64, is_exact: bool) -> (i64, bool) {
    op.offset()
        .map_or((base, false), |offset| (base + i64::from(offset), is_exact))
}
