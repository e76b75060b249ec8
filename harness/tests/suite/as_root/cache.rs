//! Where the payload is, and what a result records about how it was made.

use std::collections::HashMap;
use std::fs;

use serde_json::Value;
use test_tag::tag;

use crate::support::{Scratch, descendants, eventually};

fn saved(scratch: &Scratch) -> Value {
    serde_json::from_slice(&fs::read(scratch.path("result.json")).unwrap()).unwrap()
}

#[tag(root, serial)]
#[test]
fn every_cache_state_runs_and_only_xdpgeneric_copies_in_it() {
    for generator in ["netperf", "builtin"] {
        let scratch = Scratch::new();
        let figures = scratch.measure(&format!(
            "run --hooks xdpgeneric,xdpgeneric-nolinear,cls_bpf --cache hot,cold \
             --generator {generator}"
        ));
        for state in ["hot", "cold"] {
            let case = figures.case(&format!("cache={state} generator={generator}"));
            case.assert_copies();
            assert_eq!(case.get("cls_bpf", "length p50"), 1514.0);
        }
        let text = scratch.hookbench("report result.json").ok();
        for state in ["hot", "cold"] {
            assert!(text.contains(&format!("first instruction (cache {state};")));
        }
    }
}

#[tag(root, serial)]
#[test]
fn cold_payloads_come_in_pages_that_the_sender_never_copied() {
    let figures = Scratch::new().measure(
        "run --hooks cls_bpf --cache hot,cold --traffic udp-stream,tcp-rr --generator builtin \
         --size 1000",
    );
    for traffic in ["udp-stream", "tcp-rr"] {
        let cold = figures.case(&format!("traffic={traffic} cache=cold"));
        assert_eq!(cold.get("cls_bpf", "length p50"), 1000.0);
        assert!(cold.share("cls_bpf", "skbs nonlinear") > 0.9, "{traffic}");
    }
    let hot = figures.case("traffic=udp-stream cache=hot");
    assert!(hot.share("cls_bpf", "skbs nonlinear") < 0.01);
}

/// In a sweep each round starts new flows, and none of them gets far in the pool.
#[tag(root, serial)]
#[test]
fn short_cold_flows_do_not_send_the_same_pages_again() {
    const PAGE: u64 = 4096;
    /// Half of the smallest pool, less what the flows' counts may be off by.
    const FEWEST_BYTES_BETWEEN: u64 = 100 << 20;
    let scratch = Scratch::new();
    scratch.compile_preload("log_sendfile");
    for generator in ["netperf", "builtin"] {
        scratch
            .sh(&format!(
                "SENDFILE_LOG=$PWD/{generator}.log LD_PRELOAD=$PWD/log_sendfile.so hookbench run \
                 --hooks xdpgeneric --cache cold --size 256,1514 --offloads wire,gro --rounds 12 \
                 --generator {generator}"
            ))
            .ok();
        let log = fs::read_to_string(scratch.path(&format!("{generator}.log"))).unwrap();
        let mut sent_at = HashMap::new();
        let (mut sent, mut sent_too_soon) = (0, 0);
        for line in log.lines() {
            let (offset, length) = line.split_once(' ').unwrap();
            let [offset, length] = [offset, length].map(|text| text.parse::<u64>().unwrap());
            for page in offset.div_ceil(PAGE)..(offset + length).div_ceil(PAGE) {
                sent += PAGE;
                let before = sent_at.insert(page, sent);
                if before.is_some_and(|before| sent - before < FEWEST_BYTES_BETWEEN) {
                    sent_too_soon += PAGE;
                }
            }
        }
        // A netperf that is stopped has some pages queued, which the next one sends.
        assert!(
            sent_too_soon * 50 < sent,
            "{generator}: {sent_too_soon} of {sent} bytes"
        );
    }
}

#[tag(root, serial)]
#[test]
fn netperf_and_netserver_share_a_cpu_unless_the_cache_is_remote() {
    let cpus_of = |pid: u32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let list = status
            .lines()
            .find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?;
        list.trim().parse::<usize>().ok()
    };
    for (state, is_shared) in [("hot", true), ("cold", true), ("remote", false)] {
        let scratch = Scratch::new();
        let run = scratch.start(&format!(
            "exec hookbench run --duration 60s --cache {state}"
        ));
        let [sender, receiver] = ["netperf", "netserver"].map(|name| {
            eventually(name, || {
                descendants(run.id(), name).into_iter().find_map(cpus_of)
            })
        });
        assert_eq!(sender == receiver, is_shared, "{state}");
    }
}

#[tag(root, serial)]
#[test]
fn a_remote_run_has_the_distance_of_every_round() {
    let scratch = Scratch::new();
    scratch
        .hookbench("run --hooks cls_bpf --cache remote --rounds 4 -o result.json")
        .expect(0, &["cache=remote", "ns apart;"]);
    let result = saved(&scratch);
    let distances = result["cases"][0]["distances"].as_array().unwrap();
    assert_eq!(distances.len(), 4);
    assert!(distances.iter().all(|ends| ends[0].as_f64() > Some(0.0)));
}

#[tag(root, serial)]
#[test]
fn a_state_that_the_traffic_cannot_have_is_refused() {
    Scratch::new()
        .hookbench("run --traffic xsk --cache cold")
        .expect(2, &["AF_XDP copies each frame as it sends it"]);
}

#[tag(root, alone)]
#[test]
fn one_cpu_that_is_never_idle_spends_all_its_time_on_the_packets() {
    let figures = Scratch::new().measure("run --hooks none,xdpgeneric");
    for arm in ["none", "xdpgeneric"] {
        let busy = figures.get(arm, "cost cpu_per_packet") / figures.get(arm, "cost per_packet");
        assert!((0.5..1.1).contains(&busy), "{arm}: {busy}");
    }
}

#[tag(root, serial)]
#[test]
fn the_result_holds_what_moves_the_figures() {
    let scratch = Scratch::new();
    scratch.measure("run --hooks cls_bpf");
    let result = saved(&scratch);
    for name in [
        "init_on_alloc",
        "init_on_free",
        "preemption",
        "debug options",
        "caches",
        "command line",
    ] {
        assert!(result["environment"][name].is_string(), "{name}");
    }
    assert_eq!(result["cases"][0]["blocks"], serde_json::json!([1, 1, 1]));
}
