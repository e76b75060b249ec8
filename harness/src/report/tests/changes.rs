//! Two versions of a program, two results, and the gate.

use super::made_up::{
    Machine, arm, assert_says, compared, findings, mail, prose, record, usual, words,
};
use crate::analysis::{Findings, Role};
use crate::model::{Cache, param};
use crate::record::Record;
use crate::report::{self, Format};

/// The baseline takes 100 ns, and the program `time` of the round's number.
fn versions(seed: u64, time: impl Fn(usize) -> f64) -> Record {
    let mut machine = Machine::new(seed, 6);
    let arms = vec![
        machine.arm("cls_bpf", time),
        machine.arm("cls_bpf@baseline", |_| 100.0),
    ];
    let mut record = machine.record(arms);
    record.cases[0].params.set(param::BASELINE, "old.o".into());
    record
}

fn trips(findings: &Findings, limit: f64) -> bool {
    !findings
        .comparison()
        .unwrap()
        .gate(limit)
        .unwrap()
        .tripped
        .is_empty()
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
fn the_gate_refuses_what_has_no_interval() {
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
        let refusal = findings.comparison().unwrap().gate(5.0).unwrap_err();
        assert_says(&refusal.to_string(), &["nothing to judge"]);
    }
}

#[test]
fn a_sweep_of_versions_judges_each_change_once() {
    let mut sweep = versions(0, |_| 101.2);
    for seed in 1..8 {
        sweep.cases.extend(versions(seed, |_| 100.0).cases);
    }
    for (index, case) in sweep.cases.iter_mut().enumerate() {
        case.params.set(param::SIZE, 100 + index);
    }
    let text = prose(&sweep);
    assert_eq!(text.matches("Before").count(), 1, "{text}");
    assert_eq!(text.matches("its baseline").count(), 1, "{text}");
    let findings = findings(&sweep);
    let mut changes = findings.comparison().unwrap().changes(Role::Headline);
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
    after.environment.note("cpu", "another");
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
    let warnings = report::of(&findings, Format::Csv).unwrap().warnings;
    assert_eq!(warnings, ["cpu differs: absent before, another after"]);
    let gate = findings.comparison().unwrap().gate(5.0).unwrap();
    let tripped = report::at_the_gate(&findings, &gate.tripped[0]);
    assert!(
        tripped.starts_with("xdpgeneric receiver entry p50 +19.9% +/- 0.5%, in new"),
        "{tripped}"
    );
    // The change is above this limit, but its interval reaches below it.
    let gate = findings.comparison().unwrap().gate(19.6).unwrap();
    assert!(gate.tripped.is_empty() && gate.undecided.len() == 1);
}

#[test]
fn the_mail_names_a_change_that_its_table_does_not_show() {
    let mut after = usual(|_| {});
    for round in &mut after.cases[0].arms[2].rounds {
        round.receiver.as_mut().unwrap().total = std::iter::repeat_n(500, 100).collect();
    }
    assert_says(
        &words(&compared(usual(|_| {}), after).unwrap(), Format::Mail),
        &["Outside the table, receiver total", "under cls_bpf"],
    );
}

#[test]
fn results_with_nothing_in_common_are_refused_with_what_differs() {
    let mut sweep = usual(|_| {});
    sweep.cases.push(sweep.cases[0].clone());
    for (case, cache) in sweep.cases.iter_mut().zip([Cache::Hot, Cache::Cold]) {
        case.params.set(param::CACHE, cache);
    }
    let refusal = |after| compared(usual(|_| {}), after).unwrap_err().to_string();
    assert_says(&refusal(sweep), &["cache is absent in old and hot in new"]);
    assert_says(
        &refusal(record(vec![arm("tcx", 60, |_| {})])),
        &["cls_bpf in old and tcx in new"],
    );
}
