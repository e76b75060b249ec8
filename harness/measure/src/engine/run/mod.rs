//! The engine's driver for `run`: one long flow, under which the attachments change.

pub(super) mod flow;
mod inspect;
mod queues;
mod stall;

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Result, bail};

use super::Observer;
use super::driver::{ArmConfig, Driver, JobEnv, OnStall, TriedArm, Turn};
use super::windows::in_windows;
use crate::host::{Attached, Attachment, LinkRole, RunRequest, SetUpInfo};
use crate::plan::{RunWork, Schedule, Version};
use crate::probe::queues::Queues;
use hookbench_base::files;
use hookbench_net::program::{export, maps::Dump};
use hookbench_record::model::{
    Arm, ArmName, Fact, Family, Hook, Method, Observed, Offloads, PassKind, Point, Transport,
};
use hookbench_record::packets::Addresses;
use hookbench_record::{Case, Counts, Round};

/// TCP's minimum RTO is 200 ms. With turns shorter than this, a timeout shows as an empty turn.
const HIDES_A_TIMEOUT: Duration = Duration::from_millis(100);

pub struct RunDriver<'a> {
    work: &'a RunWork,
    addresses: Addresses,
    /// Each host's part of the set-up.
    parts: Vec<SetUpInfo>,
    has_short_turns: bool,
    /// Whether the `tcx` arms have a link of their own.
    has_tcx_link: bool,
    attached: Option<Attachment>,
    /// The versions that have dropped every packet at an arm where they could read all of each.
    drop_whole_packets: HashSet<Version>,
    /// The audits in which the transport layer rejected every packet of a two-way flow.
    rejected_audits: Vec<Attachment>,
    queues: RoundQueues,
}

/// The queues that the flow is to stay on for the rest of a round.
#[derive(Default)]
struct RoundQueues {
    round_and_case: (Option<usize>, usize),
    wanted: Queues,
    /// Finding the queues waits for RCU, so it is done only after something that can move the flow.
    may_have_moved: bool,
}

impl<'a> RunDriver<'a> {
    pub fn new(
        work: &'a RunWork,
        parts: &[SetUpInfo],
        mut addresses: Addresses,
        has_short_turns: bool,
    ) -> Self {
        if work.common.link.is_private() {
            addresses = Addresses::of_traffic(&work.common);
        }
        Self {
            work,
            addresses,
            parts: parts.to_vec(),
            has_short_turns,
            has_tcx_link: false,
            attached: None,
            drop_whole_packets: HashSet::new(),
            rejected_audits: Vec::new(),
            queues: RoundQueues::default(),
        }
    }

    /// On one CPU, an application's latency would be the scheduler's time slice.
    fn has_latency_pass(&self) -> bool {
        self.work.common.has_application_latency
            && self.parts[0].has_spare_cpu
            && !self.work.wants_only_marked_passes
    }

    /// Two cold flows would go through the same file, and the first would warm it for the second.
    fn can_have_tcx_link(&self) -> bool {
        self.has_short_turns && !self.work.cases.iter().any(|case| case.is_cold())
    }

    fn use_link_of(&self, env: &mut JobEnv, hook: Hook) -> Result<()> {
        match (self.has_tcx_link, hook.point()) {
            (false, _) => Ok(()),
            (true, Some(Point::Tcx)) => env.tell(RunRequest::UseLink(LinkRole::Tcx)),
            (true, _) => env.tell(RunRequest::UseLink(LinkRole::Shared)),
        }
    }

    /// Returns once the link is up, and says whether it may have been down.
    fn attach(&mut self, env: &mut JobEnv, attachment: Attachment) -> Result<bool> {
        let last = self.attached.replace(attachment);
        let start = env.timer.now();
        self.use_link_of(env, attachment.hook)?;
        let replies: Vec<Attached> = env.hosts.ask_all(RunRequest::Attach(attachment))?;
        let was_disturbed = replies.iter().any(|reply| reply.has_disturbed_link);
        // Some drivers have more queues, or fewer, while they run a program.
        let is_native = |attachment: Attachment| attachment.hook == Hook::Xdpdrv;
        self.queues.may_have_moved |=
            was_disturbed || is_native(attachment) != last.is_some_and(is_native);
        if was_disturbed {
            env.await_carrier()?;
        }
        let is_fresh = replies.iter().any(|reply| reply.is_fresh);
        let has_much_state = self.work.cycle() > 1 || self.work.is_slow_to_set_up();
        if is_fresh && has_much_state && !attachment.pass.runs_a_copy() {
            self.fill_maps(env)?;
            env.overhead += env.timer.since(start);
        }
        Ok(was_disturbed)
    }

