//! This host's part of a set-up for `run`: its devices, programs, probe and traffic.

mod attach;
mod private_link;
mod replies;
mod second_link;
mod traffic;
mod window;

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use hookbench_programs::layout::Scope;

use super::audit::LinkAudit;
use super::counters::Snapshot;
use super::deployed::Deployed;
use super::link::LinkEnds;
use super::programs::Programs;
use crate::host::{Attachment, LinkRole, Reply, RunRequest, SetUpInfo};
use crate::plan::{DeviceEnd, RunWork};
use crate::probe::busy::BusyWatch;
use crate::probe::counter::FrameCounter;
use crate::probe::queues::{FlowQueueTracer, Queues};
use crate::probe::{TimingProbe, distance};
use hookbench_net::machine::{CpuLoad, HousekeepingGuard, Placement, Topology};
use hookbench_net::program::live::LargeMaps;
use hookbench_net::program::{CallCounters, maps};
use hookbench_net::testbed::UndoStack;
use hookbench_net::testbed::hooks::TcxLink;
use hookbench_net::traffic::{Flow, policy, tcp};
use hookbench_record::Warning;
use hookbench_record::model::{
    Fact, Hook, JobSettings, PassKind, Point, Scale, Side, Traffic, Transport,
};
use private_link::private_testbed;
use replies::Replies;
use second_link::IdleLink;

const NO_PROGRAM: &str = "no program is attached";
const NO_AUDIT: &str = "no audit has been attached";

/// Fields drop in order: the pass's programs come off first, and the link's settings last.
pub struct RunSetUp {
    attachments: UndoStack,
    /// The offloads that were turned off for XDP. They stay off between passes at the same attach
    /// point.
    xdp_offloads: UndoStack,
    state: LinkState,
    role: LinkRole,
    idle: Option<IdleLink>,
    programs: Programs,
    probe: TimingProbe,
    /// Only on an existing device.
    counter: Option<FrameCounter>,
    /// Only on an existing device that has several queues.
    queues: Option<FlowQueueTracer>,
    /// The sender's and the receiver's port, once this host has chosen them.
    ports: [Option<u16>; 2],
    /// Made when it is first needed.
    audit: Option<LinkAudit>,
    pub(super) link: LinkEnds,
    /// The attach points at which attaching a program resets the link.
    resetting_points: Vec<Point>,
    work: RunWork,
    attached: Option<Attachment>,
    window_start: Snapshot,
    /// The sides on which some arm has needed a clsact qdisc.
    needs_clsact: [bool; 2],
    saw_a_tracer: bool,
    /// Other tracers are looked for once in each series of marked passes.
    has_looked_for_tracers: bool,
    /// Only where the CPUs that do the work are known, and no paced sender spins on them.
    busy_watch: Option<BusyWatch>,
    /// Where the receiver goes for a latency pass, if it otherwise shares the sender's CPU.
    spare_cpu: Option<usize>,
    /// Keeps hookbench's other threads off the working CPUs, where they would pollute the caches and
    /// count as busy time.
    _housekeeping: HousekeepingGuard,
}

/// What each of a set-up's links has of its own.
#[derive(Default)]
struct LinkState {
    flow: Option<Flow>,
    receiving_tasks: Vec<i32>,
    replies: Replies,
    /// The packets that the instruments count.
    scope: Scope,
    /// By side, on the link that keeps them.
    tcx_links: [Option<TcxLink>; 2],
    has_clsact: [bool; 2],
}

