//! Which windows a case's figures come from.

use std::collections::HashMap;
use std::time::Duration;

use itertools::Itertools;

use crate::stats::{Bar, Batches, Choice, quiet_width};
use hookbench_record::model::{Key, Metric, PassKind, Unread, Windows};
use hookbench_record::{Case, IpcBin, Record, SmtProbing};

/// With less than this of one pass, a few windows in which a sibling came and went would decide a
/// figure. A run gets by with less if it was mostly quiet.
const LEAST_QUIET_TIME: Duration = Duration::from_millis(20);
const MOSTLY: f64 = 0.5;
/// With fewer, an interval couldn't hold the luck of a set-up.
const FEWEST_QUIET_SET_UPS: usize = 3;
/// Two shared cores whose quiet shares are further apart had different neighbours' loads.
const LIKE_QUIET_SHARES: f64 = 0.2;

/// Where figures come from.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Origin {
    Gauged(Gauged),
    /// From all windows.
    Unread(Unread),
    /// From all windows, of a result that has no gauge or of the instruction clock.
    Ungauged,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Gauged {
    pub used: Used,
    /// Of all the windows.
    pub quiet_share: f64,
    /// Around the windows that are used, in cycles a second.
    pub frequency: f64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Used {
    Quiet,
    /// All windows, since too few were quiet.
    SharedCore,
    /// All windows, as asked.
    All,
}

impl Gauged {
    /// Of all the windows, the share that the figures come from.
    pub fn used_share(self) -> f64 {
        match self.used {
            Used::Quiet => self.quiet_share,
            Used::SharedCore | Used::All => 1.0,
        }
    }

    pub fn was_mostly_quiet(self) -> bool {
        self.quiet_share >= MOSTLY
    }
}

impl Origin {
    pub fn gauged(self) -> Option<Gauged> {
        match self {
            Self::Gauged(gauged) => Some(gauged),
            _ => None,
        }
    }

    pub fn used(self) -> Used {
        self.gauged().map_or(Used::All, |gauged| gauged.used)
    }

    /// By what share its core's frequency differed from that of `base`, where both are known.
    pub(super) fn frequency_gap(self, base: Self) -> f64 {
        let both = self.gauged().zip(base.gauged());
        both.map_or(0.0, |(own, base)| {
            (own.frequency / base.frequency - 1.0).abs()
        })
    }

    /// Whether figures from the two may be set against each other.
    pub fn is_like(self, other: Self) -> bool {
        match self.gauged().zip(other.gauged()) {
            Some((own, theirs)) if [own.used, theirs.used] == [Used::SharedCore; 2] => {
                (own.quiet_share - theirs.quiet_share).abs() <= LIKE_QUIET_SHARES
            }
            _ => self.used() == other.used(),
        }
    }
}

/// What holds for all the results that are analysed together.
pub struct Rule {
    windows: Windows,
    /// The highest that any of them knew, for each model of core.
    plateaus: HashMap<String, f64>,
}

/// The windows of one case.
#[derive(Debug, Clone, Copy)]
pub struct Chosen {
    pub choice: Choice,
    pub origin: Origin,
    /// A latency pass works on two CPUs, which may have been shared while the one was not.
    pub of_latency: Origin,
}

impl Chosen {
    pub fn origin_of(&self, key: Key) -> Origin {
        match key.metric {
            Metric::Rtt | Metric::Oneway => self.of_latency,
            _ => self.origin,
        }
    }
}

impl Rule {
    /// Like is set against like: where one result can or should use only all its windows, all do.
    pub fn of(records: &[&Record]) -> Self {
        let mut plateaus = HashMap::new();
        for case in records.iter().flat_map(|record| &record.cases) {
            if let Some(SmtProbing::Read {
                model, peak_ipc, ..
            }) = &case.smt_probe
            {
                let highest: &mut f64 = plateaus.entry(model.clone()).or_default();
                *highest = highest.max(*peak_ipc);
            }
        }
        let windows = if records.iter().copied().all(offers_quiet_windows) {
            Windows::Quiet
        } else {
            Windows::All
        };
        Self { windows, plateaus }
    }

    /// `rounds` are the places of those that count.
    pub fn choose(&self, case: &Case, rounds: &[usize]) -> Chosen {
        let without_pools = |origin| Chosen {
            choice: Choice::WholeRounds,
            origin,
            of_latency: origin,
        };
        let bar = match &case.smt_probe {
            Some(SmtProbing::Read {
                model,
                ipc_cutoff,
                usual_frequency,
                ..
            }) => Bar {
                least_width: quiet_width(self.plateaus[model], *ipc_cutoff),
                usual_frequency: *usual_frequency,
            },
            Some(SmtProbing::Unread(reason)) => return without_pools(Origin::Unread(*reason)),
            None => return without_pools(Origin::Ungauged),
        };
        let (latency, others): (Vec<Placed>, Vec<Placed>) =
            placed_pools(case, rounds).partition(|placed| placed.pool.pass == PassKind::Latency);
        let Some(of_others) = self.judge(&others, bar) else {
            return without_pools(Origin::Ungauged);
        };
        let of_latency = self.judge(&latency, bar).unwrap_or(of_others);
        let bar_of = |gauged: Gauged| (gauged.used == Used::Quiet).then_some(bar);
        Chosen {
            choice: Choice::Pools {
                of_latency: bar_of(of_latency),
                of_others: bar_of(of_others),
            },
            origin: Origin::Gauged(of_others),
            of_latency: Origin::Gauged(of_latency),
        }
    }

    /// `None` if there are no pools.
    fn judge(&self, pools: &[Placed], bar: Bar) -> Option<Gauged> {
        let all = pools.iter().collect_vec();
        let quiet = quiet_ones(&all, bar);
        let quiet_share = windows_in(&quiet) / windows_in(&all);
        let least_time = if quiet_share >= MOSTLY {
            Duration::ZERO
        } else {
            LEAST_QUIET_TIME
        };
        let by_pass = pools.iter().into_group_map_by(|of| (of.arm, of.pool.pass));
        let mut passes = by_pass.values();
        let used = match self.windows {
            Windows::All => Used::All,
            _ if passes.all(|pass| has_enough(pass, bar, least_time)) => Used::Quiet,
            _ => Used::SharedCore,
        };
        let taken = if used == Used::Quiet { &quiet } else { &all };
        let cycles = taken
            .iter()
            .map(|of| of.pool.frequency * f64::from(of.pool.windows));
        (!all.is_empty()).then(|| Gauged {
            used,
            quiet_share,
            frequency: cycles.sum::<f64>() / windows_in(taken),
        })
    }
}

/// Whether it has quiet windows, and wasn't asked for all.
pub fn offers_quiet_windows(record: &Record) -> bool {
    let is_gauged = |case: &Case| matches!(case.smt_probe, Some(SmtProbing::Read { .. }));
    record.windows == Windows::Quiet && record.cases.iter().any(is_gauged)
}

/// `rounds` are the places of those that count.
pub fn batches(record: &Record, case: &Case, rounds: &[usize], chosen: Chosen) -> Batches {
    match chosen.origin.used() {
        Used::Quiet => Batches::of_quiet_windows(case, rounds, &quiet_time(record, case, chosen)),
        Used::SharedCore | Used::All => Batches::new(case, rounds),
    }
}

/// In each round. It is summed over the cases of a job, so that they get the same batches.
fn quiet_time(record: &Record, case: &Case, chosen: Chosen) -> Vec<f64> {
    let shares_rounds = |other: &&Case| {
        std::ptr::eq(*other, case)
            || (case.job.is_some() && other.job == case.job && other.blocks == case.blocks)
    };
    let mut weights = vec![0.0; case.rounds()];
    let arms = record
        .cases
        .iter()
        .filter(shares_rounds)
        .flat_map(|case| &case.arms);
    for arm in arms {
        for (weight, round) in weights.iter_mut().zip(&arm.rounds) {
            let pools = round
                .by_ipc
                .iter()
                .filter(|pool| pool.pass != PassKind::Latency);
            let taken = pools.filter(|pool| chosen.choice.takes(pool));
            *weight += taken.map(|pool| pool.time as f64).sum::<f64>();
        }
    }
    weights
}

/// A pool, with the places of its arm and its block.
struct Placed<'a> {
    arm: usize,
    block: usize,
    pool: &'a IpcBin,
}

