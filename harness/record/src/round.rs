//! What was counted in one round, and in each of its parts.

use serde::{Deserialize, Deserializer, Serialize};

use super::{Histogram, Sample, Sampled};
use crate::model::{Metric, PassKind, Side};

/// What one arm gave in one round, or a part of that. Most lack most parts, so the large ones are boxed.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Round {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub receiver: Option<Box<Sample>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sender: Option<Box<Sample>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delivery: Option<Box<Delivery>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rtt: Option<Box<Histogram>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub oneway: Option<Box<Histogram>>,
    /// Only where the program has a ring buffer or a perf buffer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub events: Option<Events>,
    /// Only with `--profile`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sampled: Option<Box<Sampled>>,
    /// The same windows, binned by the SMT probe's readings. Empty where that wasn't read.
    #[serde(
        default,
        skip_serializing_if = "Vec::is_empty",
        deserialize_with = "without_spare_capacity"
    )]
    pub by_ipc: Vec<IpcBin>,
}

fn without_spare_capacity<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<IpcBin>, D::Error> {
    Box::<[IpcBin]>::deserialize(from).map(Vec::from)
}

/// Those that were read from the program's buffers, and those that it couldn't put there.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Events {
    pub read: u64,
    pub lost: u64,
}

impl Events {
    pub fn add(&mut self, other: &Self) {
        self.read = self.read.saturating_add(other.read);
        self.lost = self.lost.saturating_add(other.lost);
    }

    pub fn share_lost(self) -> f64 {
        self.lost as f64 / self.read.saturating_add(self.lost).max(1) as f64
    }
}

/// The sum of one pass's windows, in one round, around which the SMT probe read about the same.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct IpcBin {
    pub pass: PassKind,
    pub windows: u32,
    /// The sum of their planned lengths, in ns.
    pub time: u64,
    /// Whether another process or the hypervisor took a working CPU during each of them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_stolen: bool,
    /// The lowest that any working CPU showed before or after any of them, in no-ops a cycle.
    pub ipc: f64,
    /// The mean of the lowest reading around each of them, in Hz.
    pub frequency: f64,
    pub counted: Round,
}

impl IpcBin {
    pub fn add(&mut self, other: &Self) {
        let share = f64::from(other.windows) / f64::from(self.windows + other.windows);
        self.frequency = (self.frequency + share * (other.frequency - self.frequency)).round();
        self.windows += other.windows;
        self.time += other.time;
        self.ipc = self.ipc.min(other.ipc);
        self.counted.add(&other.counted);
    }
}

impl Round {
    pub fn sample(&self, side: Side) -> Option<&Sample> {
        match side {
            Side::Receiver => self.receiver.as_deref(),
            Side::Sender => self.sender.as_deref(),
        }
    }

    /// `None` also for a metric that is no distribution.
    pub fn histogram(&self, side: Side, metric: Metric) -> Option<&Histogram> {
        match metric {
            Metric::Entry => Some(&self.sample(side)?.entry),
            Metric::Total => Some(&self.sample(side)?.total),
            Metric::TotalOf(verdict) => self.sample(side)?.total_of(verdict),
            Metric::Own => self.sample(side)?.own.as_ref(),
            Metric::Length => Some(&self.sample(side)?.length),
            Metric::Rtt => self.rtt.as_deref(),
            Metric::Oneway => self.oneway.as_deref(),
            _ => None,
        }
    }

    /// What reached the receiver: as delivered or, with the marker attached, as timed.
    pub fn packets(&self) -> u64 {
        match (&self.delivery, &self.receiver) {
            (Some(delivery), _) => delivery.packets,
            (None, Some(sample)) => sample.counts.seen,
            (None, None) => 0,
        }
    }

    /// Takes the parts that it lacks from what another host saw of the same window.
    pub fn fill_from(&mut self, other: Self) {
        self.receiver = self.receiver.take().or(other.receiver);
        self.sender = self.sender.take().or(other.sender);
        self.delivery = self.delivery.take().or(other.delivery);
        self.rtt = self.rtt.take().or(other.rtt);
        self.oneway = self.oneway.take().or(other.oneway);
        add_part(&mut self.events, &other.events, Events::add);
    }

    /// Adds what was counted in other windows. Its bins stay as they are.
    pub fn add(&mut self, other: &Self) {
        add_boxed(&mut self.receiver, &other.receiver, Sample::add_window);
        add_boxed(&mut self.sender, &other.sender, Sample::add_window);
        add_boxed(&mut self.delivery, &other.delivery, Delivery::add_window);
        add_boxed(&mut self.rtt, &other.rtt, Histogram::add);
        add_boxed(&mut self.oneway, &other.oneway, Histogram::add);
        add_part(&mut self.events, &other.events, Events::add);
        add_boxed(&mut self.sampled, &other.sampled, Sampled::add);
    }

