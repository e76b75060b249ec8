//! An arm that has samples, and the cost of any subset of them.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::attribution::Attribution;
use crate::case_stats::CaseStats;
use crate::stats::{ArmStats, ProfileSamples, SampledCost};
use crate::thresholds::MIN_FUNCTION_SHARE;
use hookbench_record::model::{ArmName, Unit};

#[derive(Debug, Clone, PartialEq)]
pub struct ArmId {
    pub case: usize,
    pub label: ArmName,
}

pub struct ProfiledArm<'a> {
    pub id: ArmId,
    pub case: &'a CaseStats<'a>,
    pub stats: &'a ArmStats<'a>,
    pub samples: ProfileSamples,
    /// As the other tables have it.
    pub whole: SampledCost,
    /// For each call that has samples, by its index in the tree.
    stacks: Vec<Option<Attribution<'a>>>,
}

impl<'a> ProfiledArm<'a> {
    pub fn all(case: &'a CaseStats<'a>) -> Vec<Self> {
        // No neighbour and no set-up biases a count of instructions, so there each round is a batch.
        // A hundred simultaneous intervals would be useless with three boots for batches.
        let by_round = (case.unit() == Unit::Instructions && case.result.has_profile())
            .then(|| case.rebatched(&case.batches.by_single_rounds(), case.windows.filter));
        let of_arm = |(stats, batched): (&'a ArmStats<'a>, &ArmStats)| {
            let samples = ProfileSamples::of(batched)?;
            let tree = &case.result.call_tree;
            let mut stacks = vec![None; tree.calls.len()];
            for (call, _) in samples.calls() {
                stacks[call as usize] = Some(Attribution::of(tree.stack(call)));
            }
            Some(Self {
                id: ArmId {
                    case: case.index,
                    label: stats.label.clone(),
                },
                case,
                stats,
                whole: ProfileSamples::of(stats)?.whole,
                samples,
                stacks,
            })
        };
        let batched = by_round.as_ref().unwrap_or(&case.arms);
        case.arms.iter().zip(batched).filter_map(of_arm).collect()
    }

    pub fn cost(&self, is_wanted: impl Fn(&Attribution<'a>) -> bool) -> Option<SampledCost> {
        let stack = |call: u32| self.stacks[call as usize].as_ref();
        self.samples
            .cost(|call| stack(call).is_some_and(&is_wanted))
    }

    /// The values that `key` gives its stacks, the costliest first, down to `min_cost`.
    pub fn ranked<K: Ord>(
        &self,
        min_cost: f64,
        key: impl Fn(&Attribution<'a>) -> Option<K>,
    ) -> Vec<K> {
        let mut costs = BTreeMap::<K, f64>::new();
        for (call, cost) in self.samples.calls() {
            if let Some(key) = self.stacks[call as usize].as_ref().and_then(&key) {
                *costs.entry(key).or_default() += cost;
            }
        }
        costs.retain(|_, cost| *cost >= min_cost);
        let sorted = costs.into_iter().sorted_by(|a, b| b.1.total_cmp(&a.1));
        sorted.map(|(key, _)| key).collect()
    }

    /// Those that cost enough to be listed, the costliest first.
    pub fn listed_functions(&self) -> Vec<&'a str> {
        let min_cost = MIN_FUNCTION_SHARE * self.whole.value();
        self.ranked(min_cost, |stack| Some(stack.function))
    }
}
