//! Groups a case's rounds into a few long stretches, whose figures are close to independent.
//!
//! Rounds on one set-up share its luck, and neighbouring rounds share the machine's mood. So an
//! interval comes from the spread between batches of whole, neighbouring blocks: the method of
//! batch means (Schmeiser, "Batch size effects in the analysis of simulation output", 1982).

use crate::record::Case;

/// With more, each is too short to outlast the correlation. With fewer, Student's t is huge.
const MOST_BATCHES: usize = 4;
/// Two runs or blocks say too little about their spread.
const FEWEST_UNITS: usize = 3;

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

#[derive(Debug, Clone)]
pub struct Batches {
    /// Each holds places in the case's rounds, in order.
    pub groups: Vec<Vec<usize>>,
    pub basis: Basis,
}

impl Batches {
    /// `rounds` are the places of the rounds that count, in order.
    pub fn new(case: &Case, rounds: &[usize]) -> Self {
        let runs = group_by_lengths(rounds, &case.runs);
        if runs.len() >= FEWEST_UNITS {
            return Self {
                basis: Basis::Runs(runs.len()),
                groups: runs,
            };
        }
        let blocks = group_by_lengths(rounds, &case.blocks);
        if blocks.len() >= FEWEST_UNITS {
            return Self {
                basis: Basis::Blocks(blocks.len()),
                groups: merge_neighbours(blocks),
            };
        }
        let singles = rounds.iter().map(|&round| vec![round]).collect();
        Self {
            basis: Basis::Rounds,
            groups: merge_neighbours(singles),
        }
    }

    /// With a batch for each block. That suits a ratio of two arms, from which the machine's
    /// mood has cancelled, so that only a set-up's luck is left.
    pub fn of_single_blocks(case: &Case, rounds: &[usize]) -> Self {
        let mut batches = Self::new(case, rounds);
        if let Basis::Blocks(_) = batches.basis {
            batches.groups = group_by_lengths(rounds, &case.blocks);
        }
        batches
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

fn merge_neighbours(units: Vec<Vec<usize>>) -> Vec<Vec<usize>> {
    let count = units.len();
    let batches = count.min(MOST_BATCHES);
    let mut groups = vec![Vec::new(); batches];
    for (index, unit) in units.into_iter().enumerate() {
        groups[index * batches / count].extend(unit);
    }
    groups
}
