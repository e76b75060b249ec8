//! Two versions of a program, two results, and the gate.

use super::made_up::{
    Machine, arm, assert_decides, assert_says, compared, findings, gate, mail, prose, record,
    stalled_at, usual, versions, words,
};
use crate::Format;
use hookbench_analysis::{Decision, Findings, Tier};
use hookbench_record::Record;
use hookbench_record::model::{Cache, Offloads};

fn trips(findings: &Findings, limit: f64) -> bool {
    gate(findings, limit).decision() == Decision::Over
}

/// The machine's speed changes from round to round, by far more than the program did.
#[test]
fn drift_cancels_between_a_program_and_its_baseline() {
    let slower = versions(1, |_| 104.0);
    assert!(mail(&slower).starts_with("The program is slower than its baseline"));
    assert!(trips(&findings(&slower), 2.0) && !trips(&findings(&slower), 4.5));
    assert_says(
        &mail(&versions(1, |_| 100.0)),
        &["shows no difference from its baseline's"],
    );
    let false_alarms = (0..40).filter(|&seed| trips(&findings(&versions(seed, |_| 100.0)), 0.0));
    assert!(false_alarms.count() <= 2);
}

#[test]
fn a_version_that_is_slow_in_under_a_fifth_of_the_rounds_trips_the_gate() {
    let now_and_then = |round: usize| if round % 7 == 3 { 300.0 } else { 100.0 };
    for seed in 0..10 {
        let record = versions(seed, now_and_then);
        assert!(trips(&findings(&record), 2.0), "{}", mail(&record));
        assert_says(
            &mail(&record),
            &["is slower than its baseline", "two speeds"],
        );
    }
}

#[test]
fn so_does_a_saved_result_that_is() {
    let result = |seed, slow| {
        let mut machine = Machine::new(seed, 6);
        let arm = machine.arm("cls_bpf", |round| if round % 6 == 3 { slow } else { 100.0 });
        machine.record(vec![arm])
    };
    assert!(trips(
        &compared(result(1, 100.0), result(2, 2000.0)).unwrap(),
        5.0
    ));
    assert!(!trips(
        &compared(result(1, 100.0), result(2, 100.0)).unwrap(),
        5.0
    ));
}

#[test]
fn the_gate_can_not_tell_without_an_interval() {
    let of_one_round = |mut record: Record| {
        record.cases[0].blocks.clear();
        for arm in &mut record.cases[0].arms {
            arm.rounds.truncate(1);
        }
        record
    };
    let [usual, short] = [usual(|_| {}), of_one_round(usual(|_| {}))];
    let three = [("a", usual.clone()), ("b", usual), ("c", short.clone())];
    for findings in [
        findings(&of_one_round(versions(1, |_| 200.0))),
        compared(short.clone(), short).unwrap(),
        Findings::comparing(&three.map(|(name, record)| (name.into(), record))).unwrap(),
    ] {
        assert_decides(
            &findings,
            5.0,
            Decision::CouldNotTell,
            &["too few rounds for an interval"],
        );
    }
}

#[test]
fn a_sweep_of_versions_judges_each_change_once() {
    let mut sweep = versions(0, |_| 101.2);
    for seed in 1..8 {
        sweep.cases.extend(versions(seed, |_| 100.0).cases);
    }
    for (index, case) in sweep.cases.iter_mut().enumerate() {
        case.params.size = Some(100 + index);
    }
    let text = prose(&sweep);
    assert_eq!(text.matches("Before").count(), 1, "{text}");
    assert_eq!(text.matches("its baseline").count(), 1, "{text}");
    let findings = findings(&sweep);
    let mut changes = findings.comparison().unwrap().changes(Tier::Primary);
    let is_slower = changes.any(|change| change.difference.differs() && change.is_worse());
    assert_eq!(text.starts_with("The program is slower"), is_slower);
    assert_eq!(trips(&findings, 0.0), is_slower);
}

#[test]
fn a_comparison_finds_a_change_and_names_what_else_differs() {
    let mut after = record(vec![
        arm("xdpgeneric", 240, |c| c.copied = 100),
        arm("cls_bpf", 60, |_| {}),
    ]);
    after.environment.set("cpu", "another");
    let findings = compared(usual(|_| {}), after).unwrap();
    assert_says(
        &words(&findings, Format::Mail),
        &[
            "From old to new, receiver entry p50 rose by 19.9% for xdpgeneric.",
            "xdpgeneric 201 0.5 241 0.5 +19.9%",
            "xdpgeneric-nolinear 40 1.3 - -",
            "cls_bpf 61 0.6 61 0.6 ~",
        ],
    );
    let warnings = crate::of(&findings, Format::Csv).unwrap().warnings;
    assert_eq!(warnings, ["cpu differs: absent before, another after"]);
    let over = "allows: xdpgeneric receiver entry p50 +19.9% +/- 0.5%, in new";
    assert_decides(&findings, 5.0, Decision::Over, &[over]);
    // The change is above this limit, but its interval reaches below it.
    assert_decides(
        &findings,
        19.6,
        Decision::CouldNotTell,
        &["may be 20.5% worse"],
    );
}

