//! This host's part in one case of `run`: its devices, programs, probe and traffic.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use libbpf_rs::{MapCore, MapFlags};

use super::counters::{Count, Reading};
use super::health::{self, Warning, Watch};
use super::programs::Programs;
use super::site::{self, Description};
use super::station::{Attached, Job, Pass, Station, Window};
use crate::arm::{Arm, Method, Point};
use crate::files::read_setting;
use crate::machine::Cpus;
use crate::packets::Transport;
use crate::plan::{PacketFilter, Receiver, TapPath};
use crate::probe::Probe;
use crate::probe::profile::Profiler;
use crate::program::{Form, workload};
use crate::record::{Profile, Round, Side};
use crate::sys::net::TapOptions;
use crate::testbed::hooks::Direction;
use crate::testbed::{Device, Held, Offloads, REDIRECT_IFINDEX, Testbed};
use crate::traffic::{Flow, Place, Spec, sources, xsk};

/// Fields drop in order: the pass's programs come off first, the device's settings last.
pub struct Bench {
    attached: Held,
    flow: Option<Flow>,
    settings: Held,
    programs: Programs,
    probe: Probe,
    profiler: Option<Profiler>,
    testbed: Testbed,
    job: Job,
    cpus: Cpus,
    pass: Option<Pass>,
    start: Reading,
    watch: Watch,
    warnings: Vec<Warning>,
}

impl Bench {
    pub fn new(mut job: Job) -> Result<Self> {
        let (case, mut settings, mut warnings) = (&job.case, Held::default(), Vec::new());
        let mut testbed = match (&job.site, case.tap_path) {
            (Some(site), _) => {
                let device;
                (device, warnings) = site.claim(&mut settings)?;
                case.offloads.map_or(Ok(()), |profile| device.set_offloads(profile))?;
                Testbed::of(site.side, device)
            }
            (None, Some(path)) => {
                let vnet_header = sources::Tap::is_gso(case.size, case.mtu);
                Testbed::tap(
                    case.mtu as u32,
                    TapOptions { limit_sndbuf: path == TapPath::Slow, vnet_header },
                )?
            }
            (None, None) => Testbed::veth(
                case.mtu as u32,
                case.offloads.unwrap_or(Offloads::Wire),
                case.traffic.is_xsk(),
            )?,
        };
        if job.site.is_none()
            && [&job.program].into_iter().chain(&job.tc_version).any(|p| p.object.may_redirect())
        {
            testbed.add_redirect_link()?;
            job.setup.redirect_ifindex = REDIRECT_IFINDEX;
        }
        Ok(Self {
            attached: Held::default(),
            flow: None,
            settings,
            programs: Programs::new(&job)?,
            probe: Probe::new()?,
            profiler: None,
            cpus: Cpus::choose(&job.cpus)?,
            pass: None,
            start: Reading::default(),
            watch: Watch::start(testbed.receiver.as_ref())?,
            testbed,
            job,
            warnings,
        })
    }

    fn is_timed(&self) -> bool {
        self.pass.is_some_and(|pass| pass.timed)
    }

    fn flow(&mut self) -> Result<&mut Flow> {
        self.flow.as_mut().context("no traffic has been started")
    }

    fn attach_program(&mut self, pass: Pass, point: Point, form: Form) -> Result<Attached> {
        let Self { job, programs, attached: held, settings, .. } = self;
        let instance = programs.instance(job, form, self.testbed.netns())?;
        let (harm, loader) = (instance.harm, Some(instance.linked.loader.into()));
        let mut attached = Attached {
            as_reported: None,
            loader,
            caveats: instance.caveats.iter().map(|c| c.to_string()).collect(),
        };
        let is_two_way = job.case.traffic.is_two_way();
        for (side, device) in self.testbed.ends() {
            let runs_program = side == Side::Receiver || is_two_way;
            let prepares =
                pass.method == Some(Method::Prelinearized) && (side == Side::Sender || is_two_way);
            if let Some(site) = job.site.as_ref().filter(|_| runs_program) {
                site.permit(device, &job.selection(form).label(), harm)?;
            }
            if prepares || runs_program && point == Point::ClsBpf {
                device.ensure_clsact(settings)?;
            }
            if prepares {
                device.add_filter(Direction::Egress, programs.prelinearize()?, held)?;
            }
            if !runs_program {
                continue;
            }
            if point == Point::GenericXdp && device.has_knob() {
                device.set_knob(pass.method != Some(Method::Knob), held)?;
            }
            let program = programs.load(job, form, pass, device, &self.probe)?;
            attached.as_reported = Some(device.attach(point, program, held)?.into());
        }
        Ok(attached)
    }

    fn read_counters(&self) -> Result<Reading> {
        let of_device =
            |device: &Device| Count::read(|| device.counters().map(|now| [now.packets, now.bytes]));
        let received = match &self.programs.arrivals {
            Some(map) if self.pass.is_some_and(|pass| pass.arm != Arm::None) => {
                Some(Count::read(|| {
                    Ok(bytemuck::pod_read_unaligned(
                        &map.lookup(&[0; 4], MapFlags::ANY)?.context("no counters")?,
                    ))
                }))
            }
            _ => self.testbed.receiver.as_ref().map(of_device),
        };
        Ok(Reading {
            received: received.transpose()?,
            far_end: self.testbed.far_ends.first().map(of_device).transpose()?,
            replies: self
                .testbed
                .sender
                .as_ref()
                .map(|end| end.netns.ip_deliveries())
                .transpose()?,
        })
    }
}

