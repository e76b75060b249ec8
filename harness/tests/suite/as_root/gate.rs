//! `--fail-above` on real programs. The limits leave room for a busy machine.

use test_tag::tag;

use crate::support::{Outcome, Scratch, repository};

/// With `old.o` and `new.o`, from one source.
fn with_versions(name: &str, change: &str) -> Scratch {
    let scratch = Scratch::new();
    let source = repository().join(format!("harness/tests/bpf/{name}.c"));
    scratch.compile_file(&source, "-g", "old.o");
    scratch.compile_file(&source, &format!("-g {change}"), "new.o");
    scratch
}

fn gate(scratch: &Scratch, newer: &str, older: &str, options: &str) -> Outcome {
    scratch.hookbench(&format!(
        "run --program {newer} --baseline {older} -o result.json --fail-above {options}"
    ))
}

#[tag(root, serial)]
#[test]
fn a_program_that_waits_trips_the_gate_against_one_that_does_not() {
    let scratch = Scratch::with_object("wait");
    let options = "50% --hooks cls_bpf --duration 2s";
    gate(&scratch, "wait.o", "pass", options).expect(
        3,
        &[
            "slower than its baseline",
            "Before +/- After",
            "worse than --fail-above allows",
        ],
    );
    scratch
        .hookbench("report result.json --format mail")
        .expect(0, &["Before +/- After"]);
    gate(&scratch, "pass", "wait.o", options)
        .expect(0, &["faster than its baseline", "no figure is worse"]);
}

#[tag(root, serial)]
#[test]
fn one_more_lookup_is_measured_until_it_shows() {
    let scratch = with_versions("firewall", "-DLOOKUPS=5");
    let outcome = gate(&scratch, "new.o", "old.o", "2%");
    assert!(matches!(outcome.code, Some(3 | 4)), "{outcome:?}");
    scratch.sh("cat result.json").expect(0, &["\"looks\":"]);
}

#[tag(root, serial)]
#[test]
fn a_version_that_is_slow_a_sixth_of_the_time_never_passes() {
    let scratch = with_versions("spells", "-DWAIT=300");
    let outcome = gate(&scratch, "new.o", "old.o", "2% --duration 3s");
    assert!(matches!(outcome.code, Some(3 | 4)), "{outcome:?}");
}

#[tag(root, serial)]
#[test]
fn a_version_that_treats_packets_differently_fails_however_fast_it_is() {
    let scratch = Scratch::with_object("work");
    for (newer, traffic, phrase) in [
        ("drop", "udp-stream", "cls_bpf passed 0 of"),
        (
            "work.o:next_port",
            "udp-stream --generator builtin",
            "no socket",
        ),
        ("drop", "tcp-stream", "no longer works at cls_bpf"),
    ] {
        let options = format!("1000% --rounds 3 --hooks cls_bpf --traffic {traffic}");
        gate(&scratch, newer, "pass", &options).expect(3, &[phrase]);
    }
}
