//! Makes a program count how often each of its basic blocks runs.

use std::collections::BTreeSet;

use libbpf_sys as k;

use super::adapter::AddedOps;
use super::code::Edit;
use super::dataflow::Dataflow;
use super::op::{self, R8, R9};
use super::scratch::{borrowing, init_callee_saved};
use super::{Bytecode, Refusal};

/// The basic blocks of each function, without the adapter's code around the entry.
fn leaders(code: &Bytecode, margins: AddedOps) -> Vec<BTreeSet<usize>> {
    let mut all: Vec<_> = code.functions.iter().map(|f| f.leaders()).collect();
    let end = code.functions[0].ops.len() - margins.after;
    all[0].retain(|at| (margins.before..end).contains(at));
    all[0].insert(margins.before);
    all
}

pub fn blocks(code: &Bytecode, margins: AddedOps) -> usize {
    leaders(code, margins).iter().map(BTreeSet::len).sum()
}

/// The counters are 32-bit words in the one value of array map `fd`, from word `first` on.
pub fn instrument(
    code: &Bytecode,
    margins: AddedOps,
    fd: i32,
    first: usize,
) -> Result<Bytecode, Refusal> {
    let flow = Dataflow::of(code)?;
    let (leaders, mut counter) = (leaders(code, margins), first);
    let mut out = code.edit(|function, at, _| {
        if !leaders[function].contains(&at) {
            return Ok(Edit::Keep);
        }
        let full = || Refusal::new("its stack has no room for the block counters");
        let slots = flow.spare_slots(function).ok_or_else(full)?;
        let count = vec![
            op::map_value_pointer(R9, fd, counter * 4),
            op::load(k::BPF_W, R8, R9, 0),
            op::alu_imm(k::BPF_ADD, R8, 1),
            op::store(k::BPF_W, R9, 0, R8),
        ];
        counter += 1;
        Ok(Edit::Around(borrowing([R8, R9], slots, count), Vec::new()))
    })?;
    out.functions.iter_mut().for_each(init_callee_saved);
    Ok(out)
}
