//! Programs that leave our instruments little room, or that are easily misread. Those whose fate depends on the
//! verifier are in `deployed::any_kernel`.

use test_tag::tag;

use crate::support::Scratch;

#[tag(root)]
#[test]
fn check_cannot_tell_if_only_the_port_leaves_no_room_for_the_trace() {
    let scratch = Scratch::with_object("budgets");
    let check = |port| {
        scratch.hookbench(&format!(
            "check budgets.o:pass --tc-program budgets.o:{port}"
        ))
    };
    check("two_slots_free").expect(0, &["result: agree"]);
    let phrases = [
        "result: couldn't tell: the program can't be traced",
        "it leaves hookbench no register and no stack for tracing, at budgets.c:",
    ];
    check("one_slot_free").expect(4, &phrases);
}

#[tag(root)]
#[test]
fn the_trace_needs_no_stack_where_registers_are_free() {
    Scratch::with_object("unlike")
        .hookbench("check unlike.o:full_stack")
        .expect(0, &["result: agree", "reached (100%)"]);
}

#[tag(root)]
#[test]
fn a_sign_extending_read_of_the_context_agrees() {
    Scratch::with_object("budgets")
        .hookbench("check budgets.o:across")
        .expect(0, &["result: agree"]);
}

#[tag(root, serial)]
#[test]
fn a_verdict_that_ld_abs_returns_is_counted() {
    let figures = Scratch::with_object("budgets")
        .measure("run --program budgets.o:past_the_end --hooks cls_bpf --traffic udp-stream");
    assert_eq!(figures.share("cls_bpf", "verdicts pass"), 1.0);
}
