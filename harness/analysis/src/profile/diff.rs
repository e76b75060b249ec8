//! The difference between two arms' costs, by function and by line.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::arm::{ArmId, ProfiledArm};
use super::attribution::Attribution;
use super::lines;
use crate::change::{Tier, between_runs};
use crate::stats::{DiffVariance, Difference, Estimate, SampledCost};
use crate::thresholds::MAX_PROFILE_ROWS;
use hookbench_record::Code;

#[derive(Debug)]
pub struct ProfileDiff {
    pub before: ArmId,
    pub after: ArmId,
    pub tier: Tier,
    /// Whether the two sides may have had different sources.
    pub has_two_versions: bool,
    /// They add up to the whole cost.
    pub functions: Breakdown<String>,
    /// They add up to the program's cost. Only where both sides run a user's program.
    pub lines: Option<Breakdown<Code>>,
}

/// A cost on both sides, and what it is made of.
#[derive(Debug)]
pub struct Breakdown<T> {
    pub whole: DiffItem,
    /// The largest difference first. Their intervals are simultaneous.
    pub items: Vec<(T, DiffItem)>,
    /// The whole minus all the items.
    pub other: DiffItem,
    /// At index N: the whole minus the first N of the items that differ.
    rests: Vec<DiffItem>,
}

#[derive(Debug, Clone, Copy)]
pub struct DiffItem {
    /// Before and after. `None` on a side that has no sample of it.
    pub costs: [Option<f64>; 2],
    /// After minus before.
    pub difference: Difference,
}

impl DiffItem {
    fn size(&self) -> f64 {
        self.difference.estimate.value.abs()
    }
}

impl<T> Breakdown<T> {
    /// The first of the items that differ significantly, and the whole minus those.
    pub fn top(&self, max: usize) -> (Vec<&(T, DiffItem)>, DiffItem) {
        let differing = self.items.iter().filter(|of| of.1.difference.differs());
        let top = differing.take(max.min(MAX_PROFILE_ROWS)).collect_vec();
        let rest = self.rests[top.len()];
        (top, rest)
    }

    /// How far those differences lie beyond their margins, in all.
    pub(super) fn excess(&self) -> f64 {
        let beyond = |item: &DiffItem| item.size() - item.difference.estimate.margin.unwrap_or(0.0);
        let (top, _) = self.top(MAX_PROFILE_ROWS);
        top.iter().map(|(_, item)| beyond(item)).sum()
    }
}

/// Two arms that are to be compared.
#[derive(Clone, Copy)]
pub struct ArmPair<'p, 'a> {
    pub sides: [&'p ProfiledArm<'a>; 2],
    /// How many diffs are read together with this one, itself included.
    pub family: usize,
}

