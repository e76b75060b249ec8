//! Which windows a case's figures come from.

use std::collections::HashMap;
use std::time::Duration;

use itertools::Itertools;

use crate::stats::{Batches, BinFilter, QuietThreshold};
use crate::thresholds::{MAX_QUIET_SHARE_GAP, MIN_BATCHES, MIN_QUIET_TIME, MOSTLY_QUIET_SHARE};
use hookbench_record::model::{Key, Metric, PassKind, Unread, Windows};
use hookbench_record::{Case, IpcBin, Record, SmtProbing};

/// Without the SMT probe's readings, all windows are used.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum WindowSource {
    Probed(ProbeSummary),
    Unread(Unread),
    /// The probe wasn't tried, as under the instruction clock.
    Unprobed,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ProbeSummary {
    pub used: WindowSet,
    /// Of all the windows.
    pub quiet_share: f64,
    /// The mean around the windows that are used, in Hz.
    pub frequency: f64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum WindowSet {
    Quiet,
    /// All windows, since too few were quiet.
    SharedCore,
    /// All windows, as asked.
    All,
}

impl ProbeSummary {
    pub fn was_mostly_quiet(self) -> bool {
        self.quiet_share >= MOSTLY_QUIET_SHARE
    }
}

impl WindowSource {
    pub fn probe(self) -> Option<ProbeSummary> {
        match self {
            Self::Probed(probe) => Some(probe),
            _ => None,
        }
    }

    pub fn used(self) -> WindowSet {
        self.probe().map_or(WindowSet::All, |probe| probe.used)
    }

    /// The relative difference of its core's frequency from that of `base`, where both are known.
    pub(super) fn frequency_gap(self, base: Self) -> f64 {
        let both = self.probe().zip(base.probe());
        both.map_or(0.0, |(a, b)| (a.frequency / b.frequency - 1.0).abs())
    }

    pub(super) fn is_comparable_with(self, other: Self) -> bool {
        match self.probe().zip(other.probe()) {
            Some((a, b)) if [a.used, b.used] == [WindowSet::SharedCore; 2] => {
                (a.quiet_share - b.quiet_share).abs() <= MAX_QUIET_SHARE_GAP
            }
            _ => self.used() == other.used(),
        }
    }
}

/// The windows of one case.
#[derive(Debug, Clone, Copy)]
pub struct WindowSelection {
    pub filter: BinFilter,
    pub origin: WindowSource,
    /// A latency pass runs on two CPUs, which may have been shared while the one was not.
    latency_origin: WindowSource,
}

impl WindowSelection {
    pub fn origin_of(&self, key: Key) -> WindowSource {
        match key.metric {
            Metric::Rtt | Metric::Oneway => self.latency_origin,
            _ => self.origin,
        }
    }

    pub fn are_quiet(&self) -> bool {
        self.origin.used() == WindowSet::Quiet
    }

    /// Quiet time is summed over the cases that share rounds, so that they get the same batches.
    pub(super) fn batches(&self, record: &Record, case: &Case, rounds: &[usize]) -> Batches {
        if !self.are_quiet() {
            return Batches::new(case, rounds);
        }
        let shares_rounds = |other: &&Case| {
            std::ptr::eq(*other, case)
                || (case.job.is_some() && other.job == case.job && other.blocks == case.blocks)
        };
        let counts = |bin: &&IpcBin| bin.pass != PassKind::Latency && self.filter.selects(bin);
        let mut quiet_time = vec![0.0; case.rounds()];
        let cases = record.cases.iter().filter(shares_rounds);
        for arm in cases.flat_map(|case| &case.arms) {
            for (time, round) in quiet_time.iter_mut().zip(&arm.rounds) {
                let bins = round.by_ipc.iter().filter(counts);
                *time += bins.map(|bin| bin.time as f64).sum::<f64>();
            }
        }
        Batches::of_quiet_windows(case, rounds, &quiet_time)
    }
}

/// What holds for all the results that are analysed together.
pub struct WindowPolicy<'r> {
    /// Like is compared with like: if one result can or should use only all its windows, all do.
    may_use_quiet: bool,
    /// The highest that any of them knew, for each model of core.
    peak_ipcs: HashMap<&'r str, f64>,
}

/// A bin with the indexes of its arm and its set-up.
#[derive(Clone, Copy)]
struct TaggedBin<'a> {
    arm: usize,
    set_up: usize,
    bin: &'a IpcBin,
}

