//! The three answers of `--fail-above`.

use super::made_up::{
    arm, assert_decides, compared, findings, gate, joined, record, stalled_at, usual, versions,
};
use hookbench_analysis::Decision::{CouldNotTell, Over, Within};
use hookbench_record::model::{PayloadSeen, Traffic};
use hookbench_record::{Calls, Counts, Outcome, Record, Warning};

fn changed(mut record: Record, change: impl FnOnce(&mut Record)) -> Record {
    change(&mut record);
    record
}

#[test]
fn a_change_passes_only_if_it_is_shown_to_be_within_the_limit() {
    let findings = findings(&versions(1, |_| 104.0));
    assert_decides(&findings, 2.0, Over, &["cls_bpf own time mean +"]);
    assert_decides(
        &findings,
        4.0,
        CouldNotTell,
        &["either side of 4%. Measure more"],
    );
    assert_decides(
        &findings,
        6.0,
        Within,
        &["no figure is worse by more than 4."],
    );
}

#[test]
fn a_limit_that_no_margin_can_meet_is_named_as_the_cause() {
    let findings = compared(usual(|_| {}), usual(|_| {})).unwrap();
    assert_decides(&findings, 0.0, CouldNotTell, &["need a limit above that"]);
    assert_decides(&findings, 5.0, Within, &[]);
}

#[test]
fn a_version_at_the_limit_seldom_gets_either_answer() {
    let decision = |seed| gate(&findings(&versions(seed, |_| 102.0)), 2.0).decision();
    let decisions = Vec::from_iter((0..60).map(decision));
    for wrong in [Within, Over] {
        assert!(decisions.iter().filter(|&&found| found == wrong).count() <= 3);
    }
}

#[test]
fn a_run_that_could_have_stopped_early_has_wider_intervals() {
    let mut record = versions(1, |round| 100.0 + (round % 7) as f64 * 10.0);
    let margins = |record: &Record| {
        let findings = findings(record);
        let change = gate(&findings, 0.0).over[0];
        let [least, most] = change.bounds().unwrap();
        [
            most - least,
            findings.cases[0].arms[0]
                .get(change.row.key)
                .unwrap()
                .margin
                .unwrap(),
        ]
    };
    let fixed = margins(&record);
    record.cases[0].looks = vec![5.0, 13.0, 28.0, 60.0];
    for (fixed, sequential) in fixed.into_iter().zip(margins(&record)) {
        assert!(
            (1.05..1.7).contains(&(sequential / fixed)),
            "{fixed} {sequential}"
        );
    }
}

#[test]
fn other_verdicts_are_over_any_limit() {
    let verdicts: [(fn(&mut Counts), _); 3] = [
        (|of| (of.pass, of.drop) = (0, 100), "cls_bpf passed 0 of "),
        (
            |of| (of.pass, of.tx) = (99, 1),
            "skbs on the receiver, against ",
        ),
        (|of| (of.pass, of.aborted) = (50, 50), "cls_bpf passed "),
    ];
    for (decide, phrase) in verdicts {
        let mut faster = versions(1, |_| 50.0);
        for round in &mut faster.cases[0].arms[0].rounds {
            decide(&mut round.receiver.as_mut().unwrap().counts);
        }
        assert_decides(&findings(&faster), 1000.0, Over, &[phrase]);
        assert_decides(
            &compared(usual(|_| {}), usual(decide)).unwrap(),
            1000.0,
            Over,
            &[phrase],
        );
        assert_decides(
            &compared(usual(decide), usual(decide)).unwrap(),
            1000.0,
            Within,
            &[],
        );
    }
    let [dropping, aborting] = [
        usual(|of| (of.pass, of.drop) = (0, 100)),
        usual(|of| (of.pass, of.aborted) = (0, 100)),
    ];
    assert_decides(
        &compared(dropping, aborting).unwrap(),
        1000.0,
        Over,
        &["dropped 0 of 2,000"],
    );
}

#[test]
fn a_verdict_that_only_one_side_gave_never_passes_and_one_burst_is_no_proof() {
    for (rounds, dropped, decision) in [(1, 1, CouldNotTell), (2, 100, CouldNotTell), (12, 1, Over)]
    {
        let mut record = versions(1, |_| 100.0);
        for round in &mut record.cases[0].arms[0].rounds[..rounds] {
            let counts = &mut round.receiver.as_mut().unwrap().counts;
            (counts.pass, counts.drop) = (100 - dropped, dropped);
        }
        assert_decides(&findings(&record), 1000.0, decision, &["of 7,200 skbs"]);
    }
}

#[test]
fn verdicts_under_someone_elses_traffic_are_no_evidence() {
    let ambient = |record| {
        changed(record, |record| {
            record.cases[0].params.traffic = Some(Traffic::Ambient)
        })
    };
    let after = ambient(usual(|of| (of.pass, of.drop) = (50, 50)));
    assert_decides(
        &compared(ambient(usual(|_| {})), after).unwrap(),
        1000.0,
        CouldNotTell,
        &["cls_bpf passed "],
    );
}

