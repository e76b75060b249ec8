//! From a case's rounds to its figures.

pub mod interval;
pub mod unpaired;

pub use interval::Estimate;

use crate::record::{Arm, Case, Clock, Counts, Delivery, Histogram, Round, Sample, Side, Unit};

/// Names a figure as the CSV does.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Key {
    pub side: Side,
    pub metric: &'static str,
    pub stat: &'static str,
}

impl Key {
    pub const ENTRY: Self = Self::receiver("entry", "p50");
    pub const TOTAL: Self = Self::receiver("total", "p50");
    pub const PER_WIRE_PACKET: Self = Self::receiver("cost", "per_wire_packet");
    pub const PPS: Self = Self::receiver("rate", "pps");
    pub const FAR_END_PPS: Self = Self::receiver("rate", "far_end_pps");
    pub const BPS: Self = Self::receiver("rate", "bps");
    pub const PER_PACKET: Self = Self::receiver("cost", "per_packet");

    pub const fn receiver(metric: &'static str, stat: &'static str) -> Self {
        Self { side: Side::Receiver, metric, stat }
    }

    pub fn unit(self, clock: Unit) -> &'static str {
        match (self.metric, self.stat) {
            (_, "n") | ("skbs" | "verdicts" | "packets", _) => "count",
            ("length", _) => "bytes",
            ("rate", _) => "1/s",
            ("profile", _) => "percent",
            _ => clock.name(),
        }
    }
}

pub enum Figure {
    /// A count or an extreme over all rounds.
    Exact(f64),
    PerRound(Vec<f64>),
}

impl Figure {
    pub fn estimate(&self) -> Option<Estimate> {
        match self {
            Self::Exact(value) => Some(Estimate { value: *value, margin: None }),
            Self::PerRound(values) => interval::estimate(values),
        }
    }
}

