//! Runs that are joined.

use itertools::Itertools;

use super::made_up::{Machine, assert_says, findings, joined, program, prose, stalled_at, usual};
use crate::Format;
use hookbench_record::model::{ArmName, ChecksumSeen, Key, PayloadSeen, TapPath, TapPathSeen};
use hookbench_record::{
    Calls, Checked, Coverage, HeaderCounts, Outcome, Record, Run, Warning, file,
};

/// Any of the things that set one run apart from the next may have happened in it.
fn odd_run(rng: &mut fastrand::Rng) -> Record {
    let arms = [("xdpgeneric", 200.0), ("cls_bpf", 60.0), ("tcx", 55.0)];
    let mut record = Machine::new(rng.u64(..), rng.usize(1..3)).steady(&arms);
    record.complete = rng.bool();
    record.clock.read_cost = f64::from(rng.u8(20..30));
    record.warnings.add([Warning::Steal {
        cpu: 0,
        share: rng.f64(),
    }]);
    let case = &mut record.cases[0];
    case.params.program = Some(program("my.o:filter"));
    case.params.mtu = Some(1500);
    case.device_mtu = rng.choice([1500, 1500, 1400]);
    case.reads_past_headers = rng.choice([None, Some(false), Some(true)]).unwrap();
    case.coverage = Some(Coverage {
        skipped_edits: false,
        reached: rng.usize(1..10),
        blocks: 10,
    });
    case.calls = Some(Calls {
        can_look_up: true,
        runs: rng.u64(100..200),
        lookups: 100,
        found: rng.u64(..3),
        route_lookups: rng.u64(1..9),
        routes_found: rng.u64(..2),
        maps_without_hits: vec![rng.alphabetic().into()],
        ..Calls::default()
    });
    case.checked = match rng.u8(..6) {
        0 => None,
        1 => Some(Checked::Unlike {
            how: rng.alphabetic().into(),
        }),
        2 => Some(Checked::Failed {
            reason: rng.alphabetic().into(),
        }),
        _ => Some(Checked::Alike {
            packets: rng.u64(100..200),
            coverage: None,
            needs_gro_off: rng.bool(),
            exceptions: vec![rng.alphabetic().into()],
            helper: None,
        }),
    };
    for arm in &mut case.arms {
        let payloads = [
            PayloadSeen::Intact,
            PayloadSeen::Intact,
            PayloadSeen::Damaged,
        ];
        let checksums = [
            ChecksumSeen::Right,
            ChecksumSeen::Offloaded,
            ChecksumSeen::Wrong,
        ];
        let paths = [TapPath::Fast, TapPath::Slow].map(TapPathSeen::One);
        arm.observed.payload = rng.choice(payloads);
        arm.observed.checksum = rng.choice(checksums);
        arm.observed.tap_path = rng.choice(paths);
        arm.observed.attached = Some(rng.char('a'..='b').into());
        arm.retries.restarts = rng.u64(..2);
        let offered = rng.u64(900..1100);
        arm.outcomes = vec![Outcome {
            offered,
            passed: offered,
            delivered: offered - rng.u64(..2) * rng.u64(..100),
            headers: Some(HeaderCounts {
                skbs: 100,
                ipv4: rng.u64(90..=100),
                ..HeaderCounts::default()
            }),
            ..Outcome::default()
        }];
    }
    match rng.usize(..6) {
        index @ ..3 => stalled_at(record, index),
        _ => record,
    }
}

fn named<'r>(runs: impl IntoIterator<Item = (&'r str, &'r Record)>) -> Vec<Run<Record>> {
    let run = |(name, part): (&str, &Record)| Run {
        name: name.into(),
        part: part.clone(),
    };
    runs.into_iter().map(run).collect()
}

#[test]
fn runs_give_the_same_findings_in_any_order() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..10 {
        let runs = Vec::from_iter((0..rng.usize(2..=3)).map(|_| odd_run(&mut rng)));
        let orders = ["a", "b", "c"]
            .into_iter()
            .zip(&runs)
            .permutations(runs.len());
        let reports = orders.map(|order| {
            let record = Record::joined(named(order)).unwrap();
            assert_eq!(
                file::parse(&file::to_json(&record).unwrap()).unwrap(),
                record
            );
            let findings = findings(&record);
            [Format::Text, Format::Csv].map(|format| crate::of(&findings, format).unwrap().text)
        });
        assert_eq!(reports.dedup().count(), 1);
    }
}

