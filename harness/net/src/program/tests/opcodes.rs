//! Runs each instruction in the kernel, before and after the rewrite.

use std::collections::BTreeSet;

use super::instructions::{self, FRAME_BYTES, OPERANDS_AT, RESULTS_AT, Subject};
use super::try_load;
use hookbench_record::model::Family;
use hookbench_rewrite::bytecode::op::Opcode;
use hookbench_rewrite::bytecode::usage::numbers::{compare, evaluate};
use hookbench_rewrite::bytecode::{to_tc, to_xdp};

/// An IPv6 frame, whose `skb->protocol` is negative as an `s16`, and its two operands.
fn frame(rng: &mut fastrand::Rng) -> (Vec<u8>, [u64; 2]) {
    let operands = [(); 2].map(|()| match rng.u8(..3) {
        0 => [0, -1, -7, i32::MIN.into(), i64::MIN][rng.usize(..5)] as u64,
        _ => (rng.i64(..) >> rng.u32(..64)) as u64,
    });
    let mut frame = vec![0; FRAME_BYTES];
    frame[12..14].copy_from_slice(&[0x86, 0xdd]);
    frame[OPERANDS_AT as usize..][..16].copy_from_slice(bytemuck::bytes_of(&operands));
    (frame, operands)
}

#[test_tag::tag(root)]
#[test]
fn every_instruction_gives_the_same_result_at_the_other_hook_and_in_the_analysis() {
    let (symbols, shims) = Default::default();
    let (mut rng, mut not_run) = (fastrand::Rng::with_seed(5), BTreeSet::new());
    for op in instructions::all() {
        let mut has_run = false;
        for (from, to) in [(Family::Xdp, Family::Tc), (Family::Tc, Family::Xdp)] {
            for subject in instructions::subjects(&op, from) {
                let code = instructions::program(op, subject, from);
                let translated = match from {
                    Family::Xdp => to_tc::translate(&code, &symbols, &shims, Default::default()),
                    Family::Tc => to_xdp::translate(&code, &symbols).map(|done| done.code),
                };
                let (Ok(translated), Ok(original)) = (translated, try_load(code, from)) else {
                    continue;
                };
                let what = format!("{op:?} on {subject:?} from {from}");
                let translated = try_load(translated, to).expect(&what);
                has_run = true;
                for _ in 0..40 {
                    let (frame, [a, mut b]) = frame(&mut rng);
                    let [wanted, found] =
                        [&original, &translated].map(|of| of.test_run(&frame).unwrap().frame);
                    assert_eq!(found, wanted, "{what}");
                    if subject != Subject::Number {
                        continue;
                    }
                    if op.src == 0 {
                        b = i64::from(op.imm) as u64;
                    }
                    let [r0, r2]: [u64; 2] =
                        bytemuck::pod_read_unaligned(&wanted[RESULTS_AT as usize..][..16]);
                    let falls_through =
                        op.opcode == Opcode::MayGoto || compare(&op, a, b) == Some(false);
                    assert_eq!(r0, if falls_through { 0 } else { a }, "{what}: {a} {b}");
                    if op.opcode != Opcode::LoadWide {
                        assert_eq!(r2, evaluate(&op, a, b).unwrap_or(a), "{what}: {a} {b}");
                    }
                }
            }
        }
        not_run.extend((!has_run).then(|| format!("{:?}", op.opcode)));
    }
    // XDP has no legacy load, and a cast needs an arena.
    let expected = [
        "Alu(Cast, B64)",
        "LoadLegacy { is_indirect: false }",
        "LoadLegacy { is_indirect: true }",
    ];
    assert_eq!(Vec::from_iter(not_run), expected);
}
