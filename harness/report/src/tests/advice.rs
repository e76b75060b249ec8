//! Which hook is advised, and which is not.

use super::made_up::{Machine, arm, assert_says, mail, program, prose, record, shown, usual};
use crate::Format;
use hookbench_record::model::Link;
use hookbench_record::{ArmResult, Outcome, Warning};

const HOOKS: [&str; 5] = [
    "xdpgeneric",
    "cls_bpf",
    "cls_bpf-pull",
    "tcx",
    "xdpgeneric-frags",
];

/// An arm, and whether it was made to behave unlike the original.
fn random_arm(rng: &mut fastrand::Rng, hook: &str) -> (ArmResult, bool) {
    let fault = if hook == HOOKS[0] {
        None
    } else {
        Some(rng.usize(..12))
    };
    let copies = rng.bool();
    let mut result = arm(hook, 100 * rng.u64(1..4), |counts| {
        counts.copied = if copies { 100 } else { 0 };
        if fault == Some(0) {
            (counts.pass, counts.drop) = (99, 1);
        }
    });
    let mut outcome = Outcome {
        offered: 1000,
        passed: 1000,
        delivered: 1000,
        ..Outcome::default()
    };
    match fault {
        Some(1) => outcome.delivered = rng.u64(..900),
        Some(2) => (outcome.passed, outcome.delivered, outcome.sent_on) = (500, 500, 500),
        _ => {}
    }
    result.outcomes = vec![outcome];
    // Mostly the rate follows from the cost, and sometimes the CPU is idle for half the time.
    let cost = 2000 + 200 * rng.u64(..3);
    let idle_factor = if rng.usize(..6) == 0 { 2 } else { 1 };
    let noise = [5, 60, 900][rng.usize(..3)];
    for delivery in result
        .rounds
        .iter_mut()
        .flat_map(|round| &mut round.delivery)
    {
        let busy = delivery.packets * (cost + rng.u64(..noise));
        delivery.bytes = delivery.packets * 1514;
        delivery.busy = Some(busy);
        delivery.elapsed = busy * idle_factor;
    }
    (result, matches!(fault, Some(0..=2)))
}

/// The ends of the interval of `arm` minus `other`, as the CSV has it.
fn interval(csv: &str, stat: &str, arm: &str, other: &str) -> Option<[f64; 2]> {
    csv.lines().find_map(|line| {
        let row: Vec<&str> = line.split(',').collect();
        let [low, high] = [row[7].parse::<f64>().ok()?, row[8].parse().ok()?];
        match (row[0], row[1]) {
            _ if row[5] != stat => None,
            pair if pair == (arm, other) => Some([low, high]),
            pair if pair == (other, arm) => Some([-high, -low]),
            _ => None,
        }
    })
}

fn between<'t>(text: &'t str, start: &str, end: &str) -> Option<&'t str> {
    Some(text.split_once(start)?.1.split_once(end)?.0)
}

#[test]
fn advice_names_one_sound_hook_and_another_only_if_that_is_shown_to_be_as_good() {
    let mut rng = fastrand::Rng::with_seed(12);
    let [mut with_advice, mut with_a_second, mut disputed] = [0; 3];
    for _ in 0..200 {
        let hooks = &HOOKS[..rng.usize(2..=HOOKS.len())];
        let (arms, faults): (Vec<_>, Vec<_>) =
            hooks.iter().map(|hook| random_arm(&mut rng, hook)).unzip();
        let sound = hooks.iter().zip(faults).filter(|(_, is_faulty)| !is_faulty);
        let sound: Vec<&str> = sound.map(|(hook, _)| *hook).collect();
        let record = record(arms);
        let (text, csv) = (mail(&record), shown(&record, Format::Csv));
        assert_eq!(
            text.contains("ruled out"),
            sound.len() < hooks.len(),
            "{text}"
        );
        disputed += usize::from(text.contains("the measures disagree"));
        let Some(first) = between(&text, "Use ", ":") else {
            continue;
        };
        with_advice += 1;
        let answer = text.split_once("; diff is from").unwrap().0;
        let as_good = between(answer, "; ", " as good").unwrap_or_default();
        let as_good = as_good
            .split([' ', ','])
            .filter(|word| HOOKS.contains(word));
        for hook in as_good.clone().chain([first]) {
            assert!(sound.contains(&hook), "{hook} in {text}");
            let is_slower = |other: &&str| {
                interval(&csv, "pps", hook, other).is_some_and(|[_, high]| high < 0.0)
            };
            assert!(!sound.iter().any(is_slower), "{hook} in {text}");
        }
        for hook in as_good {
            with_a_second += 1;
            let row = |a: &str, b: &str| {
                let start = format!("{a},{b},");
                csv.lines().find(|row| {
                    row.starts_with(&start) && row.contains(",cost_ratio,cpu_per_packet,")
                })
            };
            let cells = Vec::from_iter(row(hook, first).or(row(first, hook)).unwrap().split(','));
            let [low, high] = [7, 8].map(|at| cells[at].parse::<f64>().unwrap());
            assert!(
                (0.945..=1.0001).contains(&low) && (0.9999..=1.055).contains(&high),
                "{text}"
            );
        }
        if let Some(rival) = between(&text, " less than ", " ") {
            let rival = rival.trim_end_matches([',', ';', '.']);
            let [low, high] = interval(&csv, "cpu_per_packet", rival, first).unwrap();
            let saving = between(&text, "per packet, ", " ")
                .unwrap()
                .replace(',', "");
            assert!(
                low > 0.0 && (saving.parse::<f64>().unwrap() - low.midpoint(high)).abs() <= 0.51,
                "{text}"
            );
        }
    }
    assert!(
        with_advice > 30 && with_a_second > 3 && disputed > 10,
        "{with_advice}, {with_a_second} and {disputed}"
    );
}