impl RunSetUp {
    pub fn new(
        mut work: RunWork,
        device: Option<DeviceEnd>,
        placement: &Placement,
    ) -> Result<Self> {
        let common = work.common.clone();
        let mut cpus = placement.cpus;
        let mut spare_cpu = None;
        if common.uses_one_cpu && cpus.receiver != cpus.sender {
            spare_cpu = Some(cpus.receiver);
            cpus.receiver = cpus.sender;
        }
        let working = match &device {
            _ if !common.traffic.is_ours() => Vec::new(),
            Some(end) => end.own_sides().map(|side| cpus.of(side)).collect(),
            None => cpus.distinct(),
        };
        let at_times = spare_cpu.filter(|_| common.has_application_latency);
        let _housekeeping = placement.confine_other_threads(&working, at_times.as_slice())?;
        let link = match device {
            Some(end) => LinkEnds::borrow(end, common.offloads, cpus)?,
            None => LinkEnds::private(private_testbed(&work)?, cpus),
        };
        if !link.testbed.far_ends.is_empty() {
            work.config.redirect_ifindex = Some(link.testbed.redirect_ifindex());
        }
        work.config.large_maps = work.shares_large_maps().then(LargeMaps::default);
        let mut counter = None;
        let mut resetting_points = Vec::new();
        if !link.is_private() {
            counter = Some(FrameCounter::new()?);
            resetting_points = points_that_reset(&link, &common)?;
        }
        let mut busy_watch = None;
        let is_all_on_one_cpu = link.has_both_ends() && has_only_one_cpu();
        if (link.is_private() || is_all_on_one_cpu) && common.rate.is_none() {
            busy_watch = Some(BusyWatch::start(cpus.distinct(), !link.is_private())?);
        }
        let has_queues = link.has_several_queues();
        Ok(Self {
            attachments: UndoStack::default(),
            xdp_offloads: UndoStack::default(),
            state: LinkState::default(),
            role: LinkRole::Shared,
            idle: None,
            programs: Programs::new(&common, &link.testbed)?,
            probe: TimingProbe::new(work.has_filter(), is_pinned(&link, &common))?,
            counter,
            queues: has_queues.then(FlowQueueTracer::new).transpose()?,
            ports: [None; 2],
            resetting_points,
            has_looked_for_tracers: false,
            audit: None,
            link,
            work,
            attached: None,
            window_start: Snapshot::default(),
            needs_clsact: [false; 2],
            saw_a_tracer: false,
            busy_watch,
            spare_cpu,
            _housekeeping,
        })
    }

    /// Rebuilds everything whose placement in memory could bias a figure.
    pub fn renew(&mut self) -> Result<()> {
        self.end_flows()?;
        self.programs.renew(&self.work.common, &self.link.testbed)?;
        if !self.keeps_its_marker() {
            self.probe.renew()?;
        }
        self.ports = [None; 2];
        self.audit = None;
        self.link.renew(|| private_testbed(&self.work))
    }

    pub fn answer(&mut self, request: RunRequest) -> Result<Reply> {
        Ok(match request {
            RunRequest::UseLink(role) => self.use_link(role)?.into(),
            RunRequest::Attach(attachment) => self.attach(attachment)?.into(),
            RunRequest::Detach => self.detach()?.into(),
            RunRequest::StartReceiver(spec) => self.start_receiver(spec)?.into(),
            RunRequest::StartSender(spec, filter) => self.start_sender(&spec, filter)?.into(),
            RunRequest::FindQueues(duration) => match &self.queues {
                Some(queues) => queues.find(duration)?.into(),
                None => Queues::default().into(),
            },
            RunRequest::MeasureDistance => distance::measure(self.link.cpus)?.into(),
            RunRequest::OpenWindow => self.open_window()?.into(),
            RunRequest::CloseWindow => self.close_window()?.into(),
            RunRequest::OpenAudit => self.open_audit()?.into(),
            RunRequest::CloseAudit => {
                let audit = self.audit.as_ref().context(NO_AUDIT)?;
                audit.close(&self.link.testbed, self.has_program())?.into()
            }
            RunRequest::ReadCoverage => {
                self.replay_sample()?;
                self.deployed().context(NO_PROGRAM)?.take_coverage()?.into()
            }
            RunRequest::ClearCalls => self.call_counters()?.clear()?.into(),
            RunRequest::ReadCalls => self.call_counters()?.calls()?.into(),
            RunRequest::DumpMaps => self.dump_maps()?.into(),
        })
    }

    pub fn describe(&self) -> Result<SetUpInfo> {
        let mut description = self.link.describe(Side::Receiver)?;
        description.has_spare_cpu = self.spare_cpu.is_some();
        let policy = policy::of(&self.work.common, Side::Receiver);
        if self.work.common.traffic.transport() == Transport::Tcp
            && let Some(sender) = self.link.testbed.origin()
            && let Some(algorithm) = sender.socket_netns().tcp_algorithm()?
        {
            let mut settings = vec![algorithm];
            if let Some(bytes) = tcp::buffer_limit(&self.work.common) {
                settings.push(format!(
                    "SO_SNDBUF and SO_RCVBUF of {} KiB, which the kernel doubles",
                    bytes >> 10
                ));
            }
            settings.extend(policy.map(|policy| policy.to_string()));
            description.facts.set("TCP", settings.join(", "));
        } else if let Some(policy) = policy {
            description.facts.set(Fact::UdpReceiver, policy.to_string());
        }
        Ok(description)
    }

    /// The CPUs that handle packets in the current pass. `None` if they aren't known.
    pub fn busy_cpus(&self) -> Option<Vec<usize>> {
        if !is_pinned(&self.link, &self.work.common) {
            return None;
        }
        let mut cpus = self.link.cpus.distinct();
        if self.pass() == Some(PassKind::Latency) {
            cpus.extend(self.cpu_for_latency());
        }
        Some(cpus)
    }

