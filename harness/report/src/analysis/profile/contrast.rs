//! The difference between two arms' costs, by function and by line.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::owners::{Owner, Part};
use super::{ArmOfCase, Profiled, lines};
use crate::analysis::change::RESOLUTION;
use crate::stats::{Counted, Difference, Estimate, Scatter};

/// No table lists more of the items that differ.
const MOST_LISTED: usize = 15;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Rank {
    /// It explains the answer, for its case or for a comparison.
    Headline,
    /// The whole report shows it.
    Further,
    /// Only the CSV has it.
    Listed,
}

#[derive(Debug)]
pub struct Contrast {
    pub before: ArmOfCase,
    pub after: ArmOfCase,
    pub rank: Rank,
    /// Whether the two sides may have had different sources.
    pub has_two_versions: bool,
    /// They add up to the whole cost.
    pub functions: Breakdown<String>,
    /// They add up to the program's cost. Only where both sides run a user's program.
    pub parts: Option<Breakdown<Part>>,
}

/// A cost on both sides, and what it is made of.
#[derive(Debug)]
pub struct Breakdown<T> {
    pub whole: Item<()>,
    /// The largest difference first. Their intervals hold together.
    pub items: Vec<Item<T>>,
    /// The whole less all the items.
    pub other: Item<()>,
    /// The whole less none of the items that differ, less the first, less the first two, and so on.
    rests: Vec<Item<()>>,
}

#[derive(Debug, Clone)]
pub struct Item<T> {
    pub name: T,
    /// Before and after. `None` on a side that has no sample of it.
    pub costs: [Option<f64>; 2],
    /// After less before.
    pub difference: Difference,
}

impl<T> Breakdown<T> {
    /// The first of the items that are shown to differ, and the whole less those.
    pub fn top(&self, most: usize) -> (Vec<&Item<T>>, &Item<()>) {
        let differing = self.items.iter().filter(|item| item.difference.differs());
        let top = differing.take(most.min(MOST_LISTED)).collect_vec();
        let rest = &self.rests[top.len()];
        (top, rest)
    }

    /// How far the differences that are shown lie beyond their margins, in all.
    pub(super) fn weight(&self) -> f64 {
        let (top, _) = self.top(MOST_LISTED);
        let beyond = |item: &&Item<T>| size(item) - item.difference.estimate.margin.unwrap_or(0.0);
        top.iter().map(beyond).sum()
    }
}

fn size<T>(item: &Item<T>) -> f64 {
    item.difference.estimate.value.abs()
}

/// Two arms that are to be set against each other.
#[derive(Clone, Copy)]
pub(super) struct Pair<'p, 'a> {
    pub sides: [&'p Profiled<'a>; 2],
    pub rank: Rank,
    /// How many contrasts are read together with this one, itself included.
    pub among: usize,
}

