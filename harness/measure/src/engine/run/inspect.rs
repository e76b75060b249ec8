//! The passes of `run` that time nothing, and show what the program and the kernel do with the packets.

use std::time::Duration;

use anyhow::Result;

use super::RunDriver;
use crate::engine::Artifact;
use crate::engine::driver::{ArmConfig, JobEnv};
use crate::host::{Audited, Request, RunRequest};
use crate::plan::{Schedule, Version};
use hookbench_net::machine;
use hookbench_net::program::export;
use hookbench_record::model::{Link, PassKind, TapPath, TapPathSeen};
use hookbench_record::{ArmResult, Calls, Case, Coverage};

/// With fewer frames than this, an audit is repeated for twice as long.
const ENOUGH_FRAMES: u64 = 100;
/// Longer than TCP's first retransmission timeout, which the previous arm may have caused.
const MAX_AUDIT: Duration = Duration::from_millis(300);

impl RunDriver<'_> {
    /// Adds the program's coverage and calls to `case`, unless no traffic reaches the program.
    pub(super) fn inspect_program(
        &mut self,
        env: &mut JobEnv,
        configs: &[ArmConfig],
        case: &mut Case,
        schedule: &Schedule,
    ) -> Result<()> {
        let is_baseline = |config: &&ArmConfig| config.version == Version::Baseline;
        let (older, newer): (Vec<_>, Vec<_>) = configs.iter().partition(is_baseline);
        // A program with no room for the counters is still timed, and has no coverage.
        if let Ok(true) = self.attach_copy(env, &newer, PassKind::Coverage)? {
            env.timer.sleep(schedule.pass.min(schedule.audit))?;
            let coverage: Coverage = env.ask(RunRequest::ReadCoverage)?;
            case.coverage = (coverage.reached > 0).then_some(coverage);
        }
        let mut failure = None;
        for (configs, calls) in [(newer, &mut case.calls), (older, &mut case.baseline_calls)] {
            let mut programs = configs.iter().map(|of| self.work.selection(of.version));
            let mut exports = programs.clone().filter_map(export::by_default);
            let can_bounce = exports.any(|export| export.survey.is_written_to_bounce());
            let has_calls = programs.any(|program| program.object.has_calls_to_count());
            if has_calls {
                match self.attach_copy(env, &configs, PassKind::Calls)? {
                    Ok(true) => *calls = count_calls(env, schedule, self.work.distinct_packets())?,
                    Ok(false) => {}
                    Err(error) => failure = Some(format!("counting its calls: {error:#}")),
                }
            }
            if can_bounce {
                calls.get_or_insert_default().can_bounce = true;
            }
        }
        // Without those counts, nothing shows that the traffic reached the program's work.
        for (_, arm) in configs
            .iter()
            .zip(&mut case.arms)
            .filter(|(of, _)| of.has_program())
        {
            arm.observed.not_audited = failure.clone().or(arm.observed.not_audited.take());
        }
        Ok(())
    }

    /// Attaches an instrumented copy of the program, at the hook that it was written for if an arm has
    /// that. The inner result says whether any arm has a program, or why the copy can't be attached.
    fn attach_copy(
        &mut self,
        env: &mut JobEnv,
        configs: &[&ArmConfig],
        pass: PassKind,
    ) -> Result<Result<bool>> {
        let family = Some(self.work.program.written_for);
        let original = configs.iter().find(|config| config.arm.family() == family);
        let is_attached = match original.or(configs.iter().find(|config| config.has_program())) {
            Some(config) => self.attach(env, config.attachment(pass)?).map(|_| true),
            None => Ok(false),
        };
        env.timer.check_for_signal()?;
        Ok(is_attached)
    }

    /// Adds the tap's path and the audit to `arm`. Returns the frames that left its program.
    pub(super) fn inspect_arm(
        &mut self,
        env: &mut JobEnv,
        config: &ArmConfig,
        arm: &mut ArmResult,
        schedule: &Schedule,
    ) -> Result<Option<Artifact>> {
        if self.work.common.link == Link::Tap {
            self.attach(env, config.attachment(PassKind::Unmarked)?)?;
            arm.observed.tap_path = Some(observe_tap_path(env)?);
        }
        // An existing device's counters include other people's traffic, so it has no audit.
        if !self.work.common.link.is_private() {
            return Ok(None);
        }
        let attachment = config.attachment(PassKind::Audit)?;
        let attached = self.attach(env, attachment);
        match attached.and_then(|_| audit(env, schedule)) {
            Ok(Audited { outcome, frames }) if outcome.offered > 0 => {
                let is_rejected = config.has_program() && outcome.rejected() >= outcome.offered;
                if is_rejected && self.work.common.traffic.is_two_way() {
                    self.rejected_audits.push(attachment);
                }
                arm.outcomes = vec![outcome];
                return Ok(config.has_program().then_some(Artifact::Frames(frames)));
            }
            Ok(_) => {}
            // The times are worth having without an audit, and the report says that it is missing.
            Err(error) => {
                env.timer.check_for_signal()?;
                let error = machine::with_likely_cause(error);
                arm.observed.not_audited = Some(format!("{error:#}"));
            }
        }
        Ok(None)
    }
}