#[test]
fn a_wide_margin_earns_a_hook_no_mention() {
    for seed in 0..20 {
        let mut machine = Machine::new(seed, 2);
        // It costs as much as generic XDP on average, and varies so much that it may seem to cost less.
        let erratic = |round: usize| [50.0, 1250.0][round / 6 % 2];
        let arms = vec![
            machine.arm("xdpgeneric", |_| 650.0),
            machine.arm("cls_bpf-pull", erratic),
            machine.arm("tcx", |_| 100.0),
        ];
        let text = mail(&machine.record(arms));
        let answer = text.split_once("; diff is from").unwrap().0;
        assert!(
            answer.contains("Use tcx: ") && !answer.contains("pull"),
            "{text}"
        );
    }
}

#[test]
fn the_pull_leads_only_where_it_is_shown_to_be_cheaper_than_plain_tc() {
    let leads = |seed, pull| {
        let record = Machine::new(seed, 2).steady(&[
            ("xdpgeneric", 900.0),
            ("cls_bpf-pull", pull),
            ("cls_bpf", 300.0),
        ]);
        mail(&record).contains("Use cls_bpf-pull:")
    };
    assert!((0..40).filter(|&seed| leads(seed, 300.0)).count() <= 3);
    assert!(leads(0, 100.0));
}

#[test]
fn a_hook_that_has_no_cost_to_compare_is_named() {
    let mut native = arm("xdpdrv", 0, |_| {});
    for round in &mut native.rounds {
        round.receiver = None;
    }
    let mut record = record(vec![
        arm("xdpgeneric", 200, |_| {}),
        arm("cls_bpf", 60, |_| {}),
        native,
    ]);
    record.cases[0].params.link = Some(Link::Dev);
    assert_says(
        &mail(&record),
        &[
            "Use cls_bpf",
            "xdpdrv is not compared: native XDP has no span",
        ],
    );
    record.cases.push(record.cases[0].clone());
    record.cases[1].params.size = Some(64);
    assert_says(&mail(&record), &["xdpdrv is not compared"]);
}

#[test]
fn a_program_that_reads_only_headers_hears_nothing_of_the_pull() {
    let mut record = usual(|counts| counts.partly_visible = 100);
    record.cases[0].reads_past_headers = Some(false);
    let text = prose(&record);
    assert!(
        text.contains("Use cls_bpf") && !text.contains("pull") && !text.contains("payload"),
        "{text}"
    );
}

#[test]
fn there_is_no_advice_behind_someone_elses_filter() {
    let mail_with = |warning| {
        let mut record = usual(|_| {});
        record.warnings.add([warning]);
        mail(&record)
    };
    let others = vec!["u32 filter at priority 1".into()];
    let withheld = "No advice: another program or filter runs ahead of ours";
    assert_says(&mail_with(Warning::OthersAhead { others }), &[withheld]);
    assert_says(&mail_with(Warning::Tracer), &["Use cls_bpf"]);
}

