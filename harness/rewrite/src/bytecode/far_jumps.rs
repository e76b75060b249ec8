//! Branch relaxation, for a function that has outgrown a jump's 16-bit offset.
//!
//! `gotol` needs Linux 6.6 and can't be conditional. So a far jump goes through branch islands:
//! runs of unconditional jumps that are inserted at intervals.

use std::collections::{BTreeMap, BTreeSet};

use super::op::{self, BranchTarget, Op};
use super::{Bytecode, Function};

/// The ops between two islands. Even if every op takes two slots, and each island has a jump for
/// every target beyond it, two stretches and their islands are well within range.
const STRETCH: usize = 4096;

impl Bytecode {
    /// Leaves a function as it is if all its jumps are in range.
    pub fn with_far_jumps_bridged(&self) -> Self {
        let mut out = self.clone();
        for function in out.functions.iter_mut().filter(|f| has_far_jump(f)) {
            function.ops = bridged(function);
        }
        out
    }
}

fn has_far_jump(function: &Function) -> bool {
    let offsets = function.offsets(0);
    function.ops.iter().zip(&offsets).any(|(op, &at)| {
        let is_far = |to: usize| i16::try_from(offsets[to] as i64 - at as i64 - 1).is_err();
        !op.is_long_jump() && op.jump_target().is_some_and(is_far)
    })
}

/// Where a jump from this stretch goes first: an island, or `None` for its target.
/// Island `n` lies just before stretch `n`.
fn first_island(stretch: usize, target: usize) -> Option<usize> {
    match target / STRETCH {
        same if same == stretch => None,
        later if later > stretch => Some(stretch + 1),
        _ => Some(stretch),
    }
}

fn next_island(island: usize, target: usize) -> Option<usize> {
    let is_forward = target / STRETCH >= island;
    first_island(if is_forward { island } else { island - 1 }, target)
}

fn bridged(function: &Function) -> Vec<Op> {
    let stretches = function.ops.chunks(STRETCH);
    let mut islands = vec![BTreeSet::new(); stretches.len()];
    for (at, op) in function.ops.iter().enumerate() {
        if let BranchTarget::Op(target) = op.target {
            let mut island = first_island(at / STRETCH, target);
            while let Some(index) = island.filter(|&index| islands[index].insert(target)) {
                island = next_island(index, target);
            }
        }
    }

    // Each op with its old target, and the island that it is to go to first.
    let mut laid_out: Vec<(Op, Option<usize>)> = Vec::new();
    let mut moved_to = Vec::new();
    let mut hops = BTreeMap::new();
    for (index, (stretch, island)) in stretches.zip(&islands).enumerate() {
        if let Some(&(before, _)) = laid_out.last().filter(|_| !island.is_empty()) {
            let jump = |target| op::jump(target).with_line(before.line);
            if before.falls_through() {
                laid_out.push((jump(index * STRETCH), None));
            }
            for &target in island {
                hops.insert((index, target), laid_out.len());
                laid_out.push((jump(target), next_island(index, target)));
            }
        }
        for op in stretch {
            moved_to.push(laid_out.len());
            let island = op.jump_target().and_then(|to| first_island(index, to));
            laid_out.push((*op, island));
        }
    }
    let aim = |(mut op, island): (Op, Option<usize>)| {
        if let BranchTarget::Op(target) = &mut op.target {
            *target = island.map_or(moved_to[*target], |island| hops[&(island, *target)]);
        }
        op
    };
    laid_out.into_iter().map(aim).collect()
}

#[cfg(test)]
mod tests {
    use libbpf_sys::BPF_JEQ;

    use super::*;
    use crate::bytecode::op::R0;

    #[test]
    fn every_jump_fits_and_ends_where_it_did() {
        const OPS: usize = 70_000;
        let mut rng = fastrand::Rng::with_seed(1);
        // Each op has its old index as its immediate, which no island's jump has.
        let numbered = (1..OPS as i32).map(|number| match rng.u8(..40) {
            0 => op::jump_if(BPF_JEQ, R0, number, rng.usize(..OPS - 1)),
            1..10 => op::set_wide(R0, 0, number),
            _ => op::set(R0, number),
        });
        let ops: Vec<Op> = numbered.chain([op::exit()]).collect();
        let code = Bytecode {
            functions: vec![Function::new(ops.clone())],
        };
        assert!(code.encode().is_err());

        let bridged = Bytecode::decode(&code.with_far_jumps_bridged().encode().unwrap()).unwrap();
        let new = &bridged.functions[0].ops;
        let arrival = |mut at: usize| {
            while let (BranchTarget::Op(to), false) = (new[at].target, new[at].falls_through()) {
                at = to;
            }
            new[at].imm
        };
        for (at, op) in new.iter().enumerate().filter(|(_, op)| op.imm > 0) {
            assert_eq!(arrival(at + 1), ops[op.imm as usize].imm);
            if let (BranchTarget::Op(now), BranchTarget::Op(was)) =
                (op.target, ops[op.imm as usize - 1].target)
            {
                assert_eq!(arrival(now), ops[was].imm);
            }
        }
        let is_reached = bridged.functions[0].reachable(0);
        assert!(is_reached.iter().all(|&is_reached| is_reached));
    }
}
