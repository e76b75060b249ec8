//! How often the margins that sentences give hold the truth, on a noisy machine.

use super::made_up::{Machine, compared, findings};
use hookbench_analysis::stats::{Estimate, Significance};
use hookbench_analysis::{CopyCost, Tier};

const TRIALS: u64 = 100;

pub fn holds(estimate: Estimate, truth: f64) -> bool {
    (estimate.value - truth).abs() <= estimate.margin.unwrap()
}

#[test]
fn the_linearization_costs_interval_holds_the_truth() {
    let is_right = |&seed: &u64| {
        let record =
            Machine::new(seed, 2).steady(&[("xdpgeneric", 400.0), ("xdpgeneric-nolinear", 100.0)]);
        let case = findings(&record).cases.remove(0);
        let CopyCost::Is(cost) = case.linearization.unwrap().headline else {
            panic!("no cost");
        };
        assert!(cost.differs());
        holds(cost.estimate, 300.0)
    };
    let right = (0..TRIALS).filter(is_right).count();
    assert!(right >= 88, "{right}");
}

#[test]
fn equal_hooks_are_seldom_told_apart() {
    let is_wrong = |&seed: &u64| {
        let record = Machine::new(seed, 2).steady(&[("xdpgeneric", 300.0), ("cls_bpf", 300.0)]);
        let case = findings(&record).cases.remove(0);
        case.advice.unwrap().ranking().unwrap().saving.differs()
    };
    let wrong = (0..TRIALS).filter(is_wrong).count();
    assert!(wrong <= 9, "{wrong}");
}

#[test]
fn no_difference_is_claimed_only_where_the_whole_interval_is_near_zero() {
    let [mut same, mut near_misses] = [0; 2];
    for seed in 0..TRIALS {
        // Machines that differ in bias, and hardly wander.
        let [before, after] = [(seed, 1000.0), (TRIALS + seed, 1020.0)].map(|(seed, time)| {
            let mut machine = Machine::new(seed, 2);
            machine
                .slowness
                .iter_mut()
                .for_each(|slowness| *slowness = slowness.powf(0.2));
            machine.steady(&[("cls_bpf", time)])
        });
        let findings = compared(before, after).unwrap();
        let change = findings
            .comparison()
            .unwrap()
            .changes(Tier::Primary)
            .next()
            .unwrap();
        let Estimate { value, margin } = change.difference.in_percent().unwrap();
        let margin = margin.unwrap();
        let is_same = change.difference.significance() == Significance::Equivalent;
        assert_eq!(
            is_same,
            value.abs() <= margin && value.abs() + margin <= 5.0
        );
        same += usize::from(is_same);
        near_misses += usize::from(!is_same && value.abs() <= margin && margin <= 5.0);
    }
    assert!(same > 5 && near_misses > 5, "{same} and {near_misses}");
}
