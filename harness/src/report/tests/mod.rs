//! Reports of made-up rounds.

mod advice;
mod sweeps;

use super::compare::Comparison;
use super::{Format, of_record};
use crate::model::{Facts, Method, Traffic, Unit, param};
use crate::record::{
    ArmResult, Case, Clock, Counts, Delivery, FORMAT, Profile, Record, Round, Sample,
};

/// An arm whose every packet takes `entry`, give or take a little from round to round.
fn arm(label: &str, entry: u64, adjust: impl Fn(&mut Counts)) -> ArmResult {
    let mut rng = fastrand::Rng::with_seed(label.len() as u64);
    let round = |_| {
        let mut counts = Counts {
            seen: 100,
            pass: 100,
            wire_packets: 100,
            ..Counts::default()
        };
        adjust(&mut counts);
        let entry = entry + rng.u64(..3);
        let [entry, total, length] =
            [entry, entry + 30, 1514].map(|value| std::iter::repeat_n(value, 100).collect());
        let delivery = Delivery {
            elapsed: 1_000_000,
            packets: 500 + rng.u64(..9),
            bytes: 757_000,
            ..Delivery::default()
        };
        Round {
            receiver: Some(Sample {
                counts,
                entry,
                total,
                length,
                ..Sample::default()
            }),
            delivery: Some(delivery),
            ..Round::default()
        }
    };
    let method = label.ends_with("nolinear").then_some(Method::Prelinearized);
    ArmResult {
        method,
        rounds: (0..20).map(round).collect(),
        ..ArmResult::new(label.to_string().into())
    }
}

fn record(arms: Vec<ArmResult>) -> Record {
    let mut params = Facts::default();
    params.set(param::TRAFFIC, Traffic::Xsk);
    let case = Case {
        params,
        arms,
        ..Case::default()
    };
    let clock = Clock {
        unit: Unit::Ns,
        read_cost: 20.0,
        resolution: 1.0,
    };
    Record {
        format: FORMAT,
        command: "hookbench run".into(),
        complete: true,
        clock,
        cases: vec![case],
        ..Record::default()
    }
}

fn usual(adjust_tc: impl Fn(&mut Counts)) -> Record {
    record(vec![
        arm("xdpgeneric", 200, |c| c.copied = 100),
        arm("xdpgeneric-nolinear", 40, |_| {}),
        arm("cls_bpf", 60, adjust_tc),
    ])
}

fn shown(record: &Record, format: Format) -> String {
    of_record(record, format).unwrap().text
}

/// The text with its wrapping and alignment undone.
fn prose(record: &Record) -> String {
    shown(record, Format::Text)
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn the_table_has_the_figures_and_the_advice_names_a_hook_that_exists() {
    let text = prose(&usual(|_| {}));
    for expected in [
        "xdpgeneric 201 202 202 - - -",
        "linearization cost 160 160 160",
        "(method: prelinearized)",
        "Use cls_bpf: it takes 91 ns",
        "copied 100% of the skbs",
    ] {
        assert!(text.contains(expected), "{expected} in {text}");
    }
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
        case.params.set(param::PROGRAM, label.into());
        case.program_path = (!folder.is_empty()).then(|| format!("{folder}/fw.o"));
        prose(&record)
    };
    for (program, hook, expected) in [
        (
            "build/fw.o:filter",
            "cls_bpf",
            "$ hookbench export build/fw.o:filter --output build/fw-tc.o traffic=",
        ),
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
        text.contains("cls_bpf behaved differently")
            && text.contains("VLAN tag")
            && !text.contains("Use cls_bpf"),
        "{text}"
    );

    let mut blind = usual(|c| c.partly_visible = 100);
    assert!(prose(&blind).contains("Use cls_bpf"));
    blind.cases[0].reads_past_headers = Some(true);
    assert!(
        prose(&blind).contains("cls_bpf did less work") && !prose(&blind).contains("Use cls_bpf")
    );
    blind.cases[0]
        .params
        .set(param::TC_PROGRAM, "mine.o".into());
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
fn no_difference_is_a_tilde_and_no_winner() {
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
    assert!(text.contains("shows no difference in cost"), "{text}");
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
        !text.contains("shows no difference") && !text.contains("Use "),
        "{text}"
    );
}

