//! Attaches and detaches one pass's programs and instruments on a set-up for `run`.

use anyhow::{Context, Result};
use itertools::Itertools;

use super::RunSetUp;
use crate::host::local::audit::LinkAudit;
use crate::host::local::health;
use crate::host::local::link::Harm;
use crate::host::local::programs::{InstanceKey, Instruments};
use crate::host::{Attached, Attachment, LinkRole};
use hookbench_net::sys;
use hookbench_net::testbed::hooks::{Direction, TcxLink};
use hookbench_record::model::{Method, PassKind, Point, Side};

impl RunSetUp {
    pub(super) fn attach(&mut self, attachment: Attachment) -> Result<Attached> {
        let carrier_changes = self.link.carrier_changes()?;
        let last_point = self.attached.and_then(|last| last.hook.point());
        let point = attachment.hook.point();
        self.attachments.undo_all()?;
        if point != last_point {
            self.xdp_offloads.undo_all()?;
        }
        self.attached = Some(attachment);
        self.set_quota()?;
        self.set_instruments()?;

        let mut attached = match point.zip(InstanceKey::of(&self.work, attachment)) {
            Some((point, key)) => self.attach_program(attachment, point, key)?,
            None => Attached::default(),
        };
        if let Some(flow) = &self.state.flow {
            self.pin_receiver(attachment.pass)?;
            // Only the marked passes' path leads through the prelinearizing program.
            flow.begin_pass(self.is_marked() || attachment.method == Some(Method::Prelinearized));
        }

        if !self.link.is_private() {
            let has_lost_carrier = self.link.carrier_changes()? != carrier_changes;
            let has_moved =
                point != last_point && (self.is_reset_by(point) || self.is_reset_by(last_point));
            attached.resets_link = self.is_reset_by(point);
            attached.has_disturbed_link = has_lost_carrier || has_moved;
            if let Some(receiver) = &self.link.testbed.receiver {
                attached.offloads = Some(receiver.hardware()[0].describe_offloads()?);
            }
        }
        Ok(attached)
    }

    pub(super) fn detach(&mut self) -> Result<()> {
        self.attached = None;
        if !self.keeps_its_marker() {
            self.set_instruments()?;
        }
        self.attachments.undo_all()?;
        self.clear_tcx_links()?;
        self.set_quota()?;
        self.xdp_offloads.undo_all()
    }

    /// Where every pass is marked, the marker stays from one set-up to the next. It has no part in the
    /// program's own time, and attaching it again would wait for RCU.
    pub(super) fn keeps_its_marker(&self) -> bool {
        self.work.wants_only_marked_passes && self.work.baseline.is_some() && self.link.is_private()
    }

    /// In a pass with a quota, the sender pauses until the window opens.
    fn set_quota(&self) -> Result<()> {
        match &self.state.flow {
            Some(flow) if self.has_quota() => flow.shared.quota.stop()?,
            Some(flow) => flow.shared.quota.run_freely(),
            None => {}
        }
        Ok(())
    }

    fn is_reset_by(&self, point: Option<Point>) -> bool {
        point.is_some_and(|point| self.resetting_points.contains(&point))
    }

    fn set_instruments(&mut self) -> Result<()> {
        // Attaching the marker soon after detaching it waits for RCU, so an idle link goes without.
        let wants_marker = self.is_marked() && self.state.flow.is_some();
        let wants_audit = self.pass() == Some(PassKind::Audit);
        if wants_audit && self.audit.is_none() {
            self.audit = Some(LinkAudit::new(&self.work, self.link.cpus.sender)?);
        }
        if let Some(audit) = &mut self.audit {
            audit.auditor.set_tracing(wants_audit)?;
        }
        self.probe.marker.set_attached(wants_marker)?;
        let point = self.attached.and_then(|attached| attached.hook.point());
        if let Some(counter) = &mut self.counter {
            if wants_marker {
                counter.stop()?;
            } else {
                counter.start(point)?;
            }
        }
        if wants_marker && !self.has_looked_for_tracers {
            // One of them is our marker.
            self.saw_a_tracer |= health::count_tracers() > 1;
        }
        self.has_looked_for_tracers = wants_marker;
        Ok(())
    }

