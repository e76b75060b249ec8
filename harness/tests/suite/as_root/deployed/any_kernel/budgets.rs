//! A program that nearly fills the stack can be checked and measured, or else our code is named as the cause.

use test_tag::tag;

use super::super::PREPARED;
use super::super::host::is_newer_than_6_1;
use crate::support::Scratch;

fn with_objects() -> Scratch {
    let scratch = Scratch::new();
    scratch
        .sh(&format!("cp '{}'/*.o .", PREPARED.display()))
        .ok();
    scratch
}

#[tag(root, serial)]
#[test]
fn a_port_that_lacks_a_branch_of_a_program_with_a_full_stack_disagrees() {
    let scratch = with_objects();
    scratch.hookbench("export stack504.o -o port.o").ok();
    scratch
        .hookbench("check push504.o --tc-program port.o")
        .expect(3, &["result: DISAGREE", "reached (100%)"]);
}

#[tag(root, serial)]
#[test]
fn a_full_stack_is_checked_beside_a_tail_call_and_in_a_callee() {
    let scratch = with_objects();
    for program in ["tail448.o:first", "budgets.o:deep_callee"] {
        scratch
            .hookbench(&format!("check {program}"))
            .expect(0, &["result: agree"]);
    }
}

#[tag(root, serial)]
#[test]
fn a_full_stack_is_timed_and_audited() {
    let scratch = with_objects();
    let run = |program| {
        let traffic = "--traffic udp-stream --generator builtin --rounds 2 --format csv";
        scratch.hookbench(&format!(
            "run --program {program} --hooks xdpgeneric,cls_bpf {traffic}"
        ))
    };
    let mut programs = vec!["stack504.o"];
    if is_newer_than_6_1() {
        programs.push("tail504.o:first");
    } else {
        // There even an empty frame of ours counts as 32 bytes.
        let phrases = [
            "hookbench's own code is the cause",
            "combined stack size of 2 calls is 544",
        ];
        run("tail504.o:first").expect(1, &phrases);
    }
    for figures in programs.into_iter().map(|program| run(program).figures()) {
        for arm in ["xdpgeneric", "cls_bpf"] {
            assert_eq!(figures.share(arm, "verdicts pass"), 1.0);
            assert!(figures.get(arm, "outcome delivered") > 0.0);
        }
    }
}
