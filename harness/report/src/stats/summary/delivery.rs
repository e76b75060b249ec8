//! An arm's figures from the passes without the marker: rates, whole costs and outcomes.

use super::Summary;
use crate::stats::Series;
use hookbench_record::Delivery;
use hookbench_record::model::{
    Key, Link, Metric, Offloads, Params, Stat, Traffic, Transport, Unit,
};

const NS_PER_SECOND: f64 = 1e9;

impl<'a> Summary<'a> {
    fn deliveries(&self) -> impl Iterator<Item = &'a Delivery> {
        self.rounds().filter_map(|round| round.delivery.as_deref())
    }

    fn add_of_delivery(&mut self, key: Key, of: fn(&Delivery) -> Option<[f64; 2]>) {
        self.add_ratio(key, |round| of(round.delivery.as_ref()?));
    }

    /// Per second. What the program or a router sends on counts as it comes out, and the rest as it
    /// arrives. In a capture that share changes from window to window, so there all that arrives
    /// counts, less the share that the audit saw sent nowhere.
    fn rate(&self, params: &Params, of: fn(&Delivery) -> u64) -> Option<Series> {
        let is_capture = params
            .traffic
            .clone()
            .is_some_and(|traffic| traffic.is_capture());
        let not_as_it_arrives = self.arm.outcome().map_or(0.0, |outcome| {
            let sent_on = outcome.sent_on.saturating_add(outcome.forwarded);
            outcome
                .share(if is_capture {
                    outcome.sent_nowhere()
                } else {
                    sent_on
                })
                .min(1.0)
        });
        self.ratio(|round| {
            let got = round.delivery.as_ref()?;
            let mut rate = (1.0 - not_as_it_arrives) * got.per_second(of(got));
            if not_as_it_arrives > 0.0 && !is_capture {
                for out in got.returned.iter().chain(&got.far_end) {
                    rate += out.per_second(of(out));
                }
            }
            let seconds = got.elapsed as f64 / NS_PER_SECOND;
            rate.is_finite().then_some([rate * seconds, seconds])
        })
    }

    /// [`Key::throughput`] of what arrived in every round of the case.
    pub fn throughput_by_round(&self, unit: Unit) -> Vec<Option<f64>> {
        let throughput = |got: &Delivery| match unit {
            Unit::Ns => got.per_second(got.packets),
            Unit::Instructions => got.elapsed as f64 / got.packets as f64,
        };
        let rounds = self.timed.iter();
        rounds
            .map(|round| round.delivery.as_deref().map(throughput))
            .collect()
    }

    pub(super) fn add_rates(&mut self, params: &Params, unit: Unit) {
        let rate = self.rate(params, |got| got.packets);
        let busy_per_packet = |got: &Delivery| Some([got.busy? as f64, got.packets as f64]);
        // A guest that waits for an emulated NIC is idle, and the instruction clock runs on.
        let is_emulated = unit == Unit::Instructions && params.link == Some(Link::Dev);
        if is_emulated && self.deliveries().any(|got| got.busy.is_some()) {
            self.add_of_delivery(Key::PER_PACKET, busy_per_packet);
        } else {
            self.add_series(
                Key::PER_PACKET,
                rate.as_ref().and_then(|rate| rate.inverse(NS_PER_SECOND)),
            );
        }
        self.add_of_delivery(Key::CPU_PER_PACKET, busy_per_packet);
        self.add_ratio(Key::CPU_PER_WIRE_PACKET, |round| {
            let got = round.delivery.as_ref()?;
            Some([got.busy? as f64, wire_packets(params, got)?])
        });
        // A count of instructions is no time, so it makes no rate.
        if unit == Unit::Instructions {
            return;
        }
        self.add_series(Key::PPS, rate);
        self.add_of_delivery(Key::FAR_END_PPS, |got| {
            let far_end = got.far_end.as_ref()?;
            Some([
                far_end.packets as f64,
                far_end.elapsed as f64 / NS_PER_SECOND,
            ])
        });
        self.add_series(
            Key::BPS,
            self.rate(params, |got| got.bytes.saturating_mul(8)),
        );
    }

    pub(super) fn add_outcomes(&mut self, params: &Params) {
        let Some(outcome) = self.arm.outcome() else {
            return;
        };
        for (stat, count) in [
            (Stat::Offered, outcome.offered),
            (Stat::Delivered, outcome.delivered),
            (Stat::Returned, outcome.returned),
            (Stat::Redirected, outcome.redirected),
            (Stat::Vanished, outcome.vanished()),
        ] {
            self.add_exact(Key::receiver(Metric::Outcome, stat), count);
        }
        if params.forward.is_some() {
            self.add_exact(
                Key::receiver(Metric::Outcome, Stat::Forwarded),
                outcome.forwarded,
            );
        }
    }

    pub(super) fn add_packet_counts(&mut self) {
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

/// How many frames a window's skbs would have made, where TCP sent them unsegmented.
fn wire_packets(params: &Params, got: &Delivery) -> Option<f64> {
    let is_unsegmented =
        params.offloads == Some(Offloads::Tso) && params.traffic == Some(Traffic::TcpStream);
    if !is_unsegmented {
        return None;
    }
    let headers = params.framing().payload_at(Transport::Tcp) as f64;
    let payload = got.bytes as f64 - headers * got.packets as f64;
    Some(payload / (params.size? as f64 - headers))
}
