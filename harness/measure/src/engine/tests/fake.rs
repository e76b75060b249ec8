//! A host and a timer that exist only in memory. Packets arrive as a script says.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use crate::engine::run::flow::POLL_WINDOW;
use crate::engine::{self, Hosts, Observer, Timer};
use crate::host::{
    Attached, Audited, CapturedFrame, Host, LinkRole, Machine, Reply, Request, RunRequest,
    SetUpInfo, TxFeatures, TxRequest, Window,
};
use crate::plan::{Plan, SamplingInterval, Version, Workload};
use crate::probe::smt::SmtReading;
use hookbench_base::error::Interrupted;
use hookbench_net::program::maps::Dump;
use hookbench_net::traffic::Totals;
use hookbench_record::model::{Arm, Hook, PassKind, Point, Scale, Transport, Unit};
use hookbench_record::packets::Addresses;
use hookbench_record::{
    CallTree, Calls, Counts, Coverage, Delivery, Profile, Record, Round, Sample, Sampled,
    SmtProbing, StackFrame, TreeBuilder,
};

/// A period in which nothing arrives while one arm is in force.
#[derive(Clone, Copy)]
pub enum Stall {
    /// For this long after the arm's first turn begins.
    For(Duration),
    /// Between these two times since the start.
    Between(Duration, Duration),
    /// Until the traffic has been started a second time.
    UntilRestart,
    Forever,
}

pub const OUTAGE: Duration = Duration::from_secs(4);

/// What `entry` takes on a core of its own.
pub const USUAL_ENTRY: u64 = 100;
/// The IPC of a core whose other thread is idle. `entry` grows as the IPC falls short of it.
pub const FULL_IPC: f64 = 12.0;
pub const FULL_FREQUENCY: f64 = 3e9;

/// What the SMT probe shows.
#[derive(Clone, Copy)]
pub struct Core {
    /// On the working CPU, at each time since the start.
    pub ipc: fn(Duration) -> f64,
    /// The same for its frequency. `entry` grows as that falls short of the full one.
    pub frequency: fn(Duration) -> f64,
    pub ipc_of_other_cpus: f64,
    /// The peak IPC that earlier runs have seen, or 0.
    pub remembered: f64,
    /// How long the working CPU has been taken from us, at each time since the start. Nothing arrives
    /// in that time.
    pub stolen_time: fn(Duration) -> Duration,
}

pub struct Script {
    pub packets_per_second: f64,
    pub stall: Option<(Arm, Stall)>,
    pub refused: Vec<Arm>,
    pub refused_version: Option<(Hook, Version)>,
    pub refused_pass: Option<PassKind>,
    pub interrupt_after: Option<Duration>,
    /// Attaching here or leaving takes the link down for [`OUTAGE`].
    pub resetting: Option<Point>,
    /// The device's. Each flow with new ports lands on the next, and one later under native XDP.
    pub queues: u32,
    /// `None` for a host that has no SMT probe.
    pub core: Option<Core>,
    /// What `entry` takes on a core of its own, for an arm at a time since the start.
    pub entry: fn(&Arm, Duration) -> u64,
    /// The same for the program's own time, by whether it is the baseline.
    pub own: Option<fn(bool, Duration) -> u64>,
}

impl Default for Script {
    fn default() -> Self {
        Self {
            packets_per_second: 10_000.0,
            stall: None,
            refused: Vec::new(),
            refused_version: None,
            refused_pass: None,
            interrupt_after: None,
            resetting: None,
            queues: 1,
            core: None,
            entry: |_, _| USUAL_ENTRY,
            own: None,
        }
    }
}

/// What the engine asked for, in order.
#[derive(Debug, Clone, PartialEq)]
pub enum Event {
    SetUp,
    /// With the frame size, where the request has one.
    TrafficStarted(Option<usize>),
    UseLink(LinkRole),
    Turn(Arm),
    /// With its queue, where there are several.
    Window(u32),
    Reset,
    Renew,
    Remembered(f64),
    TearDown,
    Checkpoint,
}

#[derive(Default)]
struct State {
    script: Script,
    events: Vec<Event>,
    elapsed: Duration,
    has_traffic: bool,
    ports: u32,
    point: Option<Point>,
    down_until: Duration,
    arm: Option<Arm>,
    is_marked: bool,
    is_baseline: bool,
    is_latency_pass: bool,
    stalled_since: Option<Duration>,
    restarted_since_stall: bool,
    /// With fractions, so that sparse traffic adds up.
    arrived: f64,
    /// The time and the arrivals at the start of the window, or at the last look.
    last_read: (Duration, u64),
    sending: Totals,
    call_tree: TreeBuilder,
}