impl<'a> Pair<'_, 'a> {
    pub fn contrast(self) -> Option<Contrast> {
        let [before, after] = self.sides;
        let has_two_versions = before.of.label.is_baseline() != after.of.label.is_baseline()
            || before.of.case != after.of.case;
        // Two versions at two hooks have nothing to say about a line.
        let has_like_parts = !has_two_versions || self.rank != Rank::Listed;
        Some(Contrast {
            before: before.of.clone(),
            after: after.of.clone(),
            rank: self.rank,
            has_two_versions,
            functions: self.functions()?,
            parts: has_like_parts.then(|| self.parts()).flatten(),
        })
    }

    fn functions(self) -> Option<Breakdown<String>> {
        let notable = self.sides.map(Profiled::notable_functions);
        let names = notable.into_iter().flatten().unique();
        let items = names.map(|name| (name.to_string(), [Some(name); 2]));
        let whole = self.item((), self.sides.map(|arm| arm.whole.clone()), Company::ALONE);
        self.breakdown(whole, items.collect(), |owner| Some(owner.function))
    }

    fn parts(self) -> Option<Breakdown<Part>> {
        let seen = self.sides.map(|arm| arm.by_cost(|owner| owner.part));
        let is_users = |arm: &&Profiled| arm.case.users_program().is_some();
        if !self.sides.iter().all(is_users) || seen.iter().any(Vec::is_empty) {
            return None;
        }
        let [older, newer] = self
            .sides
            .map(|arm| BTreeSet::from_iter(arm.stacks().filter_map(|(owner, _)| owner.line())));
        if older.is_empty() != newer.is_empty() {
            // One side has no line info, so every line of the other would seem new.
            return None;
        }
        let of_line = |line| Part::Line(Clone::clone(line));
        let lines = lines::counterparts(&older, &newer).into_iter();
        let lines = lines.map(|pair| pair.map(|line| line.map(of_line)));
        let others = [Part::NoLine, Part::Rewrite, Part::Counter].into_iter();
        let others = others.filter(|part| seen.iter().any(|seen| seen.contains(&part)));
        let pairs = lines.chain(others.map(|part| [Some(part.clone()), Some(part)]));
        let pairs = pairs.collect_vec();
        let items = pairs.iter().filter_map(|[older, newer]| {
            let name = newer.as_ref().or(older.as_ref())?;
            Some((name.clone(), [older.as_ref(), newer.as_ref()]))
        });
        let whole = self.item(
            (),
            self.costs(|_, owner| owner.part.is_some())?,
            Company::ALONE,
        );
        self.breakdown(whole, items.collect(), |owner| owner.part)
    }

    /// The whole is made of the samples that have a key.
    /// Each of `items` has a name, and the key of its samples on either side.
    fn breakdown<T, K: PartialEq + Copy>(
        self,
        whole: Item<()>,
        items: Vec<(T, [Option<K>; 2])>,
        key_of: impl Fn(&Owner<'a>) -> Option<K>,
    ) -> Option<Breakdown<T>> {
        let costs_of = |keys: &[Option<K>; 2]| {
            self.costs(|side, owner| keys[side].is_some() && key_of(owner) == keys[side])
        };
        let costs = items.iter().map(|(_, keys)| costs_of(keys));
        let costs: Vec<_> = costs.collect::<Option<_>>()?;
        let scatters = costs.iter().filter_map(|costs| self.scatter(costs));
        let luck = Scatter::usual_luck(&scatters.collect_vec());
        let all: f64 = whole.costs.iter().flatten().sum();
        let mut found = Vec::new();
        for ((name, keys), costs) in items.into_iter().zip(costs) {
            // Bonferroni's bound, with the chance of error shared out by cost. Equal shares would
            // spend nearly all of it on the many functions that are too slight to explain anything.
            let own: f64 = costs.iter().map(Counted::value).sum();
            let family = (self.among as f64 * all / own).ceil() as usize;
            found.push((self.item(name, costs, Company { family, luck }), keys));
        }
        found.sort_by(|a, b| size(&b.0).total_cmp(&size(&a.0)));
        let without = |taken: &[[Option<K>; 2]]| {
            let left = self.costs(|side, owner| {
                let key = key_of(owner);
                key.is_some() && taken.iter().all(|keys| keys[side] != key)
            })?;
            Some(self.item((), left, Company::ALONE))
        };
        let differing = found.iter().filter(|(item, _)| item.difference.differs());
        let differing = differing
            .map(|(_, keys)| *keys)
            .take(MOST_LISTED)
            .collect_vec();
        let rests = (0..=differing.len()).map(|count| without(&differing[..count]));
        Some(Breakdown {
            whole,
            rests: rests.collect::<Option<_>>()?,
            other: without(&found.iter().map(|(_, keys)| *keys).collect_vec())?,
            items: found.into_iter().map(|(item, _)| item).collect(),
        })
    }

    /// `is_wanted` is told the side too.
    fn costs(self, is_wanted: impl Fn(usize, &Owner<'a>) -> bool) -> Option<[Counted; 2]> {
        let cost = |side: usize| self.sides[side].cost(|owner| is_wanted(side, owner));
        Some([cost(0)?, cost(1)?])
    }

    fn is_within_a_case(self) -> bool {
        std::ptr::eq(self.sides[0].case, self.sides[1].case)
    }

    fn scatter(self, costs: &[Counted; 2]) -> Option<Scatter> {
        Scatter::between(costs, self.is_within_a_case())
    }

    fn item<T>(self, name: T, costs: [Counted; 2], company: Company) -> Item<T> {
        let [base, after] = costs.each_ref().map(Counted::value);
        let scatter = self.scatter(&costs);
        let mut margin = scatter.map(|of| of.margin_among(company.family, company.luck));
        if !self.is_within_a_case() {
            let [first, second] = self.sides.map(|arm| arm.case.windows.origin);
            let gap = second.frequency_gap(first);
            margin = margin.map(|margin| (margin + gap * base.abs()).max(RESOLUTION * base));
        }
        let estimate = Estimate {
            value: after - base,
            margin,
        };
        Item {
            name,
            costs: [base, after].map(|cost| (cost != 0.0).then_some(cost)),
            difference: Difference { estimate, base },
        }
    }
}

/// What an item is read together with.
#[derive(Clone, Copy)]
struct Company {
    /// Its interval holds together with so many like it.
    family: usize,
    /// See [`Scatter::usual_luck`].
    luck: f64,
}

impl Company {
    const ALONE: Self = Self {
        family: 1,
        luck: 0.0,
    };
}
