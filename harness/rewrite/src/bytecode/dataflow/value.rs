//! The kind of value in a register or a stack slot, much like the verifier's `bpf_reg_type`.

use crate::bytecode::op::{Alu, Bits, Op, Opcode, STACK_BYTES};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum RegValue {
    Unset,
    Constant(i64),
    /// The verifier never lets a scalar be dereferenced, so joining it with a pointer gives that.
    Scalar,
    /// A scalar, or a pointer of a kind that isn't tracked.
    Other,
    /// May derive from a field of the context, as a packet pointer does. Otherwise like `Other`.
    Packet,
    /// The context, plus this offset.
    Context(i64),
    Stack(StackPointer),
    /// The map with this descriptor.
    Map(i32),
    /// The address of the function with this index.
    Callback(usize),
    /// May be the context, or may point into more than one stack frame.
    Ambiguous,
}
use RegValue::*;

pub const CONTEXT: RegValue = Context(0);

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct StackPointer {
    /// The call depth.
    pub frame: usize,
    /// A lower bound, unless `is_exact`.
    pub offset: i64,
    pub is_exact: bool,
}

impl StackPointer {
    fn inexact(mut self) -> Self {
        self.is_exact = false;
        self
    }

    /// The address of a load or store through this pointer. A relocated offset is never negative.
    pub(super) fn accessed_by(mut self, op: &Op) -> Self {
        self.offset += i64::from(op.offset().unwrap_or(0));
        self.is_exact &= op.offset().is_some();
        self
    }
}

impl RegValue {
    pub fn may_be_context(self) -> bool {
        matches!(self, Context(_) | Ambiguous)
    }

    pub fn is_exact_stack(self) -> bool {
        matches!(self, Stack(pointer) if pointer.is_exact)
    }

    pub fn map_fd(self) -> Option<i32> {
        if let Map(fd) = self { Some(fd) } else { None }
    }

    pub(super) fn is_number(self) -> bool {
        matches!(self, Unset | Constant(_) | Scalar)
    }

    pub(super) fn join(self, other: Self) -> Self {
        match (self, other) {
            (a, b) if a == b => a,
            (Unset, a) | (a, Unset) => a,
            (a, b) if a.is_number() && b.is_number() => Scalar,
            (number, a) | (a, number) if number.is_number() => a,
            (a, b) if a.may_be_context() || b.may_be_context() => Ambiguous,
            (Stack(a), Stack(b)) if a.frame != b.frame => Ambiguous,
            (Stack(a), Stack(b)) if b.offset < a.offset => Stack(b.inexact()),
            (Stack(pointer), _) | (_, Stack(pointer)) => Stack(pointer.inexact()),
            (Packet, _) | (_, Packet) => Packet,
            _ => Other,
        }
    }

    fn plus(self, other: Self) -> Self {
        match (self, other) {
            (Constant(a), Constant(b)) => Constant(a.wrapping_add(b)),
            (Context(at), Constant(n)) | (Constant(n), Context(at)) => Context(at.wrapping_add(n)),
            (Stack(mut pointer), Constant(n)) | (Constant(n), Stack(mut pointer)) => {
                let limit = 4 * i64::from(STACK_BYTES);
                let moved = pointer.offset.saturating_add(n);
                pointer.offset = moved.clamp(-limit, limit);
                pointer.is_exact &= pointer.offset == moved;
                Stack(pointer)
            }
            (Stack(pointer), _) | (_, Stack(pointer)) => Stack(pointer.inexact()),
            (a, b) if a.is_number() && b.is_number() => Scalar,
            (a, n) | (n, a) if a.may_be_context() && n.is_number() => Ambiguous,
            (Packet, _) | (_, Packet) => Packet,
            _ => Other,
        }
    }

    /// The result of an ALU op, given what its two registers hold.
    pub fn arithmetic(op: &Op, dst: Self, src: Self) -> Self {
        use {Alu::*, Bits::*};
        let immediate = op.immediate().map_or(Scalar, |imm| Constant(imm.into()));
        let src = if op.reads_source() { src } else { immediate };
        let Opcode::Alu(alu, bits) = op.opcode else {
            return Other;
        };
        match (alu, bits, src) {
            (Mov, B64, _) => src,
            (Mov, B32, Constant(n)) => Constant((n as u32).into()),
            (MovSigned(_), _, Constant(n)) if (0..=i8::MAX.into()).contains(&n) => src,
            (Cast, ..) => Other,
            (Add, B64, _) => dst.plus(src),
            (Sub, B64, Constant(n)) => dst.plus(Constant(n.wrapping_neg())),
            (Sub, B64, Packet) => Scalar,
            (Sub, B64, _) => dst.plus(Scalar),
            // LLVM turns an addition to an aligned stack address into an OR.
            (Or, B64, _) if matches!(dst, Stack(_)) => dst.plus(Scalar),
            (Mov | Add | Sub, B32, _) | (MovSigned(_) | Swap(_) | Truncate(_) | Neg, ..) => Scalar,
            (Mul | Div | SignedDiv | Mod | SignedMod | And | Or | Xor | Lsh | Rsh | Arsh, ..) => {
                Scalar
            }
        }
    }
}