#[derive(Clone)]
pub struct Fake {
    state: Rc<RefCell<State>>,
    epoch: Instant,
}

pub struct Outcome {
    pub result: Result<()>,
    pub record: Record,
    pub events: Vec<Event>,
    pub elapsed: Duration,
}

pub fn measure(plan: &Plan, script: Script) -> Outcome {
    let state = Rc::new(RefCell::new(State {
        script,
        ..State::default()
    }));
    let fake = Fake {
        state: state.clone(),
        epoch: Instant::now(),
    };
    let mut hosts = Hosts::new(Box::new(fake.clone()), Unit::Ns, Vec::new(), None).unwrap();
    let mut record = Record::default();
    let result = engine::measure(plan, &mut hosts, &fake, &mut fake.clone(), &mut record);
    let state = state.take();
    Outcome {
        result,
        record,
        events: state.events,
        elapsed: state.elapsed,
    }
}

impl Timer for Fake {
    fn now(&self) -> Instant {
        self.epoch + self.state.borrow().elapsed
    }

    fn sleep(&self, duration: Duration) -> Result<()> {
        let mut state = self.state.borrow_mut();
        if state.has_traffic && !state.is_stalled() {
            let stolen_by = |time| {
                state
                    .script
                    .core
                    .map_or(Duration::ZERO, |core| (core.stolen_time)(time))
            };
            let ours = duration - (stolen_by(state.elapsed + duration) - stolen_by(state.elapsed));
            state.arrived += state.script.packets_per_second * ours.as_secs_f64();
        }
        state.elapsed += duration;
        match state.script.interrupt_after {
            Some(time) if state.elapsed >= time => Err(Interrupted.into()),
            _ => Ok(()),
        }
    }
}

impl Observer for Fake {
    fn progress(&mut self, fraction: f64, _: String) {
        assert!((0.0..1.0).contains(&fraction));
    }

    fn checkpoint(&mut self, _: &dyn Fn() -> Record) -> Result<()> {
        self.state.borrow_mut().events.push(Event::Checkpoint);
        Ok(())
    }
}

impl Host for Fake {
    fn call(&mut self, request: Request) -> Result<Reply> {
        // Both go through JSON, as they would to a peer and back.
        let request = serde_json::from_str(&serde_json::to_string(&request)?)?;
        let reply = self.state.borrow_mut().answer(request)?;
        Ok(serde_json::from_str(&serde_json::to_string(&reply)?)?)
    }
}

impl State {
    fn answer(&mut self, request: Request) -> Result<Reply> {
        Ok(match request {
            Request::Hello { .. } => {
                let mut machine = Machine::default();
                machine.clock.resolution = 1.0;
                machine.into()
            }
            Request::ExpectPause(_) => ().into(),
            Request::FindEndsWithoutCarrier => {
                Vec::from_iter(self.is_down().then(|| "eth0".to_string())).into()
            }
            Request::SetUp(job) => {
                self.events.push(Event::SetUp);
                SetUpInfo {
                    is_veth: true,
                    has_several_queues: self.script.queues > 1,
                    has_spare_cpu: matches!(&job.work, Workload::Run(run) if run.common.uses_one_cpu),
                    smt_probe: self.script.core.map(|core| SmtProbing::Read {
                        model: "fake".into(),
                        peak_ipc: core.remembered,
                        ipc_cutoff: 0.0,
                        usual_frequency: 0.0,
has_steal_clock: true,
                    }),
                    ..SetUpInfo::default()
                }
                .into()
            }
            Request::Renew => {
                self.move_to(None);
                self.events.push(Event::Renew);
                self.has_traffic = false;
                ().into()
            }
            Request::ReadSmtProbe => {
                let stolen_time = (self.script.core.unwrap().stolen_time)(self.elapsed);
                vec![reading(self.ipc(), self.frequency(), stolen_time)].into()
            }
            Request::SurveyCpus => {
                let ipc = self.script.core.unwrap().ipc_of_other_cpus;
                vec![reading(ipc, FULL_FREQUENCY, Duration::ZERO); 16].into()
            }
            Request::RememberPeakIpc(ipc) => {
                self.events.push(Event::Remembered(ipc));
                ().into()
            }
            Request::TearDown => {
                self.events.push(Event::TearDown);
                self.has_traffic = false;
                crate::host::TearDownReport::default().into()
            }
            Request::DescribeProfile(_) => Profile {
                scale: Some(Scale::WholeCost),
                ..Profile::default()
            }
            .into(),
            Request::PrepareProfiler => ().into(),
            Request::Sample(intervals) => self.sample(&intervals)?.into(),
            Request::FindFunctions(_) => Vec::<String>::new().into(),
            Request::Run(request) => self.answer_run(request)?,
            Request::Tx(request) => self.answer_tx(request)?,
        })
    }

