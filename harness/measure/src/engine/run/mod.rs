//! The engine's driver for `run`: one long flow, under which the attachments change.

mod flow;
mod queues;

use std::cell::RefCell;
use std::time::Duration;

use anyhow::{Context, Result};

use super::audit;
use super::driver::{Admission, Driver, Measured, Pass, Remedy, Tools, Trial};
use super::gauge::in_windows;
use super::hosts::SetUp;
use super::method::nolinear_method;
use super::stall::Stalls;
use super::windows::{show_every_flow, take_sampled_window, take_window};
use crate::host::{Attached, Attachment, Audited, Description, RunRequest, Window};
use crate::plan::{RunWork, Schedule};
use flow::RAMP_UP;
use hookbench_base::files;
use hookbench_net::program::maps::Dump;
use hookbench_record::model::{
    Arm, Fact, Hook, Label, Link, Method, PassKind, Side, TapPathSeen, Traffic, Transport,
};
use hookbench_record::packets::Addresses;
use hookbench_record::{Calls, Case, Counts, Coverage, Round};
use hookbench_rewrite::export::{self, Survey};
use queues::{PortChoice, QueuesOfRound};

/// TCP's shortest timeout is 200 ms, so it empties one of any two turns that are shorter than this.
const HIDES_A_TIMEOUT: Duration = Duration::from_millis(100);

pub struct RunDriver<'a> {
    work: &'a RunWork,
    addresses: Addresses,
    /// Each host's part of the set-up.
    parts: Vec<Description>,
    stalls: Stalls,
    queues: QueuesOfRound,
    /// What was attached last, unless it has been taken off.
    in_force: RefCell<Option<(Trial, PassKind)>>,
}

impl<'a> RunDriver<'a> {
    pub fn new(work: &'a RunWork) -> Self {
        Self {
            work,
            addresses: Addresses::PRIVATE,
            parts: Vec::new(),
            stalls: Stalls::default(),
            queues: QueuesOfRound::default(),
            in_force: RefCell::default(),
        }
    }

    fn has_cable(&self) -> bool {
        self.parts[0].addresses.is_some()
    }

    fn traffic(&self) -> &Traffic {
        &self.work.common.traffic
    }

    /// On one CPU, an application's latency would be the scheduler's time slice.
    fn has_latency_pass(&self) -> bool {
        self.work.common.has_application_latency
            && self.parts[0].has_spare_cpu
            && !self.work.wants_only_marked_passes
    }

    /// Returns once the link is up, and says whether it had been disturbed.
    fn attach(&self, tools: &mut Tools, trial: &Trial, pass: PassKind) -> Result<bool> {
        let attachment = Attachment {
            hook: hook_of(&trial.arm)?,
            method: trial.method,
            version: trial.version.context("the trial has no program")?,
            pass,
        };
        let last = self.in_force.replace(Some((trial.clone(), pass)));
        let start = tools.timer.now();
        let (mut was_disturbed, mut is_fresh) = (false, false);
        for host in tools.hosts.all() {
            let attached: Attached = host.ask(RunRequest::Attach(attachment))?;
            was_disturbed |= attached.has_disturbed_link;
            is_fresh |= attached.is_fresh;
        }
        // Some drivers have more queues, or fewer, while they run a program.
        let is_native = |trial: &Trial| trial.arm == Hook::Xdpdrv.into();
        if was_disturbed || is_native(trial) != last.is_some_and(|(last, _)| is_native(&last)) {
            self.queues.invalidate();
        }
        if was_disturbed {
            tools.await_carrier()?;
        }
        let has_much_state = self.work.cycle() > 1 || self.work.is_slow_to_set_up();
        if is_fresh && has_much_state && !pass.runs_a_copy() {
            show_every_flow(tools, self.work.cycle())?;
            tools.time_aside += tools.timer.since(start);
        }
        Ok(was_disturbed)
    }

    /// At the hook that the program was written for, if an arm has that. Returns whether it could:
    /// a program that has no room for a copy's counters is measured all the same.
    fn attach_copy(&self, tools: &mut Tools, trials: &[Trial], pass: PassKind) -> Result<bool> {
        let is_original =
            |trial: &&Trial| trial.arm.family() == Some(self.work.program.written_for);
        let has_program = |trial: &&Trial| trial.arm.family().is_some();
        let trial = trials
            .iter()
            .find(is_original)
            .or(trials.iter().find(has_program));
        let is_attached = trial.is_some_and(|trial| self.attach(tools, trial, pass).is_ok());
        tools.timer.check_for_signal()?;
        Ok(is_attached)
    }

    fn detach(&self, tools: &mut Tools) -> Result<()> {
        self.in_force.take();
        tools.hosts.tell_all(RunRequest::Detach)?;
        if !self.work.common.link.is_private() {
            tools.await_carrier()?;
        }
        Ok(())
    }

