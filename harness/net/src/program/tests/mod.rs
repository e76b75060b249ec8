//! Runs generated programs in the kernel, before and after the rewrite.

#[path = "../../../../rewrite/src/bytecode/tests/generator.rs"]
mod generator;
#[path = "../../../../rewrite/src/bytecode/tests/instructions.rs"]
mod instructions;
mod opcodes;

use libbpf_sys as k;

use crate::sys::bpf::{LoadOptions, Program};
use generator::Generator;
use hookbench_record::model::Family;
use hookbench_rewrite::bytecode::op::{self, tc, xdp};
use hookbench_rewrite::bytecode::to_tc::{self, ChainOptions};
use hookbench_rewrite::bytecode::usage::PacketUsage;
use hookbench_rewrite::bytecode::{Bytecode, Function, ObjectSymbols, adapter, to_xdp};

fn load(code: Bytecode, runs_at: Family) -> Program {
    try_load(code, runs_at).unwrap()
}

fn try_load(code: Bytecode, runs_at: Family) -> anyhow::Result<Program> {
    let encoded = code.encode().unwrap();
    let insns = bytemuck::cast_slice(&encoded.insns);
    let program_type = if runs_at == Family::Xdp {
        k::BPF_PROG_TYPE_XDP
    } else {
        k::BPF_PROG_TYPE_SCHED_CLS
    };
    Program::load(&LoadOptions {
        program_type,
        license: "GPL",
        insns,
        ..LoadOptions::default()
    })
}

#[test_tag::tag(root)]
#[test]
fn the_rewrite_keeps_the_behaviour_of_generated_programs() {
    let mut verdicts = std::collections::BTreeSet::new();
    let mut went_back = 0;
    // The frames have no VLAN tag, and the real shims for one need a map. These return their argument.
    let mut shims = hookbench_rewrite::export::shims().unwrap();
    for (name, argument) in [("show_tag", op::R1), ("hide_tag", op::R2)] {
        let stub = Function::new(vec![op::mov(op::R0, argument), op::exit()]);
        shims.insert(name.into(), stub);
    }
    for seed in 0..300 {
        let code = Generator::program(seed);
        let mut translated = to_tc::translate(
            &code,
            &ObjectSymbols::default(),
            &shims,
            ChainOptions::default(),
        )
        .unwrap();
        // XDP has no queue_mapping, so a program that reads the queue can't be translated back.
        let back = to_xdp::translate(&translated, &ObjectSymbols::default())
            .ok()
            .map(|back| load(back.code, Family::Xdp));
        let usage = PacketUsage::of(&[&code], &ObjectSymbols::default()).unwrap();
        adapter::adapt(&mut translated, &usage, Vec::new(), &shims);
        let original = load(code, Family::Xdp);
        let at_tc = load(translated, Family::Tc);
        went_back += u32::from(back.is_some());
        let mut rng = fastrand::Rng::with_seed(seed);
        for _ in 0..10 {
            let mut frame: Vec<u8> = (0..rng.usize(16..90)).map(|_| rng.u8(..)).collect();
            frame[12..14].copy_from_slice(&[0x88, 0xb5]);
            let wanted = original.test_run(&frame).unwrap();
            let found = at_tc.test_run(&frame).unwrap();
            let mapped = match wanted.returned as i32 {
                xdp::PASS => tc::UNSPEC,
                xdp::TX => tc::REDIRECT,
                _ => tc::SHOT,
            };
            assert_eq!(
                (found.returned as i32, &found.frame),
                (mapped, &wanted.frame),
                "seed {seed}"
            );
            if let Some(found) = back.as_ref().map(|back| back.test_run(&frame).unwrap()) {
                assert_eq!(
                    (found.returned, found.frame),
                    (wanted.returned, wanted.frame),
                    "seed {seed}, back at XDP"
                );
            }
            verdicts.insert(wanted.returned);
        }
    }
    assert!(
        verdicts.len() == 5 && went_back > 50,
        "{verdicts:?} {went_back}"
    );
}
