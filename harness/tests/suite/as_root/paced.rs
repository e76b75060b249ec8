//! A sender that is paced by the clock catches up after it was held up, so these run alone.

use serde_json::Value;
use test_tag::tag;

use super::cable::{RUN, host_with_cable};
use crate::support::Scratch;

#[tag(root, alone)]
#[test]
fn every_round_has_its_packets_though_the_devices_counters_step_once_a_second() {
    let hosts = host_with_cable();
    hosts.scratch.compile_preload("stale_counters");
    let options = "--traffic udp-stream --rate 5k --hooks none,xdpgeneric,cls_bpf,xdpdrv --rounds 5 --duration 4s";
    let figures = hosts
        .on(
            0,
            &format!("env LD_PRELOAD=\"$PWD/stale_counters.so\" {RUN} {options} --format csv -o result.json"),
        )
        .figures();
    assert!(figures.stderr.contains("the counters are stale"));
    // By those counters, a round would have no packets or a whole second's.
    let saved: Value = serde_json::from_str(&hosts.scratch.sh("cat result.json").ok()).unwrap();
    let arms = saved["cases"][0]["arms"].as_array().unwrap();
    assert_eq!(arms.len(), 4);
    for round in arms
        .iter()
        .flat_map(|arm| arm["rounds"].as_array().unwrap())
    {
        let packets = round["delivery"]["packets"].as_u64().unwrap();
        assert!((1..4000).contains(&packets), "{}", round["delivery"]);
    }
}

#[tag(root, alone)]
#[test]
fn applications_see_latency_through_either_kind_of_socket() {
    let figures = Scratch::new().measure(
        "run --hooks xdpgeneric,cls_bpf --traffic xsk,xsk-rr --receiver xsk --rate 5k --batch 8",
    );
    for arm in ["xdpgeneric", "cls_bpf"] {
        // Half of a batch waits for at least three more frames to fall due, 200 us apart.
        assert!(figures.case("traffic=xsk").get(arm, "oneway p50") > 500_000.0);
        assert!(figures.case("traffic=xsk-rr").get(arm, "sender rtt p50") > 500_000.0);
    }
}
