//! How far a program can read in an IPv4 frame.

use libbpf_sys as k;

use super::{load, single};
use hookbench_record::model::Family;
use hookbench_rewrite::bytecode::op::{self, Op, R0, R1, R2, R3, R4, R5, xdp_md};
use hookbench_rewrite::bytecode::usage::{PacketUsage, Reach};
use hookbench_rewrite::bytecode::{Bytecode, ObjectSymbols};

/// Returns `bytes` if the frame has that many, and 0 if not.
fn asks_for(bytes: i32) -> Vec<Op> {
    vec![
        op::set(R0, 0),
        op::alu_imm(k::BPF_ADD, R2, bytes),
        op::jump_if_reg(k::BPF_JGT, R2, R3, 4),
        op::set(R0, bytes),
        op::exit(),
    ]
}

/// Runs `fetch`, and asks for 90 bytes if `test` then jumps, and for 50 if not.
fn program(fetch: Vec<Op>, test: Op) -> Bytecode {
    let start = vec![
        op::load(k::BPF_W, R2, R1, xdp_md::DATA),
        op::load(k::BPF_W, R3, R1, xdp_md::DATA_END),
        op::set(R0, 0),
        op::mov(R4, R2),
        op::alu_imm(k::BPF_ADD, R4, 16),
        op::jump_if_reg(k::BPF_JGE, R3, R4, 7),
        op::exit(),
    ];
    let choice = op::concat([vec![test], asks_for(50), asks_for(90)]);
    single(op::concat([start, fetch, choice]))
}

fn if_r4(test: u32, constant: i32) -> Op {
    op::jump_if(test, R4, constant, 1 + asks_for(0).len())
}

fn ipv4_reach(code: &Bytecode) -> Reach {
    PacketUsage::of(&[code], &ObjectSymbols::default())
        .unwrap()
        .ipv4_reach
}

#[test_tag::tag(root)]
#[test]
fn the_reach_in_ipv4_is_what_the_kernel_runs_into() {
    let whole = op::load(k::BPF_H, R4, R2, 12);
    let fetches = [
        vec![whole],
        vec![
            whole,
            Op {
                imm: 16,
                ..op::swap_bytes(R4)
            },
        ],
        vec![
            whole,
            op::mov32(R4, R4),
            op::alu_imm(k::BPF_AND, R4, 0xff00),
        ],
        vec![op::load(k::BPF_H, R4, R4, -4)],
        vec![
            op::load(k::BPF_B, R4, R2, 13),
            op::load(k::BPF_B, R5, R2, 12),
            op::alu_imm(k::BPF_LSH, R5, 8),
            op::alu(k::BPF_OR, R4, R5),
        ],
    ];
    let tests = [
        [k::BPF_JEQ, k::BPF_JGT, k::BPF_JGE, k::BPF_JLT, k::BPF_JLE],
        [
            k::BPF_JNE,
            k::BPF_JSGT,
            k::BPF_JSGE,
            k::BPF_JSLT,
            k::BPF_JSLE,
        ],
    ];
    let mut frame = [0xff; 100];
    frame[12..14].copy_from_slice(&[8, 0]);
    for fetch in fetches {
        for test in tests.concat() {
            for constant in [0, 8, 0x800, 0xdd86] {
                let code = program(fetch.clone(), if_r4(test, constant));
                let found = ipv4_reach(&code);
                let asked = load(code, Family::Xdp).test_run(&frame).unwrap().returned;
                assert_eq!(found, Reach::Bytes(asked), "{fetch:?} {test:x} {constant}");
            }
        }
    }
}

#[test]
fn a_path_is_kept_unless_the_ether_type_alone_rules_it_out() {
    let whole = op::load(k::BPF_H, R4, R2, 12);
    let reach = |fetch| ipv4_reach(&program(fetch, if_r4(k::BPF_JNE, 8)));
    assert_eq!(reach(vec![whole]), Reach::Bytes(50));
    for fetch in [
        vec![op::load(k::BPF_H, R4, R2, 14)],
        vec![op::load(k::BPF_W, R4, R2, 12)],
        vec![Op {
            relocation: Some(op::Relocation::Core([0; 3])),
            ..op::set(R4, 8)
        }],
        vec![op::store(k::BPF_B, R2, 13, R0), whole],
        vec![Op {
            relocation: Some(op::Relocation::Core([0; 3])),
            ..whole
        }],
        vec![
            Op {
                relocation: Some(op::Relocation::Core([0; 3])),
                ..op::store(k::BPF_H, R2, 0, R0)
            },
            whole,
        ],
        // Behind a tag on one path.
        vec![
            whole,
            op::load(k::BPF_B, R5, R2, 0),
            op::jump_if(k::BPF_JEQ, R5, 0, 4),
            op::load(k::BPF_H, R4, R2, 14),
        ],
    ] {
        assert_eq!(reach(fetch.clone()), Reach::Bytes(90), "{fetch:?}");
    }
}
