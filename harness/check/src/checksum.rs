//! Whether the form at tc spoils the sum that a NIC hands over with a packet (`CHECKSUM_COMPLETE`).
//!
//! No virtual device gives such a sum, but a test run can, and checks it afterwards. Generic XDP
//! leaves it alone. So it must still be right for every packet that the original passes with the
//! same sum as it came with.

use anyhow::Result;

use super::bench::{Bench, ORIGINAL, OTHER};
use super::findings::{Difference, Tally};
use super::outcome::{Aspect, Mismatch, Place};
use super::trial::{Packet, Trial};
use crate::handover::Handover;
use hookbench_net::sys;
use hookbench_record::model::Family;
use hookbench_record::packets::{self, ETHERNET_BYTES};
use hookbench_rewrite::hex;

/// It runs the two forms unevenly, so their maps can't be compared afterwards.
pub fn try_all(bench: &mut Bench, packets: &[Packet]) -> Result<(Tally, Option<Difference>)> {
    let mut tally = Tally::new(Handover::HardwareChecksum);
    let mut first = None;
    if bench.index_at(Family::Tc) != OTHER {
        return Ok((tally, first));
    }
    bench.prepare(Handover::Linear)?;
    let _on_one_cpu = bench.stay_on_cpu()?;
    for Packet { name, frame, .. } in packets.iter().filter(|packet| packet.is_novel) {
        let outputs = bench
            .run(&Trial::plain(frame))?
            .swap_remove(ORIGINAL)
            .outcome
            .outputs;
        let sum = |frame: &[u8]| packets::sum(&frame[ETHERNET_BYTES..]);
        let program = &bench.subjects[OTHER].program;
        // A test run has another device, and refuses some short frames.
        let is_like_the_link =
            |passed: &[u8]| program.test_run(frame).is_ok_and(|run| run.frame == passed);
        // A sum of nothing but zeros may come out as 0 or as 0xffff, and a test run tells those apart.
        let has_a_sum = frame[ETHERNET_BYTES..].iter().any(|&byte| byte != 0);
        match &outputs[..] {
            [passed]
                if passed.place == Place::Stack
                    && has_a_sum
                    && sum(&passed.frame) == sum(frame)
                    && is_like_the_link(&passed.frame) => {}
            _ => continue,
        }
        let run = program.test_run_with(frame, libbpf_sys::BPF_F_TEST_SKB_CHECKSUM_COMPLETE);
        match run.err().as_ref().and_then(sys::errno) {
            None => {}
            Some(libc::EBADMSG) => {
                tally.differing += 1;
                first.get_or_insert_with(|| difference(name, frame));
            }
            Some(_) => {
                tally.not_tried = Some("it takes Linux 6.11".into());
                break;
            }
        }
        tally.sent += 1;
        tally.as_asked += 1;
    }
    Ok((tally, first))
}

fn difference(name: &str, frame: &[u8]) -> Difference {
    let sides = [
        "right",
        "wrong, which the kernel logs as \"hw csum failure\"",
    ];
    let mismatch = Mismatch::new(Aspect::Marks, "skb->csum", sides.map(String::from));
    Difference {
        packet: name.into(),
        input: hex(frame),
        frames: 1,
        ..Difference::at_the_end(Handover::HardwareChecksum, mismatch)
    }
}