    pub(super) fn ensure_clsact(&mut self, side: Side) -> Result<()> {
        let is_known = self.state.has_clsact[side as usize] && self.link.is_private();
        if let Some(device) = self.link.testbed.end(side).filter(|_| !is_known) {
            device.ensure_clsact(&mut self.link.changes)?;
            self.needs_clsact[side as usize] = true;
            self.state.has_clsact[side as usize] = true;
        }
        Ok(())
    }

    fn pin_receiver(&self, pass: PassKind) -> Result<()> {
        let Some(spare) = self.cpu_for_latency() else {
            return Ok(());
        };
        let cpu = match pass {
            PassKind::Latency => spare,
            _ => self.link.cpus.receiver,
        };
        for &task in &self.state.receiving_tasks {
            sys::pin_thread(task, cpu).context("moving the receiver to another CPU")?;
        }
        Ok(())
    }

    fn attach_program(
        &mut self,
        wanted: Attachment,
        point: Point,
        key: InstanceKey,
    ) -> Result<Attached> {
        let netns = self.link.testbed.netns();
        let deployed = self.programs.deploy(&self.work, key, netns)?;
        let instance = &deployed.instance;
        let harm = instance.harm;
        let mut attached = Attached {
            loader: Some(instance.linked.loader.into()),
            caveats: instance.caveats.iter().map(ToString::to_string).collect(),
            differences: instance.differences.clone(),
            warnings: deployed.warnings.clone(),
            ..Attached::default()
        };
        if !instance.config_notes.missing.is_empty() {
            attached.caveats.push(format!(
                "the baseline has no {}, so it runs without that part of the set-up",
                instance.config_notes.missing.iter().join(" or ")
            ));
        }
        attached.is_fresh = self.state.flow.is_some() && self.programs.note_traffic(key);
        if self.is_reset_by(Some(point)) {
            self.link.permit("attaching it", Harm::ResetsLink)?;
        }
        for side in Side::BOTH {
            let Some(device) = self.link.testbed.end(side).cloned() else {
                continue;
            };
            let runs_program = self.runs_program(side);
            if runs_program && let Some(harm) = harm {
                let name = self.work.selection(wanted.version).label().to_string();
                self.link.permit(&name, Harm::Other(harm))?;
            }
            if wanted.method == Some(Method::Prelinearized) && self.runs_program(side.other()) {
                self.ensure_clsact(side)?;
                let prelinearize = self.programs.prelinearize()?;
                device.add_filter(Direction::Egress, prelinearize, &mut self.attachments)?;
            }
            if !runs_program {
                continue;
            }
            if point == Point::ClsBpf {
                self.ensure_clsact(side)?;
            }
            if point.is_xdp() && !self.link.is_private() {
                device.require_free(point)?;
                device.disable_hardware_gro_for(point, &mut self.xdp_offloads)?;
            }
            if point == Point::GenericXdp && device.has_knob() {
                let linearize = wanted.method != Some(Method::Knob);
                device.set_knob(linearize, &mut self.attachments)?;
            }
            let instruments = Instruments {
                probe: &self.probe,
                auditor: self.audit.as_ref().map(|audit| &audit.auditor),
                counter: self.counter.as_ref(),
            };
            let netns = self.link.testbed.netns();
            let key = self.programs.instance_for(side, &self.work, key, netns)?;
            let end = (side, &device);
            let program = self.programs.load(key, wanted, end, instruments)?;
            let as_reported = match (self.role, &mut self.state.tcx_links[side as usize]) {
                (LinkRole::Shared, _) => device.attach(point, program, &mut self.attachments)?,
                (LinkRole::Tcx, Some(link)) => {
                    link.update(program).map(|()| TcxLink::DESCRIPTION)?
                }
                (LinkRole::Tcx, none) => {
                    *none = Some(TcxLink::new(&device, program)?);
                    TcxLink::DESCRIPTION
                }
            };
            attached.as_reported = Some(as_reported.into());
        }
        Ok(attached)
    }
}
