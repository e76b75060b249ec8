//! When a run with `--fail-above` stops.

use std::time::Duration;

use super::fake::{Script, measure};
use crate::plan::{Plan, RunOptions, Version, plan_run};
use hookbench_analysis::{Decision, Findings, Gate};
use hookbench_record::Record;
use hookbench_record::model::{Family, Hook, Unit};
use hookbench_rewrite::Selection;

const LIMIT: f64 = 2.0;

fn plan(adjust: impl FnOnce(&mut RunOptions)) -> Plan {
    let mut options = RunOptions::defaults();
    options.baseline = Some(options.programs[0].clone());
    options.shared.effort.limit = Some(LIMIT);
    adjust(&mut options);
    plan_run(&options).unwrap()
}

/// With the whole seconds that it took.
fn decide(plan: &Plan, own: fn(bool, Duration) -> u64) -> (Decision, u64) {
    fastrand::seed(1);
    let script = Script {
        own: Some(own),
        packets_per_second: 1000.0,
        ..Script::default()
    };
    let outcome = measure(plan, script);
    outcome.result.unwrap();
    let is_sequential = plan.effort.is_sequential();
    assert!(
        outcome
            .record
            .cases
            .iter()
            .all(|case| case.looks.is_empty() != is_sequential)
    );
    let record = Record {
        complete: true,
        ..outcome.record
    };
    let findings = Findings::of(&record).unwrap();
    let gate = Gate::of(&findings, findings.versions.as_ref().unwrap(), LIMIT);
    (gate.decision(), outcome.elapsed.as_secs())
}

/// Up to `most`, and the same for a turn or so.
fn noise(time: Duration, most: u64) -> u64 {
    fastrand::Rng::with_seed(time.as_millis() as u64).u64(..=most)
}

#[test]
fn a_clear_answer_comes_at_the_first_look_and_no_sooner() {
    let plan = plan(|_| {});
    assert_eq!(decide(&plan, |_, _| 100), (Decision::Within, 5));
    let slower = |is_baseline, _| if is_baseline { 100 } else { 110 };
    assert_eq!(decide(&plan, slower), (Decision::Over, 5));
}

#[test]
fn noise_makes_it_go_on_to_a_later_look_and_at_most_to_the_last() {
    let plan = plan(|_| {});
    let (decision, seconds) = decide(&plan, |_, time| 80 + noise(time, 60));
    assert!(
        decision == Decision::Within && [13, 28, 60].contains(&seconds),
        "{seconds}"
    );
    let at_the_limit =
        |is_baseline: bool, time| 990 + noise(time, 20) + 20 * u64::from(!is_baseline);
    assert_eq!(decide(&plan, at_the_limit), (Decision::CouldNotTell, 60));
}

#[test]
fn a_version_that_is_slow_once_in_a_few_seconds_does_not_pass() {
    let in_bursts = |is_baseline: bool, time: Duration| {
        let is_in_burst = time.as_millis() % 4000 > 3900;
        if is_in_burst && !is_baseline {
            1000
        } else {
            100
        }
    };
    assert_ne!(decide(&plan(|_| {}), in_bursts).0, Decision::Within);
}

#[test]
fn each_case_has_its_own_time_and_a_duration_is_always_spent() {
    let sweep = plan(|options| {
        options.sizes = vec![256, 512];
        options.flows = vec![1, 2];
    });
    assert_eq!(decide(&sweep, |_, _| 100), (Decision::Within, 20));
    let fixed = plan(|options| options.shared.effort.duration = Some(Duration::from_secs(8)));
    assert_eq!(decide(&fixed, |_, _| 100), (Decision::Within, 8));
}

#[test]
fn tc_is_left_out_only_where_it_could_show_nothing_more() {
    let hooks = |newer, older, unit| {
        let open = |name| Selection::open(name, Family::Xdp).unwrap();
        let plan = plan(|options| {
            (options.programs, options.baseline) = (vec![open(newer)], Some(open(older)));
            options.unit = unit;
        });
        let labels = plan.arms.into_iter().filter(|label| !label.is_baseline());
        Vec::from_iter(labels.filter_map(|label| label.arm.hook()))
    };
    assert_eq!(hooks("parse", "parse", Unit::Ns), [Hook::Xdpgeneric]);
    for (newer, older, unit) in [
        ("payload", "parse", Unit::Ns),
        ("redirect", "redirect", Unit::Ns),
        ("parse", "parse", Unit::Instructions),
    ] {
        assert_eq!(hooks(newer, older, unit), [Hook::Xdpgeneric, Hook::ClsBpf]);
    }
}

#[test]
fn a_version_must_still_load_at_the_hook_that_is_left_out() {
    let stopped = |version| {
        let script = Script {
            own: Some(|_, _| 100),
            refused_version: Some((Hook::ClsBpf, version)),
            ..Script::default()
        };
        let record = measure(
            &plan(|options| options.shared.effort.rounds = Some(4)),
            script,
        )
        .record;
        let versions = Findings::of(&record).unwrap().versions.unwrap();
        Vec::from_iter(
            versions
                .problems
                .stopped
                .iter()
                .map(|found| found.arm.to_string()),
        )
    };
    assert_eq!(stopped(Version::Main), ["cls_bpf"]);
    assert_eq!(stopped(Version::Baseline), [""; 0]);
}

#[test]
fn however_short_the_duration_it_has_four_set_ups() {
    let plan = plan(|options| options.shared.effort.duration = Some(Duration::from_millis(100)));
    assert_eq!(
        measure(&plan, Script::default()).record.cases[0]
            .blocks
            .len(),
        4
    );
}
