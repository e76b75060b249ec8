//! Measures one turn, and retries it if the traffic stalls or is sparse.

use std::time::Duration;

use anyhow::Result;

use super::driver::{Driver, JobEnv, OnStall, Turn};
use crate::host::Request;
use hookbench_record::model::PassKind;
use hookbench_record::{Counts, Retries, Round};

/// Longer than TCP's first two retransmission timeouts, which attaching a program can cause.
pub const STALL_TIMEOUT: Duration = Duration::from_millis(800);
const MAX_RETRY_WINDOW: Duration = Duration::from_millis(200);
/// Traffic that isn't ours may be sparse, or slow to start.
pub const SILENCE_TIMEOUT: Duration = Duration::from_secs(5);
/// A switch may keep a port from forwarding for some seconds after its carrier is back.
pub const RECOVERY_TIMEOUT: Duration = Duration::from_secs(10);
/// A window of sparse traffic should hold this many packets.
const ENOUGH_PACKETS: u64 = 8;
const MAX_SPARSE_WINDOW: Duration = Duration::from_secs(1);

/// `sparse_window` is the length of window that someone else's traffic has needed so far.
pub fn measure_turn(
    driver: &mut dyn Driver,
    env: &mut JobEnv,
    turn: Turn,
    length: Duration,
    sparse_window: &mut Duration,
) -> Result<(Round, Retries)> {
    let (seen, retries) = Default::default();
    let mut run = TurnRun {
        driver,
        env,
        turn,
        seen,
        retries,
    };
    run.begin()?;
    let round = match run.driver.on_stall(&turn.config.arm) {
        OnStall::Restart => run.with_one_restart(length)?,
        OnStall::Lengthen => run.lengthen_until_enough(sparse_window)?,
        OnStall::Fail => run.flowing_window(length)?,
    };
    let round = round.ok_or_else(|| run.driver.stall_error(turn.config, &run.seen))?;
    run.driver.end_turn(run.env, turn)?;
    Ok((round, run.retries))
}

struct TurnRun<'a, 't> {
    driver: &'a mut dyn Driver,
    env: &'a mut JobEnv<'t>,
    turn: Turn<'a>,
    /// What the program saw in the windows that were thrown away.
    seen: Counts,
    retries: Retries,
}

impl TurnRun<'_, '_> {
    fn begin(&mut self) -> Result<()> {
        self.driver.begin_turn(self.env, self.turn)?;
        if self.turn.kind == PassKind::Profiled {
            self.env.tell(Request::PrepareProfiler)?;
        }
        Ok(())
    }

    /// netperf's UDP_RR never recovers from one lost packet, so a stalled flow is restarted once.
    fn with_one_restart(&mut self, length: Duration) -> Result<Option<Round>> {
        if let Some(round) = self.wait_out_stall(length)? {
            return Ok(Some(round));
        }
        self.retries.restarts += 1;
        let Turn { case, schedule, .. } = self.turn;
        self.driver.start_traffic(self.env, case, schedule)?;
        self.begin()?;
        self.wait_out_stall(length)
    }

    fn wait_out_stall(&mut self, usual: Duration) -> Result<Option<Round>> {
        let start = self.env.timer.now();
        let max = usual.max(MAX_RETRY_WINDOW);
        let mut length = usual;
        while self.env.timer.since(start) < STALL_TIMEOUT {
            if let Some(round) = self.flowing_window(length)? {
                // The try in which the stall ended may hold empty windows from before that, which would
                // count as quiet ones. So it is measured again.
                if length > usual
                    && !round.by_ipc.is_empty()
                    && let Some(fresh) = self.flowing_window(usual)?
                {
                    self.retries.discarded_windows += 1;
                    return Ok(Some(fresh));
                }
                return Ok(Some(round));
            }
            length = max.min(length * 2);
        }
        Ok(None)
    }

    /// The window stays longer for the rest of the job. Throwing away only the windows with few packets
    /// would overstate the rate.
    fn lengthen_until_enough(&mut self, length: &mut Duration) -> Result<Option<Round>> {
        let start = self.env.timer.now();
        let max = MAX_SPARSE_WINDOW.max(*length);
        while self.env.timer.since(start) < SILENCE_TIMEOUT {
            if let Some(round) = self.flowing_window(*length)? {
                if round.packets() >= ENOUGH_PACKETS || *length == max {
                    return Ok(Some(round));
                }
                self.retries.discarded_windows += 1;
            }
            *length = max.min(*length * 2);
        }
        Ok(None)
    }

    /// `None` if the traffic didn't get through.
    fn flowing_window(&mut self, length: Duration) -> Result<Option<Round>> {
        self.env.in_windows = Duration::ZERO;
        let (round, is_flowing) = self.driver.measure(self.env, self.turn, length)?;
        if is_flowing {
            return Ok(Some(round));
        }
        self.retries.discarded_windows += 1;
        if let Some(sample) = &round.receiver {
            self.seen.add(&sample.counts);
        }
        Ok(None)
    }
}
