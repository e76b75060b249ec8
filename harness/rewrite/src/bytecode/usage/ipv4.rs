//! Cuts a program down to the paths that it takes for a frame whose EtherType is IPv4's.

use std::collections::BTreeMap;

use super::layout::{Known, Layout};
use crate::bytecode::dataflow::{Detail, walk_given};
use crate::bytecode::{Code, Refusal, op};

const IPV4: u16 = libc::ETH_P_IP as u16;
pub const ETHER_TYPE_AT: i16 = hookbench_record::packets::ETHER_TYPE_AT as i16;
/// As a little-endian load gives it.
pub const IPV4_AS_LOADED: u16 = IPV4.swap_bytes();

/// Holds for a program that leaves the EtherType where and as it is.
pub(super) fn paths_of(code: &Code) -> Result<Code, Refusal> {
    let layout = Layout::addresses().and_type(IPV4);
    let mut outcomes = BTreeMap::new();
    walk_given::<Known>(code, &layout, |visit| {
        if visit.op.is_conditional_jump() {
            let now = Known::is_taken(visit.op, visit.regs, &layout);
            let always = outcomes.entry((visit.function, visit.at)).or_insert(now);
            *always = always.filter(|_| *always == now);
        }
    })?;
    let mut cut = code.clone();
    for ((function, at), outcome) in outcomes {
        let jump = &mut cut.functions[function].ops[at];
        match outcome {
            Some(true) => jump.code = op::jump(0).code,
            Some(false) => *jump = op::jump(at + 1),
            None => {}
        }
    }
    Ok(cut)
}
