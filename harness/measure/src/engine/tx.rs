//! The engine's driver for `tx`: each arm is a sender, and the far end counts what arrives.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use super::driver::{ArmConfig, Driver, JobEnv, OnStall, TriedArm, Turn};
use super::retry::RECOVERY_TIMEOUT;
use super::windows::in_windows;
use crate::host::{CapturedFrame, Sending, SetUpInfo, TxFeatures, TxRequest};
use crate::plan::{Schedule, TxWork, time_to_send};
use hookbench_net::traffic::Totals;
use hookbench_record::model::{
    Arm, ArmName, ChecksumSeen, LayoutSeen, Mode, Observed, PassKind, PayloadSeen, Transport,
};
use hookbench_record::packets::{self, Addresses, PAYLOAD_AT, UDP_CHECKSUM_AT, UDP_HEADER_AT};
use hookbench_record::{Counts, Round};

/// How long the receiving application lives while the arms are being tried.
const TRYOUT_LIFETIME: Duration = Duration::from_secs(60);
const COMMAND_START_TIMEOUT: Duration = Duration::from_secs(10);
/// Once this long passes with no new frame, the missing ones are taken to be lost.
const STRAGGLER_WAIT: Duration = Duration::from_millis(5);

pub struct TxDriver<'a> {
    work: &'a TxWork,
    addresses: Addresses,
    /// Only across veth does the receiver's skb show how the sender's was laid out.
    shows_layout: bool,
    /// How many frames a sender last submitted, for the error if none of them arrived.
    last_submitted: u64,
}

impl<'a> TxDriver<'a> {
    pub fn new(
        work: &'a TxWork,
        parts: &[SetUpInfo],
        addresses: Addresses,
        env: &mut JobEnv,
    ) -> Result<Self> {
        let mut driver = Self {
            work,
            addresses,
            shows_layout: parts[0].is_veth,
            last_submitted: 0,
        };
        driver.listen(env, TRYOUT_LIFETIME)?;
        if parts.iter().any(|part| part.has_several_queues) {
            driver.addresses = env.ask(TxRequest::ChooseQueues(driver.addresses))?;
            await_arrivals(env, u64::MAX, &mut Round::default())?;
        }
        Ok(driver)
    }

    fn send_one(&self, env: &mut JobEnv, mode: Mode) -> Result<TxFeatures> {
        let addresses = self.addresses;
        env.ask(TxRequest::SendOne { mode, addresses })
    }

    /// Paced frames go on to an application that times them, for `lifetime` at most.
    fn listen(&mut self, env: &mut JobEnv, lifetime: Duration) -> Result<()> {
        let application = self.work.case.rate.is_some().then_some(lifetime);
        let request = TxRequest::Listen {
            addresses: self.addresses,
            application,
        };
        self.addresses = env.hosts.far_end().ask(request)?;
        Ok(())
    }

    /// Returns once frames cross the link, and says whether it had been reset.
    fn prepare(&self, env: &mut JobEnv, arm: &Arm) -> Result<bool> {
        if !env.ask::<bool>(TxRequest::Prepare(arm.clone()))? {
            return Ok(false);
        }
        env.await_carrier()?;
        let timer = env.timer;
        let has_crossed = timer.wait_until(RECOVERY_TIMEOUT, || {
            self.send_one(env, Mode::Packet)?;
            timer.sleep(STRAGGLER_WAIT)?;
            Ok(take_arrivals(env)?.packets() > 0)
        })?;
        ensure!(
            has_crossed,
            "no frame crossed the link within {RECOVERY_TIMEOUT:?} of its reset"
        );
        Ok(true)
    }

    /// Sends one frame, and says what the receiver got.
    fn check_one_frame(&self, env: &mut JobEnv, mode: Mode) -> Result<Observed> {
        env.hosts.far_end().tell(TxRequest::StartCapture)?;
        let features = self.send_one(env, mode)?;
        let captured: Option<CapturedFrame> = env.hosts.far_end().ask(TxRequest::EndCapture)?;
        let size = self.work.case.size;
        let captured =
            captured.with_context(|| format!("its frames of {size} bytes don't arrive"))?;

        // A UDP socket chooses its own port.
        let mut addresses = self.addresses;
        addresses.sender.port = packets::be16(&captured.bytes, UDP_HEADER_AT);
        let meant = addresses.frame(Transport::Udp, size);
        let arrivals = take_arrivals(env)?;
        Ok(Observed {
            payload: Some(judge_payload(&captured, &meant)),
            checksum: Some(judge_checksum(&captured, &meant, features)),
            layout: self.shows_layout.then(|| judge_layout(&arrivals, features)),
            ..Observed::default()
        })
    }

