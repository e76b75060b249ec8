//! What a program's code shows before it is linked, for those who give it a running program's state.

use std::collections::BTreeSet;

use anyhow::Result;
use itertools::Itertools;
use libbpf_sys as k;

use crate::Selection;
use crate::bytecode::dataflow::{Dataflow, RegValue, context_field};
use crate::bytecode::op::{Alu, Op, Opcode, Relocation, sk_buff, xdp_md};
use crate::bytecode::usage::first_broadcast;
use crate::bytecode::{Bytecode, Insn, ObjectSymbols, Refusal};
use crate::unlinked::Unlinked;
use hookbench_record::model::Family;

/// Each is true if it may hold for the program, or for one that it may tail-call.
#[derive(Debug, Default, Clone, Copy)]
pub struct CodeFacts {
    pub broadcasts: bool,
    pub adds_to_a_bloom_filter: bool,
    pub reads_its_ifindex: bool,
}

impl CodeFacts {
    pub fn of(selections: &[&Selection]) -> Result<Self> {
        let mut facts = Self::default();
        for own in selections {
            let source = Unlinked::new(&own.object.bytes)?;
            let mut codes = vec![source.program(&own.function)?.code];
            if codes[0].calls_helper(k::BPF_FUNC_tail_call) {
                let names = own.object.entries.iter().map(|entry| &entry.name);
                let stages = names.filter(|name| own.can_tail_call(name));
                codes = stages
                    .map(|name| source.program(name))
                    .map_ok(|of| of.code)
                    .try_collect()?;
            }
            for code in &codes {
                let added = facts.add(code, own.written_for, &source.symbols);
                added.map_err(|refusal| source.explain(refusal))?;
            }
        }
        Ok(facts)
    }

    fn add(
        &mut self,
        code: &Bytecode,
        family: Family,
        symbols: &ObjectSymbols,
    ) -> Result<(), Refusal> {
        self.broadcasts |= first_broadcast(code)?.is_some();
        let fields: &[i16] = match family {
            Family::Xdp => &[xdp_md::INGRESS_IFINDEX],
            Family::Tc => &[sk_buff::IFINDEX, sk_buff::INGRESS_IFINDEX],
        };
        let flow = Dataflow::of(code)?;
        for (function, at, op) in code.indexed_ops() {
            let regs = flow.regs(function, at);
            let is_ifindex = |field: Option<i16>| field.is_some_and(|at| fields.contains(&at));
            self.reads_its_ifindex |= context_field(regs, op).map_or(true, is_ifindex);
            let is_another_map = matches!(regs[1], RegValue::Map(map)
                if symbols.map_types.get(&map) != Some(&k::BPF_MAP_TYPE_BLOOM_FILTER));
            self.adds_to_a_bloom_filter |=
                op.helper() == Some(k::BPF_FUNC_map_push_elem) && !is_another_map;
        }
        Ok(())
    }
}

/// The constants of a program that the kernel has loaded, which this one's code doesn't have.
pub fn constants_it_lacks(own: &Selection, loaded: &[Insn]) -> Result<BTreeSet<i32>> {
    let code = Unlinked::new(&own.object.bytes)?
        .program(&own.function)?
        .code;
    // CO-RE puts offsets and sizes into moves.
    let is_relocated = code
        .ops()
        .any(|op| matches!(op.relocation, Some(Relocation::Core(_))));
    let of_op = |op: &Op| match op.opcode {
        Opcode::Alu(Alu::Mov, _) => Some((Use::Move, op.imm)),
        Opcode::Branch(..) => Some((Use::Test, op.imm)),
        _ => None,
    };
    let known: BTreeSet<_> = code.ops().filter_map(of_op).collect();
    let theirs = loaded.iter().filter_map(compilers_constant);
    let theirs = theirs.filter(|&(how, _)| how != Use::Move || !is_relocated);
    Ok(theirs
        .filter(|one| !known.contains(one))
        .map(|(_, imm)| imm)
        .collect())
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Use {
    Move,
    Test,
}

/// Its constant, if that is one that the verifier can't have added. `do_misc_fixups()` and each
/// `map_gen_lookup` add tests for 0 and 1, `>=` for a map's size, `>` for `BPF_MAX_LOOPS`, and moves of 0,
/// errors and addresses. Constant blinding uses a register that no program has.
fn compilers_constant(insn: &Insn) -> Option<(Use, i32)> {
    const MAX_LOOPS: i32 = 1 << 23;
    let (code, imm) = (u32::from(insn.code), insn.imm);
    let how = match (code & 7, code & 0xf0) {
        _ if code & k::BPF_X != 0 || insn.regs > 10 => return None,
        (k::BPF_ALU | k::BPF_ALU64, k::BPF_MOV) if (1..4096).contains(&imm) => Use::Move,
        (
            k::BPF_JMP | k::BPF_JMP32,
            k::BPF_JEQ | k::BPF_JNE | k::BPF_JGT | k::BPF_JLT | k::BPF_JSGT | k::BPF_JSLT,
        ) if imm > 1 && imm != MAX_LOOPS => Use::Test,
        _ => return None,
    };
    Some((how, imm))
}
