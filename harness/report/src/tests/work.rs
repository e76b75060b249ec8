//! What is said of traffic that ran little of a user's program.

use super::made_up::{assert_says, findings, mail, program, usual};
use crate::replay_commands;
use hookbench_record::model::{Link, Traffic};
use hookbench_record::{Calls, Coverage, Outcome, Record, TableState};

fn reaching(reached: usize) -> Record {
    let mut record = usual(|_| {});
    let case = &mut record.cases[0];
    case.arms.remove(1);
    case.params.program = Some(program("dns.o:answer"));
    case.params.link = Some(Link::Veth);
    case.coverage = Some(Coverage {
        reached,
        blocks: 100,
        skipped_edits: false,
    });
    record.command = "hookbench run --program dns.o".into();
    record.question = record.implied_question();
    record
}

fn commands(record: &Record, line: &str) -> Vec<String> {
    let commands = replay_commands(&findings(record), line);
    commands.iter().map(ToString::to_string).collect()
}

#[test]
fn the_share_is_always_given_and_the_commands_if_it_is_little() {
    let phrases = [
        "reached 13.0% of the program's basic blocks",
        "$ hookbench check dns.o",
    ];
    assert_says(&mail(&reaching(13)), &phrases);
    let most = mail(&reaching(80));
    assert!(most.contains("reached 80.0% of") && !most.contains("$ hookbench check"));
}

#[test]
fn check_gets_the_set_up_and_run_keeps_all_that_a_capture_allows() {
    let line = "hookbench run --program=-a.o --map 'm[1]=2' --size=64 --maps-from eth0 -or.json \
        --profile --cache hot,cold --map-size=m=4 --traffic udp-stream --flows 9";
    assert_eq!(
        commands(&reaching(13), line),
        [
            "hookbench check ./-a.o --map $'m[1]=2' --maps-from eth0 --map-size=m=4 -o answer-check.pcap",
            "hookbench run --program ./-a.o --map $'m[1]=2' --maps-from eth0 --profile --map-size=m=4 \
             --traffic pcap:answer-check.pcap --mtu 1800"
        ]
    );
}

#[test]
fn a_run_in_a_guest_is_checked_there() {
    let line = "hookbench vm --kernel k --boots 2 -o r.json -- run --program dns.o";
    assert_eq!(
        commands(&reaching(13), line),
        [
            "hookbench vm --kernel k -- check dns.o -o answer-check.pcap",
            "hookbench vm --kernel k --boots 2 -- run --program dns.o --traffic pcap:answer-check.pcap --mtu 1800"
        ]
    );
}

#[test]
fn only_a_filter_with_rules_is_advised_on_lookups_that_miss() {
    let said = |adjust: fn(&mut Calls)| {
        let mut record = reaching(13);
        adjust(record.cases[0].calls.insert(Calls {
            can_look_up: true,
            tables: Some(TableState::Filled),
            runs: 100,
            lookups: 100,
            ..Calls::default()
        }));
        mail(&record)
    };
    assert_says(
        &said(|_| {}),
        &["Use cls_bpf", "that the filter lets through"],
    );
    let others: [fn(&mut Calls); 5] = [
        |calls| calls.tables = Some(TableState::Empty),
        |calls| calls.lookups = 0,
        |calls| calls.can_edit = true,
        |calls| calls.can_bounce = true,
        |calls| calls.can_redirect = true,
    ];
    for text in others.map(said) {
        assert!(
            text.contains("No advice") && !text.contains("the filter"),
            "{text}"
        );
    }
}

#[test]
fn windows_that_met_other_parts_of_a_capture_rule_no_hook_out() {
    let is_ruled_out = |dropped_in_audit: u64| {
        let mut record = usual(|counts| {
            counts.drop = counts.pass / 50;
            counts.pass -= counts.drop;
        });
        let case = &mut record.cases[0];
        case.params.traffic = Some(Traffic::Pcap("a.pcap".into()));
        for (arm, dropped) in case.arms.iter_mut().zip([10, 10, dropped_in_audit]) {
            arm.outcomes = vec![Outcome {
                offered: 1000,
                passed: 1000 - dropped,
                delivered: 1000 - dropped,
                dropped,
                ..Outcome::default()
            }];
        }
        mail(&record).contains("ruled out")
    };
    assert_eq!([10, 20].map(is_ruled_out), [false, true]);
}