#[test]
fn the_mail_names_a_change_that_its_table_does_not_show() {
    let mut after = usual(|_| {});
    for round in &mut after.cases[0].arms[2].rounds {
        round.receiver.as_mut().unwrap().total = std::iter::repeat_n(500, 100).collect();
    }
    assert_says(
        &words(&compared(usual(|_| {}), after).unwrap(), Format::Mail),
        &["Outside the first table, cls_bpf's receiver total"],
    );
}

#[test]
fn a_change_without_any_hook_is_not_put_down_to_an_arm() {
    let result = |slowdown| {
        let mut none = arm("none", 60, |_| {});
        for round in &mut none.rounds {
            (round.receiver, round.sender) = (None, None);
            round.delivery.as_mut().unwrap().elapsed *= slowdown;
        }
        record(vec![none])
    };
    assert_says(
        &words(&compared(result(1), result(2)).unwrap(), Format::Mail),
        &["From old to new, packets per second fell by 50.0%"],
    );
}

#[test]
fn results_with_nothing_in_common_are_refused_with_what_differs() {
    let mut sweep = usual(|_| {});
    sweep.cases.push(sweep.cases[0].clone());
    for (case, cache) in sweep.cases.iter_mut().zip([Cache::Hot, Cache::Cold]) {
        case.params.cache = Some(cache);
    }
    let refusal = |after| compared(usual(|_| {}), after).unwrap_err().to_string();
    assert_says(&refusal(sweep), &["cache is absent in old and hot in new"]);
    assert_says(
        &refusal(record(vec![arm("tcx", 60, |_| {})])),
        &["cls_bpf in old and tcx in new"],
    );
}

#[test]
fn a_small_change_in_the_table_does_not_stand_for_a_large_one_outside_it() {
    let result = |entry, slowdown| {
        let mut xdp = arm("xdpgeneric", entry, |_| {});
        for delivery in xdp.rounds.iter_mut().flat_map(|round| &mut round.delivery) {
            delivery.elapsed *= slowdown;
        }
        record(vec![xdp])
    };
    let text = words(
        &compared(result(200, 1), result(206, 2)).unwrap(),
        Format::Mail,
    );
    assert_says(
        &text,
        &[
            "rose by 3.0%",
            "Outside the first table, xdpgeneric's packets per second changed by -50.0%",
        ],
    );
}

#[test]
fn an_arm_that_no_longer_passes_traffic_leads_the_answer_and_trips_the_gate() {
    for findings in [
        compared(usual(|_| {}), stalled_at(usual(|_| {}), 2)).unwrap(),
        findings(&stalled_at(versions(1, |_| 100.0), 0)),
    ] {
        assert!(trips(&findings, 1000.0));
        assert!(
            words(&findings, Format::Mail).starts_with("The program no longer works at cls_bpf")
        );
    }
    assert!(!trips(
        &compared(stalled_at(usual(|_| {}), 2), usual(|_| {})).unwrap(),
        5.0
    ));
}

#[test]
fn merged_skbs_are_gated_by_their_bits() {
    let result = |bytes| {
        let mut record = usual(|_| {});
        record.cases[0].params.offloads = Some(Offloads::Tso);
        let rounds = record.cases[0]
            .arms
            .iter_mut()
            .flat_map(|arm| &mut arm.rounds);
        for delivery in rounds.flat_map(|round| &mut round.delivery) {
            delivery.bytes = bytes;
        }
        record
    };
    assert!(trips(
        &compared(result(2_000_000), result(1_000_000)).unwrap(),
        5.0
    ));
}

#[test]
fn a_program_that_is_slow_at_times_has_two_speeds_though_its_entry_has_one() {
    let mut record = usual(|_| {});
    for round in &mut record.cases[0].arms[2].rounds[..4] {
        round.receiver.as_mut().unwrap().total = std::iter::repeat_n(200, 100).collect();
    }
    assert_says(
        &mail(&record),
        &["cls_bpf's receiver total p50 was 91 in 16 rounds and 200 in 4"],
    );
}

#[test]
fn a_version_that_is_slow_in_too_few_rounds_to_tell_is_not_passed_in_silence() {
    let record = versions(1, |round| if round % 36 == 3 { 3000.0 } else { 100.0 });
    let findings = findings(&record);
    assert_decides(&findings, 2.0, Decision::CouldNotTell, &["Measure more"]);
    assert_says(
        &mail(&record),
        &[
            "It may be far slower, so measure for longer",
            "slow at times: in 2 of 72 rounds",
        ],
    );
    assert!(!mail(&versions(1, |_| 300.0)).contains("at times"));
}

#[test]
fn versions_that_decide_differently_are_said_to_first() {
    let mut record = versions(1, |_| 100.0);
    for round in &mut record.cases[0].arms[0].rounds {
        let counts = &mut round.receiver.as_mut().unwrap().counts;
        (counts.pass, counts.drop) = (0, 100);
    }
    assert!(mail(&record).starts_with("The two versions treat packets differently"));
}
