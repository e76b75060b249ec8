//! Groups a case's rounds into a few long batches, whose figures are nearly independent.
//!
//! Rounds on one set-up share a per-setup bias, and neighbouring rounds are autocorrelated. So an
//! interval comes from the variance between batches of whole, consecutive set-ups: the method of
//! batch means (Schmeiser, "Batch size effects in the analysis of simulation output", 1982).

use super::sequential::pocock_level;
use crate::thresholds::{ALPHA, MAX_BATCHES, MAX_QUIET_BATCHES, MIN_BATCH_WEIGHT, MIN_BATCHES};
use hookbench_record::Case;

/// What the batches are made of.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum BatchUnit {
    /// This many separate runs, each a batch of its own.
    Runs(usize),
    /// This many blocks of rounds, each on a fresh set-up.
    Blocks(usize),
    /// Single rounds, so that the interval leaves out the per-setup bias.
    Rounds,
}

/// Lists of the indexes of rounds, in order.
type Groups = Vec<Vec<usize>>;
/// The weight of a run, a block or a single round.
type Weigh<'a> = &'a dyn Fn(&[usize]) -> f64;

#[derive(Debug, Clone)]
pub struct Batches {
    pub groups: Groups,
    pub unit: BatchUnit,
    /// The significance level of each interval. It is stricter where the run could stop on its figures.
    pub(super) alpha: f64,
}

impl Batches {
    /// `rounds` are the indexes of the rounds that count, in order.
    pub fn new(case: &Case, rounds: &[usize]) -> Self {
        Self::weighted(case, rounds, &|_| 1.0, MAX_BATCHES)
    }

    /// `quiet_time` is that of each of the case's rounds. The batches get about equal shares of it.
    pub fn of_quiet_windows(case: &Case, rounds: &[usize], quiet_time: &[f64]) -> Self {
        let weight = |unit: &[usize]| unit.iter().map(|&round| quiet_time[round]).sum();
        Self::weighted(case, rounds, &weight, MAX_QUIET_BATCHES)
    }

    fn weighted(case: &Case, rounds: &[usize], weight: Weigh, max: usize) -> Self {
        let units = |lengths| join_weightless(split_by_lengths(rounds, lengths), weight);
        let (runs, blocks) = (units(&case.runs), units(&case.blocks));
        let (unit, groups) = if runs.len() >= MIN_BATCHES {
            (BatchUnit::Runs(runs.len()), runs)
        } else if blocks.len() >= MIN_BATCHES {
            (BatchUnit::Blocks(blocks.len()), merge(blocks, weight, max))
        } else {
            let singles = join_weightless(rounds.chunks(1).map(Vec::from).collect(), weight);
            (BatchUnit::Rounds, merge(singles, weight, MAX_BATCHES))
        };
        Self {
            groups,
            unit,
            alpha: pocock_level(&case.looks, ALPHA),
        }
    }

    /// With a batch for each block. That suits a ratio of two arms, in which drift cancels and only the
    /// per-setup bias is left.
    pub fn by_single_blocks(&self, case: &Case) -> Self {
        let mut batches = self.clone();
        if let BatchUnit::Blocks(_) = self.unit {
            batches.groups = split_by_lengths(&self.groups.concat(), &case.blocks);
        }
        batches
    }

    /// With a batch for each round.
    pub fn by_single_rounds(&self) -> Self {
        Self {
            groups: self.rounds().map(|round| vec![round]).collect(),
            unit: BatchUnit::Rounds,
            alpha: self.alpha,
        }
    }

    /// The indexes of all the rounds that count.
    pub fn rounds(&self) -> impl Iterator<Item = usize> + Clone {
        self.groups.iter().flatten().copied()
    }
}

/// Splits `rounds` where units of these lengths end. A unit that has none of them is left out.
fn split_by_lengths(mut rounds: &[usize], lengths: &[usize]) -> Groups {
    let mut groups = Vec::new();
    let mut end = 0;
    for length in lengths {
        end += length;
        let (inside, rest) = rounds.split_at(rounds.partition_point(|&round| round < end));
        groups.extend((!inside.is_empty()).then(|| inside.to_vec()));
        rounds = rest;
    }
    groups
}

/// A unit without quiet windows still has its counts, so it joins a neighbour.
fn join_weightless(units: Groups, weight: Weigh) -> Groups {
    let mut joined = Groups::new();
    for unit in units {
        match joined.last_mut() {
            Some(last) if weight(last).min(weight(&unit)) == 0.0 => last.extend(unit),
            _ => joined.push(unit),
        }
    }
    joined
}

/// A unit goes to the batch in whose share of the weight it begins. No batch stays empty.
fn merge(units: Groups, weight: Weigh, max_batches: usize) -> Groups {
    let count = units.len();
    let batches = units.len().min(max_batches);
    let total: f64 = units.iter().map(|unit| weight(unit)).sum();
    let mut groups = Groups::new();
    let mut so_far = 0.0;
    for (index, unit) in units.into_iter().enumerate() {
        let by_weight = (so_far * batches as f64 / total) as usize;
        so_far += weight(&unit);
        let to_come = batches - groups.len();
        let begins_batch = to_come > 0 && (by_weight >= groups.len() || count - index == to_come);
        match groups.last_mut() {
            Some(last) if !begins_batch => last.extend(unit),
            _ => groups.push(unit),
        }
    }
    join_light(groups, weight)
}

/// A batch below [`MIN_BATCH_WEIGHT`] joins the lighter of its neighbours.
fn join_light(mut groups: Groups, weight: Weigh) -> Groups {
    let total: f64 = groups.iter().map(|group| weight(group)).sum();
    let min_weight = MIN_BATCH_WEIGHT * total / groups.len() as f64;
    while groups.len() > MIN_BATCHES
        && let Some(light) = groups.iter().position(|group| weight(group) < min_weight)
    {
        let weight_at = |at: usize| groups.get(at).map_or(f64::INFINITY, |group| weight(group));
        let first = match light.checked_sub(1) {
            Some(before) if weight_at(before) <= weight_at(light + 1) => before,
            _ => light,
        };
        let second = groups.remove(first + 1);
        groups[first].extend(second);
    }
    groups
}
