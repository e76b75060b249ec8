//! One arm's finished figures, and its differences from the other arms of its case.

use std::collections::BTreeMap;

use super::behaviour::{self, Fault};
use super::curves::Curves;
use super::linearization::is_spoiled;
use super::measured::Measured;
use super::profile::Stacks;
use crate::stats::{Difference, Estimate, Summary};
use hookbench_record::model::{Key, Label, Method, Metric, Observed, Side};
use hookbench_record::{Counts, Events, Outcome, Retries, Sample};

#[derive(Debug)]
pub struct Arm {
    pub label: Label,
    pub method: Option<Method>,
    pub observed: Observed,
    pub outcome: Option<Outcome>,
    pub stacks: Option<Stacks>,
    pub events: Option<Events>,
    pub retries: Retries,
    pub fault: Option<Fault>,
    /// In the CSV's order.
    pub figures: Vec<(Key, Estimate)>,
    /// This arm minus each later one.
    pub differences: Vec<(Label, Vec<(Key, Estimate)>)>,
    /// `None` for a side that saw nothing.
    pub receiver: Option<Counts>,
    pub sender: Option<Counts>,
    /// Of the receiver's skbs, in bytes.
    pub mean_length: f64,
    pub per_cpu: Vec<CpuFigures>,
    pub curves: Curves,
}

/// The receiver's figures on one CPU, over all the rounds.
#[derive(Debug)]
pub struct CpuFigures {
    pub cpu: u32,
    pub skbs: u64,
    /// The p50 and the p99.
    pub entry: [Option<f64>; 2],
    pub total: [Option<f64>; 2],
}

impl Arm {
    pub(super) fn all(case: &Measured) -> Vec<Self> {
        let arm = |(index, summary)| Self::new(case, summary, &case.arms[index + 1..]);
        case.arms.iter().enumerate().map(arm).collect()
    }

    fn new(case: &Measured, summary: &Summary, later: &[Summary]) -> Self {
        let figure = |key| Some((key, summary.get(key)?));
        let minus = |other: &Summary| {
            let keys = summary
                .keys()
                .filter(|&key| !is_spoiled(summary, other, key));
            let difference = |key| Some((key, summary.minus(other, key)?.estimate));
            (other.label().clone(), keys.filter_map(difference).collect())
        };
        Self {
            label: summary.label().clone(),
            method: summary.arm.method,
            observed: summary.arm.observed.clone(),
            outcome: summary.arm.outcome(),
            stacks: Stacks::of(summary, &case.case.call_tree),
            events: summary.events(),
            retries: summary.arm.retries,
            fault: behaviour::fault(case, summary),
            figures: summary.keys().filter_map(figure).collect(),
            differences: later.iter().map(minus).collect(),
            receiver: summary.counts(Side::Receiver),
            sender: summary.counts(Side::Sender),
            mean_length: summary.pooled(Side::Receiver, Metric::Length).mean(),
            per_cpu: per_cpu(summary),
            curves: Curves::of(summary, case.unit()),
        }
    }

    pub fn get(&self, key: Key) -> Option<Estimate> {
        find(&self.figures, key)
    }

    pub fn value(&self, key: Key) -> Option<f64> {
        Some(self.get(key)?.value)
    }

    pub fn has(&self, key: Key) -> bool {
        self.get(key).is_some()
    }

    /// `None` for itself, and where the difference would pass for a linearization cost and isn't one.
    pub fn minus(&self, other: &Self, key: Key) -> Option<Difference> {
        let turned = |estimate: Estimate| Estimate {
            value: -estimate.value,
            ..estimate
        };
        let estimate = self.minus_later(other, key);
        Some(Difference {
            estimate: estimate.or_else(|| other.minus_later(self, key).map(turned))?,
            base: other.value(key)?,
        })
    }

    fn minus_later(&self, other: &Self, key: Key) -> Option<Estimate> {
        let mut all = self.differences.iter();
        let (_, differences) = all.find(|(label, _)| *label == other.label)?;
        find(differences, key)
    }
}

fn find(figures: &[(Key, Estimate)], key: Key) -> Option<Estimate> {
    let (_, estimate) = figures.iter().find(|(known, _)| *known == key)?;
    Some(*estimate)
}

fn per_cpu(summary: &Summary) -> Vec<CpuFigures> {
    let mut pooled = BTreeMap::<u32, Sample>::new();
    let samples = summary.samples(Side::Receiver);
    for (cpu, sample) in samples.flat_map(|sample| &sample.per_cpu) {
        pooled.entry(*cpu).or_default().add(sample);
    }
    pooled.retain(|_, sample| sample.counts.seen > 0);
    let figures = |(cpu, sample): (u32, Sample)| {
        let [entry, total] = [sample.entry, sample.total].map(|histogram| {
            let distribution = histogram.distribution(summary.tick);
            [0.5, 0.99].map(|fraction| distribution.quantile(fraction))
        });
        CpuFigures {
            cpu,
            skbs: sample.counts.seen,
            entry,
            total,
        }
    };
    pooled.into_iter().map(figures).collect()
}
