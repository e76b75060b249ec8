//! The trait for what differs between `run` and `tx`, and the types that it shares with the loop.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{Hosts, Observer, Timer};
use crate::host::{Attached, Attachment, Reply, Request};
use crate::plan::{SamplingInterval, Schedule, Version};
use hookbench_analysis::stats::PeakIpc;
use hookbench_net::program::maps::Dump;
use hookbench_net::testbed::CARRIER_TIMEOUT;
use hookbench_record::model::{Arm, ArmName, Method, Observed, PassKind, Point, Scale, Unit};
use hookbench_record::{CallTree, Case, Counts, Round, Sampled};

/// An arm, and how a job runs it.
#[derive(Debug, Clone)]
pub struct ArmConfig {
    pub arm: Arm,
    pub method: Option<Method>,
    /// Means nothing in `tx`.
    pub version: Version,
    /// The passes that it takes in each round.
    pub passes: Vec<PassKind>,
    /// Whether attaching it resets the link, and so does detaching it.
    pub resets_link: bool,
    /// Whether each of its turns waits for RCU.
    pub is_slow_to_detach: bool,
}

impl ArmConfig {
    pub fn new(arm: &Arm, passes: Vec<PassKind>) -> Self {
        Self {
            arm: arm.clone(),
            method: None,
            version: Version::Main,
            passes,
            resets_link: false,
            is_slow_to_detach: false,
        }
    }

    pub fn point(&self) -> Option<Point> {
        self.arm.hook()?.point()
    }

    pub fn has_program(&self) -> bool {
        self.arm.family().is_some()
    }

    pub fn attachment(&self, pass: PassKind) -> Result<Attachment> {
        Ok(Attachment {
            hook: self.arm.hook().context("the arm is no hook")?,
            method: self.method,
            version: self.version,
            pass,
        })
    }
}

/// An arm that works on an idle link, what was observed of it, and the hosts' replies to attaching it.
pub type TriedArm = (ArmConfig, Observed, Vec<Attached>);

/// An unbroken part of one arm's pass.
#[derive(Clone, Copy)]
pub struct Turn<'a> {
    pub config: &'a ArmConfig,
    pub kind: PassKind,
    /// The case's index in the job.
    pub case: usize,
    /// The round's index in the job. `None` in the warm-up.
    pub round: Option<usize>,
    pub schedule: &'a Schedule,
}

/// What to do about a window in which too little arrives.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum OnStall {
    /// The traffic is ours: wait for it to recover, and restart it if it doesn't.
    Restart,
    /// It is someone else's, and may be sparse: take longer windows.
    Lengthen,
    /// An exact count of frames was asked for, which a second try would exceed.
    Fail,
}

/// What the loop and the driver of a job both work with.
pub struct JobEnv<'a> {
    pub hosts: &'a mut Hosts,
    pub timer: &'a dyn Timer,
    /// Time that was spent on something other than measuring, and isn't charged to the job's budget.
    pub overhead: Duration,
    /// For how long windows have been open in the latest try at a turn.
    pub in_windows: Duration,
    /// Estimated from every reading of the SMT probe.
    pub peak_ipc: PeakIpc,
    /// `None` unless the job is profiled.
    pub profile_scale: Option<Scale>,
    /// That of the last unmarked turn.
    pub time_per_packet: Option<Duration>,
    /// The stacks of all the job's samples so far.
    pub call_tree: CallTree,
}

