//! Tests whether the tc form corrupts `skb->csum` under `CHECKSUM_COMPLETE`.
//!
//! No virtual device sets that mode, but `BPF_PROG_TEST_RUN` can, and verifies the sum afterwards.
//! Generic XDP never updates `skb->csum`. So it must stay right at tc for every packet that the
//! original passes with its sum unchanged.

use anyhow::Result;

use crate::case::{CorpusPacket, TestCase};
use crate::effects::ExitPoint;
use crate::executor::{Executor, ORIGINAL, OTHER};
use crate::findings::{CaseDifference, Reproducer, ScenarioCounts};
use crate::mismatch::{Aspect, FormMismatch};
use crate::scenario::Scenario;
use hookbench_net::sys;
use hookbench_record::model::Family;
use hookbench_record::packets::{self, ETHERNET_BYTES};

/// Returns the first difference. The tc form runs more often than the original here, so their maps
/// can't be compared afterwards.
pub fn test(
    executor: &mut Executor,
    corpus: &[CorpusPacket],
    counts: &mut ScenarioCounts,
) -> Result<Option<CaseDifference>> {
    if executor.form_at(Family::Tc) != OTHER {
        return Ok(None);
    }
    executor.set_scenario(Scenario::Linear)?;
    let _pinned = executor.pin_to_cpu()?;
    let mut first = None;
    for CorpusPacket { name, frame, .. } in corpus.iter().filter(|packet| packet.is_novel) {
        let case = TestCase::plain(frame);
        let runs = executor.run(&case)?;
        let [output] = &runs[ORIGINAL].effects.outputs[..] else {
            continue;
        };
        let sum = |frame: &[u8]| packets::sum(&frame[ETHERNET_BYTES..]);
        let program = &executor.programs[OTHER].program;
        let is_testable = output.exit == ExitPoint::Stack
            // The sum of all zeros may be 0 or 0xffff, and a test run treats those as different.
            && frame[ETHERNET_BYTES..].iter().any(|&byte| byte != 0)
            && sum(&output.frame) == sum(frame)
            // A test run uses another device, and rejects some short frames.
            && program.test_run(frame).is_ok_and(|run| run.frame == output.frame);
        if !is_testable {
            continue;
        }
        let run = program.test_run_with(frame, libbpf_sys::BPF_F_TEST_SKB_CHECKSUM_COMPLETE);
        match run.err().as_ref().and_then(sys::errno) {
            None => {}
            Some(libc::EBADMSG) => {
                counts.differing += 1;
                first.get_or_insert_with(|| Reproducer::new(name.clone(), &case));
            }
            Some(_) => {
                counts.not_tried = Some("it needs Linux 6.11".into());
                break;
            }
        }
        counts.sent += 1;
        counts.verified += 1;
    }
    let wrong = "wrong, which the kernel logs as \"hw csum failure\"";
    let mismatch = FormMismatch::new(Aspect::SkbMeta, "skb->csum", ["right".into(), wrong.into()]);
    Ok(first.map(|packet| CaseDifference {
        packet: Some(packet),
        ..CaseDifference::new(Scenario::HardwareChecksum, mismatch)
    }))
}
