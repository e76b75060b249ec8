//! Turns SIGINT, SIGTERM and SIGHUP into an error, so that destructors run and rounds are saved.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

use crate::error::Interrupted;

/// Every wait checks for a signal at least this often.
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
    ensure!(!RECEIVED.load(Ordering::Relaxed), Interrupted);
    Ok(())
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

/// Polls `ready` until it returns a value. Returns `None` on timeout.
pub fn wait_for<T>(
    timeout: Duration,
    mut ready: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let start = Instant::now();
    loop {
        let answer = ready()?;
        if answer.is_some() || start.elapsed() > timeout {
            return Ok(answer);
        }
        sleep(poll_interval(start.elapsed()))?;
    }
}

/// The polling interval. It backs off, so that a wait overshoots by at most an eighth.
pub fn poll_interval(waited: Duration) -> Duration {
    (waited / 8).clamp(Duration::from_millis(1), Duration::from_millis(50))
}
