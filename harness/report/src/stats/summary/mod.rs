//! Every figure of one arm.

mod delivery;

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use itertools::Itertools;

use super::{Batches, Choice, Difference, Estimate, Series};
use hookbench_record::model::{Key, Label, Metric, Params, Side, Stat};
use hookbench_record::{ArmResult, Case, Clock, Counts, Events, Histogram, Round, Sample, Sampled};

/// A tail is withheld unless this many packets lie beyond it: a few for each batch.
pub const FEWEST_BEYOND: f64 = 20.0;

enum Figure {
    /// A count or an extreme.
    Exact(f64),
    Estimated(Series),
}

pub struct Summary<'a> {
    pub arm: &'a ArmResult,
    /// The resolution of the receiver's clock.
    pub tick: f64,
    /// Each round as the chosen windows saw it. Times and rates come from these, and counts from
    /// the whole rounds.
    timed: Cow<'a, [Round]>,
    /// The rounds that it covers.
    batches: Batches,
    /// The rounds of joined runs that lacked the arm.
    absences: Rc<[usize]>,
    figures: Vec<(Key, Figure)>,
}

impl<'a> Summary<'a> {
    /// One for each arm. `params` are those of the case's settings that took effect.
    pub fn of_case(
        case: &'a Case,
        params: &Params,
        clock: &Clock,
        batches: &Batches,
        choice: Choice,
    ) -> Vec<Self> {
        let senders_clock = case.sender_clock.as_ref().unwrap_or(clock);
        let mut summaries = Vec::new();
        for arm in &case.arms {
            let mut summary = Self {
                arm,
                tick: clock.resolution,
                timed: choice.apply(&arm.rounds),
                batches: batches.clone(),
                absences: arm
                    .rounds
                    .iter()
                    .positions(|round| *round == Round::default())
                    .collect(),
                figures: Vec::new(),
            };
            summary.add_figures(params, clock, senders_clock);
            summaries.push(summary);
        }
        summaries
    }

    fn add_figures(&mut self, params: &Params, receivers_clock: &Clock, senders_clock: &Clock) {
        for (side, clock) in [
            (Side::Receiver, receivers_clock),
            (Side::Sender, senders_clock),
        ] {
            self.add_latency(side, Metric::Entry, clock);
            self.add_latency(side, Metric::Total, clock);
            self.add_latency(side, Metric::Own, clock);
            self.add_totals_by_verdict(side, clock);
            self.add_skbs(side);
        }
        self.add_series(
            Key::receiver(Metric::Own, Stat::RoundP50),
            Series::mean_of(&self.batches, &self.median_by_round(Metric::Own)),
        );
        // Where nothing was passed, whatever an application got was left from another arm's pass.
        if self
            .counts(Side::Receiver)
            .is_none_or(|counts| counts.pass > 0)
        {
            self.add_latency(Side::Sender, Metric::Rtt, senders_clock);
            self.add_latency(Side::Receiver, Metric::Oneway, receivers_clock);
        }
        self.add_rates(params, receivers_clock.unit);
        self.add_packet_counts();
        self.add_outcomes(params);
        if let Some(Events { read, lost }) = self.events() {
            self.add_exact(Key::receiver(Metric::Events, Stat::Read), read);
            self.add_exact(Key::receiver(Metric::Events, Stat::Lost), lost);
        }
    }

