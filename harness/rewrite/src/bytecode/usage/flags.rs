//! Finds the flags that a helper may be given.

use libbpf_sys as k;

use super::extent::Extent;
use super::interval::Interval;
use crate::bytecode::dataflow::walk;
use crate::bytecode::op::Op;
use crate::bytecode::{Code, Refusal};

/// The first call of `bpf_redirect_map` that may have `BPF_F_BROADCAST`.
pub fn first_broadcast(code: &Code) -> Result<Option<Op>, Refusal> {
    let redirects = |op: &Op| op.helper() == Some(k::BPF_FUNC_redirect_map);
    let mut first = None;
    if code.ops().any(redirects) {
        walk::<Extent>(code, |visit| {
            let flags = visit.regs[3].detail.as_number().low_half();
            if redirects(visit.op) && may_have_bit(flags, k::BPF_F_BROADCAST.into()) {
                first = first.or(Some(*visit.op));
            }
        })?;
    }
    Ok(first)
}

pub(super) fn may_have_bit(flags: Interval, bit: i64) -> bool {
    flags.most >= bit && (flags.least != flags.most || flags.most & bit != 0)
}
