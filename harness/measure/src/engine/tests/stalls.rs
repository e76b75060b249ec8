//! Traffic that stalls, or is sparse.

use super::*;

#[test]
fn a_short_stall_is_waited_out_without_a_restart() {
    for (plan, arm) in both_commands() {
        let usual = measure(&plan, Script::default());
        let outcome = measure(
            &plan,
            stalling(&arm, Stall::For(Duration::from_millis(300))),
        );
        outcome.assert_whole();
        assert_eq!(outcome.traffic_starts(), usual.traffic_starts());
    }
}

#[test]
fn the_windows_that_a_stall_spoils_are_counted() {
    let udp = Arm::from(Mode::Udp);
    let outcome = measure(
        &tx_plan(),
        stalling(&udp, Stall::For(Duration::from_millis(50))),
    );
    // Windows of 8, 16 and 32 ms begin during the stall.
    assert_eq!(arm_of(&outcome.record, &udp).retries.discarded_windows, 3);
}

#[test]
fn a_flow_that_stays_stalled_is_restarted_once() {
    // A default `run` has a flow on each of two links.
    for ((plan, arm), flows) in both_commands().into_iter().zip([2, 1]) {
        let usual = measure(&plan, Script::default());
        let outcome = measure(&plan, stalling(&arm, Stall::UntilRestart));
        outcome.assert_whole();
        assert_eq!(outcome.traffic_starts(), usual.traffic_starts() + flows);
        assert_eq!(arm_of(&outcome.record, &arm).retries.restarts, 1);
        assert!(arm_of(&usual.record, &arm).retries.is_none());
    }
}

#[test]
fn a_hook_that_stays_stalled_is_ruled_out_and_the_others_finish() {
    let [(plan, arm), _] = both_commands();
    let outcome = measure(&plan, stalling(&arm, Stall::Forever));
    outcome.assert_whole();
    let case = &outcome.record.cases[0];
    assert!(
        case.stalled
            .get(ArmName::of(arm.clone()))
            .unwrap()
            .starts_with("stalled the tcp-stream flow")
    );
    assert_eq!(case.arms.len(), plan.arms.len() - 1);
    assert!(
        case.arms
            .iter()
            .all(|other| other.label.arm != arm && other.outcome().is_some())
    );
}

#[test]
fn a_stall_of_the_only_hook_or_of_a_mode_fails_and_names_it() {
    let only_tc = RunOptions {
        hooks: vec![Hook::None, Hook::ClsBpf],
        ..RunOptions::defaults()
    };
    for (plan, arm, cause) in [
        (
            plan_run(&only_tc).unwrap(),
            Arm::from(Hook::ClsBpf),
            "pass stalls the tcp-stream flow under cls_bpf",
        ),
        (tx_plan(), Mode::Udp.into(), "none of udp's 150 frames"),
    ] {
        let outcome = measure(&plan, stalling(&arm, Stall::Forever));
        assert!(outcome.error().contains(cause), "{}", outcome.error());
        assert!(outcome.record.cases.is_empty());
    }
}

#[test]
fn sparse_traffic_gets_longer_windows_and_its_true_rate() {
    for (mut plan, arm) in both_with_foreign_traffic() {
        plan.arms = vec![ArmName::of(arm.clone())];
        let outcome = measure(
            &plan,
            Script {
                packets_per_second: 40.0,
                ..Script::default()
            },
        );
        outcome.assert_whole();
        for round in &arm_of(&outcome.record, &arm).rounds {
            let delivery = round.delivery.as_ref().unwrap();
            assert!(delivery.packets >= 8);
            assert!((35.0..45.0).contains(&delivery.per_second(delivery.packets)));
        }
    }
}

#[test]
fn traffic_that_is_not_ours_is_never_restarted() {
    for (plan, arm) in both_with_foreign_traffic() {
        let usual = measure(&plan, Script::default());
        let outcome = measure(&plan, stalling(&arm, Stall::UntilRestart));
        assert!(
            outcome.error().contains("zero samples"),
            "{}",
            outcome.error()
        );
        // Each fresh set-up has one start of its own.
        let restarts = |outcome: &Outcome| outcome.traffic_starts() - outcome.count(&Event::Renew);
        assert_eq!(restarts(&outcome), restarts(&usual));
    }
}