/// The order of the rounds follows the runs' names, and nothing else does.
#[test]
fn what_was_observed_does_not_depend_on_which_run_came_first() {
    let mut rng = fastrand::Rng::with_seed(2);
    for _ in 0..100 {
        let runs = Vec::from_iter((0..3).map(|_| odd_run(&mut rng)));
        let observations = runs.iter().cloned().permutations(3).map(|order| {
            let mut record = joined(order);
            let case = &mut record.cases[0];
            let stalled = case
                .stalled
                .iter()
                .map(|(arm, _)| arm.to_string())
                .collect_vec();
            case.stalled = Default::default();
            case.runs.sort();
            case.blocks.sort();
            case.arms.sort_by_key(|arm| arm.label.to_string());
            for arm in &mut case.arms {
                arm.rounds.clear();
                arm.outcomes.sort_by_key(|of| format!("{of:?}"));
                arm.observed.wrong_in = None;
            }
            (record, stalled)
        });
        assert_eq!(observations.dedup().count(), 1);
    }
}

#[test]
fn the_worst_observation_survives_and_its_run_is_named() {
    let with = |payload, delivered| {
        let mut record = usual(|_| {});
        let arm = &mut record.cases[0].arms[2];
        arm.observed.payload = Some(payload);
        arm.outcomes = vec![Outcome {
            offered: 1000,
            sent_on: 1000,
            returned: delivered,
            ..Outcome::default()
        }];
        record
    };
    for index in 0..5 {
        let mut runs = vec![with(PayloadSeen::Intact, 1000); 5];
        runs[index] = with(PayloadSeen::Damaged, 970);
        let wrong = format!("cls_bpf: payload WRONG (in run {})", index + 1);
        assert_says(
            &prose(&joined(runs)),
            &[&wrong, "3.0% of the frames to no avail"],
        );
    }
}

#[test]
fn an_arm_that_one_run_lacks_keeps_the_rounds_of_the_others() {
    let record = joined([usual(|_| {}), stalled_at(usual(|_| {}), 2), usual(|_| {})]);
    assert_says(&prose(&record), &["stalled the flow (in run 2)"]);
    let [all, whole] = [record, usual(|_| {})].map(|record| findings(&record));
    for label in ["xdpgeneric", "cls_bpf"].map(|name| ArmName::try_from(name.to_string()).unwrap())
    {
        for key in [Key::ENTRY, Key::PPS] {
            let [joined, alone] =
                [&all, &whole].map(|of| of.cases[0].labelled(&label).unwrap().value(key).unwrap());
            assert!((joined / alone - 1.0).abs() < 1e-6, "{label}");
        }
    }
}

#[test]
fn two_arms_are_compared_over_the_runs_that_had_both() {
    let run = |time| Machine::new(1, 2).steady(&[("cls_bpf", time), ("tcx", time)]);
    let findings = findings(&joined([run(100.0), run(100.0), stalled_at(run(160.0), 1)]));
    let arms = &findings.cases[0].arms;
    let difference = arms[0].minus(&arms[1], Key::ENTRY).unwrap().estimate.value;
    assert!(difference.abs() < 1.0, "{difference}");
}

#[test]
fn only_a_run_that_ended_early_may_lack_cases() {
    let (mut long, mut short) = (usual(|_| {}), usual(|_| {}));
    long.cases.push(long.cases[0].clone());
    let refusal = |runs: &[Run<Record>]| Record::require_repeats(runs).unwrap_err().to_string();
    assert_says(
        &refusal(&named([("a", &long), ("b", &short)])),
        &["a and b are not repeats"],
    );
    short.complete = false;
    let runs = named([("a", &short), ("b", &long)]);
    Record::require_repeats(&runs).unwrap();
    let record = Record::joined(runs).unwrap();
    assert_eq!(
        Vec::from_iter(record.cases.iter().map(|case| case.rounds())),
        [40, 20]
    );
    short.cases[0].params.size = Some(64);
    assert_says(
        &refusal(&named([("a", &long), ("b", &short)])),
        &["size is absent in one and 64"],
    );
}