    /// Without the counts and times, which the profiler has disturbed.
    pub fn only_samples(self) -> Self {
        let of_bin = |bin: IpcBin| IpcBin {
            counted: bin.counted.only_samples(),
            ..bin
        };
        Self {
            sampled: self.sampled,
            by_ipc: self.by_ipc.into_iter().map(of_bin).collect(),
            ..Self::default()
        }
    }

    /// `indexes` has the index of each call in the tree into which its own has been merged.
    pub(super) fn move_samples(&mut self, indexes: &[u32]) {
        if let Some(sampled) = &mut self.sampled {
            let samples = std::mem::take(&mut sampled.samples);
            for (call, count) in samples {
                let all = sampled.samples.entry(indexes[call as usize]).or_default();
                *all = all.saturating_add(count);
            }
        }
        for bin in &mut self.by_ipc {
            bin.counted.move_samples(indexes);
        }
    }

    /// The sum of those of its bins that are wanted.
    pub fn of_bins(&self, is_wanted: impl Fn(&IpcBin) -> bool) -> Self {
        let mut sum = Self::default();
        for bin in self.by_ipc.iter().filter(|bin| is_wanted(bin)) {
            sum.add(&bin.counted);
        }
        sum
    }
}

fn sum(own: &mut u64, more: &u64) {
    *own = own.saturating_add(*more);
}

fn add_part<T: Clone>(own: &mut Option<T>, other: &Option<T>, add: impl Fn(&mut T, &T)) {
    match (own.as_mut(), other) {
        (Some(own), Some(other)) => add(own, other),
        (None, _) => own.clone_from(other),
        (_, None) => {}
    }
}

fn add_boxed<T: Clone>(own: &mut Option<Box<T>>, other: &Option<Box<T>>, add: fn(&mut T, &T)) {
    add_part(own, other, |own, other| add(own, other));
}

/// What arrived during one window with no marker attached.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Delivery {
    pub elapsed: u64,
    pub packets: u64,
    pub bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub submitted: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completed: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nonlinear: Option<u64>,
    /// The time for which the working CPUs weren't idle, summed over them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub busy: Option<u64>,
    /// What came out of the link that the program redirects to, over a span of its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub far_end: Option<Box<Delivery>>,
    /// The same for what came back to the sender's end, under one-way traffic.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub returned: Option<Box<Delivery>>,
}

impl Delivery {
    pub fn per_second(&self, count: u64) -> f64 {
        count as f64 * 1e9 / self.elapsed as f64
    }

    /// Adds what arrived during another span of time.
    fn add_window(&mut self, other: &Self) {
        // A window in which nothing came back has no `returned`, and its time counts all the same.
        let returned = |of: &Self| match &of.returned {
            Some(returned) => returned.clone(),
            None => Box::new(Self {
                elapsed: of.elapsed,
                ..Self::default()
            }),
        };
        if self.returned.is_some() || other.returned.is_some() {
            let mut both = returned(self);
            both.add_window(&returned(other));
            self.returned = Some(both);
        }
        sum(&mut self.elapsed, &other.elapsed);
        sum(&mut self.packets, &other.packets);
        sum(&mut self.bytes, &other.bytes);
        add_part(&mut self.submitted, &other.submitted, sum);
        add_part(&mut self.completed, &other.completed, sum);
        add_part(&mut self.nonlinear, &other.nonlinear, sum);
        add_part(&mut self.busy, &other.busy, sum);
        add_boxed(&mut self.far_end, &other.far_end, Self::add_window);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::Counts;
    use crate::model::Verdict;

    /// As a window that held these packets is saved: `totals` only where the verdicts differ.
    fn window(packets: &[(Verdict, u64)]) -> Round {
        let times_of = |wanted: Verdict| -> Histogram {
            let own = packets.iter().filter(|(verdict, _)| *verdict == wanted);
            own.map(|(_, time)| *time).collect()
        };
        let mut totals = BTreeMap::from([Verdict::Pass, Verdict::Drop].map(|v| (v, times_of(v))));
        let counts = Counts {
            seen: packets.len() as u64,
            pass: totals[&Verdict::Pass].count(),
            drop: totals[&Verdict::Drop].count(),
            ..Counts::default()
        };
        if counts.pass == 0 || counts.drop == 0 {
            totals.clear();
        }
        let sample = Sample {
            counts,
            total: packets.iter().map(|(_, time)| *time).collect(),
            totals,
            ..Sample::default()
        };
        Round {
            receiver: Some(sample.into()),
            ..Round::default()
        }
    }

    #[test]
    fn windows_add_up_to_one_that_held_all_their_packets() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let share_dropped = rng.f64().powi(3);
            let packet = |_| {
                let is_dropped = rng.f64() < share_dropped;
                let verdict = [Verdict::Pass, Verdict::Drop][usize::from(is_dropped)];
                (verdict, rng.u64(..5000))
            };
            let packets = Vec::from_iter((0..30).map(packet));
            let mut sum = Round::default();
            for part in packets.chunks(rng.usize(1..10)) {
                sum.add(&window(part));
            }
            assert_eq!(sum, window(&packets));
        }
    }
}
