//! Every figure of one arm.

use super::interval::{self, Estimate};
use crate::model::{Key, Label, Metric, Side, Stat, Unit};
use crate::record::{ArmResult, Case, Clock, Counts, Delivery, Histogram, Round, Sample};

enum Figure {
    /// A count or an extreme over all rounds.
    Exact(f64),
    PerRound(Vec<Option<f64>>),
}

pub struct Summary<'a> {
    pub arm: &'a ArmResult,
    /// The resolution of the receiver's clock.
    pub tick: f64,
    figures: Vec<(Key, Figure)>,
}

impl<'a> Summary<'a> {
    pub fn of_case(case: &'a Case, clock: &Clock) -> Vec<Self> {
        let senders_clock = case.sender_clock.as_ref().unwrap_or(clock);
        case.arms
            .iter()
            .map(|arm| Self::new(arm, clock, senders_clock))
            .collect()
    }

    fn new(arm: &'a ArmResult, receivers_clock: &Clock, senders_clock: &Clock) -> Self {
        let mut summary = Self {
            arm,
            tick: receivers_clock.resolution,
            figures: Vec::new(),
        };
        for (side, clock) in [
            (Side::Receiver, receivers_clock),
            (Side::Sender, senders_clock),
        ] {
            summary.add_latency(side, Metric::Entry, clock);
            summary.add_latency(side, Metric::Total, clock);
            summary.add_skbs(side);
        }
        summary.add_latency(Side::Sender, Metric::Rtt, senders_clock);
        summary.add_latency(Side::Receiver, Metric::Oneway, receivers_clock);
        summary.add_rates(receivers_clock.unit);
        summary.add_packet_counts();
        summary
    }

