//! Every figure of one arm.

mod delivery;
mod timings;

use std::borrow::Cow;
use std::rc::Rc;

use itertools::Itertools;

use super::{Batches, BinFilter, Estimate, Series};
use hookbench_record::model::{ArmName, Key, Metric, Params, Side};
use hookbench_record::{ArmResult, Case, Clock, Counts, Events, Histogram, Round, Sample, Sampled};

enum Figure {
    /// A count or an extreme.
    Exact(f64),
    Estimated(Series),
}

pub struct ArmStats<'a> {
    pub result: &'a ArmResult,
    pub label: &'a ArmName,
    /// That of the receiver's clock.
    pub resolution: f64,
    /// Each round's selected windows. Times and rates come from these, and counts from whole rounds.
    selected: Cow<'a, [Round]>,
    /// The rounds that it covers.
    pub(super) batches: Batches,
    /// The rounds of those joined runs that lacked the arm.
    missing_rounds: Rc<[usize]>,
    /// In the CSV's order.
    figures: Vec<(Key, Figure)>,
}

impl<'a> ArmStats<'a> {
    /// One for each arm. `params` are those of the case's settings that took effect.
    pub fn of_case(
        case: &'a Case,
        params: &Params,
        clock: &Clock,
        batches: &Batches,
        filter: BinFilter,
    ) -> Vec<Self> {
        let of_arm = |result: &'a ArmResult| {
            let is_missing = |round: &Round| *round == Round::default();
            let mut arm = Self {
                result,
                label: &result.label,
                resolution: clock.resolution,
                selected: filter.apply(&result.rounds),
                batches: batches.clone(),
                missing_rounds: result.rounds.iter().positions(is_missing).collect(),
                figures: Vec::new(),
            };
            arm.add_timings(clock, case.sender_clock.as_ref().unwrap_or(clock));
            arm.add_rates(params, clock.unit);
            arm.add_packet_counts(params);
            arm
        };
        case.arms.iter().map(of_arm).collect()
    }

    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.figures.iter().map(|(key, _)| *key)
    }

    pub fn estimates(&self) -> impl Iterator<Item = (Key, Estimate)> {
        self.figures.iter().map(|(key, figure)| match figure {
            Figure::Exact(value) => (*key, Estimate::exact(*value)),
            Figure::Estimated(series) => (*key, series.estimate()),
        })
    }

    fn figure(&self, key: Key) -> Option<&Figure> {
        Some(&self.figures.iter().find(|(known, _)| *known == key)?.1)
    }

    /// `None` also for a figure that is exact.
    pub fn series(&self, key: Key) -> Option<&Series> {
        match self.figure(key)? {
            Figure::Estimated(series) => Some(series),
            Figure::Exact(_) => None,
        }
    }

    pub fn has(&self, key: Key) -> bool {
        self.figure(key).is_some()
    }

    pub fn value(&self, key: Key) -> Option<f64> {
        let (Figure::Exact(value) | Figure::Estimated(Series { value, .. })) = self.figure(key)?;
        Some(*value)
    }

    /// `None` if the side saw nothing.
    pub fn counts(&self, side: Side) -> Option<Counts> {
        Some(self.all_counts(side)).filter(|counts| counts.seen > 0)
    }

    /// Also where the side saw nothing, and may have lost samples.
    pub fn all_counts(&self, side: Side) -> Counts {
        let mut all = Counts::default();
        let samples = self.rounds().filter_map(|round| round.sample(side));
        samples.for_each(|sample| all.add(&sample.counts));
        all
    }

    pub fn receiver(&self) -> Option<Counts> {
        self.counts(Side::Receiver)
    }

    /// Of the receiver's skbs.
    pub fn copied_share(&self) -> Option<f64> {
        self.receiver().map(|counts| counts.share(counts.copied))
    }

    /// `None` for a program that has no ring buffer or perf buffer.
    pub fn events(&self) -> Option<Events> {
        let mut each = self.rounds().filter_map(|round| round.events);
        let mut all = each.next()?;
        each.for_each(|more| all.add(&more));
        Some(all)
    }

    /// The receiver's, in the selected windows.
    pub fn samples(&self) -> impl Iterator<Item = &Sample> {
        let rounds = self.batches.rounds();
        rounds.filter_map(|round| self.selected[round].receiver.as_deref())
    }

    /// What the profiler saw in the selected windows of each round, with the round's index.
    pub fn sampled(&self) -> impl Iterator<Item = (usize, &Sampled)> {
        let rounds = self.batches.rounds();
        rounds.filter_map(|round| Some((round, self.selected[round].sampled.as_deref()?)))
    }

    fn rounds(&self) -> impl Iterator<Item = &'a Round> {
        let rounds = self.batches.rounds();
        rounds.map(|round| &self.result.rounds[round])
    }

    /// One histogram for all its rounds.
    pub fn pooled(&self, side: Side, metric: Metric) -> Histogram {
        self.pooled_over(&self.batches.groups.concat(), side, metric)
    }

    fn pooled_over(&self, rounds: &[usize], side: Side, metric: Metric) -> Histogram {
        let all: &[Round] = match metric {
            Metric::Length => &self.result.rounds,
            _ => &self.selected,
        };
        let histogram = |&round: &usize| all[round].histogram(side, metric);
        Histogram::pooled(rounds.iter().filter_map(histogram))
    }

    /// The sum of one part of each round's selected windows, over that of another.
    pub(super) fn ratio(&self, of: impl Fn(&Round) -> Option<[f64; 2]>) -> Option<Series> {
        Series::ratio_of(&self.batches, &self.selected.iter().map(of).collect_vec())
    }

    /// The share of a side's skbs that `count` gives, over all windows.
    pub fn share_of_skbs(&self, side: Side, count: fn(&Counts) -> u64) -> Option<Series> {
        let parts = self.result.rounds.iter().map(|round| {
            let counts = &round.sample(side)?.counts;
            Some([count(counts) as f64, counts.seen as f64])
        });
        Series::ratio_of(&self.batches, &parts.collect_vec())
    }

    fn add_exact(&mut self, key: Key, value: u64) {
        self.figures.push((key, Figure::Exact(value as f64)));
    }

    fn add_series(&mut self, key: Key, series: Option<Series>) {
        if let Some(mut series) = series {
            series.missing_rounds = self.missing_rounds.clone();
            self.figures.push((key, Figure::Estimated(series)));
        }
    }

    fn add_ratio(&mut self, key: Key, of: impl Fn(&Round) -> Option<[f64; 2]>) {
        self.add_series(key, self.ratio(of));
    }
}
