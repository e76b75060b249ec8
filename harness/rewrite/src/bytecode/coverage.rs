//! Makes a program count how often each of its basic blocks runs.

use std::collections::BTreeSet;

use libbpf_sys as k;

use super::adapter::AddedOps;
use super::code::Edit;
use super::dataflow::Dataflow;
use super::op;
use super::scratch::Scratch;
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
    let (mut scratch, mut counter) = (Scratch::new(code, &flow), first);
    let all = leaders(code, margins).into_iter().enumerate();
    let places = Vec::from_iter(all.map(|(function, of)| scratch.places_in_blocks(function, &of)));
    let out = code.edit(|function, at, _| {
        if places[function].binary_search(&at).is_err() {
            return Ok(Edit::Keep);
        }
        let count = scratch.with_two(
            (function, at),
            &[],
            "counting its blocks",
            |[pointer, number]| {
                vec![
                    op::map_value_pointer(pointer, fd, counter * 4),
                    op::load(k::BPF_W, number, pointer, 0),
                    op::alu_imm(k::BPF_ADD, number, 1),
                    op::store(k::BPF_W, pointer, 0, number),
                ]
            },
        )?;
        counter += 1;
        Ok(Edit::Around(count, Vec::new()))
    })?;
    Ok(scratch.finish(out))
}