#[test]
fn advice_for_tc_comes_with_the_command_that_exports_a_users_program() {
    let with = |program: &str, tc: &str| {
        let mut record = record(vec![
            arm("xdpgeneric", 200, |c| c.copied = 100),
            arm(tc, 60, |_| {}),
        ]);
        let case = &mut record.cases[0];
        let (folder, label) = program.split_once('/').unwrap_or(("", program));
        case.params.program = Some(super::made_up::program(label));
        case.program_path = (!folder.is_empty()).then(|| format!("{folder}/fw.o"));
        prose(&record)
    };
    for (program, hook, expected) in [
        (
            "build/fw.o:filter",
            "cls_bpf",
            "$ hookbench export build/fw.o:filter --output build/fw-tc.o receiver total p50",
        ),
        ("firewall:f", "cls_bpf", "$ hookbench export firewall:f"),
        ("build/fw.o:f", "tcx", "--output build/fw-tc.o --hook tcx"),
        (
            "my fw.o:f",
            "cls_bpf-pull",
            "In the folder that holds my fw.o: $ hookbench export $'my fw.o:f' --output $'my fw-tc.o' --pull",
        ),
    ] {
        assert!(with(program, hook).contains(expected), "{expected}");
    }
    for (program, hook) in [("pass", "cls_bpf"), ("fw.o:filter", "xdpgeneric-frags")] {
        assert!(!with(program, hook).contains("export"));
    }
}

#[test]
fn an_arm_that_behaved_differently_is_never_recommended() {
    let text = prose(&usual(|c| (c.pass, c.drop, c.vlan_tagged) = (90, 10, 10)));
    assert!(
        text.contains("cls_bpf is ruled out: it passed 90.0% of the receiver's skbs")
            && text.contains("VLAN tag")
            && !text.contains("Use cls_bpf"),
        "{text}"
    );

    let mut blind = usual(|c| c.partly_visible = 100);
    assert!(prose(&blind).contains("Use cls_bpf"));
    blind.cases[0].reads_past_headers = Some(true);
    assert!(
        prose(&blind).contains("cls_bpf is ruled out: the program couldn't see")
            && !prose(&blind).contains("Use cls_bpf")
    );
    blind.cases[0].params.tc_program = Some(program("mine.o"));
    assert!(prose(&blind).contains("Use cls_bpf"));
}

#[test]
fn merged_skbs_are_judged_per_wire_packet() {
    let text = prose(&record(vec![
        arm("xdpgeneric", 200, |_| {}),
        arm("cls_bpf-pull", 970, |c| c.wire_packets = 1000),
    ]));
    assert!(
        text.contains("Use cls_bpf-pull: it takes 100 ns per wire packet")
            && text.contains("bypasses GRO"),
        "{text}"
    );
}

#[test]
fn no_difference_is_a_tilde_and_a_hook_that_is_as_good() {
    assert!(
        prose(&record(vec![
            arm("cls_bpf", 60, |_| {}),
            arm("cls_bpf#2", 60, |_| {})
        ]))
        .contains("null: cls_bpf#2 ~ ~ ~")
    );
    let text = prose(&record(vec![
        arm("cls_bpf", 600, |_| {}),
        arm("xdpgeneric", 600, |_| {}),
    ]));
    assert!(text.contains(" is as good, within "), "{text}");
}

#[test]
fn one_round_is_too_few_to_tell() {
    let mut record = record(vec![
        arm("xdpgeneric", 412, |_| {}),
        arm("cls_bpf", 150, |_| {}),
    ]);
    for arm in &mut record.cases[0].arms {
        arm.rounds.truncate(1);
    }
    let text = prose(&record);
    assert!(text.starts_with("Too few rounds to tell"), "{text}");
    assert!(
        !text.contains("as good") && !text.contains("Use "),
        "{text}"
    );
}

#[test]
fn an_arm_that_delivers_what_its_program_dropped_is_ruled_out() {
    let dropping = |hook, delivered| {
        let mut result = arm(hook, 100, |counts| (counts.pass, counts.drop) = (0, 100));
        result.outcomes = vec![Outcome {
            offered: 1000,
            dropped: 1000,
            delivered,
            ..Outcome::default()
        }];
        result
    };
    let text = prose(&record(vec![
        dropping("xdpgeneric", 0),
        dropping("cls_bpf", 1000),
    ]));
    assert!(text.contains("cls_bpf is ruled out"), "{text}");
    assert!(text.contains("delivered 100% of the frames though the program didn't pass them"));
}

#[test]
fn only_merging_that_generic_xdp_did_not_meet_counts_as_a_gain_from_gro() {
    for (frames_at_xdp, is_ruled_out) in [(100, true), (110, true), (900, false)] {
        let mut record = record(vec![
            arm("xdpgeneric", 200, |counts| {
                counts.wire_packets = frames_at_xdp
            }),
            arm("cls_bpf", 60, |counts| counts.wire_packets = 900),
        ]);
        assert!(!prose(&record).contains("ruled out"));
        record.cases[0].broken_by_merging = Some("edits packets".into());
        assert_eq!(prose(&record).contains("ruled out: GRO"), is_ruled_out);
    }
}