    fn start_sending(
        &self,
        env: &mut JobEnv,
        arm: &Arm,
        frames: Option<u64>,
        lifetime: Duration,
    ) -> Result<()> {
        take_arrivals(env)?;
        let sending = Sending {
            arm: arm.clone(),
            addresses: self.addresses,
            frames,
            lifetime,
        };
        env.tell(TxRequest::StartSending(sending))
    }

    /// Measures from an idle link to an idle link, so that the counts of submitted, completed and
    /// received frames cover the same ones. The binned windows lie inside that time.
    fn turn_of_mode(&mut self, env: &mut JobEnv, turn: Turn, length: Duration) -> Result<Round> {
        let (arm, schedule) = (&turn.config.arm, turn.schedule);
        let counts = self.work.frames_by_round.as_ref().zip(turn.round);
        let frames = counts.map(|(frames, round)| frames[round]);
        let lifetime = 2 * length + time_to_send(frames.unwrap_or(0), &self.work.case);
        self.start_sending(env, arm, frames, lifetime)?;
        let timer = env.timer;
        let mut round = Round::default();
        if frames.is_some() {
            let start = timer.now();
            timer.wait_until(lifetime, || Ok(!is_sending(env)?))?;
            env.in_windows += timer.since(start);
        } else if schedule.layout(turn.kind).is_some() {
            timer.sleep(schedule.settle)?;
            let mut between_windows = Round::default();
            round = in_windows(env, turn, length, |env, length| {
                between_windows.add(&take_arrivals(env)?);
                arrivals_within(env, length)
            })?;
            round.add(&between_windows);
        } else {
            env.keep_window_open(length)?;
        }
        let totals: Totals = env.ask(TxRequest::StopSending)?;
        let submitted = totals.submitted;
        self.last_submitted = submitted;
        await_arrivals(env, submitted, &mut round)?;
        ensure!(
            frames.is_none_or(|frames| frames == submitted),
            "{arm} stalled after {submitted} frames"
        );
        let delivery = round.delivery.get_or_insert_default();
        delivery.elapsed = totals.elapsed_ns();
        delivery.submitted = Some(submitted);
        delivery.completed = totals.completed;
        delivery.busy = totals.busy;
        Ok(round)
    }
}

/// The command runs for the whole turn, so that its start-up and its end are left out.
fn window_of_command(env: &mut JobEnv, length: Duration) -> Result<Round> {
    take_arrivals(env)?;
    let mut delivery = arrivals_within(env, length)?.delivery.unwrap_or_default();
    delivery.nonlinear = None;
    is_sending(env)?;
    Ok(Round {
        delivery: Some(delivery),
        ..Round::default()
    })
}

/// What arrives during `length`. The caller must have just taken the earlier arrivals.
fn arrivals_within(env: &mut JobEnv, length: Duration) -> Result<Round> {
    let start = env.timer.now();
    env.keep_window_open(length)?;
    let mut round = take_arrivals(env)?;
    round.delivery.get_or_insert_default().elapsed = env.timer.since(start).as_nanos() as u64;
    Ok(round)
}

fn sampled_window(env: &mut JobEnv, length: Duration) -> Result<Round> {
    take_arrivals(env)?;
    let sampled = Some(env.sample(length)?);
    is_sending(env)?;
    Ok(Round {
        sampled,
        ..take_arrivals(env)?
    })
}

/// Our own senders start and stop with each measurement. The user's command runs for the whole turn,
/// and so does any sender while it is being profiled.
fn sends_for_whole_turn(turn: Turn) -> bool {
    turn.config.arm == Arm::Command || turn.kind == PassKind::Profiled
}

