//! Finds the verdicts that a program may return.

use libbpf_sys as k;

use super::interval::Interval;
use super::summary::PacketUsage;
use crate::bytecode::dataflow::{Domain, Registers, walk};
use crate::bytecode::op::{Alu, Op, xdp};
use crate::bytecode::{Bytecode, Refusal};
use hookbench_record::model::Act;

/// The set of verdicts that a register may hold, as a mask of the bits below.
#[derive(Clone, Copy, PartialEq)]
struct VerdictSet(u8);

const PASS: u8 = 1;
const TX: u8 = 2;
const OTHER: u8 = 4;
/// Beside `TX`, where the code has that verdict as a constant.
const LITERAL_TX: u8 = 8;

impl Domain for VerdictSet {
    type Assumptions = ();

    const UNSET: Self = Self(0);
    const UNKNOWN: Self = Self(PASS | TX | OTHER);

    fn join(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// A verdict that is the key of a map of statistics comes back from the stack.
    fn low_word(self) -> Self {
        Self(Self::UNKNOWN.0 | self.0 & LITERAL_TX)
    }

    fn result(op: &Op, regs: &Registers<Self>, _: &()) -> Self {
        // A verdict is the low 32 bits.
        let is_move = matches!(op.alu(), Some(Alu::Mov | Alu::MovSigned(32)));
        match (op.helper(), op.immediate().filter(|_| is_move)) {
            (Some(k::BPF_FUNC_redirect), _) => Self(OTHER),
            // If the lookup fails, the flags are the verdict.
            (Some(k::BPF_FUNC_redirect_map), _) => Self(OTHER).join(regs[3].detail),
            _ if is_move && op.reads_source() => regs[op.src].detail,
            (_, Some(xdp::PASS)) => Self(PASS),
            (_, Some(xdp::TX)) => Self(TX | LITERAL_TX),
            (_, Some(_)) => Self(OTHER),
            _ => Self::UNKNOWN,
        }
    }
}

/// `bounds` hold `XDP_PASS` and every verdict that is possible.
pub(super) fn analyse(
    code: &Bytecode,
    bounds: Interval,
    usage: &mut PacketUsage,
) -> Result<(), Refusal> {
    const ACTS: [(u8, Act); 3] = [
        (PASS, Act::Passes),
        (TX, Act::Bounces),
        (TX | OTHER, Act::Stops),
    ];
    let may_be = |verdict: i32| bounds.overlaps(Interval::exactly(verdict.into()));
    let possible = match bounds.constant() {
        Some(_) => PASS,
        None if may_be(xdp::TX) => PASS | TX | LITERAL_TX | OTHER,
        None => PASS | OTHER,
    };
    walk::<VerdictSet>(code, |visit| {
        if visit.function != 0 || !visit.op.is_exit() {
            return;
        }
        let verdicts = visit.regs[0].detail.0 & possible;
        usage.has_literal_tx |= verdicts & LITERAL_TX != 0;
        for (mask, act) in ACTS {
            if verdicts & mask != 0 {
                usage.note(act, visit.op);
            }
        }
    })
}