    /// Where the receiver goes for a latency pass, if there are such passes.
    pub fn cpu_for_latency(&self) -> Option<usize> {
        self.spare_cpu
            .filter(|_| self.work.common.has_application_latency)
    }

    pub fn profile_scale(&self) -> Scale {
        match self.busy_watch {
            Some(_) => Scale::WholeCost,
            None => Scale::BusyTime,
        }
    }

    /// The threads and processes of our own traffic.
    pub fn tasks(&self) -> Vec<i32> {
        self.state.flow.iter().flat_map(Flow::tasks).collect()
    }

    /// Where our own traffic runs, and where an existing device's packets have arrived.
    pub fn working_cpus(&self) -> BTreeSet<usize> {
        let mut cpus = BTreeSet::new();
        if self.link.is_private() {
            cpus.extend(self.link.cpus.distinct());
        } else if self.work.common.traffic.is_ours() {
            cpus.extend(self.link.pinned_cpus());
        }
        cpus.extend(self.counter.iter().flat_map(FrameCounter::receiving_cpus));
        cpus
    }

    pub fn tear_down(mut self, cpus: &BTreeSet<usize>, load: &CpuLoad) -> Result<Vec<Warning>> {
        let load = match self.work.common.traffic {
            // The ambient traffic would itself count as load.
            Traffic::Ambient => &CpuLoad::default(),
            _ => load,
        };
        self.end_flows()?;
        let mut warnings = Vec::from_iter(self.saw_a_tracer.then_some(Warning::Tracer));
        warnings.extend(self.link.release(cpus, load)?);
        Ok(warnings)
    }

    fn pass(&self) -> Option<PassKind> {
        self.attached.map(|attached| attached.pass)
    }

    fn is_marked(&self) -> bool {
        self.pass() == Some(PassKind::Marked)
    }

    fn has_quota(&self) -> bool {
        self.work.has_quota && self.is_marked()
    }

    fn has_program(&self) -> bool {
        self.attached
            .is_some_and(|attached| attached.hook != Hook::None)
    }

    fn open_audit(&mut self) -> Result<()> {
        if self.work.common.traffic.is_capture() {
            self.flow()?.shared.quota.stop()?;
        }
        let audit = self.audit.as_mut().context(NO_AUDIT)?;
        audit.open(&self.link.testbed, self.programs.socket.clone())?;
        self.replay_sample()
    }

    /// Replays the sample of a capture, whose sender then pauses until the next attachment. Does
    /// nothing for other traffic.
    fn replay_sample(&mut self) -> Result<()> {
        for (first, frames) in self.work.capture_sample() {
            let quota = &self.flow()?.shared.quota;
            quota.stop()?;
            quota.allow(first, frames);
            quota.await_pause()?;
        }
        Ok(())
    }

    /// The program that is attached.
    fn deployed(&self) -> Option<&Deployed> {
        self.programs.deployed(&self.work, self.attached?)
    }

    fn call_counters(&self) -> Result<&CallCounters> {
        self.deployed().context(NO_PROGRAM)?.call_counters()
    }

    fn dump_maps(&mut self) -> Result<maps::Dump> {
        let attached = self.attached.context(NO_PROGRAM)?;
        self.detach()?;
        let deployed = self.programs.deployed(&self.work, attached);
        let linked = &deployed.context(NO_PROGRAM)?.instance.linked;
        maps::dump(&linked.maps, &maps::KeysByMap::new())
    }

    fn flow(&mut self) -> Result<&mut Flow> {
        self.state
            .flow
            .as_mut()
            .context("no traffic has been started")
    }

    fn runs_program(&self, side: Side) -> bool {
        self.work.common.runs_program_on(side)
    }
}

/// Whether the packets are handled on the CPUs of our own threads.
fn is_pinned(link: &LinkEnds, common: &JobSettings) -> bool {
    link.is_private() && common.traffic.is_ours()
}

fn has_only_one_cpu() -> bool {
    Topology::of_this_machine().cpus().len() == 1
}

fn points_that_reset(link: &LinkEnds, common: &JobSettings) -> Result<Vec<Point>> {
    let mut points = Vec::new();
    for (side, device) in link.testbed.ends() {
        for point in [Point::GenericXdp, Point::NativeXdp] {
            if common.runs_program_on(side) && device.may_be_reset_by(point)? {
                points.push(point);
            }
        }
    }
    Ok(points)
}
