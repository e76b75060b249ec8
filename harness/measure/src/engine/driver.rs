//! What differs between `run` and `tx`, as one trait, and the words that it shares with the loop.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::hosts::SetUp;
use super::{Hosts, Timer};
use crate::host::{Audited, Request};
use crate::plan::{SamplingInterval, Schedule, Version};
use hookbench_net::program::maps::Dump;
use hookbench_net::testbed::CARRIER_PATIENCE;
use hookbench_record::model::{
    Arm, Facts, Hook, HookDifference, Label, Method, Observed, PassKind, Point, Scale, TapPathSeen,
    Unit,
};
use hookbench_record::{CallTree, Calls, Case, Counts, Coverage, Round, Sampled, Warning};
use hookbench_report::stats::Plateau;

/// One thing to try in a round: an arm, with a version of the program and a case's settings.
#[derive(Debug, Clone, PartialEq)]
pub struct Trial {
    pub arm: Arm,
    pub method: Option<Method>,
    /// `None` where no program of the user's runs.
    pub version: Option<Version>,
    /// Its case's place in the job.
    pub case: usize,
    /// The passes that it takes in each round.
    pub passes: Vec<PassKind>,
    /// Whether putting it in force resets the link, and so does ending it.
    pub resets_link: bool,
}

impl Trial {
    pub fn is_slow_to_leave(&self) -> bool {
        let point = self.arm.hook().and_then(Hook::point);
        point.is_some_and(Point::is_slow_to_leave)
    }
}

/// One trial with or without the marker.
#[derive(Debug, Clone, Copy)]
pub struct Pass<'a> {
    pub trial: &'a Trial,
    pub kind: PassKind,
    /// The round's place in the job. `None` outside the rounds, as in a warm-up.
    pub round: Option<usize>,
}

/// What trying an arm on a quiet link showed.
#[derive(Default)]
pub struct Admission {
    pub method: Option<Method>,
    pub version: Option<Version>,
    pub passes: Vec<PassKind>,
    pub resets_link: bool,
    /// About the arm.
    pub observed: Observed,
    /// About its cases.
    pub facts: Facts,
    pub differences: Vec<HookDifference>,
    pub caveats: Vec<String>,
    pub warnings: Vec<Warning>,
}

/// What the hosts together saw during one turn.
pub struct Measured {
    pub round: Round,
    /// Whether the traffic got through, in every direction that it should.
    pub is_flowing: bool,
}

/// What to do about a window in which too little arrives.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Remedy {
    /// The traffic is ours: wait for it to recover, and failing that start it again.
    Restart,
    /// It is someone else's, and may be sparse: take longer windows.
    Stretch,
    /// An exact count of frames was asked for, which a second try would exceed.
    None,
}

/// What a driver works with.
pub struct Tools<'a> {
    pub hosts: &'a mut Hosts,
    pub timer: &'a dyn Timer,
    /// Spent on something other than measuring, and so not taken from the rounds' time.
    pub time_aside: Duration,
    /// Learnt from every reading of the gauge.
    pub plateau: Plateau,
    /// `None` unless the job is profiled.
    pub profile_scale: Option<Scale>,
    /// In the last unmarked turn.
    pub time_per_packet: Option<Duration>,
    /// Of all the job's samples so far.
    pub call_tree: CallTree,
}

