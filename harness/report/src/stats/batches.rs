//! Groups a case's rounds into a few long stretches, whose figures are close to independent.
//!
//! Rounds on one set-up share its luck, and neighbouring rounds share the machine's mood. So an
//! interval comes from the spread between batches of whole, neighbouring blocks: the method of
//! batch means (Schmeiser, "Batch size effects in the analysis of simulation output", 1982).

use super::estimate::MISS_RATE;
use super::sequential::pocock_level;
use hookbench_record::Case;

/// With more, each is too short to outlast the correlation. With fewer, Student's t is huge.
const MOST_BATCHES: usize = 4;
/// Quiet windows are spared the neighbour, who causes most of that correlation.
const MOST_QUIET_BATCHES: usize = 8;
/// Two runs or blocks say too little about their spread.
const FEWEST_UNITS: usize = 3;
/// A batch with less than this part of an equal share is too slight to stand alone.
const LEAST_OF_A_SHARE: f64 = 0.5;

/// What the batches are made of.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Basis {
    /// This many separate runs, each a batch of its own.
    Runs(usize),
    /// This many blocks, each on a fresh set-up.
    Blocks(usize),
    /// Rounds alone, so that a set-up's luck is outside the interval.
    Rounds,
}

/// How much a run, a block or a single round counts for, given the places of its rounds.
type Weigh<'a> = &'a dyn Fn(&[usize]) -> f64;

#[derive(Debug, Clone)]
pub struct Batches {
    /// Each holds places in the case's rounds, in order.
    pub groups: Vec<Vec<usize>>,
    pub basis: Basis,
    /// Of each interval. It is stricter where the run could stop on its figures.
    pub(super) level: f64,
}

impl Batches {
    /// `rounds` are the places of the rounds that count, in order.
    pub fn new(case: &Case, rounds: &[usize]) -> Self {
        Self::weighted(case, rounds, &|_| 1.0, MOST_BATCHES)
    }

    /// `quiet_time` is that of each of the case's rounds. The batches get about equal shares of it.
    pub fn of_quiet_windows(case: &Case, rounds: &[usize], quiet_time: &[f64]) -> Self {
        let weight_of = |unit: &[usize]| unit.iter().map(|&round| quiet_time[round]).sum();
        Self::weighted(case, rounds, &weight_of, MOST_QUIET_BATCHES)
    }

    fn weighted(case: &Case, rounds: &[usize], weight_of: Weigh, most: usize) -> Self {
        let units = |lengths| join_unused(group_by_lengths(rounds, lengths), weight_of);
        let (runs, blocks) = (units(&case.runs), units(&case.blocks));
        let (basis, groups) = if runs.len() >= FEWEST_UNITS {
            (Basis::Runs(runs.len()), runs)
        } else if blocks.len() >= FEWEST_UNITS {
            let basis = Basis::Blocks(blocks.len());
            (basis, merge_neighbours(blocks, weight_of, most))
        } else {
            let singles = rounds.iter().map(|&round| vec![round]).collect();
            let singles = join_unused(singles, weight_of);
            (
                Basis::Rounds,
                merge_neighbours(singles, weight_of, MOST_BATCHES),
            )
        };
        Self {
            groups,
            basis,
            level: pocock_level(&case.looks, MISS_RATE),
        }
    }

    /// The same with a batch for each block. That suits a ratio of two arms, from which the machine's
    /// mood has cancelled, so that only a set-up's luck is left.
    pub fn by_single_blocks(&self, case: &Case) -> Self {
        let mut batches = self.clone();
        if let Basis::Blocks(_) = self.basis {
            batches.groups = group_by_lengths(&Vec::from_iter(self.rounds()), &case.blocks);
        }
        batches
    }

    /// The same with a batch for each round.
    pub fn by_single_rounds(&self) -> Self {
        Self {
            groups: self.rounds().map(|round| vec![round]).collect(),
            basis: Basis::Rounds,
            level: self.level,
        }
    }

    /// The places of all the rounds that count.
    pub fn rounds(&self) -> impl Iterator<Item = usize> + Clone {
        self.groups.iter().flatten().copied()
    }
}

/// Splits `rounds` where units of these lengths end. A unit that has none of them is left out.
fn group_by_lengths(mut rounds: &[usize], lengths: &[usize]) -> Vec<Vec<usize>> {
    let mut groups = Vec::new();
    let mut end = 0;
    for length in lengths {
        end += length;
        let (inside, rest) = rounds.split_at(rounds.partition_point(|&round| round < end));
        if !inside.is_empty() {
            groups.push(inside.to_vec());
        }
        rounds = rest;
    }
    groups
}

/// A unit of which nothing is used still has its counts, so it goes with a neighbour.
fn join_unused(units: Vec<Vec<usize>>, weight_of: Weigh) -> Vec<Vec<usize>> {
    let mut joined: Vec<Vec<usize>> = Vec::new();
    for unit in units {
        match joined.last_mut() {
            Some(last) if weight_of(last).min(weight_of(&unit)) == 0.0 => {
                last.extend(unit);
            }
            _ => joined.push(unit),
        }
    }
    joined
}

/// A unit goes to the batch in whose share of the weight it begins. No batch stays empty.
fn merge_neighbours(units: Vec<Vec<usize>>, weight_of: Weigh, most: usize) -> Vec<Vec<usize>> {
    let count = units.len();
    let batches = count.min(most);
    let whole: f64 = units.iter().map(|unit| weight_of(unit)).sum();
    let mut groups: Vec<Vec<usize>> = Vec::new();
    let mut so_far = 0.0;
    for (index, unit) in units.into_iter().enumerate() {
        let by_weight = (so_far * batches as f64 / whole) as usize;
        so_far += weight_of(&unit);
        let to_come = batches - groups.len();
        let begins_batch = to_come > 0 && (by_weight >= groups.len() || count - index == to_come);
        match groups.last_mut() {
            Some(last) if !begins_batch => last.extend(unit),
            _ => groups.push(unit),
        }
    }
    join_slight(groups, weight_of)
}

/// Batches count alike in an interval, so the scatter of one with a single quiet window would pass
/// for that of all. Such a batch goes with the lighter of its neighbours.
fn join_slight(mut groups: Vec<Vec<usize>>, weight_of: Weigh) -> Vec<Vec<usize>> {
    let whole: f64 = groups.iter().map(|group| weight_of(group)).sum();
    let least = LEAST_OF_A_SHARE * whole / groups.len() as f64;
    while groups.len() > FEWEST_UNITS {
        let weights: Vec<f64> = groups.iter().map(|group| weight_of(group)).collect();
        let Some(slight) = weights.iter().position(|&weight| weight < least) else {
            break;
        };
        let weight_at = |at: usize| weights.get(at).copied().unwrap_or(f64::INFINITY);
        let first = match slight.checked_sub(1) {
            Some(before) if weight_at(before) <= weight_at(slight + 1) => before,
            _ => slight,
        };
        let second = groups.remove(first + 1);
        groups[first].extend(second);
    }
    groups
}
