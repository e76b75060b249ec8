//! Makes a program count how often each of its basic blocks runs.

use std::collections::BTreeSet;

use libbpf_sys as k;

use super::adapter::AddedOps;
use super::code::Edit;
use super::dataflow::{Dataflow, RegValue};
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

/// For each block, in the order of the counters, whether it writes to the packet or resizes it.
pub fn edits(code: &Bytecode, margins: AddedOps) -> Result<Vec<bool>, Refusal> {
    const HELPERS: [u32; 12] = [
        k::BPF_FUNC_xdp_adjust_head,
        k::BPF_FUNC_xdp_adjust_tail,
        k::BPF_FUNC_xdp_store_bytes,
        k::BPF_FUNC_skb_adjust_room,
        k::BPF_FUNC_skb_change_head,
        k::BPF_FUNC_skb_change_proto,
        k::BPF_FUNC_skb_change_tail,
        k::BPF_FUNC_skb_store_bytes,
        k::BPF_FUNC_skb_vlan_pop,
        k::BPF_FUNC_skb_vlan_push,
        k::BPF_FUNC_l3_csum_replace,
        k::BPF_FUNC_l4_csum_replace,
    ];
    let flow = Dataflow::of(code)?;
    let (leaders, mut blocks) = (leaders(code, margins), Vec::new());
    let own = margins.before..code.functions[0].ops.len() - margins.after;
    for (function, at, op) in code.indexed_ops() {
        if leaders[function].contains(&at) {
            blocks.push(false);
        }
        if let Some(edits) = blocks
            .last_mut()
            .filter(|_| function != 0 || own.contains(&at))
        {
            *edits |= op.is_store() && flow.regs(function, at)[op.dst] == RegValue::Packet
                || op.helper().is_some_and(|id| HELPERS.contains(&id));
        }
    }
    Ok(blocks)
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
