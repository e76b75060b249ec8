//! How often the profiler takes a sample.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use hookbench_record::model::Scale;

/// The period if the samples' own time is left out of the costs. In a virtual machine, one sample can
/// take 20 us.
const SHORT_PERIOD: Duration = Duration::from_micros(45);
/// The period if that time counts as the packets' cost.
const LONG_PERIOD: Duration = Duration::from_micros(200);
/// A sample leaves the caches and the branch predictor cold, which slows some code more than other.
/// With a sample every four packets, a program with many branches was given a third too much.
const PACKETS_IN_A_PERIOD: u32 = 20;
/// This still leaves a few samples in each window.
const MAX_PERIOD: Duration = Duration::from_micros(250);
/// The periods vary by up to this share of their mean, which spans a few packets.
const SPREAD: f64 = 0.25;
/// The profiler's buffer holds the samples of this long.
const MAX_INTERVAL: Duration = Duration::from_millis(12);

/// A time for which the period stays the same.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct SamplingInterval {
    pub length: Duration,
    pub period: Duration,
}

impl SamplingInterval {
    /// Intervals that add up to `length`. Each has a random period, since a fixed one could alias with
    /// the packets or the timer tick. `per_packet` is given where samples disturb the packets.
    pub fn filling(length: Duration, scale: Scale, per_packet: Option<Duration>) -> Vec<Self> {
        let mean = match scale {
            Scale::WholeCost => (per_packet.unwrap_or_default() * PACKETS_IN_A_PERIOD)
                .clamp(SHORT_PERIOD, MAX_PERIOD),
            Scale::BusyTime => LONG_PERIOD,
        };
        let count = length.div_duration_f64(MAX_INTERVAL).ceil() as u32;
        let interval = |_| Self {
            length: length / count,
            period: mean.mul_f64(1.0 + SPREAD * (2.0 * fastrand::f64() - 1.0)),
        };
        (0..count).map(interval).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slow_packets_are_sampled_less_often() {
        fastrand::seed(1);
        for (per_packet, mean) in [(1, 45.0), (10, 200.0), (1000, 250.0)] {
            let per_packet = Some(Duration::from_micros(per_packet));
            for interval in
                SamplingInterval::filling(Duration::from_secs(1), Scale::WholeCost, per_packet)
            {
                let period = interval.period.as_secs_f64() * 1e6;
                assert!((period / mean - 1.0).abs() <= SPREAD, "{period}");
            }
        }
    }
}
