//! The engine's only source of time, so that tests can make their own.

use std::time::{Duration, Instant};

use anyhow::Result;

use hookbench_base::signals;

pub trait Timer {
    fn now(&self) -> Instant;

    /// Fails once a signal has asked us to stop, even for a duration of zero.
    fn sleep(&self, duration: Duration) -> Result<()>;
}

impl dyn Timer + '_ {
    pub fn since(&self, start: Instant) -> Duration {
        self.now() - start
    }

    pub fn check_for_signal(&self) -> Result<()> {
        self.sleep(Duration::ZERO)
    }

    /// Polls `is_ready` until it returns true. Returns false on timeout.
    pub fn wait_until(
        &self,
        timeout: Duration,
        mut is_ready: impl FnMut() -> Result<bool>,
    ) -> Result<bool> {
        let start = self.now();
        while !is_ready()? {
            let waited = self.since(start);
            if waited > timeout {
                return Ok(false);
            }
            self.sleep(signals::poll_interval(waited))?;
        }
        Ok(true)
    }
}

pub struct SystemTimer;

impl Timer for SystemTimer {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn sleep(&self, duration: Duration) -> Result<()> {
        signals::sleep(duration)
    }
}
