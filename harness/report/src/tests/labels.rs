//! A case bears only the labels that its traffic bore out, and advice names its offloads.

use super::made_up::{
    arm, assert_says, findings, mail, program, record, set_lengths, set_size, usual,
};
use hookbench_record::model::{ArmName, Cache, Fact, Hook, Ip, Link, Offloads, Traffic};
use hookbench_record::{Case, Checked, Events, HeaderCounts, Outcome, Record};

/// TCP of which every label is true.
fn truthful() -> Record {
    let mut record = record(vec![
        arm("xdpgeneric", 200, |counts| counts.nonlinear = 100),
        arm("cls_bpf", 60, |counts| counts.nonlinear = 100),
    ]);
    let case = &mut record.cases[0];
    set_size(case, 1000);
    case.params.traffic = Some(Traffic::TcpStream);
    case.params.link = Some(Link::Veth);
    case.params.mtu = Some(1500);
    case.params.ip = Some(Ip::V6);
    case.params.vlan = Some(7);
    case.params.flows = Some(50);
    case.params.cache = Some(Cache::Cold);
    case.params.offloads = Some(Offloads::Wire);
    case.device_mtu = Some(1500);
    let census = HeaderCounts {
        skbs: 1000,
        ipv4: 0,
        ipv6: 1000,
        tagged: 1000,
        vlan: 7,
        flows: 50,
    };
    for arm in &mut case.arms {
        arm.outcomes = vec![Outcome {
            offered: 1000,
            passed: 1000,
            delivered: 1000,
            headers: Some(census),
            ..Outcome::default()
        }];
    }
    record
}

fn census(case: &mut Case) -> &mut HeaderCounts {
    case.arms[1].outcomes[0].headers.as_mut().unwrap()
}

/// Gives the second arm skbs of ten frames each.
fn merge(case: &mut Case, frame: u64) {
    const HEADERS: u64 = 90;
    set_lengths(
        &mut case.arms[1],
        &[(HEADERS + 10 * (frame - HEADERS), 100)],
    );
    for round in &mut case.arms[1].rounds {
        round.receiver.as_mut().unwrap().counts.wire_packets = 1000;
    }
}

#[test]
fn each_label_is_lost_when_it_alone_is_untrue() {
    assert_eq!(
        findings(&truthful()).cases[0].params,
        truthful().cases[0].params
    );
    type Spoil = fn(&mut Case);
    let spoilers: [(&str, Spoil, &str); 11] = [
        (
            "size",
            |case| case.params.size = Some(256),
            "median was 1,000 bytes",
        ),
        (
            "size",
            |case| {
                case.params.offloads = Some(Offloads::Gro);
                merge(case, 1400);
            },
            "averaged 1,400 bytes",
        ),
        (
            "ip",
            |case| census(case).ipv6 = 10,
            "1.0% of an arm's skbs were IPv6",
        ),
        (
            "vlan",
            |case| census(case).tagged = 0,
            "0% of an arm's skbs had a VLAN tag",
        ),
        ("vlan", |case| census(case).vlan = 8, "tagged with VLAN 8"),
        (
            "flows",
            |case| census(case).flows = 2,
            "came from 2 sources",
        ),
        (
            "flows",
            |case| census(case).flows = 51,
            "came from 51 sources",
        ),
        ("mtu", |case| case.device_mtu = Some(1400), "an MTU of 1400"),
        (
            "cache",
            |case| case.arms[1].rounds = arm("cls_bpf", 60, |_| {}).rounds,
            "in pages that no one had copied",
        ),
        (
            "offloads",
            |case| merge(case, 1000),
            "skbs of up to 9,190 bytes arrived",
        ),
        (
            "offloads",
            |case| case.params.offloads = Some(Offloads::Gro),
            "no skb held more than one frame",
        ),
    ];
    for (name, spoil, why) in spoilers {
        let mut record = truthful();
        spoil(&mut record.cases[0]);
        if name == "cache" {
            set_size(&mut record.cases[0], 1000);
        }
        let asked = record.cases[0].params.as_text();
        let borne = findings(&record).cases.remove(0).shown_params;
        let lost = asked.not_in(&borne);
        assert_eq!(
            Vec::from_iter(lost.iter().map(|(name, _)| name)),
            [name],
            "{why}"
        );
        assert_eq!(borne.get(format!("{name}-asked")), asked.get(name));
        assert_says(&mail(&record), &["didn't take effect", why]);
    }
}