    pub fn label(&self) -> &'a Label {
        &self.arm.label
    }

    /// The figures that it may have, in the CSV's order.
    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.figures.iter().map(|(key, _)| *key)
    }

    pub fn rounds(&self, key: Key) -> Option<&[Option<f64>]> {
        match self.figure(key)? {
            Figure::PerRound(values) => Some(values),
            Figure::Exact(_) => None,
        }
    }

    pub fn get(&self, key: Key) -> Option<Estimate> {
        match self.figure(key)? {
            Figure::Exact(value) => Some(Estimate {
                value: *value,
                margin: None,
            }),
            Figure::PerRound(values) => interval::estimate(values),
        }
    }

    pub fn has(&self, key: Key) -> bool {
        self.get(key).is_some()
    }

    pub fn value(&self, key: Key) -> Option<f64> {
        self.get(key).map(|estimate| estimate.value)
    }

    /// This arm minus `other`, round by round.
    pub fn minus(&self, other: &Self, key: Key) -> Option<Estimate> {
        interval::paired(self.rounds(key)?, other.rounds(key)?)
    }

    /// `None` if the side saw nothing.
    pub fn counts(&self, side: Side) -> Option<Counts> {
        Some(self.all_counts(side)).filter(|counts| counts.seen > 0)
    }

    /// Also where the side saw nothing, and may have lost samples.
    pub fn all_counts(&self, side: Side) -> Counts {
        let mut all = Counts::default();
        for sample in self.samples(side) {
            all.add(&sample.counts);
        }
        all
    }

    pub fn samples(&self, side: Side) -> impl Iterator<Item = &'a Sample> + use<'a> {
        self.arm
            .rounds
            .iter()
            .filter_map(move |round| round.sample(side))
    }

    /// One histogram for all rounds.
    pub fn pooled(&self, side: Side, metric: Metric) -> Histogram {
        let mut all = Histogram::default();
        for histogram in self.histograms(side, metric).flatten() {
            all.add(histogram);
        }
        all
    }

    /// A value for each round, where it has a finite one.
    pub fn per_round(&self, of: impl Fn(&Round) -> Option<f64>) -> Vec<Option<f64>> {
        let values = self.arm.rounds.iter().map(of);
        values
            .map(|value| value.filter(|value| value.is_finite()))
            .collect()
    }

    fn histograms(
        &self,
        side: Side,
        metric: Metric,
    ) -> impl Iterator<Item = Option<&'a Histogram>> + use<'a> {
        self.arm
            .rounds
            .iter()
            .map(move |round| round.histogram(side, metric))
    }

    fn figure(&self, key: Key) -> Option<&Figure> {
        let (_, figure) = self.figures.iter().find(|(known, _)| *known == key)?;
        Some(figure)
    }

    fn add_exact(&mut self, key: Key, value: u64) {
        self.figures.push((key, Figure::Exact(value as f64)));
    }

    fn add_per_round(&mut self, key: Key, of: impl Fn(&Round) -> Option<f64>) {
        self.figures
            .push((key, Figure::PerRound(self.per_round(of))));
    }

    fn add_latency(&mut self, side: Side, metric: Metric, clock: &Clock) {
        let key = |stat| Key { side, metric, stat };
        let count: u64 = self
            .histograms(side, metric)
            .flatten()
            .map(Histogram::count)
            .sum();
        if count == 0 {
            return;
        }
        self.add_exact(key(Stat::N), count);
        self.add_per_round(key(Stat::Mean), |round| {
            Some(round.histogram(side, metric)?.mean())
        });
        let distributions: Vec<_> = self
            .histograms(side, metric)
            .map(|histogram| Some(histogram?.distribution(clock.resolution)))
            .collect();
        for (stat, fraction) in Stat::PERCENTILES {
            let quantiles = distributions
                .iter()
                .map(|found| found.as_ref()?.quantile(fraction));
            self.figures
                .push((key(stat), Figure::PerRound(quantiles.collect())));
        }
        let max = self
            .histograms(side, metric)
            .flatten()
            .map(|histogram| histogram.max)
            .max();
        self.add_exact(key(Stat::Max), max.unwrap_or(0));
    }

    fn add_skbs(&mut self, side: Side) {
        let Some(counts) = self.counts(side) else {
            return;
        };
        let key = |metric, stat| Key { side, metric, stat };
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
        if let Some(median) = median_length(&lengths) {
            self.add_exact(key(Metric::Length, Stat::P50), median);
        }
        self.add_exact(key(Metric::Length, Stat::Max), lengths.max);
        for (verdict, count) in counts.verdicts() {
            self.add_exact(key(Metric::Verdicts, Stat::Verdict(verdict)), count);
        }
        self.add_per_round(key(Metric::Cost, Stat::PerWirePacket), |round| {
            let sample = round.sample(side)?;
            Some(sample.total.sum as f64 / sample.counts.wire_packets as f64)
        });
    }

    fn deliveries(&self) -> impl Iterator<Item = &'a Delivery> + use<'a> {
        self.arm
            .rounds
            .iter()
            .filter_map(|round| round.delivery.as_ref())
    }

    fn add_of_delivery(&mut self, key: Key, of: fn(&Delivery) -> Option<f64>) {
        self.add_per_round(key, |round| of(round.delivery.as_ref()?));
    }

    fn add_rates(&mut self, unit: Unit) {
        if self.deliveries().next().is_none() {
            return;
        }
        self.add_of_delivery(Key::PER_PACKET, |got| {
            Some(got.elapsed as f64 / got.packets as f64)
        });
        // A count of instructions is no time, so it makes no rate.
        if unit == Unit::Instructions {
            return;
        }
        self.add_of_delivery(Key::PPS, |got| Some(got.per_second(got.packets)));
        self.add_of_delivery(Key::FAR_END_PPS, |got| {
            let far_end = got.far_end.as_ref()?;
            Some(far_end.per_second(far_end.packets))
        });
        self.add_of_delivery(Key::BPS, |got| Some(8.0 * got.per_second(got.bytes)));
    }

    fn add_packet_counts(&mut self) {
        self.add_total(Key::SUBMITTED, |got| got.submitted);
        self.add_total(Key::COMPLETED, |got| got.completed);
        self.add_total(Key::RECEIVED, |got| Some(got.packets));
        let far_end = Key::receiver(Metric::Packets, Stat::FarEnd);
        self.add_total(far_end, |got| Some(got.far_end.as_ref()?.packets));
        self.add_total(Key::receiver(Metric::Skbs, Stat::Nonlinear), |got| {
            got.nonlinear
        });
    }

    /// Adds nothing if no round has the count.
    fn add_total(&mut self, key: Key, of: fn(&Delivery) -> Option<u64>) {
        if let Some(total) = self.deliveries().filter_map(of).reduce(u64::saturating_add) {
            self.add_exact(key, total);
        }
    }
}

/// Most skbs have one length, which the maximum or the mean gives exactly and a bucket doesn't.
fn median_length(lengths: &Histogram) -> Option<u64> {
    let median = lengths.distribution(1.0).quantile(0.5)?;
    let is_in_its_bucket = |exact: &f64| (exact - median).abs() <= median * Histogram::PRECISION;
    let exact = [lengths.max as f64, lengths.mean()]
        .into_iter()
        .find(is_in_its_bucket);
    Some(exact.unwrap_or(median).round() as u64)
}
