//! The engine against a fake host, for `run` and `tx` alike.

mod audits;
mod fake;
mod gate;
mod quiet;
mod resets;
mod stalls;

use std::time::Duration;

use crate::host::LinkRole;
use crate::plan::{Plan, RunOptions, TxOptions, plan_run, plan_tx};
use fake::{Event, Outcome, Script, Stall, measure};
use hookbench_base::error::Interrupted;
use hookbench_record::model::{Arm, ArmName, Cache, Hook, Mode, Traffic};
use hookbench_record::{ArmResult, Record, StackFrame};

const ROUNDS: usize = 4;

fn with_rounds(mut plan: Plan) -> Plan {
    plan.effort.rounds = Some(ROUNDS);
    plan
}

fn run_plan() -> Plan {
    with_rounds(plan_run(&RunOptions::defaults()).unwrap())
}

fn tx_plan() -> Plan {
    with_rounds(plan_tx(&TxOptions::default()).unwrap())
}

/// Each command's default plan, with one of its arms.
fn both_commands() -> [(Plan, Arm); 2] {
    [
        (run_plan(), Hook::ClsBpf.into()),
        (tx_plan(), Mode::Udp.into()),
    ]
}

/// Each command's plan for traffic that someone else sends, with an arm that carries it.
fn both_with_foreign_traffic() -> [(Plan, Arm); 2] {
    let traffic_command = Some("sender".to_string());
    let run = RunOptions {
        traffic_command: traffic_command.clone(),
        ..RunOptions::defaults()
    };
    let tx = TxOptions {
        traffic_command,
        ..TxOptions::default()
    };
    [
        (with_rounds(plan_run(&run).unwrap()), Hook::None.into()),
        (with_rounds(plan_tx(&tx).unwrap()), Arm::Command),
    ]
}

fn stalling(arm: &Arm, stall: Stall) -> Script {
    Script {
        stall: Some((arm.clone(), stall)),
        ..Script::default()
    }
}

fn arm_of<'r>(record: &'r Record, arm: &Arm) -> &'r ArmResult {
    record.cases[0]
        .arms
        .iter()
        .find(|result| result.label.arm == *arm)
        .unwrap()
}

impl Outcome {
    #[track_caller]
    fn assert_whole(&self) {
        self.result.as_ref().unwrap();
        for arm in self.record.cases.iter().flat_map(|case| &case.arms) {
            assert_eq!(arm.rounds.len(), ROUNDS, "{}", arm.label);
            assert!(
                arm.rounds.iter().all(|round| round.packets() > 0),
                "{}",
                arm.label
            );
        }
        assert_eq!(self.events.last(), Some(&Event::TearDown));
    }

    fn error(&self) -> String {
        format!("{:#}", self.result.as_ref().unwrap_err())
    }

    fn count(&self, wanted: &Event) -> usize {
        self.events.iter().filter(|event| *event == wanted).count()
    }

    fn traffic_starts(&self) -> usize {
        self.events
            .iter()
            .filter(|event| matches!(event, Event::TrafficStarted(_)))
            .count()
    }
}

#[test]
fn every_arm_has_three_turns_in_every_round_and_the_order_changes() {
    fastrand::seed(1);
    let plan = tx_plan();
    let outcome = measure(&plan, Script::default());
    outcome.assert_whole();
    let turns: Vec<_> = outcome
        .events
        .iter()
        .filter(|e| matches!(e, Event::Turn(_)))
        .collect();
    let rounds: Vec<_> = turns.chunks(plan.arms.len()).collect();
    assert_eq!(rounds.len(), 3 * ROUNDS);
    for round in &rounds {
        assert!(
            plan.arms
                .iter()
                .all(|label| round.contains(&&Event::Turn(label.arm.clone())))
        );
    }
    assert!(rounds.iter().any(|round| *round != rounds[0]));
}

#[test]
fn tcx_alone_takes_its_turns_on_the_second_link_unless_the_payload_is_cold() {
    for (cache, role_of_tcx) in [(Cache::Hot, LinkRole::Tcx), (Cache::Cold, LinkRole::Shared)] {
        let options = RunOptions {
            caches: vec![cache],
            ..RunOptions::defaults()
        };
        let outcome = measure(&with_rounds(plan_run(&options).unwrap()), Script::default());
        outcome.assert_whole();
        let mut role = LinkRole::Shared;
        for event in outcome.events {
            match event {
                Event::UseLink(next) => role = next,
                Event::Turn(Arm::Hook(Hook::Tcx)) => assert_eq!(role, role_of_tcx),
                Event::Turn(_) => assert_eq!(role, LinkRole::Shared),
                _ => {}
            }
        }
    }
}

