//! Sorts a case's rounds by the state that the machine was in, so that no figure is an average
//! of two states that it never had.

use super::levels;
use crate::model::param;
use crate::record::{ArmResult, Case, Clock, Round};

/// Two CPUs that share a cache are several times nearer than two that don't, while repeats of
/// one distance mostly differ by a fifth or so.
const SAME_DISTANCE_RATIO: f64 = 1.5;
/// Over a hundred rounds, one distance has been seen to range from 33 to 70 ns.
const WIDEST_RANGE_OF_ONE_DISTANCE: f64 = 2.5;
/// A level that one arm alone has counts as the machine's only if it lasted: a step, or a step
/// and back. Otherwise it is the luck of that arm's set-ups, and belongs inside the margin.
const MOST_CHANGES_OF_LEVEL: usize = 2;
const FEWEST_FAST_ROUNDS: usize = 3;

/// The rounds of a case that had one distance between their CPUs, as places in order.
#[derive(Debug, Clone, PartialEq)]
pub struct Stratum {
    pub rounds: Vec<usize>,
    /// Those at the machine's faster speed. All of them, if it had one speed.
    pub fast: Vec<usize>,
    /// Those at its slower speed. A round in which the speed changed is in neither.
    pub slow: Vec<usize>,
}

impl Stratum {
    /// At least one, the nearest first. `all_cases` are those of the result that holds `case`.
    pub fn all(case: &Case, all_cases: &[Case], clock: &Clock) -> Vec<Self> {
        let arms = arms_in_the_same_rounds(case, all_cases);
        by_distance(case)
            .into_iter()
            .map(|rounds| Self::by_speed(&arms, clock, rounds))
            .collect()
    }

    /// Other work on the core only ever adds time, so the faster level is the machine's own.
    fn by_speed(arms: &[&ArmResult], clock: &Clock, rounds: Vec<usize>) -> Self {
        let is_timed = arms.iter().any(|arm| arm.rounds[0].receiver.is_some());
        let cost = |round: &Round| {
            if is_timed {
                return round
                    .receiver
                    .as_ref()?
                    .entry
                    .distribution(clock.resolution)
                    .quantile(0.5);
            }
            let delivery = round.delivery.as_ref()?;
            Some(delivery.elapsed as f64 / delivery.packets as f64)
        };
        let mut stepping: Vec<Vec<bool>> = arms
            .iter()
            .filter_map(|arm| slow_rounds(arm, &rounds, cost))
            .collect();
        if let [only] = &stepping[..] {
            let changes = only.windows(2).filter(|pair| pair[0] != pair[1]).count();
            if changes > MOST_CHANGES_OF_LEVEL {
                stepping.clear();
            }
        }
        let mut fast = Vec::new();
        let mut slow = Vec::new();
        for (index, &round) in rounds.iter().enumerate() {
            if stepping.iter().all(|is_slow| !is_slow[index]) {
                fast.push(round);
            } else if stepping.iter().all(|is_slow| is_slow[index]) {
                slow.push(round);
            }
        }
        if slow.is_empty() || fast.len() < FEWEST_FAST_ROUNDS {
            return Self {
                fast: rounds.clone(),
                slow: Vec::new(),
                rounds,
            };
        }
        Self { rounds, fast, slow }
    }
}

/// The cases of a job are interleaved so as to be compared, so they keep or lose a round together.
/// That can't hold across CPUs, where each case has its own distance in a round.
fn arms_in_the_same_rounds<'c>(case: &'c Case, all_cases: &'c [Case]) -> Vec<&'c ArmResult> {
    if case.job.is_none() || !case.distances.is_empty() {
        return case.arms.iter().collect();
    }
    let kernel = case.params.get(param::KERNEL);
    let is_of_same_job = |other: &&Case| {
        other.job == case.job
            && other.rounds() == case.rounds()
            && other.params.get(param::KERNEL) == kernel
    };
    all_cases
        .iter()
        .filter(is_of_same_job)
        .flat_map(|other| &other.arms)
        .collect()
}

/// For each of `rounds`, whether the arm was at the higher of two levels. `None` if it had one.
fn slow_rounds(
    arm: &ArmResult,
    rounds: &[usize],
    cost: impl Fn(&Round) -> Option<f64>,
) -> Option<Vec<bool>> {
    let mut costs = Vec::new();
    for &round in rounds {
        costs.push(cost(&arm.rounds[round]).filter(|cost| cost.is_normal())?);
    }
    let threshold = levels::threshold(&costs)?;
    Some(costs.iter().map(|&cost| cost > threshold).collect())
}

pub fn is_same_distance(a: f64, b: f64) -> bool {
    a.max(b) <= SAME_DISTANCE_RATIO * a.min(b)
}

/// A round in which the CPUs moved has no one distance. It is left out, unless all are like that.
fn by_distance(case: &Case) -> Vec<Vec<usize>> {
    let mut steady = Vec::new();
    for (round, &[before, after]) in case.distances.iter().enumerate() {
        if is_same_distance(before, after) {
            steady.push((before.midpoint(after), round));
        }
    }
    if steady.is_empty() {
        return vec![(0..case.rounds()).collect()];
    }
    steady.sort_by(|a, b| a.0.total_cmp(&b.0));
    split_at_gaps(&steady)
}

/// Cuts distances and their rounds, sorted by distance, at the widest gaps.
fn split_at_gaps(sorted: &[(f64, usize)]) -> Vec<Vec<usize>> {
    let gap_before = |index: usize| sorted[index].0 / sorted[index - 1].0;
    let range = sorted[sorted.len() - 1].0 / sorted[0].0;
    let widest = (1..sorted.len()).max_by(|&a, &b| gap_before(a).total_cmp(&gap_before(b)));
    if let Some(cut) = widest
        && (gap_before(cut) > SAME_DISTANCE_RATIO || range > WIDEST_RANGE_OF_ONE_DISTANCE)
    {
        return [split_at_gaps(&sorted[..cut]), split_at_gaps(&sorted[cut..])].concat();
    }
    let mut rounds: Vec<usize> = sorted.iter().map(|&(_, round)| round).collect();
    rounds.sort();
    vec![rounds]
}
