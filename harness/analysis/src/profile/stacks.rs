//! One arm's samples by stack, as a flame graph takes them.

use std::collections::BTreeMap;

use super::attribution::Attribution;
use crate::stats::ArmStats;
use hookbench_record::{CallTree, Profile, Sampled};

#[derive(Debug)]
pub struct Stacks {
    pub profile: Profile,
    /// The samples of the selected windows. A stack has its outermost function first, joined by `;`.
    pub folded: BTreeMap<String, u64>,
}

impl Stacks {
    /// `None` if the arm has no samples.
    pub fn of(arm: &ArmStats, tree: &CallTree) -> Option<Self> {
        let profile = arm.result.profile.clone()?;
        let mut all = Sampled::default();
        if profile.scale.is_some() {
            arm.sampled().for_each(|(_, sampled)| all.add(sampled));
        } else {
            // Shares that belong to no cost aren't tied to that cost's windows either.
            let rounds = arm.result.rounds.iter();
            rounds
                .flat_map(|round| &round.sampled)
                .for_each(|sampled| all.add(sampled));
        }
        let mut folded = BTreeMap::<String, u64>::new();
        for (call, samples) in all.samples {
            let stack = Attribution::of(tree.stack(call)).folded();
            let sum = folded.entry(stack).or_default();
            *sum = sum.saturating_add(samples);
        }
        Some(Self { profile, folded }).filter(|stacks| stacks.samples() > 0.0)
    }

    pub fn samples(&self) -> f64 {
        self.folded.values().map(|&count| count as f64).sum()
    }

    /// Those of `--functions`, and user space, each with whether the kernel has a symbol for it.
    pub fn functions(&self) -> impl Iterator<Item = (&str, bool)> {
        let named = self
            .profile
            .functions
            .iter()
            .map(|(name, has)| (&**name, *has));
        named.chain([(Profile::USER, true)])
    }

    /// The percentage of samples in `function` or its callees. `None` if there is none, as
    /// happens when it was inlined: that must never read as 0%.
    pub fn share(&self, function: &str) -> Option<f64> {
        let stacks = self.folded.iter();
        let under = stacks.filter(|(stack, _)| stack.split(';').any(|f| f == function));
        let samples: f64 = under.map(|(_, &count)| count as f64).sum();
        (samples > 0.0).then(|| 100.0 * samples / self.samples())
    }
}
