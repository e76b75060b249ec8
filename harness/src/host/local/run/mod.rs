//! This host's part of a set-up for `run`: its devices, programs, probe and traffic.

mod window;

use anyhow::{Context, Result};

use super::audit::LinkAudit;
use super::counters::Reading;
use super::health::{self, Warning};
use super::link::{LinkEnds, private_testbed};
use super::programs::{Instruments, Programs};
use crate::host::{Attached, Attachment, Description, PassKind, Reply, RunRequest};
use crate::machine::Cpus;
use crate::model::{Form, Hook, Method, PacketFilter, Point, Receiver, Side, Transport};
use crate::plan::{DeviceEnd, RunWork};
use crate::probe::busy::BusyWatch;
use crate::probe::{Probe, distance};
use crate::program::{maps, workload};
use crate::sys;
use crate::testbed::hooks::Direction;
use crate::testbed::{REDIRECT_IFINDEX, UndoStack};
use crate::traffic::{Flow, Place, Spec, tcp, xsk};

const NO_AUDIT: &str = "no audit has been attached";

/// Fields drop in order: the pass's programs come off first, and the link's settings last.
pub struct RunSetUp {
    attachments: UndoStack,
    flow: Option<Flow>,
    programs: Programs,
    probe: Probe,
    /// Made when it is first needed.
    audit: Option<LinkAudit>,
    link: LinkEnds,
    work: RunWork,
    attached: Option<Attachment>,
    window_start: Reading,
    saw_a_tracer: bool,
    /// Only where the CPUs that do the work are known, and no paced sender spins on them.
    busy_watch: Option<BusyWatch>,
    /// Where the receiver goes for a latency pass, if it otherwise shares the sender's CPU.
    spare_cpu: Option<usize>,
    receiving_tasks: Vec<i32>,
    /// Our own work would disturb the traffic's caches, and count as its busy time.
    _kept_off: Option<sys::KeptOff>,
}

impl RunSetUp {
    pub fn new(mut work: RunWork, device: Option<DeviceEnd>, mut cpus: Cpus) -> Result<Self> {
        let case = work.any_case().clone();
        let mut spare_cpu = None;
        if case.uses_one_cpu() && cpus.receiver != cpus.sender {
            spare_cpu = Some(cpus.receiver);
            cpus.receiver = cpus.sender;
        }
        let link = match device {
            Some(end) => LinkEnds::borrow(end, cpus)?,
            None => LinkEnds::private(private_testbed(&work)?, cpus)?,
        };
        if !link.testbed.far_ends.is_empty() {
            work.presets.redirect_ifindex = Some(REDIRECT_IFINDEX);
        }
        if !link.is_private()
            && let Some(offloads) = case.offloads
        {
            for (_, device) in link.testbed.ends() {
                device.set_offloads(offloads)?;
            }
        }
        let kept_off = link
            .is_private()
            .then(|| sys::KeptOff::these(&cpus.distinct()))
            .transpose()?;
        let mut busy_watch = None;
        if link.is_private() && case.rate.is_none() {
            busy_watch = Some(BusyWatch::start(cpus.distinct())?);
        }
        Ok(Self {
            attachments: UndoStack::default(),
            flow: None,
            programs: Programs::new(&case)?,
            probe: Probe::new()?,
            audit: None,
            link,
            work,
            attached: None,
            window_start: Reading::default(),
            saw_a_tracer: false,
            busy_watch,
            spare_cpu,
            receiving_tasks: Vec::new(),
            _kept_off: kept_off,
        })
    }

    /// Makes everything anew whose place in memory could be lucky or unlucky.
    pub fn renew(&mut self) -> Result<()> {
        self.detach()?;
        self.flow = None;
        self.programs = Programs::new(self.work.any_case())?;
        self.probe = Probe::new()?;
        self.audit = None;
        self.link.renew(|| private_testbed(&self.work))
    }