impl Station for Bench {
    fn describe(&mut self) -> Result<Description> {
        let mut description =
            site::describe(&self.testbed, self.cpus, &std::mem::take(&mut self.warnings))?;
        let traffic = &self.job.case.traffic;
        if let Some(sender) =
            self.testbed.sender.as_ref().filter(|_| traffic.transport() == Transport::Tcp)
        {
            let algorithm = sender
                .netns
                .enter(|| Ok(read_setting("/proc/sys/net/ipv4/tcp_congestion_control")))?;
            description.facts.extend(algorithm.map(|algorithm| ("TCP".into(), algorithm)));
        }
        Ok(description)
    }

    fn reads_past_headers(&mut self) -> Result<Option<bool>> {
        let Job { program, setup, .. } = &self.job;
        Ok(workload::reads_past_headers(program, setup, self.testbed.netns()).ok())
    }

    fn attach(&mut self, pass: Pass) -> Result<Attached> {
        self.attached.release()?;
        if pass.timed
            && !self.is_timed()
            && !self.warnings.contains(&Warning::Tracer)
            && health::tracers() > 0
        {
            self.warnings.push(Warning::Tracer);
        }
        self.pass = Some(pass);
        self.probe.set_marker(pass.timed)?;
        let attached = pass
            .arm
            .attachment()
            .map(|(point, form)| self.attach_program(pass, point, form))
            .transpose()?;
        self.flow.iter().for_each(|flow| flow.next_pass(pass.timed));
        Ok(attached.unwrap_or_default())
    }

    fn detach(&mut self) -> Result<()> {
        self.pass = None;
        self.probe.set_marker(false)?;
        self.attached.release()
    }

    fn serve(&mut self, mut spec: Spec) -> Result<Spec> {
        self.flow = None;
        let mut flow = Flow::new(spec.lifetime);
        if let Some(device) = &self.testbed.receiver {
            let xsk = (self.job.case.receiver == Receiver::Xsk)
                .then(|| xsk::Receiver::new(device))
                .transpose()?;
            xsk.as_ref().map_or(Ok(()), |socket| self.programs.deliver_to(socket))?;
            flow.serve(&mut spec, Place { device, cpu: self.cpus.receiver }, xsk)?;
        }
        self.flow = Some(flow);
        Ok(spec)
    }

    fn drive(&mut self, spec: Spec, filter: PacketFilter) -> Result<()> {
        let Testbed { receiver, sender, tap, .. } = &self.testbed;
        let watched = self
            .testbed
            .ends()
            .filter(|(side, _)| *side == Side::Receiver || spec.traffic.is_two_way());
        self.probe.watch(&watched.collect::<Vec<_>>(), filter.into())?;
        match (sender.as_ref().or(tap.as_ref().and(receiver.as_ref())), &mut self.flow) {
            (Some(device), Some(flow)) => {
                flow.drive(&spec, Place { device, cpu: self.cpus.sender }, &self.testbed)
            }
            _ => Ok(()),
        }
    }

    fn begin(&mut self) -> Result<()> {
        let shared = &self.flow()?.shared;
        drop((shared.rtt.take(), shared.oneway.take()));
        self.start = self.read_counters()?;
        if self.is_timed() { self.probe.open_window() } else { Ok(()) }
    }

    fn end(&mut self) -> Result<Window> {
        let samples =
            self.is_timed().then(|| self.probe.close_window(self.job.per_cpu)).transpose()?;
        let end = self.read_counters()?;
        self.flow()?.check()?;
        let round = match samples {
            Some(samples) => {
                let [receiver, sender] = samples
                    .map(|sample| (sample.counts.seen + sample.counts.lost > 0).then_some(sample));
                Round { receiver, sender, ..Round::default() }
            }
            None => {
                let (delivery, is_one_host) =
                    (end.delivery_since(&self.start), self.job.site.is_none());
                let shared = &self.flow()?.shared;
                // Two hosts' clocks differ, so a stamp from one means nothing on the other.
                Round {
                    delivery,
                    rtt: shared.rtt.take(),
                    oneway: shared.oneway.take().filter(|_| is_one_host),
                    ..Round::default()
                }
            }
        };
        for (_, device) in self.testbed.ends().filter(|_| self.job.site.is_some()) {
            ensure!(device.is_running()?, "{} went down", device.name);
        }
        Ok(Window {
            round,
            replies_arrived: end.replies.zip(self.start.replies).map(|(to, from)| to > from),
        })
    }

    fn profile(&mut self, duration: Duration, functions: Vec<String>) -> Result<Profile> {
        let tasks = self.flow()?.tasks();
        ensure!(!tasks.is_empty(), "there is no traffic of ours to profile");
        let profiler = self.profiler.take().map_or_else(Profiler::new, Ok)?;
        self.profiler.insert(profiler).sample(&tasks, duration, &functions)
    }

    fn finish(&mut self) -> Result<Vec<String>> {
        self.detach()?;
        self.flow = None;
        self.settings.release()?;
        Ok(self.warnings.iter().chain(&self.watch.warnings()?).map(Warning::to_string).collect())
    }
}
