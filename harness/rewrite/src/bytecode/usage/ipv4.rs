//! Prunes a program to the paths that it takes for an IPv4 frame.

use std::collections::BTreeMap;

use super::segments::{Headers, Taint};
use crate::bytecode::dataflow::{Domain, walk_assuming};
use crate::bytecode::{Bytecode, Refusal, op};

const IPV4: u16 = libc::ETH_P_IP as u16;
pub const ETHER_TYPE_AT: i16 = hookbench_record::packets::ETHER_TYPE_AT as i16;
/// `ETH_P_IP` as a little-endian load reads it.
pub const IPV4_AS_LOADED: u16 = IPV4.swap_bytes();

/// Valid only for a program that neither moves nor writes the EtherType.
pub(super) fn specialise(code: &Bytecode) -> Result<Bytecode, Refusal> {
    let headers = Headers::addresses().and_type(IPV4);
    let mut outcomes = BTreeMap::new();
    walk_assuming::<Taint>(code, &headers, |visit| {
        if visit.op.is_conditional_jump() {
            let now = Taint::is_taken(visit.op, visit.regs, &headers);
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
