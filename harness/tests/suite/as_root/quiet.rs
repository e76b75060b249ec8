//! The SMT probe on a real core. Whether that is quiet is up to its neighbours, so no test expects it.

use std::fs;

use serde_json::Value;
use test_tag::tag;

use crate::support::Scratch;

fn first_case(scratch: &Scratch) -> Value {
    let saved: Value =
        serde_json::from_slice(&fs::read(scratch.path("result.json")).unwrap()).unwrap();
    saved["cases"][0].clone()
}

#[tag(root, alone)]
#[test]
fn the_smt_probe_is_read_around_every_window_of_run_and_tx() {
    for command in ["run --hooks cls_bpf", "tx --modes udp"] {
        let scratch = Scratch::new();
        let figures = scratch.measure(command);
        let case = first_case(&scratch);
        let rounds = case["arms"][0]["rounds"].as_array().unwrap();
        let bins = |round: &Value| round["by_ipc"].as_array().unwrap().clone();
        assert!(rounds.iter().all(|round| !bins(round).is_empty()));

        // The figures must follow from the saved readings.
        let bins = Vec::from_iter(
            rounds
                .iter()
                .flat_map(bins)
                .filter(|bin| bin["pass"] != "latency"),
        );
        let of_bins = |name: &'static str| bins.iter().map(move |bin| bin[name].as_f64().unwrap());
        let [lowest, highest] =
            [f64::min, f64::max].map(|pick| of_bins("frequency").reduce(pick).unwrap());
        assert!((lowest..=highest).contains(&figures.get("", "machine frequency")));
        let peak = case["smt_probe"]["read"]["peak_ipc"].as_f64().unwrap();
        let share_above = |ipc: f64| {
            let all = of_bins("ipc").zip(of_bins("windows"));
            let above = all.filter(|&(own, _)| own >= ipc).map(|(_, count)| count);
            100.0 * above.sum::<f64>() / of_bins("windows").sum::<f64>()
        };
        let quiet = figures.get("", "machine quiet");
        assert!(quiet <= share_above(0.9 * peak) + 0.001, "{quiet} {case}");
        scratch
            .hookbench("report result.json --windows all")
            .expect(0, &["all windows,", "% quiet,", "GHz"]);
    }
}

#[tag(root, alone)]
#[test]
fn the_bins_of_a_round_hold_all_its_timed_packets() {
    let scratch = Scratch::new();
    let figures = scratch.measure("run --hooks cls_bpf --windows all");
    let timed = figures.get("cls_bpf", "entry n");
    assert!(timed > 0.0);
    assert_eq!(timed, figures.get("cls_bpf", "skbs seen"));
}

#[tag(root, alone)]
#[test]
fn without_real_time_priority_all_windows_count_and_the_report_says_why() {
    let scratch = Scratch::new();
    let run = "hookbench run --hooks cls_bpf --rounds 3 -o result.json";
    scratch
        .sh(&format!("setpriv --bounding-set -sys_nice {run}"))
        .expect(0, &["all windows", "CAP_SYS_NICE"]);
    assert_eq!(first_case(&scratch)["smt_probe"]["unread"], "no-priority");
}

#[tag(root, alone)]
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

#[tag(root, alone)]
#[test]
fn the_receiver_of_an_af_xdp_stream_reads_every_datagram() {
    let scratch = Scratch::new();
    scratch
        .sh("hookbench run --traffic xsk --rounds 2 -o result.json")
        .ok();
    for arm in first_case(&scratch)["arms"].as_array().unwrap() {
        let outcome = &arm["outcomes"][0];
        assert!(outcome["delivered"].as_u64().unwrap() > 0, "{outcome}");
        assert!(
            outcome["drop_reasons"]["SOCKET_RCVBUFF"].is_null(),
            "{outcome}"
        );
    }
}

#[tag(root, alone)]
#[test]
fn an_unpaced_veth_receives_on_the_senders_cpu() {
    let scratch = Scratch::new();
    let tx = "tx --modes udp --rounds 2 --cpus 1,0 -o result.json";
    for (pace, pinning) in [
        ("", "sender and receiver on CPU 1"),
        ("--rate 10000", "sender on CPU 1, receiver on CPU 0"),
    ] {
        scratch.hookbench(&format!("{tx} {pace}")).ok();
        assert_eq!(first_case(&scratch)["facts"]["pinning"], pinning);
    }
}

#[tag(root, alone)]
#[test]
fn another_process_on_the_working_cpu_is_seen_and_our_own_children_are_not() {
    let scratch = Scratch::new();
    let run = "hookbench run --hooks cls_bpf --cpus 0,0 --rounds 20 -o result.json";
    let taken_by_others = |script: &str| {
        scratch.sh(script).ok();
        let rounds = first_case(&scratch)["arms"][0]["rounds"].clone();
        let bins = rounds.as_array().unwrap().iter();
        let bins = bins.flat_map(|round| round["by_ipc"].as_array().unwrap());
        bins.map(|bin| bin["is_stolen"] == true)
            .collect::<Vec<bool>>()
    };
    assert!(taken_by_others(run).contains(&false));

    let spin = "timeout 120 taskset -c 0 sh -c 'while :; do :; done'";
    let beside_it = format!("{spin} & {run}; status=$?; kill $!; exit $status");
    assert!(taken_by_others(&beside_it).contains(&true));
    let report = scratch.hookbench("report result.json");
    let report = report.exits(0, &["other processes took", "of CPU 0, before"]);
    let words = Vec::from_iter(report.stdout.split_whitespace()).join(" ");
    assert_eq!(words.matches("of CPU 0, before").count(), 1);
    let figures = scratch
        .hookbench("report result.json --format csv")
        .figures();
    assert!(figures.get("", "machine stolen") > 10.0);
}
