//! Each instruction is known to every pass, or is refused by name.

use libbpf_sys as k;

use super::instructions::{self, Subject};
use super::single;
use crate::bytecode::chain::Chain;
use crate::bytecode::op::{self, FP, Op, Opcode, R0, R1, R2, R3, R6, sk_buff, xdp, xdp_md};
use crate::bytecode::pull::Plan;
use crate::bytecode::usage::{PacketUsage, Reach};
use crate::bytecode::{Bytecode, Encoded, Insn, ObjectSymbols, Refusal, fuzz, to_tc, to_xdp};
use hookbench_record::model::{Act, Family};

fn decoded(code: u32, off: i16, imm: u32) -> Result<Opcode, String> {
    let (code, imm) = (code as u8, imm as i32);
    let exit = single(vec![op::exit()]).encode().unwrap().insns[0];
    let insn = Insn {
        code,
        regs: 0,
        off,
        imm,
    };
    let encoded = Encoded {
        insns: vec![insn, exit, exit],
        ..Encoded::default()
    };
    let code = Bytecode::decode(&encoded).map_err(|refusal| refusal.reason)?;
    Ok(code.functions[0].ops[0].opcode)
}

#[test]
fn the_known_instructions_are_those_of_v4() {
    let mut listed = instructions::all();
    listed.extend([op::exit(), op::call_helper(1)]);
    let mut unseen = listed.clone();
    for code in 0..=u8::MAX {
        for (off, imm) in itertools::iproduct!([0, 1, 2, 8, 16, 32, 64], 0..0x120) {
            match Opcode::of(Insn {
                code,
                regs: 0,
                off,
                imm,
            }) {
                Ok(opcode) => {
                    let is_it = |op: &Op| (op.code, op.opcode) == (code, opcode);
                    assert!(listed.iter().any(is_it), "{code:#x} {off} {imm}");
                    unseen.retain(|op| !is_it(op));
                }
                Err(name) => {
                    assert!(name.contains(&format!("{code:#04x}")) || name.starts_with('a'))
                }
            }
        }
    }
    assert_eq!(unseen, []);
}

#[test]
fn a_newer_instruction_is_refused_by_name() {
    let atomic = k::BPF_STX | k::BPF_ATOMIC;
    for (code, off, imm, name) in [
        (atomic | k::BPF_B, 0, k::BPF_LOAD_ACQ, "a load-acquire"),
        (atomic | k::BPF_DW, 0, k::BPF_STORE_REL, "a store-release"),
        (
            k::BPF_JMP | k::BPF_JA | k::BPF_X,
            0,
            0,
            "an indirect jump (gotox)",
        ),
        (
            k::BPF_JMP | k::BPF_CALL | k::BPF_X,
            0,
            0,
            "an indirect call (callx)",
        ),
        (
            k::BPF_ALU64 | k::BPF_MUL,
            1,
            3,
            "opcode 0x27 with src_reg 0, offset 1 and imm 3",
        ),
    ] {
        let reason = format!("it uses {name}, which hookbench doesn't know");
        assert_eq!(decoded(code, off, imm), Err(reason));
    }
}

/// The part of the refusal that names what is refused.
fn expected_refusal(op: &Op, subject: Subject, written_for: Family) -> Option<&'static str> {
    if let Opcode::LoadLegacy { .. } = op.opcode {
        return Some("LD_ABS");
    }
    let (Subject::Context(field), true) = (subject, instructions::is_an_access(op)) else {
        return None;
    };
    let is_signed = op.opcode == Opcode::LoadSigned;
    match (written_for, field, op.width()) {
        (Family::Xdp, _, width) if width != 4 || op.is_store() => {
            Some("other than by a 32-bit read")
        }
        (Family::Tc, ..) if op.is_store() => Some("writing skb->"),
        (Family::Xdp, xdp_md::DATA, _) | (Family::Tc, sk_buff::DATA, 4) => {
            is_signed.then_some("a packet pointer by a sign-extending load")
        }
        (_, _, 4) | (_, sk_buff::LEN | sk_buff::PROTOCOL, 2) => None,
        _ => Some("no counterpart to skb->"),
    }
}

#[test]
fn every_instruction_is_translated_or_refused_by_name_in_both_directions() {
    let (symbols, shims) = (&ObjectSymbols::default(), &crate::export::shims().unwrap());
    let to_tc = |code: &Bytecode| -> Result<_, Refusal> {
        let usage = &PacketUsage::of(&[code], symbols)?;
        let programs = &[code];
        let chain = Chain {
            programs,
            symbols,
            shims,
            usage,
        };
        let mut done = chain.fast(true).or_else(|_| chain.plain())?;
        Ok(done.programs.remove(0))
    };
    let mut rng = fastrand::Rng::with_seed(4);
    for (op, written_for) in itertools::iproduct!(instructions::all(), [Family::Xdp, Family::Tc]) {
        for subject in instructions::subjects(&op, written_for) {
            let code = instructions::program(op, subject, written_for);
            let translated = match written_for {
                Family::Xdp => to_tc(&code),
                Family::Tc => to_xdp::translate(&code, symbols).map(|done| done.code),
            };
            let what = format!("{op:?} on {subject:?} from {written_for}");
            match (translated, expected_refusal(&op, subject, written_for)) {
                (Err(refusal), Some(name)) => {
                    assert!(refusal.reason.contains(name), "{what}: {refusal:?}")
                }
                (Ok(translated), None) => {
                    let again = Bytecode::decode(&translated.encode().unwrap()).unwrap();
                    let is_kept = again
                        .ops()
                        .any(|new| (new.opcode, new.code) == (op.opcode, op.code));
                    assert!(is_kept || matches!(subject, Subject::Context(_)), "{what}");
                }
                (found, _) => panic!("{what}: {:?}", found.err()),
            }
            let mut bytes: Vec<u8> = bytemuck::cast_slice(&code.encode().unwrap().insns).to_vec();
            let at = rng.usize(..bytes.len());
            bytes[at] ^= rng.u8(..2) << rng.u8(..8);
            fuzz::all_passes(&bytes);
        }
    }
}