    fn try_passes(&self, tools: &mut Tools, hook: Hook, admission: &mut Admission) -> Result<()> {
        for &pass in &admission.passes {
            let attachment = Attachment {
                hook,
                method: admission.method,
                version: admission.version.context("the arm has no program")?,
                pass,
            };
            for host in tools.hosts.all() {
                let attached: Attached = host.ask(RunRequest::Attach(attachment))?;
                let observed = &mut admission.observed;
                observed.attached = attached.as_reported.or(observed.attached.take());
                observed.offloads = attached.offloads.or(observed.offloads.take());
                if let Some(loader) = attached.loader {
                    admission.facts.set("loader", loader);
                }
                admission.differences.extend(attached.differences);
                admission.caveats.extend(attached.caveats);
                admission.warnings.extend(attached.warnings);
                admission.resets_link |= attached.resets_link;
            }
        }
        Ok(())
    }

    /// Without what another kind of pass is there to measure.
    fn figures_of(&self, kind: PassKind, mut round: Round) -> Round {
        if kind == PassKind::Latency {
            round.delivery = None;
        } else if !self.times_latency_when_unmarked() {
            round.rtt = None;
            round.oneway = None;
        }
        round
    }

    fn is_flowing(&self, window: &Window) -> bool {
        let round = &window.round;
        if round.packets() == 0 || window.has_lost_carrier {
            return false;
        }
        if !self.traffic().is_two_way() {
            return true;
        }
        let is_marked = round.delivery.is_none();
        let is_sender_timed = is_marked && self.work.common.runs_program_on(Side::Sender);
        let sender_passed = round
            .sender
            .as_ref()
            .is_some_and(|sample| sample.counts.pass > 0);
        window.replies_arrived == Some(true) && (sender_passed || !is_sender_timed)
    }
}