#[test]
fn merged_skbs_keep_the_size_of_their_frames_and_give_their_own() {
    let mut record = truthful();
    record.cases[0].params.offloads = Some(Offloads::Gro);
    merge(&mut record.cases[0], 1000);
    assert_says(&mail(&record), &["size=1000", "merged skbs of 9,190 B"]);
}

#[test]
fn arms_that_had_different_shares_of_bare_acks_are_not_compared() {
    let mut record = usual(|_| {});
    let case = &mut record.cases[0];
    case.params.traffic = Some(Traffic::TcpRr);
    set_size(case, 1400);
    set_lengths(&mut case.arms[0], &[(66, 51), (1400, 49)]);
    set_lengths(&mut case.arms[2], &[(66, 49), (1400, 51)]);
    assert_says(
        &mail(&record),
        &[
            "There is no linearization cost to give",
            "No advice: the arms didn't get the same packets",
            "median lengths were 66 to 1,400 bytes",
            "size-asked=1400",
        ],
    );
}

#[test]
fn advice_under_wire_alone_ends_with_the_command_that_adds_gro() {
    let mut record = truthful();
    assert_says(&mail(&record), &["Use cls_bpf", "That holds with GRO off."]);
    assert!(!mail(&record).contains("A NIC has GRO on"));

    record.cases[0].params.program = Some(program("my.o:filter"));
    for options in [
        "",
        "--offloads wire -o a.json",
        "--offloads=wire -oa.json",
        "--output='a b'",
    ] {
        record.command = format!("hookbench run {options} --program my.o");
        let command = "To measure that too: $ hookbench run --program my.o --offloads wire,gro ";
        assert_says(&mail(&record), &["$ hookbench export my.o:filter", command]);
    }

    let mut needing_it_off = record.clone();
    needing_it_off.cases[0].checked = Some(Checked::Alike {
        packets: 20,
        coverage: None,
        needs_gro_off: true,
        exceptions: Vec::new(),
        helper: None,
    });
    let text = mail(&needing_it_off);
    assert_says(&text, &["Use cls_bpf, with GRO off"]);
    assert!(!text.contains("A NIC has GRO on"), "{text}");

    let mut with_gro = record.cases[0].clone();
    with_gro.params.offloads = Some(Offloads::Gro);
    merge(&mut with_gro, 1000);
    record.cases.push(with_gro);
    let text = mail(&record);
    assert_says(&text, &["That holds with GRO on.", "$ hookbench export"]);
    assert!(!text.contains("A NIC has GRO on"));
}

#[test]
fn headers_that_native_xdp_has_changed_cost_no_label() {
    let mut record = truthful();
    let case = &mut record.cases[0];
    census(case).tagged = 0;
    case.arms[1].label = ArmName::of(Hook::Xdpdrv);
    assert_eq!(findings(&record).cases[0].params, record.cases[0].params);
}

#[test]
fn an_arm_that_lost_its_events_is_not_advised() {
    let mut record = truthful();
    for (arm, lost) in record.cases[0].arms.iter_mut().zip([0, 50]) {
        for round in &mut arm.rounds {
            round.events = Some(Events {
                read: 100 - lost,
                lost,
            });
        }
    }
    assert_says(
        &mail(&record),
        &[
            "No advice: the arms lost different shares",
            "cls_bpf lost 50.0% of the program's events",
        ],
    );
}

#[test]
fn windows_that_missed_a_part_of_a_capture_give_no_advice() {
    let mut record = truthful();
    let case = &mut record.cases[0];
    case.params.traffic = Some(Traffic::Pcap("late.pcap".into()));
    for outcome in case.arms.iter_mut().flat_map(|arm| &mut arm.outcomes) {
        (outcome.passed, outcome.delivered, outcome.dropped) = (800, 800, 200);
    }
    assert_says(
        &mail(&record),
        &[
            "No advice",
            "20.0% of its frames get a verdict that no timed one got",
        ],
    );
}

#[test]
fn a_saved_result_whose_udp_receiver_was_left_to_the_scheduler_says_so() {
    const WARNING: &str = "how often the UDP receiver was woken";
    let mut record = usual(|_| {});
    record.cases[0].params.traffic = Some(Traffic::UdpStream);
    record.cases[0].params.cache = Some(Cache::Hot);
    assert_says(&mail(&record), &[WARNING]);
    record.cases[0].facts.set(Fact::UdpReceiver, "SCHED_BATCH");
    assert!(!mail(&record).contains(WARNING));
}
