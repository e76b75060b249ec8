use nix::sys::signal::Signal;

use test_tag::tag;

use crate::support::{Running, Scratch, descendants, eventually, is_gone, signal};

/// Waits until netperf has sent a fair amount. Returns its id.
fn sending(run: &Running, packets: u64) -> u32 {
    eventually("netperf's traffic", || {
        descendants(run.id(), "netperf").into_iter().find(|pid| {
            let devices =
                std::fs::read_to_string(format!("/proc/{pid}/net/dev")).unwrap_or_default();
            let sent = devices.lines().find_map(|line| {
                line.trim()
                    .strip_prefix("hb-tx:")?
                    .split_whitespace()
                    .nth(9)?
                    .parse::<u64>()
                    .ok()
            });
            sent > Some(packets)
        })
    })
}

#[tag(root, serial)]
#[test]
fn impossible_requests_are_refused_by_name() {
    let scratch = Scratch::new();
    let refusals = [
        ("run --size 9000", 2, "--size 9000 is impossible"),
        ("run --traffic xsk --size 10", 2, "must be 50 to 1514"),
        ("run --mtu 70000", 2, "--mtu 70000 is impossible"),
        ("run --traffic sctp", 2, "expected tcp-stream"),
        ("run --rate 1k", 2, "not tcp-stream"),
        ("run --cpus 999", 2, "--cpus"),
        ("run --program nonesuch", 2, "neither a file nor a built-in"),
        ("tx --batch 0", 2, "--batch 0 is impossible"),
        (
            "run -o missing/result.json",
            1,
            "can't write missing/result.json",
        ),
        ("run -o .", 1, "it is a folder"),
        (
            "run --hooks xdpgeneric-nolinear --link tap",
            1,
            "no veth peer that can prepare",
        ),
        ("tx --modes xsk-zerocopy", 1, "no zero-copy"),
        ("run --program drop", 1, "drop stalls the tcp-stream flow"),
        (
            "run --program tx --hooks xdpdrv",
            1,
            "tx stalls the tcp-stream flow",
        ),
    ];
    for (arguments, code, cause) in refusals {
        assert_eq!(
            scratch.hookbench(arguments).exits(code, &[cause]).stdout,
            ""
        );
    }
    assert_eq!(scratch.sh("ls -A").ok(), "");
}

#[tag(root, serial)]
#[test]
fn a_machine_that_lacks_something_is_told_what() {
    let scratch = Scratch::new();
    scratch
        .sh("setpriv --bounding-set -all hookbench run")
        .expect(1, &["missing privileges (CAP_BPF"]);
    scratch
        .sh("setpriv --bounding-set -all hookbench doctor")
        .expect(1, &["no privileges"]);
    scratch
        .sh("unshare -m sh -c 'mount -t tmpfs none /sys/kernel/btf && hookbench run'")
        .expect(1, &["CONFIG_DEBUG_INFO_BTF"]);
    let without_netperf =
        "h=$(command -v hookbench); PATH=/nowhere $h run --rounds 2 --hooks cls_bpf";
    scratch
        .sh(&format!("{without_netperf} --generator netperf"))
        .expect(1, &["netperf is not on PATH"]);
    scratch
        .sh(without_netperf)
        .expect(0, &["generator=builtin"]);
}

#[tag(root, serial)]
#[test]
fn too_few_descriptors_get_advice_wherever_they_run_out() {
    let scratch = Scratch::new();
    for limit in (8..55).step_by(5) {
        let advice = format!("limit on open files, which is {limit} here");
        let run = scratch.sh(&format!(
            "prlimit --nofile={limit} hookbench run --rounds 2"
        ));
        assert!(!run.says("lacks"), "{run:?}");
        run.expect(1, &[&advice]);
    }
    let doctor = scratch.sh("prlimit --nofile=20 hookbench doctor");
    assert!(!doctor.says("It needs"), "{doctor:?}");
    doctor.expect(1, &["which is 20 here"]);
}

#[tag(root, serial)]
#[test]
fn the_doctor_names_a_kernel_that_is_too_old() {
    let scratch = Scratch::new();
    scratch.write("release", "5.10.0-32-amd64\n");
    scratch
        .sh("unshare -m sh -c 'mount --bind release /proc/sys/kernel/osrelease && hookbench doctor'")
        .expect(0, &["warn Linux 5.10 may be too old"]);
}

#[tag(root, serial)]
#[test]
fn a_netperf_that_fails_or_babbles_is_named() {
    let scratch = Scratch::new();
    for (script, cause) in [
        ("echo no luck; exit 7", "no luck"),
        ("echo THROUGHPUT=nan", "no sensible throughput"),
    ] {
        scratch.write("bin/netperf", format!("#!/bin/sh\n{script}\n"));
        scratch
            .sh("chmod +x bin/netperf; PATH=$PWD/bin:$PATH hookbench run")
            .expect(1, &["netperf", cause]);
    }
    let run = scratch.start("exec hookbench run --duration 60s");
    signal(sending(&run, 1000), Signal::SIGKILL);
    run.finish().expect(1, &["netperf ended (signal: 9"]);
}

#[tag(root, serial)]
#[test]
fn ctrl_c_saves_the_finished_rounds() {
    let scratch = Scratch::new();
    let run = scratch.start("exec hookbench run --hooks cls_bpf --rounds 10000 -o part.json");
    sending(&run, 300_000);
    signal(run.id(), Signal::SIGINT);
    run.finish()
        .expect(1, &["saved the finished rounds", "interrupted"]);
    scratch
        .hookbench("report part.json")
        .expect(0, &["ended early", "cls_bpf"]);
}

#[tag(root, serial)]
#[test]
fn sigkill_leaves_nothing_behind() {
    let scratch = Scratch::new();
    let state = || {
        scratch.sh("ip -br link; ip netns; tc qdisc; bpftool prog | grep -cE ' name (pass|marker|prelinearize) '; ls -A").ok()
    };
    // The kernel frees the programs of earlier tests in its own time.
    let before = eventually("no programs of ours", || {
        Some(state()).filter(|state| state.ends_with("\n0\n"))
    });
    let run = scratch.start("exec hookbench run --duration 60s");
    let children = [sending(&run, 1000), descendants(run.id(), "netserver")[0]];
    assert!(
        std::fs::read_to_string(format!("/proc/{}/status", children[1]))
            .unwrap()
            .contains("Uid:\t65534")
    );
    signal(run.id(), Signal::SIGKILL);
    eventually("everything to go", || {
        (children.into_iter().all(is_gone) && state() == before).then_some(())
    });
}

#[tag(root, serial)]
#[test]
fn two_runs_at_once_see_only_their_own_packets() {
    let scratch = Scratch::new();
    let start = |size| {
        scratch.start(&format!(
            "hookbench run --hooks cls_bpf --traffic xsk --size {size} --duration 2s --windows all --format csv"
        ))
    };
    for (size, run) in [100, 200].map(|size| (size, start(size))) {
        let figures = run.finish().figures();
        assert_eq!(
            [
                figures.get("cls_bpf", "length p50"),
                figures.get("cls_bpf", "length max")
            ],
            [f64::from(size); 2]
        );
        assert_eq!(
            figures.get("cls_bpf", "entry n"),
            figures.get("cls_bpf", "verdicts pass")
        );
    }
}
