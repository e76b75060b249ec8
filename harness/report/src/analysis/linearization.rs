//! The linearization cost: what `entry` is with the copy, less what it is without.

use std::collections::BTreeMap;

use super::measured::{Measured, copied_share};
use super::shares::{NOTABLE, are_merged};
use super::windows::Used;
use crate::stats::{Answer, Difference, Estimate, Line, Series, Summary};
use hookbench_record::Condition;
use hookbench_record::model::{Hook, Key, KeyValues, Label, Method, Metric, Side};

/// The arm without the copy may still copy this share of the packets that lie beyond a percentile.
/// With more, the percentile is partly one of copies.
const TOLERATED_SHARE_OF_TAIL: f64 = 0.2;

#[derive(Debug)]
pub struct Linearization {
    /// The arm with the copy, and the one without.
    pub arms: [Label; 2],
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

impl CopyCost {
    /// If the data shows that there is one.
    pub fn shown(self) -> Option<Estimate> {
        match self {
            Self::Is(cost) if cost.differs() => Some(cost.estimate),
            _ => None,
        }
    }

    /// Whether the data shows that there is none.
    pub fn is_nothing(self) -> bool {
        match self {
            Self::Is(cost) => cost.answer() == Answer::Same,
            Self::NeverCopied => true,
            Self::StandInDelayed | Self::StillCopied(_) | Self::UnlikePackets => false,
        }
    }
}

impl Linearization {
    pub(super) fn of(case: &Measured) -> Option<Self> {
        let pair = Pair::of(case)?;
        let cost = |key| {
            let difference = Difference {
                estimate: pair.cost(key)?.estimate(),
                base: pair.sparing.value(key)?,
            };
            Some((key, difference))
        };
        let headline = match cost(Key::ENTRY) {
            Some((_, cost)) => CopyCost::Is(cost),
            None if pair.has_unlike_packets => CopyCost::UnlikePackets,
            None if pair.never_copied(Side::Receiver) => CopyCost::NeverCopied,
            None if pair.is_delayed => CopyCost::StandInDelayed,
            None => CopyCost::StillCopied(copied_share(pair.sparing)?),
        };
        let of_entry = pair
            .copying
            .keys()
            .filter(|key| key.metric == Metric::Entry);
        Some(Self {
            arms: [pair.copying, pair.sparing].map(|summary| summary.label().clone()),
            is_estimate: pair.is_estimate,
            method: pair.sparing.arm.method,
            merged_length: pair
                .copies_merged_skbs()
                .then(|| pair.copying.pooled(Side::Receiver, Metric::Length).mean()),
            headline,
            costs: of_entry.filter_map(cost).collect(),
        })
    }

    /// At one figure of `entry`.
    pub fn cost(&self, key: Key) -> Option<Difference> {
        let (_, cost) = self.costs.iter().find(|(known, _)| *known == key)?;
        Some(*cost)
    }
}

/// The two arms whose difference is the cost.
#[derive(Clone, Copy)]
pub struct Pair<'c> {
    copying: &'c Summary<'c>,
    sparing: &'c Summary<'c>,
    pub is_estimate: bool,
    is_delayed: bool,
    has_unlike_packets: bool,
}

impl<'c> Pair<'c> {
    pub fn of(case: &'c Measured) -> Option<Self> {
        let is_estimate = case.case.skipped(Hook::XdpgenericNolinear);
        let sparing = if is_estimate {
            Hook::ClsBpf
        } else {
            Hook::XdpgenericNolinear
        };
        Some(Self {
            copying: case.arm(Hook::Xdpgeneric)?,
            sparing: case.arm(sparing)?,
            is_estimate,
            has_unlike_packets: case.unlike_lengths.is_some(),
            is_delayed: is_estimate && case.conditions().any(|found| found != Condition::Emulated),
        })
    }

    pub fn cost(self, key: Key) -> Option<Series> {
        // An estimate would then be only the difference between the two hooks' dispatch.
        if self.is_estimate && self.never_copied(key.side) {
            return None;
        }
        if self.is_delayed || self.has_unlike_packets || copies_too_much(self.sparing, key) {
            return None;
        }
        self.copying.series(key)?.minus(self.sparing.series(key)?)
    }

    fn copies_merged_skbs(self) -> bool {
        are_merged(self.copying.all_counts(Side::Receiver))
    }

    fn never_copied(self, side: Side) -> bool {
        let counts = self.copying.counts(side);
        counts.is_some_and(|counts| counts.share(counts.copied) <= NOTABLE)
    }
}

/// Whether one of the two is meant not to copy, and copied too much for this figure to show what
/// the other's copy costs.
pub fn is_spoiled(a: &Summary, b: &Summary, key: Key) -> bool {
    let is_a_span = matches!(key.metric, Metric::Entry | Metric::Total);
    let spoils = |sparing: &Summary, copying: &Summary| {
        sparing.label().arm == Hook::XdpgenericNolinear.into()
            && copying.label().arm == Hook::Xdpgeneric.into()
            && copies_too_much(sparing, key)
    };
    is_a_span && (spoils(a, b) || spoils(b, a))
}

fn copies_too_much(sparing: &Summary, key: Key) -> bool {
    let counts = sparing.all_counts(key.side);
    counts.share(counts.copied)
        > TOLERATED_SHARE_OF_TAIL * key.stat.fraction_beyond().unwrap_or(0.5)
}

/// A line through each set of sizes that were measured in the same rounds, with the places of its
/// cases. Sizes that were measured one after another get none, as its slope would be partly drift.
pub fn lines_by_size(cases: &[Measured]) -> Vec<(Vec<usize>, Line)> {
    type SameRounds = (usize, usize, Used, Vec<Vec<usize>>);
    let mut sweeps = BTreeMap::<(SameRounds, KeyValues), Vec<(usize, f64, Series)>>::new();
    for (index, case) in cases.iter().enumerate() {
        // What is copied of merged frames doesn't follow their size.
        let pair = Pair::of(case).filter(|pair| !pair.copies_merged_skbs());
        let cost = pair.and_then(|pair| pair.cost(Key::ENTRY));
        let size = case.params.size;
        if let (Some(job), Some(size), Some(cost)) = (case.case.job, size, cost) {
            let rounds = (
                case.source,
                job,
                case.windows.origin.used(),
                case.batches.groups.clone(),
            );
            let sweep = sweeps.entry((rounds, case.shown_params.without("size")));
            sweep.or_default().push((index, size as f64, cost));
        }
    }
    let line = |points: Vec<(usize, f64, Series)>| {
        let sizes: Vec<f64> = points.iter().map(|(_, size, _)| *size).collect();
        let costs: Vec<&Series> = points.iter().map(|(.., cost)| cost).collect();
        let line = Line::through(&sizes, &costs)?;
        Some((points.iter().map(|(index, ..)| *index).collect(), line))
    };
    sweeps.into_values().filter_map(line).collect()
}
