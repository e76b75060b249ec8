//! What counts as the work of a filter, a responder and a translator, and how to reach it.

use test_tag::tag;

use crate::printed;
use crate::support::{Outcome, Scratch, provided};

const RUN: &str = "run --hooks xdpgeneric --traffic xsk --rounds 2 --format mail";
const MISSED: &str = "the traffic missed the program's work";
const LETS_THROUGH: &str = "The advice is for traffic that the filter lets through";

#[tag(root)]
#[test]
fn xdp_filter_gets_advice_once_it_has_a_rule() {
    let scratch = Scratch::new();
    let objects = provided("xdp-tools/usr/lib").display().to_string();
    scratch
        .sh(&format!("cp {objects}/*/bpf/xdpfilt_alw_*.o ."))
        .ok();
    let drops = "The advice is for traffic that the filter drops";
    for (object, rule, phrase) in [
        ("all", "--map 'filter_ipv4[198.19.0.9]=3'", LETS_THROUGH),
        ("all", "--map 'filter_ports[be16:53,...]=10'", LETS_THROUGH),
        ("all", "--map 'filter_ports[be16:40002,...]=10'", drops),
        ("all", "--map 'filter_ports[53]=0'", "every lookup failed"),
        ("udp", "", "its tables hold nothing but zeros"),
    ] {
        let run = scratch.hookbench(&format!("{RUN} --program xdpfilt_alw_{object}.o {rule}"));
        let run = run.exits(0, &[phrase, "of the program's basic blocks"]);
        assert_eq!(
            run.says("warning: the figures"),
            !phrase.starts_with("The advice"),
            "{rule}"
        );
        assert!(!run.says("no lookup in"), "{rule}");
    }
}

#[tag(root)]
#[test]
fn a_program_that_edits_or_bounces_gets_no_advice_from_traffic_that_passes_it_by() {
    let scratch = Scratch::with_object("roles");
    let table = "--map 'services[{address=198.18.0.2,port=53}]={packets=1}'";
    for (program, set_up, phrase) in [
        ("reflector", "", "it can return XDP_TX, and never did"),
        ("marker", "", "it can edit packets, and never did"),
        ("translator", table, "every lookup failed"),
    ] {
        let run = scratch.hookbench(&format!("{RUN} --program roles.o:{program} {set_up}"));
        run.expect(0, &[MISSED, phrase, "$ hookbench check"]);
    }
    let run = scratch.hookbench(&format!(
        "{RUN} --program roles.o:marker --set port=be16:40002"
    ));
    assert!(
        !run.exits(0, &["xdpgeneric takes"])
            .says("$ hookbench check")
    );
}

/// Runs the first two of the commands.
fn paste(scratch: &Scratch, printed: &str) -> Outcome {
    let commands = printed::commands(printed);
    assert!(commands[0].starts_with("hookbench check"), "{printed}");
    scratch.write("pasted", commands[..2].join("\n"));
    scratch.sh("bash -e pasted")
}

#[tag(root)]
#[test]
fn the_commands_for_a_responder_work_when_pasted() {
    let scratch = Scratch::with_object("roles");
    scratch.sh("mv roles.o \"it's mine.o\"").ok();
    let run = scratch.hookbench(&format!(
        "{RUN} --size 100 --program=\"it's mine.o:responder\" --set port=be16:5353 -o first.json"
    ));
    let run = run.exits(0, &[MISSED, "The timed traffic reached"]);
    assert!(!run.says("With yours"));
    let replay = paste(&scratch, &run.stdout).exits(0, &["agree", "xdpgeneric takes"]);
    assert!(!replay.says(MISSED) && !replay.says("$ hookbench check"));
}

#[tag(root)]
#[test]
fn commands_that_the_report_masks_are_also_given_as_typed() {
    let scratch = Scratch::with_object("roles");
    let table = "--map 'services[{address=192.0.2.7,port=53}]={packets=1}'";
    let run = scratch.hookbench(&format!("{RUN} --program roles.o:translator {table}"));
    let run = run.exits(0, &["with your own in place of ADDRESS"]);
    assert!(!run.stdout.contains("192.0.2.7"));
    let replay = paste(&scratch, &run.stderr).exits(0, &["xdpgeneric takes"]);
    assert!(!replay.says(MISSED));
}
