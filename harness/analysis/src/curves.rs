//! An arm's distributions and its figures round by round, as points to plot.

use crate::stats::ArmStats;
use crate::thresholds::MIN_TAIL_PACKETS;
use hookbench_record::model::{Metric, Side, Unit};

pub type Points = Vec<(f64, f64)>;

const CDF_STEPS: u32 = 200;
const TAIL_STEPS: u32 = 48;
const TAIL_STEPS_PER_DECADE: f64 = 10.0;

#[derive(Debug)]
pub struct Curves {
    /// For each of [`Self::METRICS`]: values, each with the percentage of the samples at or below it.
    pub cdfs: Vec<Points>,
    /// Likewise, for "one sample in N lies beyond this value": N, and the value.
    pub tails: Vec<Points>,
    /// Each round's number and its receiver's `entry` p50, also for rounds at another distance.
    pub entry_by_round: Points,
    /// The same for [`hookbench_record::model::Key::throughput`].
    pub throughput_by_round: Points,
}

impl Curves {
    pub const METRICS: [(Side, Metric); 5] = [
        (Side::Receiver, Metric::Entry),
        (Side::Receiver, Metric::Total),
        (Side::Sender, Metric::Entry),
        (Side::Sender, Metric::Rtt),
        (Side::Receiver, Metric::Oneway),
    ];

    pub(super) fn of(arm: &ArmStats, unit: Unit) -> Self {
        let (mut cdfs, mut tails) = (Vec::new(), Vec::new());
        for (side, metric) in Self::METRICS {
            let histogram = arm.pooled(side, metric);
            let distribution = histogram.distribution(arm.resolution);
            let cdf = (1..CDF_STEPS)
                .map(|step| f64::from(step) / f64::from(CDF_STEPS))
                .filter_map(|fraction| Some((distribution.quantile(fraction)?, fraction * 100.0)));
            let tail = (0..TAIL_STEPS)
                .map(|step| 2.0 * 10f64.powf(f64::from(step) / TAIL_STEPS_PER_DECADE))
                .take_while(|odds| odds * MIN_TAIL_PACKETS <= histogram.count() as f64)
                .filter_map(|odds| Some((odds, distribution.quantile(1.0 - 1.0 / odds)?)));
            cdfs.push(cdf.collect());
            tails.push(tail.collect());
        }
        Self {
            cdfs,
            tails,
            entry_by_round: numbered(arm.median_by_round(Metric::Entry)),
            throughput_by_round: numbered(arm.throughput_by_round(unit)),
        }
    }
}

fn numbered(values: Vec<Option<f64>>) -> Points {
    let point = |(number, value): (u32, Option<f64>)| Some((f64::from(number), value?));
    (1..).zip(values).filter_map(point).collect()
}
