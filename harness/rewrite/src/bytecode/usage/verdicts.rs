//! Finds the verdicts that a program may return.

use libbpf_sys as k;

use super::{Act, Usage};
use crate::bytecode::dataflow::{Detail, Registers, walk};
use crate::bytecode::op::{Op, xdp};
use crate::bytecode::{Code, Refusal};

/// What a register would mean as a verdict.
#[derive(Clone, Copy, PartialEq)]
struct Verdicts {
    pass: bool,
    bounce: bool,
    other: bool,
}

impl Verdicts {
    fn of(code: i32) -> Self {
        Self {
            pass: code == xdp::PASS,
            bounce: code == xdp::TX,
            other: code != xdp::PASS && code != xdp::TX,
        }
    }
}

impl Detail for Verdicts {
    type Given = ();

    const UNSET: Self = Self {
        pass: false,
        bounce: false,
        other: false,
    };
    const UNKNOWN: Self = Self {
        pass: true,
        bounce: true,
        other: true,
    };

    fn join(self, more: Self) -> Self {
        Self {
            pass: self.pass || more.pass,
            bounce: self.bounce || more.bounce,
            other: self.other || more.other,
        }
    }

    fn result(op: &Op, regs: &Registers<Self>, _: &()) -> Self {
        let is_move = op.is_arithmetic() && op.operation() == k::BPF_MOV && op.off == 0;
        match op.helper() {
            Some(k::BPF_FUNC_redirect) => Self::of(xdp::REDIRECT),
            // The flags are the verdict for a key that isn't there.
            Some(k::BPF_FUNC_redirect_map) => Self::of(xdp::REDIRECT).join(regs[3].detail),
            _ if is_move && op.reads_source() => regs[usize::from(op.src)].detail,
            _ if is_move => op.immediate().map_or(Self::UNKNOWN, Self::of),
            _ => Self::UNKNOWN,
        }
    }
}

pub(super) fn survey(code: &Code, usage: &mut Usage) -> Result<(), Refusal> {
    walk::<Verdicts>(code, |visit| {
        if visit.function != 0 || !visit.op.is_exit() {
            return;
        }
        let verdicts = visit.regs[0].detail;
        for (is_possible, act) in [
            (verdicts.pass, Act::Passes),
            (verdicts.bounce, Act::Bounces),
            (verdicts.bounce || verdicts.other, Act::Stops),
        ] {
            if is_possible {
                usage.note(act, visit.op);
            }
        }
    })
}