fn audit(env: &mut JobEnv, schedule: &Schedule) -> Result<Audited> {
    env.timer.sleep(schedule.settle)?;
    let mut length = schedule.audit;
    loop {
        env.tell(RunRequest::OpenAudit)?;
        env.timer.sleep(length)?;
        let audited: Audited = env.ask(RunRequest::CloseAudit)?;
        if audited.outcome.offered >= ENOUGH_FRAMES || length >= MAX_AUDIT {
            return Ok(audited);
        }
        length *= 2;
    }
}

/// While its lookups find nothing, the program gets all of the traffic's `distinct` packets, up to a timeout.
fn count_calls(env: &mut JobEnv, schedule: &Schedule, distinct: u64) -> Result<Option<Calls>> {
    const TIMEOUT: Duration = Duration::from_secs(3);
    env.tell(RunRequest::ClearCalls)?;
    let start = env.timer.now();
    loop {
        env.timer.sleep(schedule.pass)?;
        let calls: Calls = env.ask(RunRequest::ReadCalls)?;
        let spent = env.timer.since(start);
        let lacks_work = calls.found_nothing() || calls.found_no_route();
        let is_enough = if lacks_work && calls.runs < distinct {
            spent >= TIMEOUT
        } else {
            calls.runs >= ENOUGH_FRAMES || spent >= MAX_AUDIT
        };
        if is_enough {
            env.overhead += spent;
            return Ok((calls.runs > 0).then_some(calls));
        }
    }
}

/// `tun_build_skb` and `tun_alloc_skb` each call an allocator that the other doesn't, and that can't be
/// inlined. So sampled stacks show which path the frames take.
fn observe_tap_path(env: &mut JobEnv) -> Result<TapPathSeen> {
    // The fast path's allocator takes a few ns of each frame, so few samples fall in it.
    const TRIES: usize = 100;
    let request = Request::FindFunctions(Duration::from_millis(30));
    let mut reason = "no sample fell in either allocator".to_string();
    for _ in 0..TRIES {
        let seen: Vec<String> = match env.ask(request.clone()) {
            Ok(functions) => functions,
            Err(error) => {
                env.timer.check_for_signal()?;
                reason = format!("{error:#}");
                break;
            }
        };
        let took_fast = seen.iter().any(|name| name == "skb_page_frag_refill");
        let took_slow = seen.iter().any(|name| name == "sock_alloc_send_pskb");
        match (took_fast, took_slow) {
            (true, false) => return Ok(TapPathSeen::One(TapPath::Fast)),
            (false, true) => return Ok(TapPathSeen::One(TapPath::Slow)),
            (true, true) => return Ok(TapPathSeen::Both),
            (false, false) => {}
        }
    }
    Ok(TapPathSeen::NotObserved { reason })
}