fn placed_pools<'a>(case: &'a Case, rounds: &[usize]) -> impl Iterator<Item = Placed<'a>> {
    let blocks = case.blocks.iter().enumerate();
    let block_of_round = blocks
        .flat_map(|(block, &length)| vec![block; length])
        .collect_vec();
    let mut all = Vec::new();
    for ((arm, result), &round) in case.arms.iter().enumerate().cartesian_product(rounds) {
        let block = block_of_round.get(round).copied().unwrap_or_default();
        let pools = result.rounds[round].by_ipc.iter();
        all.extend(pools.map(|pool| Placed { arm, block, pool }));
    }
    all.into_iter()
}

fn quiet_ones<'p, 'a>(pools: &[&'p Placed<'a>], bar: Bar) -> Vec<&'p Placed<'a>> {
    let quiet = pools.iter().filter(|of| bar.is_cleared_by(of.pool));
    quiet.copied().collect()
}

fn windows_in(pools: &[&Placed]) -> f64 {
    pools
        .iter()
        .map(|of| u64::from(of.pool.windows))
        .sum::<u64>() as f64
}

/// `pools` are those of one arm's passes of one kind.
fn has_enough(pools: &[&Placed], bar: Bar, least_time: Duration) -> bool {
    let quiet = quiet_ones(pools, bar);
    let time: Duration = quiet
        .iter()
        .map(|of| Duration::from_nanos(of.pool.time))
        .sum();
    let set_ups = |pools: &[&Placed]| pools.iter().map(|of| of.block).unique().count();
    time >= least_time && set_ups(&quiet) >= FEWEST_QUIET_SET_UPS.min(set_ups(pools))
}