impl<'a> ArmPair<'_, 'a> {
    pub fn diff(self, tier: Tier) -> Option<ProfileDiff> {
        let [before, after] = self.sides.map(|arm| arm.id.clone());
        let has_two_versions =
            before.label.is_baseline() != after.label.is_baseline() || before.case != after.case;
        // Two versions at two hooks have nothing to say about a line.
        let has_like_lines = !has_two_versions || tier != Tier::CsvOnly;
        Some(ProfileDiff {
            before,
            after,
            tier,
            has_two_versions,
            functions: self.functions()?,
            lines: has_like_lines.then(|| self.lines()).flatten(),
        })
    }

    fn functions(self) -> Option<Breakdown<String>> {
        let names = self.sides.map(ProfiledArm::listed_functions).concat();
        let items = names
            .into_iter()
            .unique()
            .map(|name| (name.into(), [Some(name); 2]));
        let whole = self.sides.map(|arm| arm.whole.clone());
        self.breakdown(whole, items.collect(), |stack| Some(stack.function))
    }

    fn lines(self) -> Option<Breakdown<Code>> {
        let seen = self.sides.map(|arm| arm.ranked(0.0, |stack| stack.code));
        let are_users = self.sides.iter().all(|arm| arm.case.has_users_program());
        let [older, newer] = self.sides.map(|arm| arm.ranked(0.0, Attribution::line));
        // If one side has no line info, every line of the other would seem new.
        if !are_users || seen.iter().any(Vec::is_empty) || older.is_empty() != newer.is_empty() {
            return None;
        }
        let lines = lines::counterparts(&BTreeSet::from_iter(older), &BTreeSet::from_iter(newer));
        let lines = lines
            .iter()
            .map(|pair| pair.map(|line| line.cloned().map(Code::Line)));
        let others = [Code::NoLine, Code::Rewrite, Code::Counter].into_iter();
        let others = others.filter(|code| seen.iter().any(|seen| seen.contains(&code)));
        let pairs =
            Vec::from_iter(lines.chain(others.map(|code| [Some(code.clone()), Some(code)])));
        let items = pairs.iter().filter_map(|[older, newer]| {
            let name = newer.as_ref().or(older.as_ref())?;
            Some((name.clone(), [older.as_ref(), newer.as_ref()]))
        });
        let whole = self.costs(|_, stack| stack.code.is_some())?;
        self.breakdown(whole, items.collect(), |stack| stack.code)
    }

    /// The whole is made of the samples that have a key.
    /// Each of `items` has a name, and the key of its samples on either side.
    fn breakdown<T, K: PartialEq + Copy>(
        self,
        whole: [SampledCost; 2],
        items: Vec<(T, [Option<K>; 2])>,
        key_of: impl Fn(&Attribution<'a>) -> Option<K>,
    ) -> Option<Breakdown<T>> {
        let costs = items.iter().map(|(_, keys)| {
            self.costs(|side, stack| keys[side].is_some() && key_of(stack) == keys[side])
        });
        let costs: Vec<_> = costs.collect::<Option<_>>()?;
        let variances = Vec::from_iter(costs.iter().filter_map(|costs| self.variance(costs)));
        let overdispersion = DiffVariance::overdispersion(&variances);
        let total = |costs: &[SampledCost; 2]| costs[0].value() + costs[1].value();
        let mut found = Vec::new();
        for ((name, keys), costs) in items.into_iter().zip(costs) {
            // A weighted Bonferroni correction, with the error rate shared out by cost. Equal shares
            // would spend nearly all of it on the many functions that are too cheap to explain anything.
            let family = (self.family as f64 * total(&whole) / total(&costs)).ceil() as usize;
            found.push((keys, (name, self.item(&costs, family, overdispersion))));
        }
        found.sort_by(|(_, (_, a)), (_, (_, b))| b.size().total_cmp(&a.size()));
        let without = |taken: &[[Option<K>; 2]]| {
            let left = self.costs(|side, stack| {
                let key = key_of(stack);
                key.is_some() && taken.iter().all(|keys| keys[side] != key)
            })?;
            Some(self.item(&left, 1, 0.0))
        };
        let differing = found
            .iter()
            .filter(|(_, (_, item))| item.difference.differs());
        let differing = Vec::from_iter(differing.map(|(keys, _)| *keys).take(MAX_PROFILE_ROWS));
        let rests = (0..=differing.len()).map(|count| without(&differing[..count]));
        let (keys, items): (Vec<_>, _) = found.into_iter().unzip();
        Some(Breakdown {
            whole: self.item(&whole, 1, 0.0),
            items,
            other: without(&keys)?,
            rests: rests.collect::<Option<_>>()?,
        })
    }

    /// `is_wanted` is told the side too.
    fn costs(
        self,
        is_wanted: impl Fn(usize, &Attribution<'a>) -> bool,
    ) -> Option<[SampledCost; 2]> {
        let cost = |side: usize| self.sides[side].cost(|stack| is_wanted(side, stack));
        Some([cost(0)?, cost(1)?])
    }

    fn is_paired(self) -> bool {
        self.sides[0].id.case == self.sides[1].id.case
    }

    fn variance(self, costs: &[SampledCost; 2]) -> Option<DiffVariance> {
        DiffVariance::between(costs, self.is_paired())
    }

    /// With one of `family` simultaneous intervals.
    fn item(self, costs: &[SampledCost; 2], family: usize, overdispersion: f64) -> DiffItem {
        let [base, after] = costs.each_ref().map(SampledCost::value);
        let variance = self.variance(costs);
        let mut margin = variance.map(|of| of.margin_among(family, overdispersion));
        if !self.is_paired() {
            let [first, second] = self.sides.map(|arm| arm.case.windows.origin);
            margin = margin.map(|margin| between_runs(margin, second.frequency_gap(first), base));
        }
        let value = after - base;
        let estimate = Estimate { value, margin };
        DiffItem {
            costs: [base, after].map(|cost| (cost != 0.0).then_some(cost)),
            difference: Difference { estimate, base },
        }
    }
}
