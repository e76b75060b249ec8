//! Starts the traffic of `run`, takes windows of it, and restarts it after the link was down.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::RunDriver;
use crate::engine::driver::{JobEnv, Turn};
use crate::engine::retry::{RECOVERY_TIMEOUT, SILENCE_TIMEOUT, STALL_TIMEOUT};
use crate::host::{RunRequest, Window};
use crate::plan::Schedule;
use hookbench_net::traffic::FlowSpec;
use hookbench_record::model::Side;

/// More than netperf's control connection sends.
const NETPERF_CONTROL_PACKETS: u64 = 30;
/// For TCP to open its window, and for the kernel to finish taking the last set-up apart.
const RAMP_UP: Duration = Duration::from_millis(10);
/// Enough for both where turns are short: a private link's round trip takes microseconds.
const QUICK_START: Duration = Duration::from_millis(1);
/// The length of a window that only checks whether traffic arrives.
pub const POLL_WINDOW: Duration = Duration::from_millis(5);

impl RunDriver<'_> {
    /// Starts a case's traffic under whatever is attached. Where ports decide the queue, it reuses those
    /// of the set-up's first flow, unless `new_ports`.
    pub(super) fn start_flow(
        &mut self,
        env: &mut JobEnv,
        case: usize,
        schedule: &Schedule,
        new_ports: bool,
    ) -> Result<()> {
        self.queues.may_have_moved = true;
        let spec = FlowSpec {
            case: self.work.cases[case].clone(),
            addresses: self.addresses,
            keeps_its_ports: !new_ports && self.has_one_flow_and_several_queues(),
            control_port: None,
            first_frame: fastrand::u64(..self.work.starts_before().max(1)),
            lifetime: schedule.lifetime(),
        };
        let mut spec: FlowSpec = env.ask(RunRequest::StartReceiver(spec))?;
        if self.parts.len() > 1 {
            spec = env.hosts.far_end().ask(RunRequest::StartReceiver(spec))?;
        }
        let mut filter = self.work.filter;
        if self.work.counts_only_its_flow() {
            filter.port = Some(spec.addresses.receiver.port);
        }
        env.hosts.tell_all(RunRequest::StartSender(spec, filter))
    }

    /// Returns once a flow that was just started is up to speed.
    pub(super) fn await_traffic(&self, env: &mut JobEnv, case: usize) -> Result<()> {
        let case = &self.work.cases[case];
        let (control_packets, from) = match case.uses_netperf() {
            true => (NETPERF_CONTROL_PACKETS, " from netperf"),
            false => (0, ""),
        };
        let (poll_window, ramp_up) = match self.has_short_turns {
            true => (QUICK_START, QUICK_START),
            false => (POLL_WINDOW, RAMP_UP),
        };
        let mut arrived = 0;
        let timer = env.timer;
        let has_started = timer.wait_until(SILENCE_TIMEOUT, || {
            arrived += Self::take_window(env, poll_window, false)?.round.packets();
            Ok(arrived > control_packets)
        })?;
        let hint = match self.parts[0].addresses {
            Some(_) => ". Does a cable join the two ports?",
            None => "",
        };
        ensure!(
            has_started,
            "no {} traffic{from} arrived within {SILENCE_TIMEOUT:?}: zero samples{}{hint}",
            case.traffic,
            self.suspects()
        );
        timer.sleep(ramp_up)
    }

    /// Gets the traffic going again on a link that has just come back. If that fails, the turn will stall.
    pub(super) fn recover(&mut self, env: &mut JobEnv, turn: Turn) -> Result<()> {
        // TCP would back off for as long again as the link was down, and netperf's UDP_RR would hang.
        if self.work.common.traffic.is_two_way() {
            self.start_flow(env, turn.case, turn.schedule, false)?;
        }
        let timer = env.timer;
        timer.wait_until(RECOVERY_TIMEOUT, || Ok(self.is_flowing(&Self::poll(env)?)))?;
        timer.sleep(RAMP_UP)
    }

    /// Lets the attached program see every flow, so that its maps hold what they would in service.
    /// It gives up on a stall, which the turn will then find too.
    pub(super) fn fill_maps(&self, env: &mut JobEnv) -> Result<()> {
        let mut arrived = 0;
        let mut last_arrival = env.timer.now();
        while arrived < self.work.cycle() && env.timer.since(last_arrival) < STALL_TIMEOUT {
            let more = Self::poll(env)?.round.packets();
            if more > 0 {
                arrived += more;
                last_arrival = env.timer.now();
            }
        }
        Ok(())
    }

    /// What all the hosts saw during `length`.
    pub(super) fn take_window(
        env: &mut JobEnv,
        length: Duration,
        is_profiled: bool,
    ) -> Result<Window> {
        let (mut all, in_earlier_windows) = (Window::default(), env.in_windows);
        env.hosts.tell_all(RunRequest::OpenWindow)?;
        let sampled = is_profiled.then(|| env.sample(length)).transpose()?;
        if !is_profiled {
            env.keep_window_open(length)?;
        }
        for own in env.hosts.ask_all::<Window>(RunRequest::CloseWindow)? {
            all.round.fill_from(own.round);
            all.has_lost_carrier |= own.has_lost_carrier;
            all.replies_arrived = all.replies_arrived.or(own.replies_arrived);
        }
        // The host's clock also has the time between its readings of the counters and our wait.
        if let Some(delivery) = &all.round.delivery {
            env.in_windows = in_earlier_windows + Duration::from_nanos(delivery.elapsed);
        }
        all.round.sampled = sampled;
        Ok(all)
    }

    fn poll(env: &mut JobEnv) -> Result<Window> {
        Self::take_window(env, POLL_WINDOW, false)
    }

    pub(super) fn is_flowing(&self, window: &Window) -> bool {
        let (round, common) = (&window.round, &self.work.common);
        if round.packets() == 0 || window.has_lost_carrier {
            return false;
        }
        if !common.traffic.is_two_way() {
            return true;
        }
        let is_marked = round.delivery.is_none();
        let is_sender_timed = is_marked && common.runs_program_on(Side::Sender);
        let sender_passed = round.sender.iter().any(|sample| sample.counts.pass > 0);
        window.replies_arrived == Some(true) && (sender_passed || !is_sender_timed)
    }
}