#[test]
fn other_outcomes_are_too_but_not_another_share_of_the_same() {
    let delivering = |passed| Outcome {
        offered: 1000,
        passed,
        dropped: 1000 - passed,
        delivered: passed,
        ..Outcome::default()
    };
    let against_delivery = |outcome: Outcome| {
        let mut record = versions(1, |_| 100.0);
        record.cases[0].arms[0].outcomes = vec![outcome];
        record.cases[0].arms[1].outcomes = vec![delivering(1000)];
        findings(&record)
    };
    let all = delivering(1000);
    for (outcome, phrase) in [
        (
            Outcome {
                delivered: 980,
                ..all.clone()
            },
            "delivered 980 of",
        ),
        (
            Outcome {
                delivered: 0,
                ..all.clone()
            },
            "delivered 0 of 1,000 frames, against 1,000 of 1,000 before",
        ),
        (
            Outcome {
                resized: 1000,
                ..all.clone()
            },
            "resized 1,000 of 1,000",
        ),
        (
            Outcome {
                drop_reasons: [("NO_SOCKET".into(), 1000)].into(),
                ..all.clone()
            },
            "no socket",
        ),
        (
            Outcome {
                checksum_edits: 1,
                ..all.clone()
            },
            "checksums of merged TCP are spoiled",
        ),
    ] {
        assert_decides(&against_delivery(outcome), 1000.0, Over, &[phrase]);
    }
    let mut unaudited = versions(1, |_| 100.0);
    unaudited.cases[0].arms[1].outcomes = vec![all];
    assert_decides(
        &findings(&unaudited),
        1000.0,
        CouldNotTell,
        &["wasn't counted"],
    );
    assert_decides(&against_delivery(delivering(300)), 1000.0, Within, &[]);
}

#[test]
fn a_wrong_frame_or_a_warning_of_the_kernel_counts_against_the_later_result() {
    let wrong = changed(usual(|_| {}), |record| {
        record.cases[0].arms[0].observed.payload = Some(PayloadSeen::Damaged)
    });
    let warned = changed(usual(|_| {}), |record| {
        record.warnings.add([Warning::KernelWarned { first: None }])
    });
    for (bad, phrase) in [(wrong.clone(), "payload WRONG"), (warned, "kernel warned")] {
        assert_decides(
            &compared(usual(|_| {}), bad.clone()).unwrap(),
            5.0,
            Over,
            &[phrase],
        );
        let kernels = [("a".into(), usual(|_| {})), ("b".into(), bad.clone())];
        assert_decides(
            &findings(&Record::of_kernels(kernels.into()).unwrap()),
            5.0,
            Over,
            &[phrase],
        );
        assert_decides(&compared(bad, usual(|_| {})).unwrap(), 5.0, Within, &[]);
    }
    assert_decides(&compared(wrong.clone(), wrong).unwrap(), 5.0, Over, &[]);
}

#[test]
fn a_stall_in_any_run_never_passes() {
    let runs = |second| joined([usual(|_| {}), second, usual(|_| {})]);
    let (sound, odd) = (runs(usual(|_| {})), runs(stalled_at(usual(|_| {}), 2)));
    let decide = |before: &Record, after: &Record, decision, phrase| {
        assert_decides(
            &compared(before.clone(), after.clone()).unwrap(),
            5.0,
            decision,
            &[phrase],
        )
    };
    decide(&sound, &odd, Over, "no longer works at cls_bpf");
    decide(&odd, &odd, Over, "stalled the flow (in run 2)");
    decide(&odd, &sound, CouldNotTell, "stalled the flow (in run 2)");
}

#[test]
fn what_was_not_compared_is_not_shown_to_be_fine() {
    let fewer_arms = record(vec![arm("cls_bpf", 60, |_| {})]);
    let sweep = changed(usual(|_| {}), |record| {
        record.cases.push(record.cases[0].clone());
        record.cases[1].params.size = Some(1514);
    });
    let without_rate = changed(usual(|_| {}), |record| {
        let rounds = record.cases[0].arms[2].rounds.iter_mut();
        rounds.for_each(|round| round.delivery = None);
    });
    for (more, less, phrase) in [
        (
            usual(|_| {}),
            fewer_arms,
            "nothing was measured at xdpgeneric",
        ),
        (sweep, usual(|_| {}), "no counterpart"),
        (
            usual(|_| {}),
            without_rate,
            "there is no packets per second for cls_bpf",
        ),
    ] {
        assert_decides(
            &compared(more.clone(), less.clone()).unwrap(),
            5.0,
            CouldNotTell,
            &[phrase],
        );
        assert_decides(&compared(less, more).unwrap(), 5.0, Within, &[]);
    }
}

#[test]
fn nor_is_a_run_that_ended_early_had_a_poor_clock_or_missed_the_work() {
    fn calls(found: u64) -> Option<Calls> {
        Some(Calls {
            can_look_up: true,
            runs: 100,
            lookups: 100,
            found,
            ..Calls::default()
        })
    }
    let spoilers: [(fn(&mut Record), _); 5] = [
        (
            |record| record.warnings.add([Warning::KernelWarned { first: None }]),
            "kernel warned",
        ),
        (|record| record.complete = false, "ended early"),
        (
            |record| record.warnings.add([Warning::Emulated]),
            "emulated",
        ),
        (
            |record| {
                record.warnings.add([Warning::SlowClock {
                    source: "hpet".into(),
                    read_cost: 600.0,
                }])
            },
            "slow clock",
        ),
        (
            |record| {
                (record.cases[0].calls, record.cases[0].baseline_calls) = (calls(0), calls(100))
            },
            "didn't reach in the program",
        ),
    ];
    for (spoil, phrase) in spoilers {
        assert_decides(
            &findings(&changed(versions(1, |_| 100.0), spoil)),
            5.0,
            CouldNotTell,
            &[phrase],
        );
    }
    let both_missed = changed(versions(1, |_| 100.0), |record| {
        (record.cases[0].calls, record.cases[0].baseline_calls) = (calls(0), calls(0))
    });
    assert_decides(&findings(&both_missed), 5.0, Within, &[]);
}

#[test]
fn emulated_times_decide_nothing() {
    for time in [100.0, 200.0] {
        let mut record = versions(1, |_| time);
        record.warnings.add([Warning::Emulated]);
        assert_decides(&findings(&record), 5.0, CouldNotTell, &["emulated"]);
    }
}
