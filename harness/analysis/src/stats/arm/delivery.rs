//! An arm's figures from the passes without the marker: rates, whole costs and outcomes.

use super::ArmStats;
use crate::stats::Series;
use hookbench_record::model::{
    Key, Link, Metric, Offloads, Params, Stat, Traffic, Transport, Unit,
};
use hookbench_record::{Delivery, Round};

const NS_PER_SECOND: f64 = 1e9;

impl<'a> ArmStats<'a> {
    fn deliveries(&self) -> impl Iterator<Item = &'a Delivery> {
        self.rounds().filter_map(|round| round.delivery.as_deref())
    }

    fn add_of_delivery(&mut self, key: Key, of: impl Fn(&Delivery) -> Option<[f64; 2]>) {
        self.add_ratio(key, |round| of(round.delivery.as_ref()?));
    }

    /// Per second. What the program or a router sends to a device is counted as it comes out, and the rest as it
    /// arrives. In a capture that share changes from window to window, so there all that arrives
    /// counts, minus the share that the audit saw sent nowhere.
    fn rate(&self, params: &Params, of: fn(&Delivery) -> u64) -> Option<Series> {
        let is_capture = params.traffic.as_ref().is_some_and(Traffic::is_capture);
        let outcome = self.result.outcome().unwrap_or_default();
        let excluded = if is_capture {
            outcome.sent_nowhere()
        } else {
            let to_a_device = outcome.sent_on.saturating_sub(outcome.to_socket);
            to_a_device.saturating_add(outcome.forwarded)
        };
        let excluded = outcome.share(excluded).min(1.0);
        self.ratio(|round| {
            let got = round.delivery.as_ref()?;
            let mut rate = (1.0 - excluded) * got.per_second(of(got));
            if excluded > 0.0 && !is_capture {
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
        let of_round = |round: &Round| round.delivery.as_deref().map(throughput);
        self.selected.iter().map(of_round).collect()
    }

    pub(super) fn add_rates(&mut self, params: &Params, unit: Unit) {
        let rate = self.rate(params, |got| got.packets);
        let busy_per_packet = |got: &Delivery| Some([got.busy? as f64, got.packets as f64]);
        // A guest that waits for an emulated NIC is idle, and the instruction clock runs on.
        let is_emulated = unit == Unit::Instructions && params.link == Some(Link::Dev);
        if is_emulated && self.deliveries().any(|got| got.busy.is_some()) {
            self.add_of_delivery(Key::PER_PACKET, busy_per_packet);
        } else if let Some(rate) = &rate {
            let cost = Series::combined(&[rate], |rate| NS_PER_SECOND / rate[0]);
            self.add_series(Key::PER_PACKET, cost);
        }
        self.add_of_delivery(Key::CPU_PER_PACKET, busy_per_packet);
        self.add_of_delivery(Key::CPU_PER_WIRE_PACKET, |got| {
            Some([got.busy? as f64, wire_packets(params, got)?])
        });
        // A count of instructions is not a time, so it gives no rate.
        if unit == Unit::Instructions {
            return;
        }
        self.add_series(Key::PPS, rate);
        self.add_of_delivery(Key::FAR_END_PPS, |got| {
            let out = got.far_end.as_ref()?;
            Some([out.packets as f64, out.elapsed as f64 / NS_PER_SECOND])
        });
        let bits = self.rate(params, |got| got.bytes.saturating_mul(8));
        self.add_series(Key::BPS, bits);
    }

    pub(super) fn add_packet_counts(&mut self, params: &Params) {
        self.add_total(Key::SUBMITTED, |got| got.submitted);
        self.add_total(Key::COMPLETED, |got| got.completed);
        self.add_total(Key::RECEIVED, |got| Some(got.packets));
        let far_end = Key::receiver(Metric::Packets, Stat::FarEnd);
        self.add_total(far_end, |got| Some(got.far_end.as_ref()?.packets));
        let nonlinear = Key::receiver(Metric::Skbs, Stat::Nonlinear);
        self.add_total(nonlinear, |got| got.nonlinear);
        if let Some(outcome) = self.result.outcome() {
            let always = [
                (Stat::Offered, outcome.offered),
                (Stat::Delivered, outcome.delivered),
                (Stat::Returned, outcome.returned),
                (Stat::Redirected, outcome.redirected),
                (Stat::Vanished, outcome.vanished()),
            ];
            let of_router = params.forward.map(|_| (Stat::Forwarded, outcome.forwarded));
            for (stat, count) in always.into_iter().chain(of_router) {
                self.add_exact(Key::receiver(Metric::Outcome, stat), count);
            }
        }
        if let Some(events) = self.events() {
            self.add_exact(Key::receiver(Metric::Events, Stat::Read), events.read);
            self.add_exact(Key::receiver(Metric::Events, Stat::Lost), events.lost);
        }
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
    if params.offloads? != Offloads::Tso || !params.traffic.as_ref()?.is_tcp_stream() {
        return None;
    }
    let headers = params.framing().payload_at(Transport::Tcp) as f64;
    let payload = got.bytes as f64 - headers * got.packets as f64;
    Some(payload / (params.size? as f64 - headers))
}
