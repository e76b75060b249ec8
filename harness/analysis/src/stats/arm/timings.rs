//! An arm's figures from the passes that time single packets: latencies, and what the skbs were like.

use std::cell::RefCell;
use std::collections::HashMap;

use super::ArmStats;
use crate::stats::Series;
use crate::thresholds::MIN_TAIL_PACKETS;
use hookbench_record::model::{Key, Metric, Side, Stat};
use hookbench_record::{Clock, Histogram, Round};

impl ArmStats<'_> {
    pub(super) fn add_timings(&mut self, receivers_clock: &Clock, senders_clock: &Clock) {
        for (side, clock) in Side::BOTH.into_iter().zip([receivers_clock, senders_clock]) {
            for metric in [Metric::Entry, Metric::Total, Metric::Own] {
                self.add_latency(side, metric, clock);
            }
            self.add_totals_by_verdict(side, clock);
            self.add_skbs(side);
        }
        let round_p50 = Series::mean_of(&self.batches, &self.median_by_round(Metric::Own));
        self.add_series(Key::receiver(Metric::Own, Stat::RoundP50), round_p50);
        // Where nothing went up, whatever an application got was left over from another arm's turn.
        let reaches_socket = self.result.outcome().is_some_and(|of| of.to_socket > 0);
        if reaches_socket || self.receiver().is_none_or(|counts| counts.pass > 0) {
            self.add_latency(Side::Sender, Metric::Rtt, senders_clock);
            self.add_latency(Side::Receiver, Metric::Oneway, receivers_clock);
        }
    }

    /// The receiver's median in every round of the case, also in those that this doesn't cover.
    pub fn median_by_round(&self, metric: Metric) -> Vec<Option<f64>> {
        let median = |round: &Round| {
            let histogram = round.histogram(Side::Receiver, metric)?;
            histogram.distribution(self.resolution).quantile(0.5)
        };
        self.selected.iter().map(median).collect()
    }

    /// A percentile is of all the packets, however the rounds shared them out.
    fn add_latency(&mut self, side: Side, metric: Metric, clock: &Clock) {
        let key = |stat| Key { side, metric, stat };
        let all = self.pooled(side, metric);
        if all.count() == 0 {
            return;
        }
        self.add_exact(key(Stat::N), all.count());
        self.add_ratio(key(Stat::Mean), |round| {
            let histogram = round.histogram(side, metric)?;
            Some([histogram.sum as f64, histogram.count() as f64])
        });
        // Every percentile asks about the same sets of rounds.
        let cache = RefCell::new(HashMap::new());
        for (index, (stat, fraction)) in Stat::PERCENTILES.into_iter().enumerate() {
            let quantile = |rounds: &[usize]| {
                let mut cache = cache.borrow_mut();
                cache.entry(rounds.to_vec()).or_insert_with(|| {
                    let pooled = self.pooled_over(rounds, side, metric);
                    let distribution = pooled.distribution(clock.resolution);
                    Stat::PERCENTILES.map(|(_, fraction)| distribution.quantile(fraction))
                })[index]
            };
            let beyond = (all.count() as f64 * (1.0 - fraction)).round();
            if stat == Stat::P50 || beyond >= MIN_TAIL_PACKETS {
                self.add_series(key(stat), Series::new(&self.batches, quantile));
            }
        }
        self.add_exact(key(Stat::Max), all.max);
    }

    /// Only where there are several verdicts, and every packet of one was timed under it.
    fn add_totals_by_verdict(&mut self, side: Side, clock: &Clock) {
        let counts = self.all_counts(side);
        for (verdict, count) in counts.verdicts() {
            let metric = Metric::TotalOf(verdict);
            let timed = |round: &Round| round.histogram(side, metric).map_or(0, Histogram::count);
            let timed = self.rounds().map(timed).fold(0, u64::saturating_add);
            if count < counts.seen && timed == count {
                self.add_latency(side, metric, clock);
            }
        }
    }

    fn add_skbs(&mut self, side: Side) {
        let Some(counts) = self.counts(side) else {
            return;
        };
        let key = |metric, stat| Key { side, metric, stat };
        let lengths = self.pooled(side, Metric::Length);
        for (metric, stat, count) in [
            (Metric::Skbs, Stat::Arrived, counts.arrived),
            (Metric::Skbs, Stat::Seen, Some(counts.seen)),
            (Metric::Skbs, Stat::Copied, Some(counts.copied)),
            (Metric::Skbs, Stat::Cloned, Some(counts.cloned)),
            (Metric::Skbs, Stat::Nonlinear, Some(counts.nonlinear)),
            (
                Metric::Skbs,
                Stat::ShortHeadroom,
                Some(counts.short_headroom),
            ),
            (Metric::Skbs, Stat::Lost, Some(counts.lost)),
            (Metric::Length, Stat::P50, lengths.median_length()),
            (Metric::Length, Stat::Max, Some(lengths.max)),
        ] {
            if let Some(count) = count {
                self.add_exact(key(metric, stat), count);
            }
        }
        for (verdict, count) in counts.verdicts() {
            self.add_exact(key(Metric::Verdicts, Stat::Verdict(verdict)), count);
        }
        self.add_ratio(key(Metric::Cost, Stat::PerWirePacket), |round| {
            let sample = round.sample(side)?;
            Some([sample.total.sum as f64, sample.counts.wire_packets as f64])
        });
    }
}
