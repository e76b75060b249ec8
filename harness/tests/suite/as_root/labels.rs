//! A case's labels are true of its traffic, and odd inputs are read as they are meant.

use std::fs::{self, File};

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::signal::Signal;
use test_tag::tag;

use crate::support::{BINARY, Scratch, eventually, fixture, repository, signal};

#[tag(root)]
#[test]
fn a_dozen_runs_of_the_pairwise_matrix_have_no_untrue_label() {
    let matrix = repository().join("bench/labels.py");
    Scratch::new()
        .sh(&format!(
            "HOOKBENCH='{BINARY}' '{}' --runs 12",
            matrix.display()
        ))
        .expect(0, &["12 runs", "0 have an untrue label"]);
}

#[tag(root)]
#[test]
fn netperf_sends_cold_frames_of_the_size_that_is_asked_for() {
    let figures = Scratch::new().measure(
        "run --hooks cls_bpf --generator netperf --cache hot,cold --size 256,1514 --ip 4,6",
    );
    for settings in ["ip=4 cache=cold", "ip=6 cache=cold", "ip=4 cache=hot"] {
        for size in [256, 1514] {
            let case = figures.case(&format!("{settings} size={size}"));
            assert_eq!(
                case.get("cls_bpf", "length p50"),
                f64::from(size),
                "{settings}"
            );
        }
    }
}

#[tag(root)]
#[test]
fn a_netperf_that_complains_and_goes_on_is_an_error() {
    let scratch = Scratch::new();
    let real = scratch.sh("command -v netperf").ok();
    let complaining = format!(
        "#!/bin/sh\necho \"netperf: invalid option -- 'G'\" >&2\nexec '{}' \"$@\"\n",
        real.trim()
    );
    scratch.write("bin/netperf", complaining);
    scratch
        .sh("chmod +x bin/netperf; PATH=$PWD/bin:$PATH hookbench run --hooks cls_bpf")
        .expect(1, &["netperf complained", "invalid option -- 'G'"]);
}

#[tag(root)]
#[test]
fn batches_on_a_tap_and_of_a_capture_are_told_apart() {
    let scratch = Scratch::new();
    fs::copy(fixture("hostcap.pcap.gz"), scratch.path("host.pcap")).unwrap();
    let figures = scratch.measure("run --hooks cls_bpf --link tap --tap-path slow --batch 1,8 --traffic udp-stream,pcap:host.pcap");
    for traffic in ["udp-stream", "pcap:host.pcap"] {
        for batch in [1, 8] {
            let case = figures.case(&format!("traffic={traffic} batch={batch}"));
            assert!(case.get("cls_bpf", "skbs seen") > 0.0);
        }
    }
    let warning = "98% of the bytes of host.pcap are skipped, as their frames exceed the MTU of 1500. Give --mtu 4384";
    assert!(figures.stderr.contains(warning), "{}", figures.stderr);
}

#[tag(root)]
#[test]
fn a_comment_in_latin_1_does_not_damage_a_capture() {
    let capture = fixture("comment-latin1.pcapng");
    Scratch::new()
        .hookbench(&format!("check parse --pcap '{}'", capture.display()))
        .expect(0, &["2 of 2 packets used"]);
}

#[tag(root)]
#[test]
fn a_fifo_whose_other_end_does_nothing_does_not_outlast_a_signal() {
    let scratch = Scratch::new();
    scratch.sh("mkfifo fifo").ok();
    let fifo = scratch.path("fifo");
    for (arguments, ending) in [
        ("--program fifo", Signal::SIGINT),
        ("--hooks cls_bpf --rounds 2 --output fifo", Signal::SIGTERM),
    ] {
        let other_end = File::options().read(true).write(true).open(&fifo).unwrap();
        // A result is more than it then holds.
        fcntl(&other_end, FcntlArg::F_SETPIPE_SZ(4096)).unwrap();
        let run = scratch.start(&format!("exec hookbench run {arguments}"));
        eventually("the FIFO to be opened", || {
            let mut files = fs::read_dir(format!("/proc/{}/fd", run.id()))
                .ok()?
                .flatten();
            files.find(|file| fs::read_link(file.path()).is_ok_and(|target| target == fifo))
        });
        signal(run.id(), ending);
        run.finish().expect(1, &["fifo", "interrupted"]);
    }
    scratch
        .sh("timeout --preserve-status 0.3 hookbench run --program fifo")
        .expect(1, &["interrupted"]);
}

#[tag(root)]
#[test]
fn sigkill_leaves_the_finished_blocks() {
    let scratch = Scratch::new();
    let run = scratch.start("exec hookbench run --hooks cls_bpf --duration 20s -o part.json");
    eventually("a block", || {
        scratch.path("part.json").exists().then_some(())
    });
    signal(run.id(), Signal::SIGKILL);
    assert_eq!(run.finish().code, None);
    scratch
        .hookbench("report part.json")
        .expect(0, &["ended early", "cls_bpf"]);
}
