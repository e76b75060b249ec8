//! From a profile's samples to costs per packet.
//!
//! Sampling slows the packets, so the samples give only shares. A cost is a share of what a packet
//! cost in the neighbouring windows, in which the profiler was off.

use std::collections::BTreeMap;

use super::{ArmStats, Batches, SampledCost, Series};
use crate::thresholds::MIN_COUNT_VARIANCE;
use hookbench_record::model::{Key, Scale};

/// The figures that may be an arm's whole cost, the fairest first.
const WHOLE_COSTS: [Key; 3] = [
    Key::CPU_PER_WIRE_PACKET,
    Key::CPU_PER_PACKET,
    Key::PER_PACKET,
];

/// One arm's samples in the selected windows.
pub struct ProfileSamples {
    /// What all the samples stand for.
    pub whole: SampledCost,
    /// The figure that the whole is, or that it is computed from.
    pub key: Key,
    /// Each call that has samples, with its count in each round that has any.
    by_call: Vec<(u32, Vec<(usize, f64)>)>,
    by_round: Vec<f64>,
    count: f64,
    batches: Batches,
}

impl ProfileSamples {
    /// `None` if it has none, or nothing to scale them to.
    pub fn of(arm: &ArmStats) -> Option<Self> {
        let mut by_round = vec![0.0; arm.result.rounds.len()];
        let mut by_call = BTreeMap::<u32, Vec<(usize, f64)>>::new();
        for (round, sampled) in arm.sampled() {
            for (&call, &count) in &sampled.samples {
                by_round[round] += count as f64;
                by_call.entry(call).or_default().push((round, count as f64));
            }
        }
        let count = Some(by_round.iter().sum::<f64>()).filter(|&count| count > 0.0)?;
        let (key, series, sampling_variance) =
            if arm.result.profile.as_ref()?.scale? == Scale::BusyTime {
                let busy_cpus = arm.ratio(|round| {
                    let sampled = round.sampled.as_ref()?;
                    Some([sampled.busy as f64, sampled.elapsed as f64])
                })?;
                let busy = busy_cpus.times(arm.series(Key::PER_PACKET)?)?;
                let variance = busy.value.powi(2) / count;
                (Key::PER_PACKET, busy, variance)
            } else {
                let key = WHOLE_COSTS.into_iter().find(|&key| arm.has(key))?;
                (key, arm.series(key)?.clone(), 0.0)
            };
        Some(Self {
            whole: SampledCost {
                series,
                sampling_variance,
            },
            key,
            by_call: Vec::from_iter(by_call),
            by_round,
            count,
            batches: arm.batches.clone(),
        })
    }

    /// The cost per packet that one sample stands for.
    pub fn cost_of_one(&self) -> f64 {
        self.whole.value() / self.count
    }

    /// Each call that has samples of its own, with their cost.
    pub fn calls(&self) -> impl Iterator<Item = (u32, f64)> {
        self.by_call.iter().map(|(call, counts)| {
            let count: f64 = counts.iter().map(|(_, count)| count).sum();
            (*call, count * self.cost_of_one())
        })
    }

    /// Of the samples whose innermost call is one that `is_wanted`.
    pub fn cost(&self, is_wanted: impl Fn(u32) -> bool) -> Option<SampledCost> {
        let mut parts: Vec<_> = self.by_round.iter().map(|&all| Some([0.0, all])).collect();
        let wanted = self.by_call.iter().filter(|(call, _)| is_wanted(*call));
        for &(round, count) in wanted.flat_map(|(_, counts)| counts) {
            parts[round].as_mut()?[0] += count;
        }
        let share = Series::share_of(&self.batches, &parts)?;
        let binomial = (share.value * (1.0 - share.value)).max(MIN_COUNT_VARIANCE / self.count);
        Some(SampledCost {
            series: share.times(&self.whole.series)?,
            sampling_variance: binomial / self.count * self.whole.value().powi(2),
        })
    }
}