#[test]
fn the_mail_for_two_arms_has_room_for_a_warning() {
    let mut record = usual(|_| {});
    record.cases[0].arms.pop();
    record.warnings.push("CPU 0 was busy".into());
    let mail = shown(&record, Format::Mail);
    assert!(mail.starts_with("  Linearization costs 160 +/-"), "{mail}");
    assert!(
        mail.contains("CPU 0 was busy") && mail.ends_with("$ hookbench run\n"),
        "{mail}"
    );
    assert!(mail.lines().count() <= 18, "{mail}");
}

#[test]
fn the_csv_has_the_answer_first_and_a_difference_for_each_pair() {
    let csv = shown(&usual(|_| {}), Format::Csv);
    assert!(csv.starts_with("arm,versus,side,params,metric,stat,value,low,high,unit\n"));
    let rows: Vec<Vec<&str>> = csv
        .lines()
        .filter(|line| line.contains(",entry,p50,"))
        .map(|line| line.split(',').collect())
        .collect();
    let figures: Vec<_> = rows
        .iter()
        .map(|row| (row[0], row[1], row[6].parse::<f64>().unwrap().round()))
        .collect();
    let xdp = "xdpgeneric";
    let nolinear = "xdpgeneric-nolinear";
    let tc = "cls_bpf";
    assert_eq!(
        figures,
        [
            (xdp, nolinear, 160.0),
            (xdp, "", 201.0),
            (xdp, tc, 140.0),
            (nolinear, "", 41.0),
            (nolinear, tc, -21.0),
            (tc, "", 61.0)
        ]
    );
}

#[test]
fn an_unseen_function_is_never_zero_percent() {
    let mut record = usual(|_| {});
    let functions = vec![("seen".into(), true), ("inlined".into(), true)];
    record.cases[0].arms[0].profile = Some(Profile {
        event: "cpu-clock".into(),
        functions,
        stacks: [("a;seen;b".into(), 1), ("a".into(), 3)].into(),
    });
    assert!(prose(&record).contains("seen 25.00% inlined not visible"));
    assert!(!shown(&record, Format::Csv).contains("inlined"));
}

#[test]
fn any_names_leave_the_text_fit_for_mail_and_the_rest_inert() {
    let mut rng = fastrand::Rng::with_seed(9);
    let pieces = [
        "--- ",
        "#",
        "\n",
        "\r",
        " ",
        "\u{e9}",
        "\u{1b}[2J",
        "<img src=x>",
        "</script>",
        "|",
        "=1+1",
        "averyveryverylongname",
    ];
    for _ in 0..60 {
        let mut name = || {
            (0..rng.usize(1..25))
                .map(|_| pieces[rng.usize(..pieces.len())])
                .collect::<String>()
        };
        let mut record = record(vec![
            arm(&name(), 1 << 29, |_| {}),
            arm("=cmd()", 9, |_| {}),
        ]);
        (record.command, record.warnings) = (name(), vec![name()]);
        record.cases[0].facts.note(name(), name());
        record.cases[0].arms[0].profile = Some(Profile {
            event: name(),
            functions: vec![(name(), true)],
            stacks: [(name() + "x", 5)].into(),
        });
        record.cases.push(record.cases[0].clone());
        for case in &mut record.cases {
            case.params.set(param::PROGRAM, name());
        }
        let text = shown(&record, Format::Text) + &shown(&record, Format::Mail);
        let command = crate::shell::Command::from_line(&record.command);
        let is_one_word = |line: &str| {
            let word = line.trim_start().trim_start_matches("$ ");
            command
                .words()
                .contains(&word.trim_end_matches(" \\").into())
        };
        let is_fit = |line: &str| {
            let is_short = line.len() <= 72 || is_one_word(line);
            line.is_empty() || is_short && line.starts_with("  ") && !line.ends_with(' ')
        };
        assert!(
            text.split('\n').all(is_fit)
                && text.chars().all(|c| c == '\n' || (' '..='~').contains(&c))
                && !text.contains("\n\n\n"),
            "{text}"
        );
        let html = shown(&record, Format::Html);
        assert!(!html.contains("<img") && html.matches("</script>").count() == 1);
        for row in csv::Reader::from_reader(shown(&record, Format::Csv).as_bytes())
            .into_records()
            .map(Result::unwrap)
        {
            assert!(
                [0, 1, 3, 5]
                    .iter()
                    .all(|&column| !row[column].starts_with(['=', '+', '-', '@'])),
                "{row:?}"
            );
        }
    }
}