impl Driver for RunDriver<'_> {
    fn adopt(&mut self, _: &mut Tools, set_up: &SetUp) -> Result<()> {
        let common = &self.work.common;
        self.addresses = if common.link.is_private() {
            Addresses::of_traffic(common)
        } else {
            set_up.addresses
        };
        self.parts = set_up.parts.clone();
        Ok(())
    }

    fn admit(&mut self, tools: &mut Tools, label: &Label) -> Result<Admission> {
        let hook = hook_of(&label.arm)?;
        let version = self.work.version_for(label);
        let mut method = None;
        if hook.needs_method() {
            method = Some(nolinear_method(self.work, &self.parts)?);
        }
        let mut admission = Admission {
            method,
            version: Some(version),
            ..Admission::default()
        };
        if hook.can_be_timed() {
            admission.passes.push(PassKind::Marked);
        }
        if method.is_none_or(Method::saves_the_copy) && !self.work.has_only_marked_pass(hook) {
            admission.passes.push(PassKind::Unmarked);
            if self.has_latency_pass() {
                admission.passes.push(PassKind::Latency);
            }
        }
        let tried = self.try_passes(tools, hook, &mut admission);
        self.detach(tools)?;
        tried?;
        Ok(admission)
    }

    fn nothing_admitted(&self, first_reason: anyhow::Error) -> anyhow::Error {
        first_reason.context(format!("no arm can run {}", self.work.program.label()))
    }

    fn describe(&mut self, tools: &mut Tools, case: &mut Case) -> Result<()> {
        case.facts.merge(&self.work.facts());
        case.written_for = Some(self.work.program.written_for);
        case.has_frags = self.work.program.takes_fragments();
        if self.has_latency_pass() {
            case.facts.set(Fact::LatencyCpus, 2);
        }
        case.device_mtu = Some(self.parts[0].mtu);
        case.sender_clock = tools.hosts.peer_clock();
        let survey = export::survey(&self.work.program);
        case.reads_past_headers = survey.as_ref().map(Survey::reads_past_headers);
        case.broken_by_merging = survey.as_ref().and_then(Survey::broken_by_merging);
        case.program_path = self.work.program.path.as_deref().and_then(files::relative);
        Ok(())
    }

    /// The flow starts with nothing attached.
    fn start_traffic(&mut self, tools: &mut Tools, case: usize, schedule: &Schedule) -> Result<()> {
        self.detach(tools)?;
        self.start_flow(tools, case, PortChoice::Kept, schedule)?;
        self.await_traffic(tools, &self.work.cases[case])?;
        tools.timer.sleep(RAMP_UP)
    }

    fn times_latency_when_unmarked(&self) -> bool {
        self.work.common.has_application_latency && !self.has_latency_pass()
    }

    fn warms_up(&self) -> bool {
        true
    }

    fn tap_path(
        &mut self,
        tools: &mut Tools,
        trial: &Trial,
        schedule: &Schedule,
    ) -> Result<Option<TapPathSeen>> {
        if self.work.common.link != Link::Tap {
            return Ok(None);
        }
        self.attach(tools, trial, PassKind::Unmarked)?;
        audit::observe_tap_path(tools, schedule).map(Some)
    }

    fn audit(
        &mut self,
        tools: &mut Tools,
        trial: &Trial,
        schedule: &Schedule,
    ) -> Result<Option<Audited>> {
        // An existing device's counters hold other people's traffic too.
        if !self.work.common.link.is_private() {
            return Ok(None);
        }
        self.attach(tools, trial, PassKind::Audit)?;
        tools.timer.sleep(schedule.settle)?;
        audit::count_outcomes(tools, schedule)
    }

    fn coverage(
        &mut self,
        tools: &mut Tools,
        trials: &[Trial],
        schedule: &Schedule,
    ) -> Result<Option<Coverage>> {
        if !self.attach_copy(tools, trials, PassKind::Coverage)? {
            return Ok(None);
        }
        audit::count_blocks(tools, schedule)
    }

    fn calls(
        &mut self,
        tools: &mut Tools,
        trials: &[Trial],
        schedule: &Schedule,
    ) -> Result<Option<Calls>> {
        let mut versions = trials.iter().filter_map(|trial| trial.version);
        let has_any =
            versions.any(|version| self.work.selection(version).object.has_calls_to_count());
        if !has_any || !self.attach_copy(tools, trials, PassKind::Calls)? {
            return Ok(None);
        }
        audit::count_calls(tools, schedule, self.work.distinct_packets())
    }

    fn dump_maps(&mut self, tools: &mut Tools, trial: &Trial) -> Result<Option<Dump>> {
        if !self.work.dumps_maps || trial.arm.family().is_none() {
            return Ok(None);
        }
        self.attach(tools, trial, PassKind::Unmarked)?;
        tools.hosts.local().ask(RunRequest::DumpMaps).map(Some)
    }

    fn cpu_distance(&mut self, tools: &mut Tools) -> Result<Option<f64>> {
        if !self.work.common.link.is_private() || self.work.common.uses_one_cpu {
            return Ok(None);
        }
        tools
            .hosts
            .local()
            .ask(RunRequest::MeasureDistance)
            .map(Some)
    }

    fn begin_pass(&mut self, tools: &mut Tools, pass: Pass, schedule: &Schedule) -> Result<()> {
        let kind = match pass.kind {
            PassKind::Profiled => PassKind::Unmarked,
            kind => kind,
        };
        let wanted = Some((pass.trial.clone(), kind));
        // Taking an arm off and putting it on again may wait for RCU, or reset the link.
        if pass.kind == PassKind::Profiled && *self.in_force.borrow() == wanted {
            return Ok(());
        }
        if self.attach(tools, pass.trial, kind)? {
            self.recover(tools, pass.trial, schedule)?;
        }
        self.return_to_queues(tools, pass, schedule)?;
        tools.timer.sleep(schedule.settle)
    }

    fn measure(
        &mut self,
        tools: &mut Tools,
        pass: Pass,
        length: Duration,
        schedule: &Schedule,
    ) -> Result<Measured> {
        let mut round = Round::default();
        let (mut is_flowing, mut has_lost_carrier) = (false, false);
        let mut spent = Duration::ZERO;
        loop {
            let turn = in_windows(tools, pass.kind, length, schedule, |tools, length| {
                let window = match pass.kind {
                    PassKind::Profiled => take_sampled_window(tools, length)?,
                    _ => take_window(tools, length)?,
                };
                is_flowing |= self.is_flowing(&window);
                has_lost_carrier |= window.has_lost_carrier;
                Ok(self.figures_of(pass.kind, window.round))
            })?;
            tools.add_turn(&mut round, turn);
            spent += length;
            // A pause that is shorter than a pass is no stall, and its windows stay in the figures.
            if is_flowing || has_lost_carrier || spent >= schedule.length_of(pass.kind) {
                break;
            }
        }
        // After a timeout, TCP draws a new hash, from which a device without XPS picks its queue.
        let is_tcp = self.traffic().transport() == Transport::Tcp;
        if is_tcp && (!is_flowing || spent >= HIDES_A_TIMEOUT) {
            self.queues.invalidate();
        }
        if has_lost_carrier {
            self.queues.invalidate();
            tools.await_carrier()?;
        } else if is_flowing {
            is_flowing = !self.return_to_queues(tools, pass, schedule)?;
        }
        Ok(Measured {
            round,
            is_flowing: is_flowing && !has_lost_carrier,
        })
    }

    fn remedy(&self, _: &Trial) -> Remedy {
        if self.traffic().is_ours() {
            Remedy::Restart
        } else {
            Remedy::Stretch
        }
    }

    fn stalled(&mut self, trial: &Trial, seen: &Counts) -> anyhow::Error {
        self.stalls.explain(self.work, &self.parts, trial, seen)
    }
}

fn hook_of(arm: &Arm) -> Result<Hook> {
    arm.hook().with_context(|| format!("{arm} is no hook"))
}
