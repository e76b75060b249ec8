//! An arm's distributions and its course over the rounds, as points to plot.

use crate::stats::{FEWEST_BEYOND, Summary};
use hookbench_record::Histogram;
use hookbench_record::model::{Metric, Side, Unit};

pub type Points = Vec<(f64, f64)>;

const PLOTTED: [(Side, Metric); 4] = [
    (Side::Receiver, Metric::Entry),
    (Side::Receiver, Metric::Total),
    (Side::Sender, Metric::Rtt),
    (Side::Receiver, Metric::Oneway),
];

#[derive(Debug)]
pub struct Curves {
    /// The same metrics for every arm. One that it lacks has no points.
    pub spreads: [Spread; PLOTTED.len()],
    /// Each round's number and its receiver's `entry` p50, also for rounds at another distance.
    pub entry_by_round: Points,
    /// The same for [`hookbench_record::model::Key::throughput`].
    pub throughput_by_round: Points,
}

#[derive(Debug)]
pub struct Spread {
    pub metric: Metric,
    /// Values, each with the percentage of the samples at or below it.
    pub cumulative: Points,
    /// For "one sample in N lies beyond this value": N, and the value.
    pub tail: Points,
}

impl Curves {
    pub fn of(summary: &Summary, unit: Unit) -> Self {
        let spread =
            |(side, metric)| Spread::of(metric, &summary.pooled(side, metric), summary.tick);
        Self {
            spreads: PLOTTED.map(spread),
            entry_by_round: numbered(summary.median_by_round(Metric::Entry)),
            throughput_by_round: numbered(summary.throughput_by_round(unit)),
        }
    }
}

fn numbered(values: impl IntoIterator<Item = Option<f64>>) -> Points {
    let point = |(number, value): (u32, Option<f64>)| Some((f64::from(number), value?));
    (1..).zip(values).filter_map(point).collect()
}

impl Spread {
    fn of(metric: Metric, histogram: &Histogram, tick: f64) -> Self {
        const STEPS: u32 = 200;
        const TAIL_STEPS: u32 = 48;
        const TAIL_STEPS_PER_DECADE: f64 = 10.0;

        let distribution = histogram.distribution(tick);
        let count = histogram.count() as f64;
        let cumulative = (1..STEPS)
            .map(|step| f64::from(step) / f64::from(STEPS))
            .filter_map(|fraction| Some((distribution.quantile(fraction)?, fraction * 100.0)));
        let tail = (0..TAIL_STEPS)
            .map(|step| 2.0 * 10f64.powf(f64::from(step) / TAIL_STEPS_PER_DECADE))
            .take_while(|odds| odds * FEWEST_BEYOND <= count)
            .filter_map(|odds| Some((odds, distribution.quantile(1.0 - 1.0 / odds)?)));
        Self {
            metric,
            cumulative: cumulative.collect(),
            tail: tail.collect(),
        }
    }
}