    /// One sample a interval, in a function that is named after the arm. The packets go at half their speed.
    fn sample(&mut self, intervals: &[SamplingInterval]) -> Result<(Sampled, CallTree)> {
        ensure!(
            self.has_traffic && !self.is_marked,
            "there is nothing to profile"
        );
        let length: Duration = intervals.iter().map(|interval| interval.length).sum();
        self.elapsed += length;
        self.arrived += self.script.packets_per_second * length.as_secs_f64() / 2.0;
        let function = StackFrame::Function(self.arm.as_ref().unwrap().to_string());
        let call = self.call_tree.call(None, &function);
        let mut sampled = Sampled::default();
        sampled.samples.insert(call, intervals.len() as u64);
        Ok((sampled, self.call_tree.take_additions()))
    }

    fn answer_run(&mut self, request: RunRequest) -> Result<Reply> {
        Ok(match request {
            RunRequest::Attach(attachment) => {
                self.accept(&attachment.hook.into())?;
                let at = (attachment.hook, attachment.version);
                ensure!(
                    self.script.refused_version != Some(at)
                        && self.script.refused_pass != Some(attachment.pass),
                    "the verifier rejects it"
                );
                self.is_marked = attachment.pass == PassKind::Marked;
                self.is_baseline = attachment.version == Version::Baseline;
                self.is_latency_pass = attachment.pass == PassKind::Latency;
                let is_a_turn =
                    attachment.pass != PassKind::Audit && !attachment.pass.runs_a_copy();
                if self.has_traffic && is_a_turn {
                    self.begin_turn(attachment.hook.into());
                }
                Attached {
                    has_disturbed_link: self.move_to(attachment.hook.point()),
                    resets_link: self.is_reset_by(self.point),
                    ..Attached::default()
                }
                .into()
            }
            RunRequest::UseLink(role) => {
                self.events.push(Event::UseLink(role));
                ().into()
            }
            RunRequest::Detach => {
                self.arm = None;
                self.move_to(None);
                self.is_marked = false;
                ().into()
            }
            RunRequest::StartReceiver(spec) => spec.into(),
            RunRequest::StartSender(spec, _) => {
                self.note_traffic_start(spec.case.size);
                self.ports = if spec.keeps_its_ports {
                    0
                } else {
                    self.ports + 1
                };
                self.has_traffic = true;
                ().into()
            }
            RunRequest::FindQueues(duration) => {
                self.elapsed += duration;
                [Some(self.queue()), None, None, None].into()
            }
            RunRequest::MeasureDistance => 50.0.into(),
            RunRequest::OpenAudit => ().into(),
            RunRequest::CloseAudit => {
                let mut audited = Audited::default();
                audited.outcome.offered = 100;
                audited.into()
            }
            RunRequest::ReadCoverage => Coverage {
                reached: 1,
                blocks: 2,
                skipped_edits: false,
            }
            .into(),
            RunRequest::ClearCalls => ().into(),
            RunRequest::ReadCalls => Calls::default().into(),
            RunRequest::DumpMaps => Dump::default().into(),
            RunRequest::OpenWindow => {
                self.take_arrivals();
                ().into()
            }
            RunRequest::CloseWindow => {
                // Shorter ones only look whether there is traffic.
                if self.script.queues > 1 && self.elapsed - self.last_read.0 > POLL_WINDOW {
                    self.events.push(Event::Window(self.queue()));
                }
                self.close_window().into()
            }
        })
    }

    fn answer_tx(&mut self, request: TxRequest) -> Result<Reply> {
        Ok(match request {
            TxRequest::Listen { addresses, .. } => {
                self.note_traffic_start(None);
                addresses.into()
            }
            TxRequest::TakeArrivals => Round {
                delivery: Some(self.take_arrivals().into()),
                ..Round::default()
            }
            .into(),
            TxRequest::ChooseQueues(addresses) => addresses.into(),
            TxRequest::StartCapture => ().into(),
            TxRequest::Prepare(_) => false.into(),
            TxRequest::EndCapture => {
                let bytes = Addresses::PRIVATE.frame(Transport::Udp, 64);
                Some(CapturedFrame {
                    bytes,
                    had_partial_checksum: false,
                })
                .into()
            }
            TxRequest::SendOne { mode, .. } => {
                self.accept(&mode.into())?;
                TxFeatures::default().into()
            }
            TxRequest::StartSending(sending) => {
                self.begin_turn(sending.arm);
                self.has_traffic = sending.frames.is_none();
                self.sending = Totals {
                    submitted: sending.frames.unwrap_or(150),
                    started_at: Some(self.elapsed.as_nanos() as u64),
                    ..Totals::default()
                };
                if let Some(frames) = sending.frames
                    && !self.is_stalled()
                {
                    self.arrived += frames as f64;
                }
                ().into()
            }
            TxRequest::IsSending => self.has_traffic.into(),
            TxRequest::StopSending => {
                self.has_traffic = false;
                Totals {
                    ended_at: Some(self.elapsed.as_nanos() as u64),
                    ..self.sending
                }
                .into()
            }
        })
    }