impl Driver for TxDriver<'_> {
    fn try_arm(&mut self, env: &mut JobEnv, label: &ArmName) -> Result<TriedArm> {
        let mut config = ArmConfig::new(&label.arm, vec![PassKind::Unmarked]);
        // Undo the last arm's changes first, so that its reset isn't taken for this one's.
        self.prepare(env, &Arm::Command)?;
        config.resets_link = self.prepare(env, &label.arm)?;
        let observed = match label.arm {
            Arm::Mode(mode) => self.check_one_frame(env, mode)?,
            _ => Observed::default(),
        };
        Ok((config, observed, Vec::new()))
    }

    /// Each turn starts its own sender, so only the receiving end starts here.
    fn start_traffic(&mut self, env: &mut JobEnv, _: usize, schedule: &Schedule) -> Result<()> {
        self.listen(env, schedule.lifetime())
    }

    fn times_latency_when_unmarked(&self) -> bool {
        self.work.case.rate.is_some()
    }

    fn begin_turn(&mut self, env: &mut JobEnv, turn: Turn) -> Result<()> {
        let (arm, schedule) = (&turn.config.arm, turn.schedule);
        self.prepare(env, arm)?;
        if !sends_for_whole_turn(turn) {
            return Ok(());
        }
        self.start_sending(env, arm, None, schedule.lifetime())?;
        let timer = env.timer;
        let has_started = timer.wait_until(COMMAND_START_TIMEOUT, || {
            is_sending(env)?;
            Ok(take_arrivals(env)?.packets() > 0)
        })?;
        let sender = match arm {
            Arm::Command => "the traffic command".to_string(),
            mode => mode.to_string(),
        };
        ensure!(has_started, "zero samples: no frame of {sender} arrived");
        timer.sleep(schedule.settle)
    }

    fn measure(&mut self, env: &mut JobEnv, turn: Turn, length: Duration) -> Result<(Round, bool)> {
        let round = match (turn.kind, &turn.config.arm) {
            (PassKind::Profiled, _) => in_windows(env, turn, length, sampled_window)?,
            (_, Arm::Command) => in_windows(env, turn, length, window_of_command)?,
            _ => self.turn_of_mode(env, turn, length)?,
        };
        let is_flowing = round.packets() > 0;
        Ok((round, is_flowing))
    }

    fn end_turn(&mut self, env: &mut JobEnv, turn: Turn) -> Result<()> {
        if sends_for_whole_turn(turn) {
            env.ask::<Totals>(TxRequest::StopSending)?;
        }
        Ok(())
    }

    fn on_stall(&self, arm: &Arm) -> OnStall {
        match arm {
            Arm::Command => OnStall::Lengthen,
            _ if self.work.frames_by_round.is_some() => OnStall::Fail,
            _ => OnStall::Restart,
        }
    }

    fn stall_error(&mut self, config: &ArmConfig, _: &Counts) -> anyhow::Error {
        let frames = self.last_submitted;
        match &config.arm {
            Arm::Command => anyhow!("zero samples: the traffic command stopped sending"),
            mode => anyhow!("zero samples: none of {mode}'s {frames} frames arrived"),
        }
    }
}

fn is_sending(env: &mut JobEnv) -> Result<bool> {
    env.ask(TxRequest::IsSending)
}

fn take_arrivals(env: &mut JobEnv) -> Result<Round> {
    env.hosts.far_end().ask(TxRequest::TakeArrivals)
}

/// Frames may still be on a real wire, or in the receiver's backlog.
fn await_arrivals(env: &mut JobEnv, submitted: u64, round: &mut Round) -> Result<()> {
    round.add(&take_arrivals(env)?);
    while round.packets() < submitted {
        env.timer.sleep(STRAGGLER_WAIT)?;
        let late = take_arrivals(env)?;
        if late.packets() == 0 {
            break;
        }
        round.add(&late);
    }
    Ok(())
}

fn judge_payload(captured: &CapturedFrame, meant: &[u8]) -> PayloadSeen {
    // A NIC pads a short frame, so whatever follows doesn't count.
    if captured.bytes.get(PAYLOAD_AT..meant.len()) == Some(&meant[PAYLOAD_AT..]) {
        PayloadSeen::Intact
    } else {
        PayloadSeen::Damaged
    }
}

fn judge_checksum(captured: &CapturedFrame, meant: &[u8], features: TxFeatures) -> ChecksumSeen {
    let checksum = |frame| packets::be16(frame, UDP_CHECKSUM_AT);
    if checksum(&captured.bytes) != checksum(meant) {
        ChecksumSeen::Wrong
    } else if !captured.had_partial_checksum {
        ChecksumSeen::Right
    } else if features.checksums {
        ChecksumSeen::Offloaded
    } else {
        ChecksumSeen::NeverComputed
    }
}

fn judge_layout(arrivals: &Round, features: TxFeatures) -> LayoutSeen {
    let delivery = arrivals.delivery.as_ref();
    if delivery.and_then(|of| of.nonlinear).unwrap_or(0) == 0 {
        LayoutSeen::Linear
    } else if features.scatter_gather {
        LayoutSeen::Fragments
    } else {
        LayoutSeen::FragmentsWithoutSupport
    }
}