fn usage(ops: Vec<Op>) -> PacketUsage {
    PacketUsage::of(&[&single(ops)], &ObjectSymbols::default()).unwrap()
}

/// Runs `body` with r2 at a packet of at least 40 bytes, and returns r0.
fn on_packet(body: Vec<Op>) -> Vec<Op> {
    let body = super::with_packet(super::Location::Register(R6), 40, body);
    op::concat([
        vec![op::mov(R6, R1), op::set(R0, xdp::PASS)],
        body,
        vec![op::exit()],
    ])
}

#[test]
fn a_sign_extension_bounds_an_offset() {
    let signed_byte = Op::new(k::BPF_LDX | k::BPF_MEMSX | k::BPF_B, R3, R2, 14, 0);
    let byte = op::load(k::BPF_B, R3, R2, 14);
    for (offset, reach) in [
        (vec![signed_byte], 127),
        (vec![byte, op::sign_extend(R3, 8)], 127),
        (vec![byte, op::sign_extend(R3, 32)], 255),
    ] {
        let check = vec![
            op::alu(k::BPF_ADD, R3, R2),
            op::jump_if_reg(k::BPF_JGT, R3, R1, 2),
        ];
        assert_eq!(
            usage(on_packet(op::concat([offset, check]))).reach,
            Reach::Bytes(reach)
        );
    }
}

fn atomic(operation: u32, off: i16) -> Op {
    Op::new(
        k::BPF_STX | k::BPF_ATOMIC | k::BPF_DW,
        FP,
        R3,
        off,
        operation as i32,
    )
}

#[test]
fn a_context_that_an_exchange_fetches_from_the_stack_is_followed() {
    let code = single(vec![
        op::store(k::BPF_DW, FP, -8, R1),
        op::set(R3, 0),
        atomic(k::BPF_XCHG, -8),
        op::load(k::BPF_W, R0, R3, xdp_md::INGRESS_IFINDEX),
        op::exit(),
    ]);
    let (symbols, shims) = Default::default();
    let translated = to_tc::translate(&code, &symbols, &shims, Default::default()).unwrap();
    assert_eq!(translated.functions[0].ops[3].off, sk_buff::IFINDEX);
}

#[test]
fn a_verdict_that_a_compare_and_exchange_takes_from_the_ip_id_needs_gro_off() {
    let depends_on_byte = |at| {
        let body = vec![
            op::load(k::BPF_B, R0, R2, at),
            Op::new(k::BPF_ST | k::BPF_MEM | k::BPF_DW, FP, 0, -8, xdp::PASS),
            op::set(R3, xdp::DROP),
            atomic(k::BPF_CMPXCHG, -8),
            op::load(k::BPF_DW, R0, FP, -8),
            op::alu_imm(k::BPF_AND, R0, xdp::PASS),
        ];
        usage(on_packet(body)).may(Act::DependsOnSegment)
    };
    assert_eq!([0, 19].map(depends_on_byte), [false, true]);
}

#[test]
fn may_goto_compares_nothing() {
    let may_goto = Op::new(k::BPF_JMP | k::BPF_JCOND, 0, 0, 0, 0);
    let body = vec![
        op::load(k::BPF_B, R0, R2, 19),
        may_goto.to(4),
        op::set(R0, xdp::DROP),
        op::jump(5),
        op::set(R0, xdp::PASS),
    ];
    assert!(!usage(on_packet(body)).may(Act::DependsOnSegment));
}

/// Points r3 at the start of an arena.
fn arena_pointer() -> Vec<Op> {
    let cast = Op::new(k::BPF_ALU64 | k::BPF_MOV | k::BPF_X, R3, R3, 1, 1);
    vec![op::set(R3, 0), cast]
}

#[test]
fn a_count_in_an_arena_is_seen_after_any_arithmetic_on_its_address() {
    let code = single(op::concat([
        arena_pointer(),
        vec![
            op::alu_imm(k::BPF_AND, R3, -8),
            op::load(k::BPF_DW, R0, R3, 0),
            op::alu_imm(k::BPF_ADD, R0, 1),
            op::store(k::BPF_DW, R3, 0, R0),
            op::alu_imm(k::BPF_AND, R0, xdp::PASS),
            op::exit(),
        ],
    ]));
    let symbols = ObjectSymbols::default();
    let mut usage = PacketUsage::of(&[&code], &symbols).unwrap();
    usage
        .prove_counter(&code, &symbols, &Default::default())
        .unwrap();
    assert!(usage.may(Act::VerdictVaries), "{:?}", usage.acts);
}

#[test]
fn a_count_in_an_arena_is_not_left_to_be_taken_back() {
    let pulls_early = |pointer| {
        let count = vec![op::set(R2, 1), op::atomic_add(R3, R2)];
        let read = on_packet(vec![op::load(k::BPF_B, R0, R2, 39)]);
        let (code, symbols) = (
            single(op::concat([pointer, count, read])),
            ObjectSymbols::default(),
        );
        let usage = PacketUsage::of(&[&code], &symbols).unwrap();
        let plan = Plan::new(&code, &symbols, &usage.reaches[0]).unwrap();
        plan.largest_early_pull().is_some()
    };
    let in_a_map = vec![op::map_value_pointer(R3, 1, 0)];
    assert_eq!([in_a_map, arena_pointer()].map(pulls_early), [false, true]);
}