    fn detach(&mut self, env: &mut JobEnv) -> Result<()> {
        self.attached = None;
        env.hosts.tell_all(RunRequest::Detach)?;
        if !self.work.common.link.is_private() {
            env.await_carrier()?;
        }
        Ok(())
    }

    /// Removes the figures that another kind of pass measures.
    fn figures_of(&self, kind: PassKind, mut round: Round) -> Round {
        if kind == PassKind::Latency {
            round.delivery = None;
        } else if !self.times_latency_when_unmarked() {
            round.rtt = None;
            round.oneway = None;
        }
        round
    }
}

impl Driver for RunDriver<'_> {
    fn try_arm(&mut self, env: &mut JobEnv, label: &ArmName) -> Result<TriedArm> {
        let mut config = ArmConfig::new(&label.arm, Vec::new());
        config.version = self.work.version_for(label);
        let hook = config.attachment(PassKind::Marked)?.hook;
        if hook.needs_method() {
            config.method = Some(nolinear_method(self.work, &self.parts)?);
        }
        if hook.can_be_timed() {
            config.passes.push(PassKind::Marked);
        }
        if config.method.is_none_or(Method::saves_the_copy) && !self.work.has_only_marked_pass(hook)
        {
            config.passes.push(PassKind::Unmarked);
            if self.has_latency_pass() {
                config.passes.push(PassKind::Latency);
            }
        }
        let has_own_link = hook == Hook::Tcx && self.can_have_tcx_link();
        config.is_slow_to_detach =
            !has_own_link && hook.point().is_some_and(Point::is_slow_to_detach);
        if has_own_link {
            env.tell(RunRequest::UseLink(LinkRole::Tcx))?;
        }
        let attach = |&pass| {
            env.hosts
                .ask_all(RunRequest::Attach(config.attachment(pass)?))
        };
        let replies: Result<Vec<Vec<Attached>>> = config.passes.iter().map(attach).collect();
        self.detach(env)?;
        if has_own_link {
            env.tell(RunRequest::UseLink(LinkRole::Shared))?;
        }
        let replies = replies?.concat();
        let work = self.work;
        let is_export = label.arm.family() == Some(Family::Tc) && config.version == Version::Main;
        if is_export
            && work.may_skip_tc
            && work.common.offloads == Some(Offloads::Gro)
            && let Some(slowdown) =
                export::by_default(&work.program).and_then(|of| of.survey.gro_off.clone())
        {
            bail!(
                "the program {}, so its export needs GRO off",
                slowdown.cause
            );
        }
        self.has_tcx_link |= has_own_link;
        Ok((config, Observed::default(), replies))
    }

    fn describe(&self, env: &JobEnv, case: &mut Case) {
        case.facts.merge(&self.work.facts());
        case.written_for = Some(self.work.program.written_for);
        case.has_frags = self.work.program.takes_fragments();
        if self.has_latency_pass() {
            case.facts.set(Fact::LatencyCpus, 2);
        }
        case.device_mtu = Some(self.parts[0].mtu);
        case.sender_clock = env.hosts.peer_clock();
        if let Some(export) = export::by_default(&self.work.program) {
            let survey = &export.survey;
            case.reads_past_headers = Some(survey.reads_past_headers());
            case.broken_by_merging = survey.gro_off.clone().map(|of| of.cause);
            case.excess_pull = survey.excess_pull.clone().map(|of| of.cause);
        }
        case.program_path = self.work.program.path.as_deref().and_then(files::relative);
    }

    /// Each link's flow starts with nothing attached.
    fn start_traffic(&mut self, env: &mut JobEnv, case: usize, schedule: &Schedule) -> Result<()> {
        for hook in self
            .has_tcx_link
            .then_some(Hook::Tcx)
            .into_iter()
            .chain([Hook::None])
        {
            self.use_link_of(env, hook)?;
            self.detach(env)?;
            self.start_flow(env, case, schedule, false)?;
            self.await_traffic(env, case)?;
        }
        Ok(())
    }

    fn times_latency_when_unmarked(&self) -> bool {
        self.work.common.has_application_latency && !self.has_latency_pass()
    }

    fn inspect(
        &mut self,
        env: &mut JobEnv,
        configs: &[ArmConfig],
        index: usize,
        case: &mut Case,
        schedule: &Schedule,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        self.inspect_program(env, configs, case, schedule)?;
        for (config, arm) in configs.iter().zip(&mut case.arms) {
            if let Some(frames) = self.inspect_arm(env, config, arm, schedule)? {
                observer.artifact(&case.params.as_text(), &arm.label, frames);
            }
            // The flow is backing off, and the next audit might meet none of its packets.
            if self.is_rejected(config)? {
                self.start_traffic(env, index, schedule)?;
            }
        }
        // On a link of its own, a flow that loses packets would wait out its timeouts while it is paused.
        let mut outcomes = case.arms.iter().flat_map(|arm| &arm.outcomes);
        let is_lossy = outcomes.any(|outcome| outcome.dropped > 0);
        if is_lossy && self.work.common.traffic.is_two_way() {
            self.use_link_of(env, Hook::None)?;
            self.has_tcx_link = false;
        }
        Ok(())
    }

    fn dump_maps(&mut self, env: &mut JobEnv, config: &ArmConfig) -> Result<Option<Dump>> {
        if !self.work.dumps_maps || !config.has_program() {
            return Ok(None);
        }
        self.attach(env, config.attachment(PassKind::Unmarked)?)?;
        env.ask(RunRequest::DumpMaps).map(Some)
    }

    fn cpu_distance(&self, env: &mut JobEnv) -> Result<Option<f64>> {
        if !self.work.common.link.is_private() || self.work.common.uses_one_cpu {
            return Ok(None);
        }
        env.ask(RunRequest::MeasureDistance).map(Some)
    }

    fn begin_turn(&mut self, env: &mut JobEnv, turn: Turn) -> Result<()> {
        self.ensure_not_rejected(turn.config)?;
        let attachment = turn.config.attachment(match turn.kind {
            PassKind::Profiled => PassKind::Unmarked,
            kind => kind,
        })?;
        // Detaching an arm and attaching it again may wait for RCU, or reset the link.
        if turn.kind == PassKind::Profiled && self.attached == Some(attachment) {
            return Ok(());
        }
        if self.attach(env, attachment)? {
            self.recover(env, turn)?;
        }
        self.return_to_queues(env, turn)?;
        env.timer.sleep(turn.schedule.settle)
    }

    fn measure(&mut self, env: &mut JobEnv, turn: Turn, length: Duration) -> Result<(Round, bool)> {
        let mut round = Round::default();
        let (mut is_flowing, mut has_lost_carrier) = (false, false);
        let mut spent = Duration::ZERO;
        loop {
            let counted = in_windows(env, turn, length, |env, length| {
                let window = Self::take_window(env, length, turn.kind == PassKind::Profiled)?;
                is_flowing |= self.is_flowing(&window);
                has_lost_carrier |= window.has_lost_carrier;
                Ok(self.figures_of(turn.kind, window.round))
            })?;
            env.add_turn(&mut round, counted);
            spent += length;
            // A pause that is shorter than a pass is no stall, and its windows stay in the figures.
            if is_flowing || has_lost_carrier || spent >= turn.schedule.length_of(turn.kind) {
                break;
            }
        }
        // After a timeout TCP calls `sk_rethink_txhash`, and a device without XPS picks its queue by that hash.
        let is_tcp = self.work.common.traffic.transport() == Transport::Tcp;
        let may_have_timed_out = is_tcp && (!is_flowing || spent >= HIDES_A_TIMEOUT);
        self.queues.may_have_moved |= may_have_timed_out || has_lost_carrier;
        if has_lost_carrier {
            env.await_carrier()?;
        } else if is_flowing {
            is_flowing = !self.return_to_queues(env, turn)?;
        }
        Ok((round, is_flowing && !has_lost_carrier))
    }

    fn on_stall(&self, _: &Arm) -> OnStall {
        match self.work.common.traffic.is_ours() {
            true => OnStall::Restart,
            false => OnStall::Lengthen,
        }
    }

    fn stall_error(&mut self, config: &ArmConfig, seen: &Counts) -> anyhow::Error {
        self.explain_stall(config, seen)
    }
}

/// How `xdpgeneric-nolinear` can avoid the copy on a set-up of these parts, or why it can't.
pub fn nolinear_method(work: &RunWork, parts: &[SetUpInfo]) -> Result<Method> {
    const NO_KNOB: &str = "the kernel has no xdpgeneric_linearize knob";
    const NO_PEER: &str = "there is no veth peer that can prepare skbs";
    let common = &work.common;
    let has_knob = parts.iter().all(|part| part.has_knob);
    // AF_XDP passes tc egress only through the bridge of a private link.
    let has_far_end = parts.len() > 1 || parts[0].addresses.is_some();
    let controls_egress = common.link.is_private() || (has_far_end && !common.traffic.is_xsk());
    let can_prepare = controls_egress && parts.iter().all(|part| part.is_veth);
    match work.nolinear {
        Some(Method::Knob) | None if has_knob => Ok(Method::Knob),
        Some(Method::Prelinearized) | None if can_prepare => Ok(Method::Prelinearized),
        Some(Method::Knob) => bail!(NO_KNOB),
        Some(Method::Prelinearized) => bail!(NO_PEER),
        None => bail!("{NO_KNOB}, and {NO_PEER}"),
    }
}
