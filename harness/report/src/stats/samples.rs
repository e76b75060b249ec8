//! From a profile's samples to costs per packet.
//!
//! Sampling slows the packets, so the samples give only shares. A cost is a share of what a packet
//! cost in the windows beside theirs, in which the profiler was off.

use std::collections::BTreeMap;

use super::{Batches, Counted, Series, Summary};
use hookbench_record::model::{Key, Scale};

/// The figures that may be an arm's whole cost, the fairest first.
const WHOLE_COSTS: [Key; 3] = [
    Key::CPU_PER_WIRE_PACKET,
    Key::CPU_PER_PACKET,
    Key::PER_PACKET,
];

/// It gives a count of none a margin of three, which is as far as its 95% interval reaches.
const LEAST_VARIANCE_OF_A_COUNT: f64 = 2.35;

/// One arm's samples in the chosen windows.
pub struct Samples {
    /// What all the samples stand for.
    pub whole: Counted,
    /// The figure that the whole is, or that it is worked out from.
    pub key: Key,
    /// Each call that has samples, with its count in each round that has any.
    by_call: BTreeMap<u32, Vec<(usize, f64)>>,
    by_round: Vec<f64>,
    batches: Batches,
}

impl Samples {
    /// `None` if it has none, or nothing to scale them to.
    pub fn of(summary: &Summary) -> Option<Self> {
        let mut by_round = vec![0.0; summary.arm.rounds.len()];
        let mut by_call = BTreeMap::<u32, Vec<(usize, f64)>>::new();
        for (round, sampled) in summary.sampled() {
            for (&call, &count) in &sampled.samples {
                by_round[round] += count as f64;
                by_call.entry(call).or_default().push((round, count as f64));
            }
        }
        let count = Some(by_round.iter().sum::<f64>()).filter(|&count| count > 0.0)?;
        let scale = summary.arm.profile.as_ref()?.scale?;
        let (key, whole) = if scale == Scale::BusyTime {
            let busy = busy_per_packet(summary)?;
            let variance = busy.value.powi(2) / count;
            (Key::PER_PACKET, Counted::new(busy, variance))
        } else {
            let key = WHOLE_COSTS.into_iter().find(|&key| summary.has(key))?;
            (key, Counted::new(summary.series(key)?.clone(), 0.0))
        };
        Some(Self {
            whole,
            key,
            by_call,
            by_round,
            batches: summary.batches().clone(),
        })
    }

    fn count(&self) -> f64 {
        self.by_round.iter().sum()
    }

    /// The cost per packet that one sample stands for.
    pub fn cost_of_one(&self) -> f64 {
        self.whole.value() / self.count()
    }

    /// Each call that has samples of its own, with their number.
    pub fn calls(&self) -> impl Iterator<Item = (u32, f64)> {
        let sum = |counts: &[(usize, f64)]| counts.iter().map(|(_, count)| count).sum();
        let calls = self.by_call.iter();
        calls.map(move |(call, counts)| (*call, sum(counts)))
    }

    /// Of the samples whose innermost call is one that `is_wanted`.
    pub fn cost(&self, is_wanted: impl Fn(u32) -> bool) -> Option<Counted> {
        let mut parts: Vec<_> = self.by_round.iter().map(|&all| [0.0, all]).collect();
        let wanted = self.by_call.iter().filter(|(call, _)| is_wanted(**call));
        for &(round, count) in wanted.flat_map(|(_, counts)| counts) {
            parts[round][0] += count;
        }
        let parts: Vec<_> = parts.into_iter().map(Some).collect();
        let share = Series::share_of(&self.batches, &parts)?;
        let least = LEAST_VARIANCE_OF_A_COUNT / self.count();
        let binomial = (share.value * (1.0 - share.value)).max(least) / self.count();
        let cost = Series::combined(&[&share, &self.whole.series], |both| both[0] * both[1])?;
        Some(Counted::new(cost, binomial * self.whole.value().powi(2)))
    }
}

/// The samples show how many CPUs were busy.
fn busy_per_packet(summary: &Summary) -> Option<Series> {
    let busy_cpus = summary.ratio(|round| {
        let sampled = round.sampled.as_ref()?;
        Some([sampled.busy as f64, sampled.elapsed as f64])
    })?;
    let both = [&busy_cpus, summary.series(Key::PER_PACKET)?];
    Series::combined(&both, |both| both[0] * both[1])
}
