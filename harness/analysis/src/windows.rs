//! Which windows a case's figures come from.

use std::collections::HashMap;
use std::time::Duration;

use itertools::Itertools;

use crate::stats::{Batches, BinFilter, QuietThreshold, StolenWindows};
use crate::thresholds::{
    MAX_QUIET_SHARE_GAP, MIN_BATCHES, MIN_PACKETS_FOR_P99, MIN_QUIET_PROFILED_TIME, MIN_QUIET_TIME,
    MOSTLY_QUIET_SHARE,
};
use hookbench_record::model::{Key, Metric, PassKind, Question, Side, Unread, Windows};
use hookbench_record::{Case, IpcBin, Record, SmtProbing, Warning};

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
    /// How many times as long a run would probably have had enough quiet time. `None` if this one had,
    /// or if some pass had none to go by.
    pub shortfall: Option<f64>,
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
    /// The quiet windows may hold too few of a stream's ACKs for their p99.
    sender_origin: WindowSource,
    /// `None` where stolen windows weren't told from the others.
    pub stolen: Option<Stolen>,
}

/// The windows in which another process or the hypervisor took a working CPU.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Stolen {
    /// Of all the windows.
    pub share: f64,
    /// They are, unless some arm had too few others for an interval.
    pub are_left_out: bool,
    /// Whether the hypervisor's were told too.
    pub has_steal_clock: bool,
}

impl WindowSelection {
    pub fn origin_of(&self, key: Key) -> WindowSource {
        match key.metric {
            Metric::Rtt | Metric::Oneway => self.latency_origin,
            Metric::Entry | Metric::Total | Metric::TotalOf(_) | Metric::Own
                if key.side == Side::Sender =>
            {
                self.sender_origin
            }
            _ => self.origin,
        }
    }

