//! Gets one good turn out of a pass, through stalls and through sparse traffic.

use std::time::Duration;

use anyhow::Result;

use super::driver::{Driver, Measured, Pass, Remedy, Tools};
use crate::host::Request;
use crate::plan::Schedule;
use hookbench_record::model::PassKind;
use hookbench_record::{Counts, Retries, Round};

/// Past TCP's first two retransmissions, which an attachment can cause.
pub const STALL: Duration = Duration::from_millis(800);
const LONGEST_RETRY_WINDOW: Duration = Duration::from_millis(200);
/// Traffic that isn't ours may be sparse, or slow to start.
pub const QUIET: Duration = Duration::from_secs(5);
/// A switch may keep a port from forwarding for some seconds after its carrier is back.
pub const RECOVERY: Duration = Duration::from_secs(10);
/// A window of such traffic should hold this many packets.
const ENOUGH_PACKETS: u64 = 8;
const LONGEST_STRETCH: Duration = Duration::from_secs(1);

/// One pass being measured.
pub struct PassRun<'a, 't> {
    pub driver: &'a mut dyn Driver,
    pub tools: &'a mut Tools<'t>,
    pub schedule: &'a Schedule,
    pub pass: Pass<'a>,
    /// How long the turn measures, if nothing goes wrong.
    pub length: Duration,
    /// What the program saw in the windows that were thrown away.
    pub seen: Counts,
    pub retries: &'a mut Retries,
}

impl PassRun<'_, '_> {
    /// `sparse_window` is the length that someone else's traffic has needed so far.
    pub fn measure(mut self, sparse_window: &mut Duration) -> Result<Round> {
        self.begin()?;
        let round = match self.driver.remedy(self.pass.trial) {
            Remedy::Restart => self.with_one_restart()?,
            Remedy::Stretch => self.stretch_until_enough(sparse_window)?,
            Remedy::None => self.flowing_window(self.length)?,
        };
        let Some(round) = round else {
            return Err(self.driver.stalled(self.pass.trial, &self.seen));
        };
        self.driver.end_pass(self.tools, self.pass)?;
        Ok(round)
    }

    fn begin(&mut self) -> Result<()> {
        self.driver
            .begin_pass(self.tools, self.pass, self.schedule)?;
        if self.pass.kind == PassKind::Profiled {
            self.tools.hosts.local().tell(Request::PrepareProfiler)?;
        }
        Ok(())
    }

    /// netperf's UDP_RR never gets over one lost packet, so a stalled flow has a second chance.
    fn with_one_restart(&mut self) -> Result<Option<Round>> {
        if let Some(round) = self.wait_out_stall()? {
            return Ok(Some(round));
        }
        self.retries.restarts += 1;
        self.driver
            .start_traffic(self.tools, self.pass.trial.case, self.schedule)?;
        self.begin()?;
        self.wait_out_stall()
    }

    fn wait_out_stall(&mut self) -> Result<Option<Round>> {
        let start = self.tools.timer.now();
        let longest = self.length.max(LONGEST_RETRY_WINDOW);
        let mut length = self.length;
        while self.tools.timer.since(start) < STALL {
            if let Some(round) = self.flowing_window(length)? {
                // The turn that saw the stall end may hold windows from before that. They would be
                // quiet and empty, so a fresh turn takes its place.
                if length > self.length
                    && !round.by_ipc.is_empty()
                    && let Some(fresh) = self.flowing_window(self.length)?
                {
                    self.retries.discarded_windows += 1;
                    return Ok(Some(fresh));
                }
                return Ok(Some(round));
            }
            length = longest.min(length * 2);
        }
        Ok(None)
    }

    /// The window grows for good. Were thin ones merely thrown away, the rest would overstate
    /// the rate.
    fn stretch_until_enough(&mut self, length: &mut Duration) -> Result<Option<Round>> {
        let start = self.tools.timer.now();
        let longest = LONGEST_STRETCH.max(*length);
        while self.tools.timer.since(start) < QUIET {
            if let Some(round) = self.flowing_window(*length)? {
                if round.packets() >= ENOUGH_PACKETS || *length == longest {
                    return Ok(Some(round));
                }
                self.retries.discarded_windows += 1;
            }
            *length = longest.min(*length * 2);
        }
        Ok(None)
    }

    /// `None` if the traffic didn't get through.
    fn flowing_window(&mut self, length: Duration) -> Result<Option<Round>> {
        let Measured { round, is_flowing } =
            self.driver
                .measure(self.tools, self.pass, length, self.schedule)?;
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