    pub fn label(&self) -> &'a Label {
        &self.arm.label
    }

    /// The figures that it has, in the CSV's order.
    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.figures.iter().map(|(key, _)| *key)
    }

    /// `None` also for a figure that is exact.
    pub fn series(&self, key: Key) -> Option<&Series> {
        match self.figure(key)? {
            Figure::Estimated(series) => Some(series),
            Figure::Exact(_) => None,
        }
    }

    pub fn get(&self, key: Key) -> Option<Estimate> {
        match self.figure(key)? {
            Figure::Exact(value) => Some(Estimate {
                value: *value,
                margin: None,
            }),
            Figure::Estimated(series) => Some(series.estimate()),
        }
    }

    pub fn has(&self, key: Key) -> bool {
        self.figure(key).is_some()
    }

    pub fn value(&self, key: Key) -> Option<f64> {
        match self.figure(key)? {
            Figure::Exact(value) => Some(*value),
            Figure::Estimated(series) => Some(series.value),
        }
    }

    /// This arm minus `other`, batch by batch.
    pub fn minus(&self, other: &Self, key: Key) -> Option<Difference> {
        self.series(key)?.difference_from(other.series(key)?)
    }

    /// `None` if the side saw nothing.
    pub fn counts(&self, side: Side) -> Option<Counts> {
        Some(self.all_counts(side)).filter(|counts| counts.seen > 0)
    }

    /// Also where the side saw nothing, and may have lost samples.
    pub fn all_counts(&self, side: Side) -> Counts {
        let mut all = Counts::default();
        for sample in self.rounds().filter_map(|round| round.sample(side)) {
            all.add(&sample.counts);
        }
        all
    }

    /// `None` for a program that has no buffer for them.
    pub fn events(&self) -> Option<Events> {
        self.rounds()
            .filter_map(|round| round.events)
            .reduce(|mut all, more| {
                all.add(&more);
                all
            })
    }

    /// Those of the chosen windows.
    pub fn samples(&self, side: Side) -> impl Iterator<Item = &Sample> {
        let rounds = self.batches.rounds();
        rounds.filter_map(move |round| self.timed[round].sample(side))
    }

    /// What the profiler saw in the chosen windows of each round, with the round's place.
    pub fn sampled(&self) -> impl Iterator<Item = (usize, &Sampled)> {
        let rounds = self.batches.rounds();
        rounds.filter_map(|round| Some((round, self.timed[round].sampled.as_deref()?)))
    }

    pub(super) fn batches(&self) -> &Batches {
        &self.batches
    }

    fn rounds(&self) -> impl Iterator<Item = &'a Round> {
        self.batches.rounds().map(|round| &self.arm.rounds[round])
    }

    /// One histogram for all its rounds.
    pub fn pooled(&self, side: Side, metric: Metric) -> Histogram {
        self.pooled_over(self.batches.rounds(), side, metric)
    }

    fn pooled_over(
        &self,
        rounds: impl Iterator<Item = usize>,
        side: Side,
        metric: Metric,
    ) -> Histogram {
        let all = self.rounds_for(metric);
        Histogram::pooled(rounds.filter_map(|round| all[round].histogram(side, metric)))
    }

    fn rounds_for(&self, metric: Metric) -> &[Round] {
        match metric {
            Metric::Length => &self.arm.rounds,
            _ => &self.timed,
        }
    }

    /// As [`Self::ratio`], over all windows.
    pub fn ratio_of_counts(&self, of: impl Fn(&Round) -> Option<[f64; 2]>) -> Option<Series> {
        let parts: Vec<_> = self.arm.rounds.iter().map(of).collect();
        Series::ratio_of(&self.batches, &parts)
    }

    /// The sum of one part of each round's chosen windows, over that of another.
    pub fn ratio(&self, of: impl Fn(&Round) -> Option<[f64; 2]>) -> Option<Series> {
        let parts: Vec<_> = self.timed.iter().map(of).collect();
        Series::ratio_of(&self.batches, &parts)
    }

    /// The receiver's median in every round of the case, also in those that this doesn't cover.
    pub fn median_by_round(&self, metric: Metric) -> Vec<Option<f64>> {
        let median = |round: &Round| {
            let histogram = round.histogram(Side::Receiver, metric)?;
            histogram.distribution(self.tick).quantile(0.5)
        };
        self.timed.iter().map(median).collect()
    }

    fn histograms(&self, side: Side, metric: Metric) -> impl Iterator<Item = &Histogram> {
        let rounds = self.batches.rounds();
        rounds.filter_map(move |round| self.timed[round].histogram(side, metric))
    }

    fn figure(&self, key: Key) -> Option<&Figure> {
        let (_, figure) = self.figures.iter().find(|(known, _)| *known == key)?;
        Some(figure)
    }

    fn add_exact(&mut self, key: Key, value: u64) {
        self.figures.push((key, Figure::Exact(value as f64)));
    }

    fn add_series(&mut self, key: Key, series: Option<Series>) {
        if let Some(series) = series {
            let series = series.absent_from(self.absences.clone());
            self.figures.push((key, Figure::Estimated(series)));
        }
    }

    fn add_ratio(&mut self, key: Key, of: impl Fn(&Round) -> Option<[f64; 2]>) {
        self.add_series(key, self.ratio(of));
    }

    fn add_latency(&mut self, side: Side, metric: Metric, clock: &Clock) {
        let key = |stat| Key { side, metric, stat };
        let count = count_of(self.histograms(side, metric));
        if count == 0 {
            return;
        }
        self.add_exact(key(Stat::N), count);
        self.add_ratio(key(Stat::Mean), |round| {
            let histogram = round.histogram(side, metric)?;
            Some([histogram.sum as f64, histogram.count() as f64])
        });
        for (stat, series) in self.percentiles(side, metric, clock) {
            self.add_series(key(stat), series);
        }
        let max = self
            .histograms(side, metric)
            .map(|histogram| histogram.max)
            .max();
        self.add_exact(key(Stat::Max), max.unwrap_or(0));
    }

    /// Each is a percentile of all the packets, however the rounds shared them out.
    fn percentiles(
        &self,
        side: Side,
        metric: Metric,
        clock: &Clock,
    ) -> Vec<(Stat, Option<Series>)> {
        // Every percentile asks about the same sets of rounds.
        let known = RefCell::new(HashMap::new());
        let quantile = |rounds: &[usize], place: usize| {
            let mut known = known.borrow_mut();
            let quantiles = known.entry(rounds.to_vec()).or_insert_with(|| {
                let pooled = self.pooled_over(rounds.iter().copied(), side, metric);
                let distribution = pooled.distribution(clock.resolution);
                Stat::PERCENTILES.map(|(_, fraction)| distribution.quantile(fraction))
            });
            quantiles[place]
        };
        let packets = self.pooled(side, metric).count() as f64;
        let mut all = Vec::new();
        for (place, (stat, fraction)) in Stat::PERCENTILES.into_iter().enumerate() {
            let beyond = (packets * (1.0 - fraction)).round();
            if stat == Stat::P50 || beyond >= FEWEST_BEYOND {
                all.push((
                    stat,
                    Series::new(&self.batches, |rounds| quantile(rounds, place)),
                ));
            }
        }
        all
    }

    /// Only where there are several verdicts, and the result has every packet under its own.
    fn add_totals_by_verdict(&mut self, side: Side, clock: &Clock) {
        let counts = self.all_counts(side);
        for (verdict, count) in counts.verdicts() {
            let metric = Metric::TotalOf(verdict);
            let histograms = self
                .rounds()
                .filter_map(|round| round.histogram(side, metric));
            if count < counts.seen && count_of(histograms) == count {
                self.add_latency(side, metric, clock);
            }
        }
    }

    fn add_skbs(&mut self, side: Side) {
        let Some(counts) = self.counts(side) else {
            return;
        };
        let key = |metric, stat| Key { side, metric, stat };
        if let Some(arrived) = counts.arrived {
            self.add_exact(key(Metric::Skbs, Stat::Arrived), arrived);
        }
        for (stat, count) in [
            (Stat::Seen, counts.seen),
            (Stat::Copied, counts.copied),
            (Stat::Cloned, counts.cloned),
            (Stat::Nonlinear, counts.nonlinear),
            (Stat::ShortHeadroom, counts.short_headroom),
            (Stat::Lost, counts.lost),
        ] {
            self.add_exact(key(Metric::Skbs, stat), count);
        }
        let lengths = self.pooled(side, Metric::Length);
        if let Some(median) = lengths.median_length() {
            self.add_exact(key(Metric::Length, Stat::P50), median);
        }
        self.add_exact(key(Metric::Length, Stat::Max), lengths.max);
        for (verdict, count) in counts.verdicts() {
            self.add_exact(key(Metric::Verdicts, Stat::Verdict(verdict)), count);
        }
        self.add_ratio(key(Metric::Cost, Stat::PerWirePacket), |round| {
            let sample = round.sample(side)?;
            Some([sample.total.sum as f64, sample.counts.wire_packets as f64])
        });
    }
}

fn count_of<'h>(histograms: impl Iterator<Item = &'h Histogram>) -> u64 {
    histograms
        .map(Histogram::count)
        .fold(0, u64::saturating_add)
}
