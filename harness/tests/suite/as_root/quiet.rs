//! The gauge on a real core. Whether that is quiet is up to its neighbours, so no test expects it.

use std::fs;

use serde_json::Value;

use crate::support::Scratch;

fn first_case(scratch: &Scratch) -> Value {
    let saved: Value =
        serde_json::from_slice(&fs::read(scratch.path("result.json")).unwrap()).unwrap();
    saved["cases"][0].clone()
}

#[test]
fn the_gauge_is_read_around_every_window_of_run_and_tx() {
    for command in ["run --hooks cls_bpf", "tx --modes udp"] {
        let scratch = Scratch::new();
        let figures = scratch.measure(command);
        assert!((0.0..=100.0).contains(&figures.get("", "machine quiet")));
        assert!((0.4e9..7e9).contains(&figures.get("", "machine frequency")));

        let case = first_case(&scratch);
        let plateau = case["gauge"]["read"]["plateau"].as_f64().unwrap();
        assert!((1.0..20.0).contains(&plateau), "{plateau}");
        for round in case["arms"][0]["rounds"].as_array().unwrap() {
            assert!(round["gauged"][0]["windows"].as_u64().unwrap() > 0);
        }
        scratch
            .hookbench("report result.json --windows all")
            .expect(0, &["all windows,", "% quiet,", "GHz"]);
    }
}

#[test]
fn the_pools_of_a_round_hold_all_its_timed_packets() {
    let scratch = Scratch::new();
    let figures = scratch.measure("run --hooks cls_bpf --windows all");
    let timed = figures.get("cls_bpf", "entry n");
    assert!(timed > 0.0);
    assert_eq!(timed, figures.get("cls_bpf", "skbs seen"));
}

#[test]
fn without_real_time_priority_all_windows_count_and_the_report_says_why() {
    let scratch = Scratch::new();
    let run = "hookbench run --hooks cls_bpf --rounds 3 -o result.json";
    scratch
        .sh(&format!("setpriv --bounding-set -sys_nice {run}"))
        .expect(0, &["all windows", "CAP_SYS_NICE"]);
    assert_eq!(first_case(&scratch)["gauge"]["unread"], "no-priority");
}

#[test]
fn a_udp_receiver_is_woken_for_each_datagram_or_once_in_a_time_slice() {
    const WARNING: &str = "how often the UDP receiver was woken";
    let scratch = Scratch::new();
    let run =
        "hookbench run --hooks xdpgeneric,cls_bpf --traffic udp-stream --rounds 3 -o result.json";
    for options in ["--generator builtin", "--generator netperf", "--profile"] {
        let outcome = scratch.sh(&format!("{run} {options} --format text"));
        assert!(
            !outcome
                .exits(0, &["UDP receiver: SCHED_FIFO"])
                .says(WARNING)
        );
    }
    let refused = scratch.sh(&format!(
        "setpriv --bounding-set -sys_nice {run} --format text"
    ));
    assert!(
        !refused
            .exits(0, &["UDP receiver: SCHED_BATCH"])
            .says(WARNING)
    );
}

#[test]
fn another_process_on_the_working_cpu_is_seen_and_our_own_children_are_not() {
    let scratch = Scratch::new();
    let run = "hookbench run --hooks cls_bpf --cpus 0,0 --rounds 20 -o result.json";
    let taken_by_others = |script: &str| {
        scratch.sh(script).ok();
        let rounds = first_case(&scratch)["arms"][0]["rounds"].clone();
        let pools = rounds.as_array().unwrap().iter();
        let pools = pools.flat_map(|round| round["gauged"].as_array().unwrap());
        pools
            .map(|pool| pool["width"] == 0.0)
            .collect::<Vec<bool>>()
    };
    assert!(taken_by_others(run).contains(&false));

    let spin = "timeout 120 taskset -c 0 sh -c 'while :; do :; done'";
    let beside_it = format!("{spin} & {run}; status=$?; kill $!; exit $status");
    assert!(taken_by_others(&beside_it).contains(&true));
    let report = scratch.hookbench("report result.json");
    let report = report.exits(0, &["other processes took", "of CPU 0 during the run"]);
    assert!(!report.says("CPU 0 was"));
}
