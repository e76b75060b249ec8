//! Lets a sender go freely, or for an exact stretch of its frames, so that two arms
//! can be given the same ones.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Context, Result};

use hookbench_base::signals;

const UNLIMITED: u64 = u64::MAX;
const NOWHERE: u64 = u64::MAX;
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Meter {
    /// How many more frames may go.
    left: AtomicU64,
    /// The place in its sequence from which the sender is to go on.
    seek_to: AtomicU64,
    is_resting: AtomicBool,
}

impl Default for Meter {
    fn default() -> Self {
        Self {
            left: UNLIMITED.into(),
            seek_to: NOWHERE.into(),
            is_resting: false.into(),
        }
    }
}

impl Meter {
    /// Returns once the last frame has gone.
    pub fn stop(&self) -> Result<()> {
        self.left.store(0, SeqCst);
        self.await_rest()
    }

    pub fn run_freely(&self) {
        self.left.store(UNLIMITED, SeqCst);
    }

    /// For a sender that is at rest.
    pub fn allow(&self, first: u64, frames: u64) {
        self.seek_to.store(first, SeqCst);
        self.left.store(frames, SeqCst);
    }

    pub fn await_rest(&self) -> Result<()> {
        let is_done =
            || Ok((self.left.load(SeqCst) == 0 && self.is_resting.load(SeqCst)).then_some(()));
        signals::wait_for(PATIENCE, is_done)?.context("the sender never came to rest")
    }

    /// How many frames the sender may send now, and whether it must seek first.
    pub(super) fn ask(&self) -> (u64, Option<u64>) {
        self.is_resting.store(false, SeqCst);
        let left = self.left.load(SeqCst);
        if left == 0 {
            self.is_resting.store(true, SeqCst);
            return (0, None);
        }
        (
            left,
            Some(self.seek_to.swap(NOWHERE, SeqCst)).filter(|&place| place != NOWHERE),
        )
    }

    pub(super) fn spend(&self, frames: u64) {
        let less = |left: u64| (left != UNLIMITED).then(|| left.saturating_sub(frames));
        let _ = self.left.fetch_update(SeqCst, SeqCst, less);
    }
}