    pub fn answer(&mut self, request: RunRequest) -> Result<Reply> {
        Ok(match request {
            RunRequest::ReadsPastHeaders => self.reads_past_headers().into(),
            RunRequest::Attach(attachment) => self.attach(attachment)?.into(),
            RunRequest::Detach => self.detach()?.into(),
            RunRequest::Serve(spec) => self.serve(spec)?.into(),
            RunRequest::Drive(spec, filter) => self.drive(&spec, filter)?.into(),
            RunRequest::MeasureDistance => distance::measure(self.link.cpus)?.into(),
            RunRequest::OpenWindow => self.open_window()?.into(),
            RunRequest::CloseWindow => self.close_window()?.into(),
            RunRequest::OpenAudit => self
                .audit
                .as_mut()
                .context(NO_AUDIT)?
                .open(&self.link.testbed)?
                .into(),
            RunRequest::CloseAudit => self
                .audit
                .as_ref()
                .context(NO_AUDIT)?
                .close(&self.link.testbed, self.has_program())?
                .into(),
            RunRequest::ReadCoverage => self.programs.take_coverage()?.into(),
            RunRequest::DumpMaps => self.dump_maps()?.into(),
        })
    }

    pub fn describe(&self) -> Result<Description> {
        let mut description = self.link.describe(Side::Receiver)?;
        description.has_spare_cpu = self.spare_cpu.is_some();
        if self.work.any_case().traffic.transport() == Transport::Tcp
            && let Some(sender) = &self.link.testbed.sender
            && let Some(algorithm) = sender.netns.tcp_algorithm()?
        {
            match tcp::buffer_limit(self.work.any_case()) {
                Some(bytes) => description.facts.note(
                    "TCP",
                    format!("{algorithm}, socket buffers of {} KiB", bytes >> 10),
                ),
                None => description.facts.note("TCP", algorithm),
            }
        }
        Ok(description)
    }

    pub fn tasks(&self) -> Vec<i32> {
        self.flow.iter().flat_map(Flow::tasks).collect()
    }

    pub fn tear_down(mut self) -> Result<Vec<Warning>> {
        self.detach()?;
        self.flow = None;
        let mut warnings = Vec::new();
        if self.saw_a_tracer {
            warnings.push(Warning::Tracer);
        }
        warnings.extend(self.link.release()?);
        Ok(warnings)
    }

    fn reads_past_headers(&self) -> Option<bool> {
        let RunWork {
            program, presets, ..
        } = &self.work;
        workload::reads_past_headers(program, presets, self.link.testbed.netns()).ok()
    }

    fn is_marked(&self) -> bool {
        self.attached
            .is_some_and(|attached| attached.pass == PassKind::Marked)
    }

    fn has_program(&self) -> bool {
        self.attached
            .is_some_and(|attached| attached.hook != Hook::None)
    }

    fn set_auditing(&mut self, on: bool) -> Result<()> {
        if on
            && self.audit.is_none()
            && let Some(receiver) = &self.link.testbed.receiver
        {
            self.audit = Some(LinkAudit::new(&self.work, receiver, self.link.cpus.sender)?);
        }
        match &mut self.audit {
            Some(audit) => audit.auditor.set_tracing(on),
            None => Ok(()),
        }
    }

    fn dump_maps(&mut self) -> Result<maps::Dump> {
        let attached = self.attached.context("nothing is attached")?;
        let (_, form) = attached
            .hook
            .attachment()
            .context("the arm has no program")?;
        self.detach()?;
        let instance =
            self.programs
                .instance(&self.work, attached, form, self.link.testbed.netns())?;
        maps::dump(&instance.linked.maps)
    }

    fn flow(&mut self) -> Result<&mut Flow> {
        self.flow.as_mut().context("no traffic has been started")
    }

    /// The sides that run the program: under two-way traffic, the sender does too.
    fn runs_program(&self, side: Side) -> bool {
        side == Side::Receiver || self.work.any_case().traffic.is_two_way()
    }

    fn attach(&mut self, attachment: Attachment) -> Result<Attached> {
        self.attachments.undo_all()?;
        self.set_auditing(attachment.pass == PassKind::Audit)?;
        let wants_marker = attachment.pass == PassKind::Marked;
        // While ours is off, any program on the tracepoint is someone else's.
        if wants_marker && !self.is_marked() && !self.saw_a_tracer {
            self.saw_a_tracer = health::has_tracer();
        }
        self.attached = Some(attachment);
        self.probe.set_marker(wants_marker)?;
        let attached = match attachment.hook.attachment() {
            Some((point, form)) => self.attach_program(attachment, point, form)?,
            None => Attached::default(),
        };
        if let Some(flow) = &self.flow {
            self.place_receiver(attachment.pass)?;
            // Only the way that marked passes take leads through the prelinearizing program.
            flow.begin_pass(wants_marker || attachment.method == Some(Method::Prelinearized));
        }
        Ok(attached)
    }