impl Tools<'_> {
    /// Adds what another turn counted, and its pools.
    pub fn add_turn(&self, round: &mut Round, turn: Round) {
        round.add(&turn);
        for pool in turn.by_ipc {
            self.plateau.sort_into(&mut round.by_ipc, pool);
        }
    }

    /// Runs the profiler for `length`.
    pub fn sample(&mut self, length: Duration) -> Result<Sampled> {
        let scale = self.profile_scale.context("the job isn't profiled")?;
        let is_timed = self.hosts.local_machine().clock.unit == Unit::Ns;
        let per_packet = self.time_per_packet.filter(|_| is_timed);
        let request = Request::Sample(SamplingInterval::filling(length, scale, per_packet));
        let (sampled, new_calls): (Sampled, CallTree) = self.hosts.local().ask(request)?;
        self.call_tree.extend(new_calls);
        Ok(sampled)
    }

    /// Waits until every end of the link has a carrier. Each look keeps a peer awake too.
    pub fn await_carrier(&mut self) -> Result<()> {
        let mut missing: Vec<String> = Vec::new();
        let timer = self.timer;
        timer.wait_until(CARRIER_PATIENCE, || {
            missing.clear();
            for host in self.hosts.all() {
                missing.extend(host.ask::<Vec<String>>(Request::FindEndsWithoutCarrier)?);
            }
            Ok(missing.is_empty())
        })?;
        ensure!(
            missing.is_empty(),
            "{} went down, and had no carrier {CARRIER_PATIENCE:?} later",
            missing.join(" and ")
        );
        Ok(())
    }
}

pub trait Driver {
    /// Takes over a fresh set-up, whose link is quiet.
    fn adopt(&mut self, tools: &mut Tools, set_up: &SetUp) -> Result<()>;

    /// Tries an arm on the quiet link. An error is the reason why it can't run.
    fn admit(&mut self, tools: &mut Tools, label: &Label) -> Result<Admission>;

    /// The error for a job in which nothing worth measuring was admitted.
    fn nothing_admitted(&self, first_reason: anyhow::Error) -> anyhow::Error;

    /// Adds what else is known about a case before it runs.
    fn describe(&mut self, _tools: &mut Tools, _case: &mut Case) -> Result<()> {
        Ok(())
    }

    /// Starts a case's traffic afresh, in place of any other.
    fn start_traffic(&mut self, tools: &mut Tools, case: usize, schedule: &Schedule) -> Result<()>;

    /// Whether the passes that give the rate also time packets on their way to an application.
    fn times_latency_when_unmarked(&self) -> bool;

    /// Whether a job begins with a round that is thrown away.
    fn warms_up(&self) -> bool;

    /// Which of a tap's receive paths a trial's frames take.
    fn tap_path(&mut self, _: &mut Tools, _: &Trial, _: &Schedule) -> Result<Option<TapPathSeen>> {
        Ok(None)
    }

    /// What becomes of a trial's packets, where that can be counted.
    fn audit(&mut self, _: &mut Tools, _: &Trial, _: &Schedule) -> Result<Option<Audited>> {
        Ok(None)
    }

    /// How much of the program the running traffic reaches. The trials are those of its case.
    fn coverage(&mut self, _: &mut Tools, _: &[Trial], _: &Schedule) -> Result<Option<Coverage>> {
        Ok(None)
    }

    /// What the program calls under the running traffic.
    fn calls(&mut self, _: &mut Tools, _: &[Trial], _: &Schedule) -> Result<Option<Calls>> {
        Ok(None)
    }

    /// A trial's maps, if the job asks for them.
    fn dump_maps(&mut self, _: &mut Tools, _: &Trial) -> Result<Option<Dump>> {
        Ok(None)
    }

    /// The distance between the two CPUs, where the case depends on it.
    fn cpu_distance(&mut self, _tools: &mut Tools) -> Result<Option<f64>> {
        Ok(None)
    }

    /// Puts a pass in force, and lets it settle.
    fn begin_pass(&mut self, tools: &mut Tools, pass: Pass, schedule: &Schedule) -> Result<()>;

    /// Measures the pass that is in force, in windows that add up to `length`.
    fn measure(
        &mut self,
        tools: &mut Tools,
        pass: Pass,
        length: Duration,
        schedule: &Schedule,
    ) -> Result<Measured>;

    fn end_pass(&mut self, _tools: &mut Tools, _pass: Pass) -> Result<()> {
        Ok(())
    }

    fn remedy(&self, trial: &Trial) -> Remedy;

    /// The error for a pass whose traffic never got through. `seen` is what its program saw.
    /// If it is an `ArmStalled`, the other arms go on.
    fn stalled(&mut self, trial: &Trial, seen: &Counts) -> anyhow::Error;
}
