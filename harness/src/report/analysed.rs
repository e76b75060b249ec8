//! A case with its figures worked out.

use super::numbers::number;
use super::{NOTABLE, device, linearization};
use crate::model::{Arm, Cache, Condition, Facts, Key, Label, Link, Side, Unit, param};
use crate::record::{Case, Clock, Counts, Record};
use crate::stats::{Batches, Difference, Estimate, Series, Stratum, Summary};

/// A case whose rounds had several distances between their CPUs becomes one of these for each.
pub(super) struct Analysed<'a> {
    pub case: &'a Case,
    pub arms: Vec<Summary<'a>>,
    pub unit: Unit,
    pub clock: &'a Clock,
    /// The rounds that it covers.
    pub stratum: Stratum,
    /// Those of them that the figures come from.
    pub batches: Batches,
    /// The arms again, over the rounds in which the machine ran slower. Empty if it never did.
    pub slow_arms: Vec<Summary<'a>>,
    pub distance: Option<Estimate>,
    /// The fair measure of the time from the marker to the return. It is the same for every case of a result.
    pub span: Key,
    pub condition: Option<Condition>,
    params: Facts,
}

impl<'a> Analysed<'a> {
    pub fn all(record: &'a Record) -> Vec<Self> {
        let mut all = Vec::new();
        for case in &record.cases {
            let strata = Stratum::all(case, &record.cases, &record.clock);
            let is_split = strata.len() > 1;
            for stratum in strata {
                let mut analysed = Self::new(record, case, stratum);
                if is_split && let Some(distance) = analysed.distance {
                    analysed
                        .params
                        .set(param::DISTANCE, distance.value.round() as u64);
                }
                all.push(analysed);
            }
        }
        // A median over merged skbs is no cost per packet.
        let is_merged = |counts: Counts| counts.packets_per_skb() > 1.0 + NOTABLE;
        if all.iter().flat_map(Self::receiver_counts).any(is_merged) {
            for analysed in &mut all {
                analysed.span = Key::PER_WIRE_PACKET;
            }
        }
        all
    }

    fn new(record: &'a Record, case: &'a Case, stratum: Stratum) -> Self {
        let batches = Batches::new(case, &stratum.fast);
        let mut slow_arms = Vec::new();
        if !stratum.slow.is_empty() {
            let slow = Batches::new(case, &stratum.slow);
            slow_arms = Summary::of_case(case, &record.clock, &stratum.slow, &slow);
        }
        let mut distance = None;
        if !case.distances.is_empty() {
            let of_rounds: Vec<_> = case
                .distances
                .iter()
                .map(|&[a, b]| Some(a.midpoint(b)))
                .collect();
            distance = Series::of_rounds(&batches, &of_rounds).map(|series| series.estimate());
        }
        let mut params = case.params.clone();
        if device::merged_in_spite_of_wire(case).is_some() {
            params = params.without(param::OFFLOADS);
        }
        Self {
            case,
            arms: Summary::of_case(case, &record.clock, &stratum.rounds, &batches),
            unit: record.clock.unit,
            clock: &record.clock,
            stratum,
            batches,
            slow_arms,
            distance,
            span: Key::TOTAL,
            condition: record
                .warnings
                .iter()
                .find_map(|warning| Condition::of_warning(warning)),
            params,
        }
    }

    pub fn params(&self) -> &Facts {
        &self.params
    }

    pub fn labelled(&self, label: &Label) -> Option<&Summary<'a>> {
        self.arms.iter().find(|summary| summary.label() == label)
    }

    /// The arm's first occurrence.
    pub fn arm(&self, arm: impl Into<Arm>) -> Option<&Summary<'a>> {
        self.labelled(&Label::of(arm))
    }

    /// The receiver's counts in each arm that has them.
    pub fn receiver_counts(&self) -> impl Iterator<Item = Counts> {
        self.arms
            .iter()
            .filter_map(|summary| summary.counts(Side::Receiver))
    }

    /// `a` minus `b`, unless that would pass for a linearization cost and isn't one.
    pub fn difference(a: &Summary, b: &Summary, key: Key) -> Option<Difference> {
        if linearization::is_spoiled(a, b, key) {
            return None;
        }
        a.minus(b, key)
    }

    /// Where the payload was, for the title of a table. `None` where that has no bearing.
    pub fn cache_state(&self) -> Option<String> {
        let is_from_run = self.params.has(param::TRAFFIC);
        if self.unit == Unit::Instructions || !is_from_run {
            return None;
        }
        Some(match (self.params.get(param::CACHE), self.distance) {
            (Some(Cache::Remote), Some(distance)) => {
                format!("CPUs {} ns apart", number(distance.value))
            }
            (Some(cache), _) => format!("cache {cache}"),
            _ if self.params.get(param::LINK) == Some(Link::Dev) => "cache as found".into(),
            _ => "cache unknown".into(),
        })
    }

    pub fn titled(&self, title: impl Into<String>) -> String {
        with_state(title.into(), self.cache_state())
    }
}

pub(super) fn with_state(title: String, state: Option<String>) -> String {
    match state {
        Some(state) => format!("{title} ({state})"),
        None => title,
    }
}
