//! Drives every pass over arbitrary bytes, for the fuzzer and a property test.

use super::frame::{Frame, Variant, Wrapping};
use super::{Code, Encoded, Function, Symbols, coverage, op, passthrough, to_tc, to_xdp};
use crate::model::Family;

/// Panics if a pass does, or if one emits code that doesn't decode again.
pub fn all_passes(bytes: &[u8]) {
    let insns = bytes
        .chunks_exact(8)
        .map(bytemuck::pod_read_unaligned)
        .collect();
    let Ok(code) = Code::decode(&Encoded {
        insns,
        ..Encoded::default()
    }) else {
        return;
    };
    let stub = Function::new(vec![op::set(op::R0, 0), op::exit()]);
    let shims = ["adjust_head", "adjust_tail", "redirect_map"];
    let shims = shims.map(|name| (name.to_string(), stub.clone())).into();
    let symbols = Symbols {
        map_types: (0..32).map(|fd| (fd, fd as u32)).collect(),
        kfuncs: [
            ("bpf_xdp_ct_lookup".into(), (0, 1)),
            ("bpf_skb_ct_lookup".into(), (0, 2)),
        ]
        .into(),
    };
    passthrough::possible_harm(&code, Family::Xdp);
    let outputs = [
        (
            to_tc::translate(&code, &symbols, &shims).map(|done| done.code),
            Family::Xdp,
            Family::Tc,
        ),
        (
            to_xdp::translate(&code, &symbols).map(|done| done.code),
            Family::Tc,
            Family::Xdp,
        ),
        (coverage::instrument(&code, 1, 0), Family::Xdp, Family::Xdp),
    ];
    for (output, written_for, runs_at) in outputs {
        let timing = Some(Wrapping {
            prologue: &stub,
            epilogue: &stub,
        });
        let count_in = Some(1);
        let pass_to_xskmap = Some(2);
        let variant = Variant {
            own_mac: None,
            counter: None,
            audit: None,
            mac: Some([2; 6]),
            ifindex: 1,
            pull: true,
            pass_on: true,
            count_in,
            pass_to_xskmap,
            timing,
        };
        let frame = Frame {
            reclassify: Some(&stub),
            written_for,
            runs_at,
            variant,
        };
        if let Ok(encoded) = output.and_then(|code| frame.around(code).encode()) {
            let again = Code::decode(&encoded).expect("a pass emitted malformed code");
            assert_eq!(again.encode().map(|again| again.insns), Ok(encoded.insns));
        }
    }
}
