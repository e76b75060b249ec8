//! The passes, on generated programs and on small ones.

mod generator;
pub(super) mod instructions;
mod opcodes;

use libbpf_sys as k;

use super::adapter::AddedOps;
use super::op::{self, FP, Op, R0, R1, R2, R3, R6, guarded, xdp, xdp_md};
use super::to_tc::ChainOptions;
use super::usage::{PacketUsage, Reach};
use super::{Bytecode, Function, ObjectSymbols, Shims, coverage, fuzz, passthrough, to_tc};
use generator::{Generator, Location, SUM, stack_pointer, with_packet};
use hookbench_record::model::Family;

#[test]
fn the_reach_is_the_furthest_bounds_check_wherever_the_context_has_been() {
    for seed in 0..300 {
        let code = Generator::program(seed);
        // As `with_packet` writes them.
        let is_a_check = |op: &&Op| **op == op::alu_imm(k::BPF_ADD, R3, op.imm);
        let furthest = code.ops().filter(is_a_check).map(|op| op.imm as u32).max();
        let usage = PacketUsage::of(&[&code], &ObjectSymbols::default()).unwrap();
        assert_eq!(usage.reach, Reach::Bytes(furthest.unwrap()), "seed {seed}");
    }
}

#[test]
fn no_pass_panics_on_damaged_programs() {
    let mut rng = fastrand::Rng::with_seed(8);
    for seed in 0..2000 {
        let code = Generator::program(seed);
        let encoded = Generator::program(seed).encode().unwrap();
        assert_eq!(
            Bytecode::decode(&encoded).unwrap().encode().unwrap().insns,
            encoded.insns
        );
        assert!(coverage::instrument(&code, AddedOps::default(), 1, 0).is_ok());
        let mut bytes: Vec<u8> = bytemuck::cast_slice(&encoded.insns).to_vec();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..bytes.len());
            bytes[at] ^= 1 << rng.u8(..8);
        }
        fuzz::all_passes(&bytes);
    }
}

fn single(ops: Vec<Op>) -> Bytecode {
    Bytecode {
        functions: vec![Function::new(ops)],
    }
}

#[test]
fn a_pointer_that_may_be_the_context_is_refused() {
    let either = guarded(
        vec![
            op::load(k::BPF_W, R2, R1, 12),
            op::jump_if(k::BPF_JEQ, R2, 1, 0),
        ],
        stack_pointer(R1, -16),
    );
    let code = single(op::concat([
        either,
        vec![op::load(k::BPF_W, R0, R1, 12), op::exit()],
    ]));
    let refusal = to_tc::translate(
        &code,
        &ObjectSymbols::default(),
        &Shims::new(),
        ChainOptions::default(),
    )
    .unwrap_err();
    assert!(refusal.reason.contains("may or may not be the context"));
}

#[test]
fn a_helper_that_tc_lacks_is_refused_by_name() {
    let call = op::call_helper(k::BPF_FUNC_xdp_adjust_meta);
    let code = single(vec![op::set(R2, -4), call, op::exit()]);
    let result = to_tc::translate(
        &code,
        &ObjectSymbols::default(),
        &Shims::new(),
        ChainOptions::default(),
    );
    let reason = result.unwrap_err().reason;
    assert_eq!(reason, "tc has no counterpart to bpf_xdp_adjust_meta");
}

/// The reach of a program that stores 20 in a stack slot, runs `change`, and then checks that the
/// packet has r2 bytes.
fn reach_after(change: Vec<Op>) -> Reach {
    let keep = vec![
        op::mov(R6, R1),
        op::set(R2, 20),
        op::store(k::BPF_DW, FP, -16, R2),
    ];
    let check = vec![
        op::load(k::BPF_W, R3, R6, xdp_md::DATA),
        op::load(k::BPF_W, R1, R6, xdp_md::DATA_END),
        op::alu(k::BPF_ADD, R3, R2),
        op::set(R0, xdp::PASS),
        op::jump_if_reg(k::BPF_JGT, R3, R1, 5),
        op::exit(),
    ];
    let code = single(op::concat([keep, change, check]));
    PacketUsage::of(&[&code], &ObjectSymbols::default())
        .unwrap()
        .reach
}

#[test]
fn a_bound_is_given_up_when_something_may_have_changed_it() {
    let fill = op::load(k::BPF_DW, R2, FP, -16);
    assert_eq!(reach_after(vec![fill]), Reach::Bytes(20));
    let by_a_helper = [
        stack_pointer(R1, -16),
        vec![op::call_helper(k::BPF_FUNC_probe_read_kernel), fill],
    ];
    let from_above = [
        stack_pointer(R1, -8),
        vec![
            op::load(k::BPF_W, R3, R6, xdp_md::RX_QUEUE_INDEX),
            op::alu_imm(k::BPF_MUL, R3, -8),
            op::alu(k::BPF_ADD, R1, R3),
            op::store(k::BPF_DW, R1, 0, R3),
            fill,
        ],
    ];
    let by_an_exchange = Op::new(
        k::BPF_STX | k::BPF_ATOMIC | k::BPF_DW,
        FP,
        R2,
        -32,
        k::BPF_XCHG as i32,
    );
    let from_beyond_the_frame = [
        stack_pointer(R1, 8),
        vec![
            op::alu_imm(k::BPF_ADD, R1, -24),
            op::load(k::BPF_W, R3, R6, xdp_md::RX_QUEUE_INDEX),
            op::store(k::BPF_DW, R1, 0, R3),
            fill,
        ],
    ];
    let through_a_doubtful_pointer = [
        stack_pointer(R1, -16),
        vec![op::load(k::BPF_W, R3, R6, xdp_md::RX_QUEUE_INDEX)],
        op::when(R3, 0, vec![op::mov(R1, R6)]),
        vec![op::call_helper(k::BPF_FUNC_probe_read_kernel), fill],
    ];
    for change in [
        from_beyond_the_frame.concat(),
        op::concat(through_a_doubtful_pointer),
        by_a_helper.concat(),
        from_above.concat(),
        vec![by_an_exchange],
    ] {
        assert_eq!(reach_after(change), Reach::Unbounded);
    }
}

#[test]
fn only_a_program_that_passes_everything_unchanged_is_harmless() {
    let judge = |body| {
        passthrough::possible_harm(
            &single(op::concat([
                vec![op::set(SUM, 0), op::mov(R6, R1)],
                body,
                vec![op::exit()],
            ])),
            Family::Xdp,
        )
    };
    let context = Location::Register(R6);
    let pass = vec![op::set(R0, xdp::PASS)];
    assert_eq!(
        judge(op::concat([
            with_packet(context, 20, vec![op::load(k::BPF_B, R0, R2, 19)]),
            pass.clone()
        ])),
        None
    );
    assert!(
        judge(op::concat([
            with_packet(context, 20, vec![op::store(k::BPF_B, R2, 19, SUM)]),
            pass.clone()
        ]))
        .is_some()
    );
    assert!(
        judge(op::concat([
            pass.clone(),
            with_packet(context, 20, vec![op::set(R0, xdp::DROP)])
        ]))
        .is_some()
    );
    assert!(
        judge(op::concat([
            vec![op::set(R2, 4), op::call_helper(k::BPF_FUNC_xdp_adjust_head)],
            pass
        ]))
        .is_some()
    );
}