    fn place_receiver(&self, pass: PassKind) -> Result<()> {
        let Some(spare) = self.spare_cpu else {
            return Ok(());
        };
        if !self.work.any_case().has_application_latency() {
            return Ok(());
        }
        let cpu = if pass == PassKind::Latency {
            spare
        } else {
            self.link.cpus.receiver
        };
        for &task in &self.receiving_tasks {
            sys::pin_thread(task, cpu).context("moving the receiver to another CPU")?;
        }
        Ok(())
    }

    fn attach_program(&mut self, wanted: Attachment, point: Point, form: Form) -> Result<Attached> {
        let netns = self.link.testbed.netns();
        let instance = self.programs.instance(&self.work, wanted, form, netns)?;
        let harm = instance.harm;
        let mut attached = Attached {
            as_reported: None,
            loader: Some(instance.linked.loader.into()),
            caveats: instance
                .caveats
                .iter()
                .map(|caveat| caveat.to_string())
                .collect(),
        };
        for side in Side::BOTH {
            let Some(device) = self.link.testbed.end(side).cloned() else {
                continue;
            };
            let runs_program = self.runs_program(side);
            if runs_program && let Some(harm) = harm {
                self.link
                    .permit(&self.work.selection(wanted.version).label(), harm)?;
            }
            if wanted.method == Some(Method::Prelinearized) && self.runs_program(side.other()) {
                device.ensure_clsact(&mut self.link.changes)?;
                let prelinearize = self.programs.prelinearize()?;
                device.add_filter(Direction::Egress, prelinearize, &mut self.attachments)?;
            }
            if !runs_program {
                continue;
            }
            if point == Point::ClsBpf {
                device.ensure_clsact(&mut self.link.changes)?;
            }
            if point == Point::GenericXdp && device.has_knob() {
                let linearize = wanted.method != Some(Method::Knob);
                device.set_knob(linearize, &mut self.attachments)?;
            }
            let instruments = Instruments {
                probe: &self.probe,
                auditor: self.audit.as_ref().map(|audit| &audit.auditor),
            };
            let program = self
                .programs
                .load(&self.work, wanted, form, &device, instruments)?;
            let as_reported = device.attach(point, program, &mut self.attachments)?;
            attached.as_reported = Some(as_reported.into());
        }
        Ok(attached)
    }

    fn detach(&mut self) -> Result<()> {
        self.attached = None;
        self.probe.set_marker(false)?;
        self.set_auditing(false)?;
        self.attachments.undo_all()
    }

    fn serve(&mut self, mut spec: Spec) -> Result<Spec> {
        self.flow = None;
        let mut flow = Flow::new(spec.lifetime);
        if let Some(device) = &self.link.testbed.receiver {
            let mut xsk_socket = None;
            if spec.case.receiver == Receiver::Xsk {
                let socket = xsk::Receiver::new(device)?;
                self.programs.deliver_to(&socket)?;
                xsk_socket = Some(socket);
            }
            flow.serve(
                &mut spec,
                Place {
                    device,
                    cpu: self.link.cpus.receiver,
                },
                xsk_socket,
            )?;
        }
        self.receiving_tasks = flow.tasks();
        self.flow = Some(flow);
        Ok(spec)
    }

    fn drive(&mut self, spec: &Spec, filter: PacketFilter) -> Result<()> {
        let testbed = &self.link.testbed;
        let watched: Vec<_> = testbed
            .ends()
            .filter(|(side, _)| self.runs_program(*side))
            .collect();
        self.probe.watch(&watched, filter)?;
        if let Some(device) = testbed.origin()
            && let Some(flow) = &mut self.flow
        {
            flow.drive(
                spec,
                Place {
                    device,
                    cpu: self.link.cpus.sender,
                },
                testbed,
            )?;
        }
        Ok(())
    }
}
