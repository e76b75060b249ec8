//! What kind of thing a register or a stack slot holds.

use libbpf_sys as k;

use crate::bytecode::op::{Op, STACK_BYTES};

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

    pub(super) fn is_number(self) -> bool {
        matches!(self, Unset | Constant(_) | Scalar)
    }

    pub(super) fn join(self, other: Self) -> Self {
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
                    let moved = offset.saturating_add(n);
                    Stack {
                        frame,
                        offset: moved.clamp(-limit, limit),
                        exact: exact && (-limit..=limit).contains(&moved),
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

    /// The result of an ALU op, given what its two registers hold.
    pub fn arithmetic(op: &Op, dst: Self, src: Self) -> Self {
        let src = if op.has_register_source() {
            src
        } else {
            op.immediate()
                .map_or(Scalar, |value| Constant(value.into()))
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