#[test]
fn a_comparison_finds_a_change_and_names_what_else_differs() {
    let mut after = record(vec![
        arm("xdpgeneric", 240, |_| {}),
        arm("cls_bpf", 60, |_| {}),
    ]);
    after.environment.note("cpu", "another");
    let results = [
        ("old".to_string(), usual(|_| {})),
        ("new".to_string(), after),
    ];
    let comparison = Comparison::new(&results).unwrap();
    let rendered = comparison.render(Format::Text).unwrap();
    let words = rendered
        .text
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    for row in [
        "xdpgeneric 201 0.5 241 0.5 +19.9%",
        "cls_bpf 61 0.6 61 0.6 ~",
    ] {
        assert!(words.contains(row), "{row} in {words}");
    }
    assert_eq!(
        rendered.warnings,
        [
            "arm xdpgeneric-nolinear differs: prelinearized before, absent after",
            "cpu differs: absent before, another after"
        ]
    );
    let tripped = comparison.regressions(5.0);
    assert_eq!(tripped.len(), 2);
    assert!(tripped[0].starts_with("new: xdpgeneric receiver entry p50 +19.9% +/- 0.5%"));
    // The change is above this limit, but its interval reaches below it.
    assert!(comparison.regressions(19.6).is_empty());
}

#[test]
fn a_comparison_names_a_figure_other_than_entry() {
    let mut after = usual(|_| {});
    for round in &mut after.cases[0].arms[2].rounds {
        round.receiver.as_mut().unwrap().total = std::iter::repeat_n(500, 100).collect();
    }
    let results = [
        ("old".to_string(), usual(|_| {})),
        ("new".to_string(), after),
    ];
    let text = Comparison::new(&results)
        .unwrap()
        .render(Format::Mail)
        .unwrap()
        .text;
    assert!(
        text.contains("receiver total p50 in ns: cls_bpf +4"),
        "{text}"
    );
}

/// The machine's speed changes from round to round, by far more than the program did.
#[test]
fn drift_cancels_between_a_program_and_its_baseline() {
    let versions = |percent: u64| {
        let mut record = record(vec![
            arm("cls_bpf", 60, |_| {}),
            arm("cls_bpf@baseline", 60, |_| {}),
        ]);
        record.cases[0].params.note("baseline", "old.o");
        record.cases[0].blocks = vec![4; 5];
        for (arm, percent) in record.cases[0].arms.iter_mut().zip([percent, 100]) {
            for (round, speed) in arm.rounds.iter_mut().zip(10..) {
                round.receiver.as_mut().unwrap().own =
                    Some(std::iter::repeat_n(speed * percent, 100).collect());
            }
        }
        record
    };
    assert!(prose(&versions(105)).starts_with("The program is slower than its baseline"));
    assert_eq!(
        super::baseline::regressions(&versions(105), 2.0)
            .unwrap()
            .len(),
        2
    );
    assert!(
        super::baseline::regressions(&versions(101), 2.0)
            .unwrap()
            .is_empty()
    );
    assert!(prose(&versions(100)).contains("shows no difference from its baseline's"));
}

#[test]
fn instructions_are_never_shown_as_time() {
    let mut counted = usual(|_| {});
    counted.clock.unit = Unit::Instructions;
    assert!(
        !prose(&counted).contains(" ns")
            && !prose(&counted).contains("pps")
            && !shown(&counted, Format::Csv).contains("1/s")
    );
    assert!(Comparison::new(&[("a".into(), usual(|_| {})), ("b".into(), counted)]).is_err());
}