#[test]
fn an_arm_takes_only_the_passes_that_mean_something_for_it() {
    let outcome = measure(&run_plan(), Script::default());
    outcome.assert_whole();
    let passes_of = |hook: Hook| {
        let round = &arm_of(&outcome.record, &hook.into()).rounds[0];
        (round.receiver.is_some(), round.delivery.is_some())
    };
    assert_eq!(passes_of(Hook::None), (false, true));
    assert_eq!(passes_of(Hook::Xdpgeneric), (true, true));
    assert_eq!(passes_of(Hook::XdpgenericNolinear), (true, false));
}

#[test]
fn a_count_is_sent_exactly_and_never_twice() {
    let options = TxOptions {
        modes: vec![Mode::Udp],
        count: Some(1003),
        ..TxOptions::default()
    };
    let plan = plan_tx(&options).unwrap();
    let udp = Arm::from(Mode::Udp);
    let record = measure(&plan, Script::default()).record;
    let received: Vec<u64> = arm_of(&record, &udp)
        .rounds
        .iter()
        .map(|r| r.packets())
        .collect();
    assert_eq!(received, [335, 334, 334]);

    let stalled = measure(&plan, stalling(&udp, Stall::UntilRestart));
    assert!(stalled.error().contains("none of udp's 335 frames arrived"));
    assert_eq!(stalled.count(&Event::Turn(udp)), 1);
}

#[test]
fn a_default_arm_that_cannot_run_is_skipped_with_its_reason() {
    for (plan, arm) in both_commands() {
        let outcome = measure(
            &plan,
            Script {
                refused: vec![arm.clone()],
                ..Script::default()
            },
        );
        outcome.assert_whole();
        let case = &outcome.record.cases[0];
        assert_eq!(
            case.skipped.get(ArmName::of(arm.clone())),
            Some("this kernel lacks it")
        );
        assert_eq!(case.arms.len(), plan.arms.len() - 1);
        assert_eq!(outcome.count(&Event::Turn(arm)), 0);
    }
}

#[test]
fn a_named_arm_that_cannot_run_fails_before_any_measuring() {
    for (mut plan, arm) in both_commands() {
        plan.arms_were_named = true;
        let outcome = measure(
            &plan,
            Script {
                refused: vec![arm.clone()],
                ..Script::default()
            },
        );
        assert_eq!(
            outcome.error(),
            format!("{arm} can't run: this kernel lacks it")
        );
        assert!(
            !outcome
                .events
                .iter()
                .any(|event| matches!(event, Event::Turn(_)))
        );
    }
}

#[test]
fn a_job_with_nothing_but_a_baseline_left_fails() {
    for ((plan, _), cause) in both_commands()
        .into_iter()
        .zip(["no arm can run", "no mode can run"])
    {
        let mut refused: Vec<Arm> = plan.arms.iter().map(|label| label.arm.clone()).collect();
        refused.retain(|arm| *arm != Hook::None.into());
        let outcome = measure(
            &plan,
            Script {
                refused,
                ..Script::default()
            },
        );
        assert!(outcome.error().starts_with(cause), "{}", outcome.error());
    }
}

#[test]
fn an_interrupt_at_any_moment_keeps_only_whole_rounds() {
    for (mut plan, _) in both_commands() {
        plan.effort.rounds = Some(100);
        let mut most_rounds = 0;
        for milliseconds in (0..1500).step_by(37) {
            let interrupt_after = Some(Duration::from_millis(milliseconds));
            let outcome = measure(
                &plan,
                Script {
                    interrupt_after,
                    ..Script::default()
                },
            );
            assert!(outcome.result.unwrap_err().is::<Interrupted>());
            for case in &outcome.record.cases {
                assert!(case.rounds() >= most_rounds.max(1));
                assert_eq!(case.blocks.iter().sum::<usize>(), case.rounds());
                assert!(
                    case.arms
                        .iter()
                        .all(|arm| arm.rounds.len() == case.rounds())
                );
                most_rounds = case.rounds();
            }
        }
        assert!(most_rounds > 3);
    }
}

