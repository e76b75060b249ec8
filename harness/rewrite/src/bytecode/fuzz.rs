//! Drives every pass over arbitrary bytes, for the fuzzer and a property test.

use std::collections::BTreeSet;

use super::adapter::{self, Margins};
use super::calls::{Counted, Counter};
use super::frame::{Frame, Returns, Variant, Wrapping};
use super::to_tc::Chain;
use super::trace::{Detail, Tracer};
use super::usage::Usage;
use super::{Code, Encoded, Function, Shims, Symbols, coverage, op, passthrough, to_tc, to_xdp};
use hookbench_record::model::Family;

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
    let shims = Shims::idle();
    let symbols = Symbols {
        map_types: (0..32).map(|fd| (fd, fd as u32)).collect(),
        kfuncs: [
            ("bpf_xdp_ct_lookup".into(), (0, 1)),
            ("bpf_skb_ct_lookup".into(), (0, 2)),
        ]
        .into(),
        ..Symbols::default()
    };
    passthrough::possible_harm(&code, Family::Xdp);
    let exported = Usage::of(&[&code], &symbols).and_then(|usage| {
        let mut code = to_tc::translate(&code, &symbols, &shims, Chain::default())?;
        let margins = adapter::adapt(&mut code, &usage, adapter::Pulled::always(64), &shims);
        Ok((code, margins.pull))
    });
    let for_xdp = to_xdp::translate(&code, &symbols).map(|done| (done.code, 0));
    let counting = coverage::instrument(&code, Margins::default(), 1, 0).map(|code| (code, 0));
    let mut counter = Counter {
        fd: 1,
        counted: Counted::Everything,
        symbols: &symbols,
        present: BTreeSet::new(),
    };
    let counting_calls = counter
        .instrument(&code, Margins::default())
        .map(|code| (code, 0));
    let mut tracer = Tracer {
        fd: 1,
        detail: Detail::Operands,
        key_bytes: (0..32).map(|fd| (fd, fd as usize)).collect(),
        sites: Vec::new(),
    };
    let traced = tracer.instrument(&code).map(|code| (code, 0));
    for (output, returns, runs_at) in [
        (traced, Returns::Codes(Family::Xdp), Family::Xdp),
        (counting_calls, Returns::Codes(Family::Xdp), Family::Xdp),
        (exported, Returns::MarkedCodes, Family::Tc),
        (for_xdp, Returns::Codes(Family::Tc), Family::Xdp),
        (counting, Returns::Codes(Family::Xdp), Family::Xdp),
    ] {
        let Ok((code, pull_ops)) = output else {
            continue;
        };
        let variant = Variant {
            pass_on: true,
            count_in: Some(1),
            pass_to_xskmap: Some(2),
            timing: Some(Wrapping {
                prologue: &stub,
                epilogue: &stub,
            }),
            ..Variant::default()
        };
        let frame = Frame {
            returns,
            runs_at,
            pull_ops,
            variant,
        };
        if let Ok(encoded) = frame.around(code).encode() {
            let again = Code::decode(&encoded).expect("a pass emitted malformed code");
            assert_eq!(again.encode().map(|again| again.insns), Ok(encoded.insns));
        }
    }
}