    /// Whether the sender's times are from all windows, where the others are from the quiet ones.
    pub fn has_all_of_sender(&self) -> bool {
        self.sender_origin != self.origin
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
    pub fn select(&self, record: &Record, case: &Case, rounds: &[usize]) -> WindowSelection {
        let whole_rounds = |origin| WindowSelection {
            filter: BinFilter::WholeRounds,
            origin,
            latency_origin: origin,
            sender_origin: origin,
            stolen: None,
        };
        let (cutoff, has_steal_clock) = match &case.smt_probe {
            Some(SmtProbing::Read {
                model,
                ipc_cutoff,
                usual_frequency,
                has_steal_clock,
                ..
            }) => (
                QuietThreshold::new(self.peak_ipcs[&**model], *ipc_cutoff, *usual_frequency),
                *has_steal_clock,
            ),
            Some(SmtProbing::Unread(reason)) => return whole_rounds(WindowSource::Unread(*reason)),
            None => return whole_rounds(WindowSource::Unprobed),
        };
        let all = tagged_bins(case, rounds);
        let (latency, bins): (Vec<_>, Vec<_>) =
            all.iter().partition(|of| of.bin.pass == PassKind::Latency);
        let Some(others) = self.summarise(&bins, cutoff) else {
            return whole_rounds(WindowSource::Unprobed);
        };
        let latency = self.summarise(&latency, cutoff).unwrap_or(others);
        let is_quiet = others.used == WindowSet::Quiet;
        let has_all_of_sender = is_quiet
            && record.question == Question::CostOfCopy
            && loses_senders_tail(&bins, cutoff);
        let sender = match has_all_of_sender {
            true => ProbeSummary {
                used: WindowSet::SharedCore,
                frequency: mean_frequency(&bins),
                ..others
            },
            false => others,
        };
        let is_kept = |of: &TaggedBin| !of.bin.is_stolen || !of.bin.pass.measures_cost();
        let are_left_out = by_pass(&bins).all(|pass| is_on_enough_set_ups(&pass, is_kept));
        let is_of_busy_cpu = |of: &Warning| matches!(of.without_kernel(), Warning::BusyCpu { .. });
        let fate = match are_left_out {
            true => StolenWindows::LeftOut,
            false if record.warnings.iter().any(is_of_busy_cpu) => {
                StolenWindows::KeptWithoutWholeCost
            }
            false => StolenWindows::Kept,
        };
        let stolen = all.iter().filter(|of| of.bin.is_stolen);
        WindowSelection {
            filter: BinFilter::Bins {
                latency: (latency.used == WindowSet::Quiet).then_some(cutoff),
                others: is_quiet.then_some(cutoff),
                has_all_of_sender,
                stolen: fate,
            },
            origin: WindowSource::Probed(others),
            latency_origin: WindowSource::Probed(latency),
            sender_origin: WindowSource::Probed(sender),
            stolen: record.time_spent.map(|_| Stolen {
                share: windows_in(stolen) / windows_in(&all),
                are_left_out,
                has_steal_clock,
            }),
        }
    }

    /// `None` if there are no bins.
    fn summarise(&self, all: &[TaggedBin], cutoff: QuietThreshold) -> Option<ProbeSummary> {
        let is_quiet = |of: &TaggedBin| cutoff.is_met_by(of.bin);
        let quiet = all.iter().copied().filter(is_quiet).collect_vec();
        let quiet_share = windows_in(&quiet) / windows_in(all);
        // The quiet time that a pass needs, over what it has.
        let shortfall = |pass: &[TaggedBin]| {
            let times = pass.iter().filter(|of| is_quiet(of)).map(|of| of.bin.time);
            let needed = match pass[0].bin.pass {
                PassKind::Profiled => MIN_QUIET_PROFILED_TIME,
                _ => MIN_QUIET_TIME,
            };
            needed.div_duration_f64(times.map(Duration::from_nanos).sum())
        };
        let has_enough = |pass: Vec<TaggedBin>| {
            (quiet_share >= MOSTLY_QUIET_SHARE || shortfall(&pass) <= 1.0)
                && is_on_enough_set_ups(&pass, is_quiet)
        };
        let (used, bins) = if !self.may_use_quiet {
            (WindowSet::All, all)
        } else if by_pass(all).all(has_enough) {
            (WindowSet::Quiet, &quiet[..])
        } else {
            (WindowSet::SharedCore, all)
        };
        let largest = by_pass(all)
            .map(|pass| shortfall(&pass))
            .fold(1.0, f64::max);
        (!all.is_empty()).then(|| ProbeSummary {
            used,
            quiet_share,
            frequency: mean_frequency(bins),
            shortfall: (used == WindowSet::SharedCore && largest.is_finite()).then_some(largest),
        })
    }
}

fn windows_in<'a>(bins: impl IntoIterator<Item = &'a TaggedBin<'a>>) -> f64 {
    bins.into_iter()
        .fold(0.0, |sum, of| sum + f64::from(of.bin.windows))
}

fn mean_frequency(bins: &[TaggedBin]) -> f64 {
    let weighted = bins
        .iter()
        .map(|of| of.bin.frequency * f64::from(of.bin.windows));
    weighted.sum::<f64>() / windows_in(bins)
}

/// The bins of each pass of each arm.
fn by_pass<'a>(bins: &[TaggedBin<'a>]) -> impl Iterator<Item = Vec<TaggedBin<'a>>> {
    let keyed = bins.iter().map(|of| ((of.arm, of.bin.pass), *of));
    keyed.into_group_map().into_values()
}

/// Whether the wanted bins come from enough of a pass's set-ups for an interval.
fn is_on_enough_set_ups(pass: &[TaggedBin], is_wanted: impl Fn(&TaggedBin) -> bool) -> bool {
    let set_ups = pass.iter().unique_by(|of| of.set_up).count();
    let wanted = pass.iter().filter(|of| is_wanted(of));
    wanted.unique_by(|of| of.set_up).count() >= MIN_BATCHES.min(set_ups)
}

/// Whether some arm has the sender's p99 over all windows, and not over the quiet ones.
fn loses_senders_tail(bins: &[TaggedBin], cutoff: QuietThreshold) -> bool {
    let has_tail = |pass: &[TaggedBin], only_quiet: bool| {
        let bins = pass
            .iter()
            .filter(|of| !only_quiet || cutoff.is_met_by(of.bin));
        let samples = bins.flat_map(|of| &of.bin.counted.sender);
        samples.map(|sample| sample.counts.seen as f64).sum::<f64>() >= MIN_PACKETS_FOR_P99
    };
    by_pass(bins).any(|pass| has_tail(&pass, false) && !has_tail(&pass, true))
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
