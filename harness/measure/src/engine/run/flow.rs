//! Starts the traffic of `run`, and gets it back when it is lost.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::RunDriver;
use super::queues::PortChoice;
use crate::engine::driver::{Pass, Tools, Trial};
use crate::engine::pass::{QUIET, RECOVERY};
use crate::engine::stall;
use crate::engine::windows::{GLANCE, take_window};
use crate::host::RunRequest;
use crate::plan::Schedule;
use hookbench_net::traffic::FlowSpec;
use hookbench_record::model::RunCase;

/// More than netperf's control connection sends.
const NETPERF_CONTROL_PACKETS: u64 = 30;

/// For TCP to open its window, and for the kernel to finish taking the last set-up apart.
pub const RAMP_UP: Duration = Duration::from_millis(10);

impl RunDriver<'_> {
    /// Starts a case's traffic under whatever is attached.
    pub(super) fn start_flow(
        &self,
        tools: &mut Tools,
        case: usize,
        ports: PortChoice,
        schedule: &Schedule,
    ) -> Result<()> {
        self.queues.invalidate();
        let case = &self.work.cases[case];
        let mut spec = FlowSpec {
            case: case.clone(),
            addresses: self.addresses,
            keeps_its_ports: ports == PortChoice::Kept && self.has_one_flow_and_several_queues(),
            control_port: None,
            first_frame: fastrand::u64(..self.work.starts_before().max(1)),
            lifetime: schedule.lifetime(),
        };
        for host in tools.hosts.all() {
            spec = host.ask(RunRequest::StartReceiver(spec))?;
        }
        let mut filter = self.work.filter;
        if self.work.counts_only_its_flow() {
            filter.port = Some(spec.addresses.receiver.port);
        }
        tools.hosts.tell_all(RunRequest::StartSender(spec, filter))
    }

    /// Gets the traffic going again on a link that has just come back. If it stays away, the
    /// pass will find that.
    pub(super) fn recover(
        &self,
        tools: &mut Tools,
        trial: &Trial,
        schedule: &Schedule,
    ) -> Result<()> {
        // TCP would be backing off for as long again, and netperf's UDP_RR would never go on.
        if self.traffic().is_two_way() {
            self.start_flow(tools, trial.case, PortChoice::Kept, schedule)?;
        }
        let timer = tools.timer;
        timer.wait_until(RECOVERY, || {
            Ok(self.is_flowing(&take_window(tools, GLANCE)?))
        })?;
        timer.sleep(RAMP_UP)
    }

    /// Starts the flow again for as long as it isn't on the round's queues. Returns whether it had left them.
    pub(super) fn return_to_queues(
        &self,
        tools: &mut Tools,
        pass: Pass,
        schedule: &Schedule,
    ) -> Result<bool> {
        let in_force = self.in_force.borrow().clone();
        let Some((trial, kind)) = in_force.filter(|_| self.has_one_flow_and_several_queues())
        else {
            return Ok(false);
        };
        // The arm stays on, so that the link isn't reset again.
        self.queues.return_to(tools, pass, |tools, ports| {
            self.start_flow(tools, trial.case, ports, schedule)?;
            self.attach(tools, &trial, kind)?;
            self.await_traffic(tools, &self.work.cases[trial.case])?;
            tools.timer.sleep(RAMP_UP)
        })
    }

    fn has_one_flow_and_several_queues(&self) -> bool {
        self.work.is_one_flow() && self.parts.iter().any(|part| part.has_several_queues)
    }

    pub(super) fn await_traffic(&self, tools: &mut Tools, case: &RunCase) -> Result<()> {
        let not_yet_traffic = if case.uses_netperf() {
            NETPERF_CONTROL_PACKETS
        } else {
            0
        };
        let mut arrived = 0;
        let timer = tools.timer;
        let has_started = timer.wait_until(QUIET, || {
            arrived += take_window(tools, GLANCE)?.round.packets();
            Ok(arrived > not_yet_traffic)
        })?;
        let traffic = &case.traffic;
        let from = if case.uses_netperf() {
            " from netperf"
        } else {
            ""
        };
        let doubt = if self.has_cable() {
            ". Does a cable join the two ports?"
        } else {
            ""
        };
        ensure!(
            has_started,
            "no {traffic} traffic{from} arrived within {QUIET:?}: zero samples{}{doubt}",
            stall::suspects(&self.parts)
        );
        Ok(())
    }
}
