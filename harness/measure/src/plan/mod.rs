//! Turns options into a [`Plan`], and refuses impossible ones before anything is set up. It does no
//! I/O.

mod capture;
mod feasible;
mod gate;
mod job;
mod link;
mod run;
mod sampling;
mod schedule;
mod sweep;
#[cfg(test)]
mod tests;
mod traffic;
mod tx;
mod windows;

pub use feasible::require_room;
pub use gate::{LOOKS, MAX_GATE_DURATION};
pub use job::{DeviceEnd, Job, Locator, RunWork, TxWork, Version, Workload};
pub use run::{RunOptions, plan_run};
pub use sampling::SamplingInterval;
pub(crate) use schedule::{Schedule, time_to_send};
pub use tx::{TxOptions, plan_tx};
pub(crate) use windows::WindowLayout;

use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::Result;
use itertools::Itertools;

use hookbench_base::error::ensure_usage;
use hookbench_record::Warning;
use hookbench_record::file::MAX_ROUND_BYTES;
use hookbench_record::model::{ArmName, Kind, Params, Question, Side, Windows};

pub const DEFAULT_MTU: usize = 1500;
/// The default frame size where the per-packet cost is what matters.
pub const SMALL_FRAME: usize = 64;
/// veth accepts no larger MTU, and with a smaller one a TCP segment has no room for data.
const MTUS: RangeInclusive<usize> = 128..=65535;
/// The kernel's default for `lo`.
const LOOPBACK_MTU: usize = 65536;

/// Everything that one measuring command will do.
#[derive(Debug, Clone)]
pub struct Plan {
    pub jobs: Vec<Job>,
    pub arms: Vec<ArmName>,
    /// An arm that isn't timed, but at which a program must load if its baseline does.
    pub only_loaded: Option<ArmName>,
    /// An arm that the user named must run. A default one that can't is skipped.
    pub arms_were_named: bool,
    pub effort: Effort,
    /// The kernel functions to report on, if the arms are to be profiled.
    pub profile: Option<Vec<String>>,
    /// What was asked for and won't be measured: a sweep's impossible cases, and a capture's long frames.
    pub left_out: Vec<Warning>,
    /// The run ends once its rounds take this many bytes, so that the result stays small enough to
    /// read.
    pub max_bytes: u64,
}

impl Plan {
    pub fn case_count(&self) -> usize {
        self.jobs.iter().map(|job| job.work.case_count()).sum()
    }

    pub(crate) fn question(&self, kind: Kind) -> Question {
        let cases: Vec<Params> = self.jobs.iter().flat_map(|job| job.work.params()).collect();
        Question::asked_by(kind, &self.arms, &cases)
    }

    /// How many kinds of traffic its cases have. `tx` has one.
    fn traffic_kinds(&self) -> usize {
        let kinds = self.run_work().map(|work| work.common.traffic.to_string());
        kinds.unique().count().max(1)
    }

    /// Whether the answer has a table for each case, with the sender's p99.
    fn wants_senders_tail(&self) -> bool {
        self.run_work().next().is_some()
            && self.question(Kind::Run) == Question::CostOfCopy
            && self.traffic_kinds() == self.case_count()
    }

    /// The work of each job, if this is a plan for `run`.
    pub fn run_work(&self) -> impl Iterator<Item = &RunWork> {
        self.jobs.iter().filter_map(|job| match &job.work {
            Workload::Run(work) => Some(work.as_ref()),
            Workload::Tx(_) => None,
        })
    }

    pub fn uses_netperf(&self) -> bool {
        let mut cases = self.run_work().flat_map(|work| &work.cases);
        cases.any(|case| case.uses_netperf())
    }
}

/// The options that `run` and `tx` share.
#[derive(Debug, Clone, Default)]
pub struct SharedOptions {
    pub effort: Effort,
    pub cpus: Vec<usize>,
    pub rate: Option<f64>,
    pub profile: Option<Vec<String>>,
    pub mtus: Vec<usize>,
    pub device: Option<ExistingDevice>,
}

/// How much measuring the user asked for.
#[derive(Debug, Clone, Copy, Default)]
pub struct Effort {
    /// `--duration`, for the whole command.
    pub duration: Option<Duration>,
    /// `--rounds`, for each case.
    pub rounds: Option<usize>,
    pub windows: Windows,
    pub is_profiled: bool,
    /// `--fail-above`, in percent.
    pub limit: Option<f64>,
}

impl Effort {
    /// Whether the run goes on until the gate can decide.
    pub(crate) fn is_sequential(self) -> bool {
        self.limit.is_some() && self.duration.is_none() && self.rounds.is_none()
    }

    /// The gate judges only the program's own time, but a profile needs the whole cost too.
    fn wants_only_marked_passes(self) -> bool {
        self.limit.is_some() && !self.is_profiled
    }
}

/// The device that `--dev` names.
#[derive(Debug, Clone)]
pub struct ExistingDevice {
    pub name: String,
    /// Its MTU before any change of ours.
    pub mtu: usize,
    pub has_peer: bool,
    /// The other port of a cable, on this host.
    pub loop_device: Option<String>,
    /// The peer's end of the link, if the user named it.
    pub peer_device: Option<String>,
    pub force: bool,
}

impl ExistingDevice {
    /// Whether we can send and count at the far end of its link.
    fn has_far_end(&self) -> bool {
        self.has_peer || self.loop_device.is_some()
    }
}

impl SharedOptions {
    fn plan(&self, jobs: Vec<Job>, arms: Vec<ArmName>, arms_were_named: bool) -> Plan {
        Plan {
            jobs,
            arms,
            only_loaded: None,
            arms_were_named,
            effort: self.effort,
            profile: self.profile.clone(),
            left_out: Vec::new(),
            max_bytes: MAX_ROUND_BYTES,
        }
    }

    /// `side` is this host's end of an existing link, and `mtu` is the case's.
    fn job(&self, work: Workload, side: Side, mtu: usize) -> Job {
        let device = self.device.as_ref().map(|device| DeviceEnd {
            device: Locator::Named(device.name.clone()),
            side,
            new_mtu: (!self.mtus.is_empty()).then_some(mtu),
            force: device.force,
            loop_device: device.loop_device.clone(),
            peer_device: device.peer_device.clone(),
            ssh_server: None,
        });
        Job { work, device }
    }
}

fn ensure_within(what: &str, value: usize, range: RangeInclusive<usize>, why: &str) -> Result<()> {
    ensure_usage!(
        range.contains(&value),
        "{what} {value} is impossible: it must be {} to {}{why}",
        range.start(),
        range.end()
    );
    Ok(())
}