impl JobEnv<'_> {
    /// Asks this host.
    pub fn ask<T: TryFrom<Reply>>(&mut self, request: impl Into<Request>) -> Result<T> {
        self.hosts.local().ask(request)
    }

    pub fn tell(&mut self, request: impl Into<Request>) -> Result<()> {
        self.ask(request)
    }

    pub fn unit(&self) -> Unit {
        self.hosts.local_machine().clock.unit
    }

    /// Adds a turn's counts and IPC bins to `round`.
    pub fn add_turn(&self, round: &mut Round, turn: Round) {
        round.add(&turn);
        for bin in turn.by_ipc {
            self.peak_ipc.add_to_bins(&mut round.by_ipc, bin);
        }
    }

    /// Waits while a window is open.
    pub fn keep_window_open(&mut self, length: Duration) -> Result<()> {
        let start = self.timer.now();
        self.timer.sleep(length)?;
        self.in_windows += self.timer.since(start);
        Ok(())
    }

    /// Runs the profiler for `length`.
    pub fn sample(&mut self, length: Duration) -> Result<Box<Sampled>> {
        let scale = self.profile_scale.context("the job isn't profiled")?;
        let per_packet = self.time_per_packet.filter(|_| self.unit() == Unit::Ns);
        let request = Request::Sample(SamplingInterval::filling(length, scale, per_packet));
        let (sampled, new_calls): (Sampled, CallTree) = self.ask(request)?;
        self.call_tree.extend(new_calls);
        self.in_windows += Duration::from_nanos(sampled.elapsed);
        Ok(sampled.into())
    }

    /// Waits until every end of the link has a carrier. The polling also keeps a peer from timing out.
    pub fn await_carrier(&mut self) -> Result<()> {
        let mut missing: Vec<String> = Vec::new();
        self.timer.wait_until(CARRIER_TIMEOUT, || {
            let by_host: Vec<Vec<String>> = self.hosts.ask_all(Request::FindEndsWithoutCarrier)?;
            missing = by_host.concat();
            Ok(missing.is_empty())
        })?;
        ensure!(
            missing.is_empty(),
            "{} went down, and had no carrier {CARRIER_TIMEOUT:?} later",
            missing.join(" and ")
        );
        Ok(())
    }
}

pub trait Driver {
    /// Tries an arm on the idle link. An error is the reason why it can't run.
    fn try_arm(&mut self, env: &mut JobEnv, label: &ArmName) -> Result<TriedArm>;

    /// Adds what else is known about a case before it runs.
    fn describe(&self, _env: &JobEnv, _case: &mut Case) {}

    /// Starts a case's traffic, and stops any other.
    fn start_traffic(&mut self, env: &mut JobEnv, case: usize, schedule: &Schedule) -> Result<()>;

    /// Whether the passes that give the rate also time packets on their way to an application.
    fn times_latency_when_unmarked(&self) -> bool;

    /// Adds to a case what its arms do with the running traffic. Nothing is timed.
    fn inspect(
        &mut self,
        _env: &mut JobEnv,
        _configs: &[ArmConfig],
        _index: usize,
        _case: &mut Case,
        _schedule: &Schedule,
        _observer: &mut dyn Observer,
    ) -> Result<()> {
        Ok(())
    }

    /// An arm's maps, if the job asks for them.
    fn dump_maps(&mut self, _env: &mut JobEnv, _config: &ArmConfig) -> Result<Option<Dump>> {
        Ok(None)
    }

    /// The core-to-core latency between the two CPUs, if the case depends on it.
    fn cpu_distance(&self, _env: &mut JobEnv) -> Result<Option<f64>> {
        Ok(None)
    }

    /// Puts the turn's arm in force, and lets it settle.
    fn begin_turn(&mut self, env: &mut JobEnv, turn: Turn) -> Result<()>;

    /// Measures windows that add up to `length`. Also returns whether the traffic got through, in
    /// every direction that it should.
    fn measure(&mut self, env: &mut JobEnv, turn: Turn, length: Duration) -> Result<(Round, bool)>;

    fn end_turn(&mut self, _env: &mut JobEnv, _turn: Turn) -> Result<()> {
        Ok(())
    }

    fn on_stall(&self, arm: &Arm) -> OnStall;

    /// The error for a turn whose traffic never got through. `seen` is what its program saw.
    /// After an `ArmStalled`, the other arms go on.
    fn stall_error(&mut self, config: &ArmConfig, seen: &Counts) -> anyhow::Error;
}