impl<'r> WindowPolicy<'r> {
    pub fn of(records: &[&'r Record]) -> Self {
        let cases = records.iter().flat_map(|record| &record.cases);
        let peaks = cases.filter_map(|case| match case.smt_probe.as_ref()? {
            SmtProbing::Read {
                model, peak_ipc, ..
            } => Some((model.as_str(), *peak_ipc)),
            SmtProbing::Unread(_) => None,
        });
        Self {
            may_use_quiet: records.iter().copied().all(offers_quiet_windows),
            peak_ipcs: peaks.into_grouping_map().max_by(|_, a, b| a.total_cmp(b)),
        }
    }

    /// `rounds` are the indexes of those that count.
    pub fn select(&self, case: &Case, rounds: &[usize]) -> WindowSelection {
        let whole_rounds = |origin| WindowSelection {
            filter: BinFilter::WholeRounds,
            origin,
            latency_origin: origin,
        };
        let cutoff = match &case.smt_probe {
            Some(SmtProbing::Read {
                model,
                ipc_cutoff,
                usual_frequency,
                ..
            }) => QuietThreshold::new(self.peak_ipcs[&**model], *ipc_cutoff, *usual_frequency),
            Some(SmtProbing::Unread(reason)) => return whole_rounds(WindowSource::Unread(*reason)),
            None => return whole_rounds(WindowSource::Unprobed),
        };
        let bins = tagged_bins(case, rounds).into_iter();
        let (latency, others): (Vec<_>, _) = bins.partition(|of| of.bin.pass == PassKind::Latency);
        let Some(others) = self.summarise(&others, cutoff) else {
            return whole_rounds(WindowSource::Unprobed);
        };
        let latency = self.summarise(&latency, cutoff).unwrap_or(others);
        WindowSelection {
            filter: BinFilter::Bins {
                latency: (latency.used == WindowSet::Quiet).then_some(cutoff),
                others: (others.used == WindowSet::Quiet).then_some(cutoff),
            },
            origin: WindowSource::Probed(others),
            latency_origin: WindowSource::Probed(latency),
        }
    }

    /// `None` if there are no bins.
    fn summarise(&self, all: &[TaggedBin], cutoff: QuietThreshold) -> Option<ProbeSummary> {
        let is_quiet = |of: &TaggedBin| cutoff.is_met_by(of.bin);
        let windows = |of: &TaggedBin| f64::from(of.bin.windows);
        let count = |bins: &[TaggedBin]| bins.iter().fold(0.0, |sum, of| sum + windows(of));
        let quiet = all.iter().copied().filter(is_quiet).collect_vec();
        let quiet_share = count(&quiet) / count(all);
        let has_enough = |pass: &Vec<TaggedBin>| {
            let quiet = || pass.iter().copied().filter(is_quiet);
            let time: Duration = quiet().map(|of| Duration::from_nanos(of.bin.time)).sum();
            let set_ups = pass.iter().unique_by(|of| of.set_up).count();
            (quiet_share >= MOSTLY_QUIET_SHARE || time >= MIN_QUIET_TIME)
                && quiet().unique_by(|of| of.set_up).count() >= MIN_BATCHES.min(set_ups)
        };
        let passes = all.iter().map(|of| ((of.arm, of.bin.pass), *of));
        let (used, bins) = if !self.may_use_quiet {
            (WindowSet::All, all)
        } else if passes.into_group_map().values().all(has_enough) {
            (WindowSet::Quiet, &quiet[..])
        } else {
            (WindowSet::SharedCore, all)
        };
        let weighted: f64 = bins.iter().map(|of| of.bin.frequency * windows(of)).sum();
        (!all.is_empty()).then(|| ProbeSummary {
            used,
            quiet_share,
            frequency: weighted / count(bins),
        })
    }
}

/// Whether it has the probe's readings, and wasn't asked for all windows.
pub fn offers_quiet_windows(record: &Record) -> bool {
    let is_probed = |case: &Case| matches!(case.smt_probe, Some(SmtProbing::Read { .. }));
    record.windows == Windows::Quiet && record.cases.iter().any(is_probed)
}

fn tagged_bins<'a>(case: &'a Case, rounds: &[usize]) -> Vec<TaggedBin<'a>> {
    let blocks = case.blocks.iter().enumerate();
    let set_ups = Vec::from_iter(blocks.flat_map(|(set_up, &rounds)| vec![set_up; rounds]));
    let mut all = Vec::new();
    for ((arm, result), &round) in case.arms.iter().enumerate().cartesian_product(rounds) {
        let set_up = set_ups.get(round).copied().unwrap_or_default();
        let bins = result.rounds[round].by_ipc.iter();
        all.extend(bins.map(|bin| TaggedBin { arm, set_up, bin }));
    }
    all
}