    fn accept(&self, arm: &Arm) -> Result<()> {
        if self.script.refused.contains(arm) {
            bail!("this kernel lacks it");
        }
        Ok(())
    }

    fn note_traffic_start(&mut self, size: Option<usize>) {
        self.events.push(Event::TrafficStarted(size));
        self.restarted_since_stall = self.stalled_since.is_some();
    }

    fn begin_turn(&mut self, arm: Arm) {
        if self
            .script
            .stall
            .as_ref()
            .is_some_and(|(stalling, _)| *stalling == arm)
        {
            self.stalled_since.get_or_insert(self.elapsed);
        }
        self.events.push(Event::Turn(arm.clone()));
        self.arm = Some(arm);
    }

    fn is_reset_by(&self, point: Option<Point>) -> bool {
        point.is_some() && point == self.script.resetting
    }

    /// Returns whether that reset the link.
    fn move_to(&mut self, point: Option<Point>) -> bool {
        let resets = self.is_reset_by(point) != self.is_reset_by(self.point);
        self.point = point;
        if resets {
            self.events.push(Event::Reset);
            self.down_until = self.elapsed + OUTAGE;
        }
        resets
    }

    fn queue(&self) -> u32 {
        (self.ports + u32::from(self.point == Some(Point::NativeXdp))) % self.script.queues
    }

    fn is_down(&self) -> bool {
        self.elapsed < self.down_until
    }

    fn is_stalled(&self) -> bool {
        if self.is_down() {
            return true;
        }
        let (Some((arm, stall)), Some(since)) = (&self.script.stall, self.stalled_since) else {
            return false;
        };
        let is_over = match stall {
            Stall::For(length) => self.elapsed >= since + *length,
            Stall::Between(from, until) => !(*from..*until).contains(&self.elapsed),
            Stall::UntilRestart => self.restarted_since_stall,
            Stall::Forever => false,
        };
        self.arm.as_ref() == Some(arm) && !is_over
    }

    fn ipc(&self) -> f64 {
        let core = self.script.core;
        core.map_or(FULL_IPC, |core| (core.ipc)(self.elapsed))
    }

    fn frequency(&self) -> f64 {
        let core = self.script.core;
        core.map_or(FULL_FREQUENCY, |core| (core.frequency)(self.elapsed))
    }

    /// What has arrived since the last look.
    fn take_arrivals(&mut self) -> Delivery {
        let (then, arrived_then) = self.last_read;
        self.last_read = (self.elapsed, self.arrived as u64);
        Delivery {
            elapsed: (self.elapsed - then).as_nanos() as u64,
            packets: self.arrived as u64 - arrived_then,
            ..Delivery::default()
        }
    }

    fn close_window(&mut self) -> Window {
        let delivery = self.take_arrivals();
        let seen = delivery.packets;
        let mut round = Round::default();
        if self.is_marked {
            let alone = (self.script.entry)(self.arm.as_ref().unwrap(), self.elapsed);
            let speed = self.ipc() / FULL_IPC * self.frequency() / FULL_FREQUENCY;
            let entry = (alone as f64 / speed).round() as u64;
            let sample = Sample {
                counts: Counts {
                    seen,
                    pass: seen,
                    ..Counts::default()
                },
                entry: (0..seen).map(|_| entry).collect(),
                own: self.script.own.map(|own| {
                    (0..seen)
                        .map(|_| own(self.is_baseline, self.elapsed))
                        .collect()
                }),
                ..Sample::default()
            };
            round.receiver = Some(sample.clone().into());
            round.sender = Some(sample.into());
        } else {
            round.delivery = Some(delivery.into());
            round.oneway = Some(Box::new(
                [self.is_latency_pass.into()].into_iter().collect(),
            ));
        }
        Window {
            round,
            replies_arrived: Some(seen > 0),
            has_lost_carrier: false,
        }
    }
}

fn reading(ipc: f64, frequency: f64, stolen_time: Duration) -> SmtReading {
    SmtReading {
        ipc,
        frequency,
        others_time: 0,
        steal_time: stolen_time.as_nanos() as u64,
    }
}
