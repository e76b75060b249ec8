//! Generic XDP's copy: whether it happens, and its cost, which is `entry` with it minus `entry` without.

use std::collections::BTreeMap;

use super::case_stats::CaseStats;
use super::shares::any_are_merged;
use crate::stats::{ArmStats, Difference, LinearFit, Series};
use crate::thresholds::{MAX_COPIED_SHARE_OF_TAIL, STRAY_SHARE};
use hookbench_record::Condition;
use hookbench_record::model::{ArmName, Hook, Key, Link, Method, Metric, Side};

#[derive(Debug)]
pub struct Linearization {
    /// The arm with the copy, and the one without.
    pub arms: [ArmName; 2],
    /// Where `xdpgeneric-nolinear` can't run, `cls_bpf` stands in for it.
    pub is_estimate: bool,
    pub method: Option<Method>,
    /// The mean length of the skbs that were copied, if they held several frames.
    pub merged_length: Option<f64>,
    /// At the receiver's median.
    pub headline: CopyCost,
    costs: Vec<(Key, Difference)>,
}

#[derive(Debug, Clone, Copy)]
pub enum CopyCost {
    Is(Difference),
    NeverCopied,
    /// Something else ran ahead of the tc arm that stands in for the one without the copy.
    StandInDelayed,
    /// The arm without the copy copied this share of the skbs.
    StillCopied(f64),
    /// The arms had packets of different lengths.
    UnlikePackets,
}

impl Linearization {
    pub(super) fn of(case: &CaseStats) -> Option<Self> {
        let pair = CopyPair::of(case)?;
        let (with, without) = (pair.with, pair.without);
        let cost = |key| {
            let estimate = pair.cost(key)?.estimate();
            let base = without.value(key)?;
            Some((key, Difference { estimate, base }))
        };
        let headline = match cost(Key::ENTRY) {
            Some((_, cost)) => CopyCost::Is(cost),
            None if pair.has_unlike_packets => CopyCost::UnlikePackets,
            None if pair.never_copied(Side::Receiver) => CopyCost::NeverCopied,
            None if pair.is_delayed => CopyCost::StandInDelayed,
            None => CopyCost::StillCopied(without.copied_share()?),
        };
        let of_entry = with.keys().filter(|key| key.metric == Metric::Entry);
        let mean_length = with.pooled(Side::Receiver, Metric::Length).mean();
        Some(Self {
            arms: [with.label.clone(), without.label.clone()],
            is_estimate: pair.is_estimate,
            method: without.result.method,
            merged_length: pair.copies_merged_skbs().then_some(mean_length),
            headline,
            costs: of_entry.filter_map(cost).collect(),
        })
    }

    /// At one figure of `entry`.
    pub fn cost(&self, key: Key) -> Option<Difference> {
        Some(self.costs.iter().find(|(known, _)| *known == key)?.1)
    }
}

/// The two arms whose difference is the cost.
#[derive(Clone, Copy)]
pub struct CopyPair<'c> {
    with: &'c ArmStats<'c>,
    without: &'c ArmStats<'c>,
    pub is_estimate: bool,
    is_delayed: bool,
    has_unlike_packets: bool,
}

impl<'c> CopyPair<'c> {
    pub fn of(case: &'c CaseStats) -> Option<Self> {
        let is_estimate = case.result.skipped(Hook::XdpgenericNolinear);
        let stand_in = is_estimate.then_some(Hook::ClsBpf);
        Some(Self {
            with: case.arm(Hook::Xdpgeneric)?,
            without: case.arm(stand_in.unwrap_or(Hook::XdpgenericNolinear))?,
            is_estimate,
            has_unlike_packets: case.unlike_lengths.is_some(),
            is_delayed: is_estimate && case.conditions().any(|of| of != Condition::Emulated),
        })
    }

    pub fn cost(self, key: Key) -> Option<Series> {
        // An estimate would then be only the difference between the two hooks' dispatch.
        if self.is_estimate && self.never_copied(key.side) {
            return None;
        }
        if self.is_delayed || self.has_unlike_packets || copies_too_much(self.without, key) {
            return None;
        }
        self.with.series(key)?.minus(self.without.series(key)?)
    }

    fn copies_merged_skbs(self) -> bool {
        self.with.receiver().is_some_and(any_are_merged)
    }

    fn never_copied(self, side: Side) -> bool {
        let counts = self.with.counts(side);
        counts.is_some_and(|counts| counts.share(counts.copied) <= STRAY_SHARE)
    }
}

/// Whether one of the two is meant not to copy, and copied too much for this figure to show what
/// the other's copy costs.
pub fn is_contaminated(a: &ArmStats, b: &ArmStats, key: Key) -> bool {
    let is_so = |without: &ArmStats, with: &ArmStats| {
        without.label.arm == Hook::XdpgenericNolinear.into()
            && with.label.arm == Hook::Xdpgeneric.into()
            && copies_too_much(without, key)
    };
    matches!(key.metric, Metric::Entry | Metric::Total) && (is_so(a, b) || is_so(b, a))
}

fn copies_too_much(arm: &ArmStats, key: Key) -> bool {
    let counts = arm.all_counts(key.side);
    let tail = key.stat.fraction_beyond();
    counts.share(counts.copied) > MAX_COPIED_SHARE_OF_TAIL * tail.unwrap_or(0.5)
}

/// A fit through each set of sizes that were measured in the same rounds, with its cases. Sizes that
/// were measured one after another get none, as its slope would be partly drift.
pub fn fits_by_size(cases: &[CaseStats]) -> Vec<(Vec<usize>, LinearFit)> {
    let mut sweeps = BTreeMap::<_, (Vec<usize>, Vec<f64>, Vec<Series>)>::new();
    for case in cases {
        // What is copied of merged frames doesn't follow their size.
        let pair = CopyPair::of(case).filter(|pair| !pair.copies_merged_skbs());
        let cost = pair.and_then(|pair| pair.cost(Key::ENTRY));
        if let (Some(job), Some(size), Some(cost)) = (case.result.job, case.params.size, cost) {
            let (windows, batches) = (case.windows.origin.used(), &case.batches.groups);
            let settings = case.settings_without(|params| params.size = None);
            let sweep = sweeps.entry((case.source, job, windows, batches, settings));
            sweep.or_default().extend([(case.index, size as f64, cost)]);
        }
    }
    let fits = sweeps.into_values().filter_map(|(cases, sizes, costs)| {
        Some((cases, LinearFit::through(&sizes, &Vec::from_iter(&costs))?))
    });
    fits.collect()
}

/// Whether generic XDP copies on an existing device's driver, and which of the three conditions in
/// `netif_receive_generic_xdp()` makes it.
#[derive(Debug)]
pub struct Copying {
    /// Of the receiver's skbs.
    pub share: f64,
    pub is_common: bool,
    /// The mean bytes in front of a frame, where that is too few.
    pub short_headroom: Option<f64>,
    pub is_nonlinear: bool,
    pub is_cloned: bool,
}

impl Copying {
    pub(super) fn of(case: &CaseStats) -> Option<Self> {
        let counts = case.arm(Hook::Xdpgeneric)?.receiver()?;
        let is_cause = |count| counts.share(counts.copied.min(count)) > STRAY_SHARE;
        (case.params.link? == Link::Dev).then(|| Self {
            share: counts.share(counts.copied),
            is_common: is_cause(counts.copied),
            short_headroom: is_cause(counts.short_headroom).then(|| counts.share(counts.headroom)),
            is_nonlinear: is_cause(counts.nonlinear),
            is_cloned: is_cause(counts.cloned),
        })
    }
}
