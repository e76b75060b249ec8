//! One arm's finished figures, and its differences from the other arms of its case.

use std::collections::BTreeMap;

use super::behaviour::{self, Fault};
use super::case_stats::CaseStats;
use super::curves::Curves;
use super::linearization::is_contaminated;
use super::profile::Stacks;
use super::shares::are_steadily_merged;
use crate::stats::{ArmStats, Difference, Estimate};
use crate::thresholds::MIN_RELATIVE_MARGIN;
use hookbench_record::model::{ArmName, Key, Method, Metric, Observed, Side};
use hookbench_record::{Counts, Events, Outcome, Retries, Sample};

type ByArm = BTreeMap<ArmName, Vec<(Key, Estimate)>>;

#[derive(Debug)]
pub struct ArmFindings {
    pub label: ArmName,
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
    differences: ByArm,
    /// This arm over each other one, in the same rounds and over all windows.
    ratios: ByArm,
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
    /// The p50 and p99 of `entry`, and then those of `total`.
    pub times: [[Option<f64>; 2]; 2],
}

impl ArmFindings {
    pub(super) fn all(case: &CaseStats) -> Vec<Self> {
        let paired = case.arms_for_ratios();
        let of_arm = |(index, arm)| {
            let ratios = ratios(case, &paired[index], &paired);
            Self::new(case, arm, &case.arms[index + 1..], ratios)
        };
        case.arms.iter().enumerate().map(of_arm).collect()
    }

    fn new(case: &CaseStats, arm: &ArmStats, later: &[ArmStats], ratios: ByArm) -> Self {
        let minus = |other: &ArmStats| {
            let keys = arm.keys().filter(|&key| !is_contaminated(arm, other, key));
            let gap = |key| Some((key, arm.series(key)?.minus(other.series(key)?)?.estimate()));
            (other.label.clone(), keys.filter_map(gap).collect())
        };
        Self {
            label: arm.label.clone(),
            method: arm.result.method,
            observed: arm.result.observed.clone(),
            outcome: arm.result.outcome(),
            stacks: Stacks::of(arm, &case.result.call_tree),
            events: arm.events(),
            retries: arm.result.retries,
            fault: behaviour::fault(case, arm),
            figures: arm.estimates().collect(),
            differences: later.iter().map(minus).collect(),
            ratios,
            receiver: arm.receiver(),
            sender: arm.counts(Side::Sender),
            mean_length: arm.pooled(Side::Receiver, Metric::Length).mean(),
            per_cpu: per_cpu(arm),
            curves: Curves::of(arm, case.unit()),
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

    /// The mean length of its skbs, if they held several frames.
    pub fn merged_length(&self) -> Option<f64> {
        are_steadily_merged(self.receiver?).then_some(self.mean_length)
    }

    /// `None` for itself, and where the difference would be mistaken for a linearization cost.
    pub fn minus(&self, other: &Self, key: Key) -> Option<Difference> {
        let forward = |a: &Self, b: &Self| find(a.differences.get(&b.label)?, key);
        Some(Difference {
            estimate: forward(self, other).or_else(|| Some(forward(other, self)?.times(-1.0)))?,
            base: other.value(key)?,
        })
    }

    /// Its paired ratio to another arm, over all windows. `None` in the same cases as [`Self::minus`].
    pub fn over(&self, other: &Self, key: Key) -> Option<Estimate> {
        find(self.ratios.get(&other.label)?, key)
    }

    /// The share by which that ratio exceeds 1.
    pub fn excess_over(&self, other: &Self, key: Key) -> Option<Difference> {
        let mut estimate = self.over(other, key)?;
        estimate.value -= 1.0;
        Some(Difference {
            estimate,
            base: 1.0,
        })
    }
}

/// Of the figures that have ratios in the CSV, and those by which arms are ranked.
fn ratios(case: &CaseStats, arm: &ArmStats, all: &[ArmStats]) -> ByArm {
    let is_wanted = |key: &Key| {
        key.ratio().is_some() || [case.span, case.throughput(), Key::ONEWAY].contains(key)
    };
    let over = |other: &ArmStats| {
        let keys = arm
            .keys()
            .filter(|key| is_wanted(key) && !is_contaminated(arm, other, *key));
        let ratio = |key| {
            let mut ratio = arm.series(key)?.over(other.series(key)?)?.estimate();
            ratio.margin = ratio
                .margin
                .map(|margin| margin.max(MIN_RELATIVE_MARGIN * ratio.value));
            Some((key, ratio))
        };
        (other.label.clone(), keys.filter_map(ratio).collect())
    };
    all.iter()
        .filter(|other| other.label != arm.label)
        .map(over)
        .collect()
}

fn find(figures: &[(Key, Estimate)], key: Key) -> Option<Estimate> {
    Some(figures.iter().find(|(known, _)| *known == key)?.1)
}

fn per_cpu(arm: &ArmStats) -> Vec<CpuFigures> {
    let mut pooled = BTreeMap::<u32, Sample>::new();
    for (cpu, sample) in arm.samples().flat_map(|sample| &sample.per_cpu) {
        pooled.entry(*cpu).or_default().add(sample);
    }
    pooled.retain(|_, sample| sample.counts.seen > 0);
    let figures = |(cpu, sample): (u32, Sample)| CpuFigures {
        cpu,
        skbs: sample.counts.seen,
        times: [sample.entry, sample.total].map(|histogram| {
            [0.5, 0.99].map(|fraction| histogram.distribution(arm.resolution).quantile(fraction))
        }),
    };
    pooled.into_iter().map(figures).collect()
}
