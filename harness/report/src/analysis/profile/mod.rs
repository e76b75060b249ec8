//! Where an arm's cost per packet goes, and where two arms' costs differ.

mod contrast;
mod copy;
mod costs;
mod lines;
mod owners;
mod pairs;
mod stacks;

pub use contrast::{Breakdown, Contrast, Item, Rank};
pub use copy::{CopyPart, CopySplit};
pub use costs::{Costs, OTHER, ProgramCosts};
pub use owners::Part;
pub use stacks::Stacks;

use std::collections::BTreeMap;

use super::case::Case;
use super::measured::Measured;
use crate::stats::{Counted, Samples, Summary};
use hookbench_record::model::{Label, Question, Unit};
use owners::Owner;

/// Of an arm's whole cost. A function with less has no row of its own.
const LEAST_SHARE_LISTED: f64 = 0.001;

/// All that the profiles of some findings show.
#[derive(Debug, Default)]
pub struct Profiles {
    /// For each profiled arm of each case.
    pub costs: Vec<Costs>,
    pub contrasts: Vec<Contrast>,
    pub copies: Vec<CopySplit>,
}

/// An arm, in one of the findings' cases.
#[derive(Debug, Clone, PartialEq)]
pub struct ArmOfCase {
    pub case: usize,
    pub label: Label,
}

impl Profiles {
    /// `matched` has the places of each case and its counterparts, where results are compared.
    pub(super) fn of(
        measured: &[Measured],
        cases: &[Case],
        question: Question,
        matched: &[Vec<Option<usize>>],
    ) -> Self {
        let of_case = |(index, case)| Profiled::all(index, case);
        let arms: Vec<Profiled> = measured.iter().enumerate().flat_map(of_case).collect();
        Self {
            costs: arms.iter().filter_map(Costs::of).collect(),
            contrasts: pairs::contrasts(&arms, cases, question, matched),
            copies: arms
                .iter()
                .filter_map(|arm| CopySplit::of(arm, &arms))
                .collect(),
        }
    }

    pub fn costs_of(&self, case: usize, label: &Label) -> Option<&Costs> {
        let mut all = self.costs.iter();
        all.find(|costs| costs.of.case == case && costs.of.label == *label)
    }
}

/// An arm that has samples.
struct Profiled<'a> {
    of: ArmOfCase,
    case: &'a Measured<'a>,
    summary: &'a Summary<'a>,
    samples: Samples,
    /// As the other tables have it.
    whole: Counted,
    /// For each call that has samples, by its place in the tree.
    owners: Vec<Option<Owner<'a>>>,
}

impl<'a> Profiled<'a> {
    fn all(index: usize, case: &'a Measured<'a>) -> Vec<Self> {
        if !case.case.has_profile() {
            return Vec::new();
        }
        // No neighbour and no set-up sways a count of instructions, so there each round is a batch.
        // A hundred intervals that are to hold together would be useless with three boots for batches.
        let by_round = (case.unit() == Unit::Instructions).then(|| {
            let (clock, batches) = (&case.record.clock, case.batches.by_single_rounds());
            Summary::of_case(
                case.case,
                &case.params,
                clock,
                &batches,
                case.windows.choice,
            )
        });
        let batched = by_round.as_ref().unwrap_or(&case.arms);
        let of_arm = |(summary, batched): (&'a Summary<'a>, &Summary)| {
            let samples = Samples::of(batched)?;
            let tree = &case.case.call_tree;
            let mut owners = vec![None; tree.calls.len()];
            for (call, _) in samples.calls() {
                owners[call as usize] = Some(Owner::of(tree.stack(call)));
            }
            Some(Self {
                of: ArmOfCase {
                    case: index,
                    label: summary.label().clone(),
                },
                case,
                summary,
                whole: Samples::of(summary)?.whole,
                samples,
                owners,
            })
        };
        case.arms.iter().zip(batched).filter_map(of_arm).collect()
    }

    /// Each stack that has samples, with its cost.
    fn stacks(&self) -> impl Iterator<Item = (&Owner<'a>, f64)> {
        let per_sample = self.samples.cost_of_one();
        let calls = self.samples.calls();
        calls.filter_map(move |(call, count)| {
            Some((self.owners[call as usize].as_ref()?, count * per_sample))
        })
    }

    fn cost(&self, is_wanted: impl Fn(&Owner<'a>) -> bool) -> Option<Counted> {
        let owner = |call: u32| self.owners[call as usize].as_ref();
        self.samples
            .cost(|call| owner(call).is_some_and(&is_wanted))
    }

    /// The cost of each value that `key` gives its stacks, the dearest first.
    fn ranked<K: Ord>(&self, key: impl Fn(&Owner<'a>) -> Option<K>) -> Vec<(K, f64)> {
        let mut costs = BTreeMap::<K, f64>::new();
        for (owner, cost) in self.stacks() {
            if let Some(key) = key(owner) {
                *costs.entry(key).or_default() += cost;
            }
        }
        let mut costs = Vec::from_iter(costs);
        costs.sort_by(|a, b| b.1.total_cmp(&a.1));
        costs
    }

    /// The same without the costs.
    fn by_cost<K: Ord>(&self, key: impl Fn(&Owner<'a>) -> Option<K>) -> Vec<K> {
        self.ranked(key).into_iter().map(|(key, _)| key).collect()
    }

    /// Those that cost enough to be listed, the dearest first.
    fn notable_functions(&self) -> Vec<&'a str> {
        let least = LEAST_SHARE_LISTED * self.whole.value();
        let ranked = self.ranked(|owner| Some(owner.function)).into_iter();
        let notable = ranked.filter(|(_, cost)| *cost >= least);
        notable.map(|(function, _)| function).collect()
    }
}
