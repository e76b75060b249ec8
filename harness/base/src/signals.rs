//! Turns SIGINT, SIGTERM and SIGHUP into an error, so that owners clean up and rounds are saved.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

use crate::error::Interrupted;

/// No wait goes longer than this without looking for a signal.
pub const CHECK_INTERVAL: Duration = Duration::from_millis(100);

static RECEIVED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub fn catch() -> Result<()> {
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, RECEIVED.clone())?;
    }
    // A file size limit should fail the write, not end the process.
    signal_hook::flag::register(SIGXFSZ, Arc::default())?;
    Ok(())
}

pub fn check() -> Result<()> {
    if RECEIVED.load(Ordering::Relaxed) {
        Err(Interrupted.into())
    } else {
        Ok(())
    }
}

pub fn sleep(duration: Duration) -> Result<()> {
    let end = Instant::now() + duration;
    loop {
        check()?;
        match end.checked_duration_since(Instant::now()) {
            Some(left) => std::thread::sleep(left.min(CHECK_INTERVAL)),
            None => return Ok(()),
        }
    }
}

/// Asks `ready` until it has an answer. `None` means that the time ran out.
pub fn wait_for<T>(
    limit: Duration,
    mut ready: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let start = Instant::now();
    loop {
        let answer = ready()?;
        if answer.is_some() || start.elapsed() > limit {
            return Ok(answer);
        }
        sleep(pause_after(start.elapsed()))?;
    }
}

/// How long to pause before looking again, so that a wait overshoots by an eighth at most.
pub fn pause_after(waited: Duration) -> Duration {
    const SHORTEST: Duration = Duration::from_millis(1);
    const LONGEST: Duration = Duration::from_millis(50);
    (waited / 8).clamp(SHORTEST, LONGEST)
}