#[test]
fn each_block_has_a_fresh_set_up() {
    for (mut plan, _) in both_commands() {
        plan.effort.rounds = Some(30);
        let outcome = measure(&plan, Script::default());
        let blocks = &outcome.record.cases[0].blocks;
        assert_eq!((blocks.len(), blocks.iter().sum()), (12, 30));
        assert!(blocks.iter().all(|rounds| (2..=3).contains(rounds)));
        assert_eq!(outcome.count(&Event::Renew), blocks.len() - 1);
    }
}

#[test]
fn the_users_traffic_command_is_started_only_once() {
    let [(plan, _), _] = both_with_foreign_traffic();
    let outcome = measure(&plan, Script::default());
    assert_eq!(outcome.traffic_starts(), 1);
    assert_eq!(outcome.record.cases[0].blocks, [ROUNDS]);
}

#[test]
fn on_one_cpu_the_latency_comes_from_a_pass_of_its_own() {
    for (cache, from_latency_pass) in [(Cache::Hot, 1), (Cache::Remote, 0)] {
        let options = RunOptions {
            traffic: vec![Traffic::Xsk],
            caches: vec![cache],
            ..RunOptions::defaults()
        };
        let outcome = measure(&with_rounds(plan_run(&options).unwrap()), Script::default());
        outcome.assert_whole();
        let round = &arm_of(&outcome.record, &Hook::ClsBpf.into()).rounds[0];
        assert_eq!(round.oneway.as_ref().unwrap().max, from_latency_pass);
        let distances = &outcome.record.cases[0].distances;
        assert_eq!(
            distances.len(),
            if cache == Cache::Remote { ROUNDS } else { 0 }
        );
    }
}

#[test]
fn the_cases_of_one_job_share_their_rounds() {
    let plan = with_rounds(
        plan_run(&RunOptions {
            sizes: vec![300, 1514],
            ..RunOptions::defaults()
        })
        .unwrap(),
    );
    let outcome = measure(&plan, Script::default());
    outcome.assert_whole();
    assert_eq!(outcome.record.cases.len(), 2);
    assert_eq!(outcome.count(&Event::SetUp), 1);
    for size in [300, 1514] {
        assert!(outcome.count(&Event::TrafficStarted(Some(size))) >= ROUNDS / 2);
    }
}

#[test]
fn the_result_is_saved_between_blocks_and_between_jobs() {
    let traffic = vec![Traffic::TcpStream, Traffic::Xsk];
    let plan = with_rounds(
        plan_run(&RunOptions {
            traffic,
            ..RunOptions::defaults()
        })
        .unwrap(),
    );
    let outcome = measure(&plan, Script::default());
    outcome.assert_whole();
    let blocks: usize = outcome
        .record
        .cases
        .iter()
        .map(|case| case.blocks.len())
        .sum();
    assert_eq!(outcome.count(&Event::Checkpoint), blocks - 1);
}

#[test]
fn each_arm_is_sampled_in_every_round_while_it_is_in_force_and_keeps_its_rate() {
    for (mut plan, arm) in both_commands() {
        let plain = measure(&plan, Script::default());
        plan.profile = Some(Vec::new());
        let outcome = measure(&plan, Script::default());
        outcome.assert_whole();
        let tree = &outcome.record.cases[0].call_tree;
        let rounds = [&outcome, &plain].map(|of| &arm_of(&of.record, &arm).rounds);
        for (round, unsampled) in rounds[0].iter().zip(rounds[1]) {
            let calls = Vec::from_iter(round.sampled.as_ref().unwrap().samples.keys());
            assert_eq!(calls.len(), 1);
            assert_eq!(
                tree.stack(*calls[0]),
                [&StackFrame::Function(arm.to_string())]
            );
            assert!(round.packets().abs_diff(unsampled.packets()) <= 1);
        }
    }
}

#[test]
fn a_run_ends_with_its_finished_rounds_before_its_result_gets_too_large_to_open() {
    let mut plan = run_plan();
    (plan.effort.rounds, plan.max_bytes) = (Some(1000), 100_000);
    let outcome = measure(&plan, Script::default());
    assert!(outcome.error().contains("a larger one might not open"));
    let saved = hookbench_record::file::size_of(&outcome.record);
    assert!((100_000..120_000).contains(&saved), "{saved}");
}
