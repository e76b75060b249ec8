//! Lets a sender run freely, or limits it to an exact range of its frames, so that two arms can be
//! given the same ones.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Context, Result};

use hookbench_base::signals;

const UNLIMITED: u64 = u64::MAX;
const NO_SEEK: u64 = u64::MAX;
const PAUSE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Quota {
    /// How many more frames may go.
    left: AtomicU64,
    /// The index of the frame that the sender is to continue from.
    seek_to: AtomicU64,
    is_paused: AtomicBool,
}

impl Default for Quota {
    fn default() -> Self {
        Self {
            left: UNLIMITED.into(),
            seek_to: NO_SEEK.into(),
            is_paused: false.into(),
        }
    }
}

impl Quota {
    /// Returns once the last frame has gone.
    pub fn stop(&self) -> Result<()> {
        self.left.store(0, SeqCst);
        self.await_pause()
    }

    pub fn run_freely(&self) {
        self.left.store(UNLIMITED, SeqCst);
    }

    /// The sender must be paused.
    pub fn allow(&self, first: u64, frames: u64) {
        self.seek_to.store(first, SeqCst);
        self.left.store(frames, SeqCst);
    }

    pub fn await_pause(&self) -> Result<()> {
        let is_done =
            || Ok((self.left.load(SeqCst) == 0 && self.is_paused.load(SeqCst)).then_some(()));
        signals::wait_for(PAUSE_TIMEOUT, is_done)?.context("the sender never paused")
    }

    /// How many frames the sender may send now, and whether it must seek first.
    pub(super) fn ask(&self) -> (u64, Option<u64>) {
        self.is_paused.store(false, SeqCst);
        let left = self.left.load(SeqCst);
        if left == 0 {
            self.is_paused.store(true, SeqCst);
            return (0, None);
        }
        let seek_to = self.seek_to.swap(NO_SEEK, SeqCst);
        (left, (seek_to != NO_SEEK).then_some(seek_to))
    }

    pub(super) fn spend(&self, frames: u64) {
        let less = |left: u64| (left != UNLIMITED).then(|| left.saturating_sub(frames));
        let _ = self.left.fetch_update(SeqCst, SeqCst, less);
    }
}