pub const PERCENTILES: [(&str, f64); 4] =
    [("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("p99.9", 0.999)];

/// Every figure of one arm.
pub struct Summary<'a> {
    pub arm: &'a Arm,
    pub figures: Vec<(Key, Figure)>,
    /// The resolution of the receiver's clock.
    pub tick: f64,
}

impl<'a> Summary<'a> {
    pub fn of_case(case: &'a Case, clock: &Clock) -> Vec<Self> {
        let clocks = [clock, case.sender_clock.as_ref().unwrap_or(clock)];
        case.arms.iter().map(|arm| Self::new(arm, clocks)).collect()
    }

    fn new(arm: &'a Arm, clocks: [&Clock; 2]) -> Self {
        let [receivers, senders] = clocks;
        let mut summary = Self { arm, figures: Vec::new(), tick: receivers.resolution };
        for (side, clock) in Side::BOTH.into_iter().zip(clocks) {
            summary.add_latency(side, "entry", clock, |round| round.sample(side).map(|s| &s.entry));
            summary.add_latency(side, "total", clock, |round| round.sample(side).map(|s| &s.total));
            summary.add_skbs(side);
        }
        summary.add_latency(Side::Sender, "rtt", senders, |round| round.rtt.as_ref());
        summary.add_latency(Side::Receiver, "oneway", receivers, |round| round.oneway.as_ref());
        summary.add_deliveries(receivers.unit);
        summary
    }

    pub fn rounds(&self, key: Key) -> Option<&[f64]> {
        match self.figure(key)? {
            Figure::PerRound(values) => Some(values),
            Figure::Exact(_) => None,
        }
    }

    pub fn get(&self, key: Key) -> Option<Estimate> {
        self.figure(key)?.estimate()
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
        let mut all = Counts::default();
        self.samples(side).for_each(|sample| all.add(&sample.counts));
        (all.seen > 0).then_some(all)
    }

    pub fn samples(&self, side: Side) -> impl Iterator<Item = &'a Sample> + use<'a> {
        self.arm.rounds.iter().filter_map(move |round| round.sample(side))
    }

    /// One histogram for all rounds.
    pub fn pooled(&self, side: Side, of: impl Fn(&Sample) -> &Histogram) -> Histogram {
        let mut all = Histogram::default();
        self.samples(side).for_each(|sample| all.add(of(sample)));
        all
    }

    fn figure(&self, key: Key) -> Option<&Figure> {
        self.figures.iter().find(|(known, _)| *known == key).map(|(_, figure)| figure)
    }

    fn add(&mut self, side: Side, metric: &'static str, stat: &'static str, figure: Figure) {
        self.figures.push((Key { side, metric, stat }, figure));
    }

    fn per_round(&self, of: impl Fn(&Round) -> Option<f64>) -> Figure {
        Figure::PerRound(
            self.arm.rounds.iter().map(|round| of(round).unwrap_or(f64::NAN)).collect(),
        )
    }

    fn add_latency(
        &mut self,
        side: Side,
        metric: &'static str,
        clock: &Clock,
        of: impl Fn(&Round) -> Option<&Histogram>,
    ) {
        let rounds = &self.arm.rounds;
        let count: u64 = rounds.iter().filter_map(&of).map(Histogram::count).sum();
        if count == 0 {
            return;
        }
        self.add(side, metric, "n", Figure::Exact(count as f64));
        self.add(side, metric, "mean", self.per_round(|round| of(round).map(Histogram::mean)));
        let quantiles = |round| {
            let distribution = of(round).map(|histogram| histogram.distribution(clock.resolution));
            PERCENTILES.map(|(_, at)| distribution.as_ref().map_or(f64::NAN, |d| d.quantile(at)))
        };
        let quantiles: Vec<_> = rounds.iter().map(quantiles).collect();
        for (index, (stat, _)) in PERCENTILES.into_iter().enumerate() {
            self.add(
                side,
                metric,
                stat,
                Figure::PerRound(quantiles.iter().map(|q| q[index]).collect()),
            );
        }
        let max = rounds.iter().filter_map(&of).map(|histogram| histogram.max).max();
        self.add(side, metric, "max", Figure::Exact(max.unwrap_or(0) as f64));
    }

    fn add_skbs(&mut self, side: Side) {
        let Some(counts) = self.counts(side) else { return };
        let Counts { seen, copied, cloned, nonlinear, short_headroom, lost, .. } = counts;
        let names = ["seen", "copied", "cloned", "nonlinear", "short_headroom", "lost"];
        for (stat, count) in
            names.into_iter().zip([seen, copied, cloned, nonlinear, short_headroom, lost])
        {
            self.add(side, "skbs", stat, Figure::Exact(count as f64));
        }
        let length = self.pooled(side, |sample| &sample.length);
        // Most skbs have one length, which the mean gives exactly and a bucket doesn't.
        let median = length.distribution(1.0).quantile(0.5);
        let is_usual = |exact: &f64| (exact - median).abs() <= median / 128.0;
        let median =
            [length.max as f64, length.mean()].into_iter().find(is_usual).unwrap_or(median);
        self.add(side, "length", "p50", Figure::Exact(median.round()));
        self.add(side, "length", "max", Figure::Exact(length.max as f64));
        for (stat, count) in counts.verdicts() {
            self.add(side, "verdicts", stat, Figure::Exact(count as f64));
        }
        let cost = |s: &Sample| s.total.sum as f64 / s.counts.wire_packets as f64;
        self.add(
            side,
            "cost",
            "per_wire_packet",
            self.per_round(|round| round.sample(side).map(cost)),
        );
    }

    fn add_deliveries(&mut self, unit: Unit) {
        let deliveries = || self.arm.rounds.iter().filter_map(|round| round.delivery.as_ref());
        let total = |of: fn(&Delivery) -> Option<u64>| {
            deliveries().filter_map(of).reduce(u64::saturating_add)
        };
        let totals = [
            (Side::Sender, "packets", "submitted", total(|d| d.submitted)),
            (Side::Sender, "packets", "completed", total(|d| d.completed)),
            (Side::Receiver, "packets", "received", total(|d| Some(d.packets))),
            (
                Side::Receiver,
                "packets",
                "far_end",
                total(|d| d.far_end.as_ref().map(|far| far.packets)),
            ),
            (Side::Receiver, "skbs", "nonlinear", total(|d| d.nonlinear)),
        ];
        if deliveries().next().is_none() {
            return;
        }
        let ratio =
            |of: fn(&Delivery) -> f64| self.per_round(|round| round.delivery.as_ref().map(of));
        let mut ratios = vec![(Key::PER_PACKET, ratio(|d| d.elapsed as f64 / d.packets as f64))];
        // A count of instructions is no time, so it makes no rate.
        if unit == Unit::Ns {
            ratios.push((Key::PPS, ratio(|d| d.per_second(d.packets))));
            let far_end = |d: &Delivery| {
                d.far_end.as_ref().map_or(f64::NAN, |far| far.per_second(far.packets))
            };
            ratios.push((Key::FAR_END_PPS, ratio(far_end)));
            ratios.push((Key::BPS, ratio(|d| 8.0 * d.per_second(d.bytes))));
        }
        self.figures.extend(ratios);
        for (side, metric, stat, total) in totals {
            self.figures.extend(
                total.map(|total| (Key { side, metric, stat }, Figure::Exact(total as f64))),
            );
        }
    }
}
