//! Flow control for a sender on an emulated cable, and a measure of the CPU time that it took.
//!
//! An emulated port sends at no cost, so frames that the receiver can't take in time are lost. And the
//! instruction clock keeps running while a guest waits for its devices, so elapsed time won't do.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::sink::ArrivalCount;
use crate::probe::busy::{BusyTime, BusyWatch};
use hookbench_net::traffic::sources::{FrameSource, Stamps};

/// With the largest batch on top, this fits a guest's igb ring. QEMU's other models queue more.
const MAX_IN_FLIGHT: u64 = 1024;
/// About one interval between a NIC's interrupts.
const POLL_INTERVAL: Duration = Duration::from_micros(200);
/// Frames that take longer than this have been lost after all.
const LOSS_TIMEOUT: Duration = Duration::from_millis(50);

/// Shared by the threads of one pass.
pub struct Lockstep {
    arrivals: Arc<ArrivalCount>,
    watch: Arc<BusyWatch>,
    /// The count of arrivals once every frame sent so far has arrived.
    expected: AtomicU64,
    start: OnceLock<BusyTime>,
    busy: AtomicU64,
}

impl Lockstep {
    pub fn new(arrivals: Arc<ArrivalCount>, watch: Arc<BusyWatch>) -> Self {
        Self {
            expected: arrivals.read().packets.into(),
            arrivals,
            watch,
            start: OnceLock::new(),
            busy: 0.into(),
        }
    }

    pub fn throttle(self: &Arc<Self>, source: Box<dyn FrameSource>) -> Box<dyn FrameSource> {
        Box::new(ThrottledSource {
            source,
            lockstep: self.clone(),
        })
    }

    /// The CPUs' busy time in ns, from the sending of the first frame to the arrival of the last.
    pub fn busy(&self) -> u64 {
        self.busy.load(Relaxed)
    }
}

struct ThrottledSource {
    source: Box<dyn FrameSource>,
    lockstep: Arc<Lockstep>,
}

impl ThrottledSource {
    fn wait_until_in_flight(&mut self, max: u64) -> Result<()> {
        let expected = &self.lockstep.expected;
        let start = Instant::now();
        loop {
            let arrived = self.lockstep.arrivals.read().packets;
            if expected.load(Relaxed).saturating_sub(arrived) <= max {
                return Ok(());
            }
            if start.elapsed() > LOSS_TIMEOUT {
                expected.store(arrived, Relaxed);
                return Ok(());
            }
            std::thread::sleep(POLL_INTERVAL);
            // AF_XDP may have frames in its ring that need another system call.
            self.source.send(0, None)?;
        }
    }
}

impl FrameSource for ThrottledSource {
    fn send(&mut self, count: usize, stamps: Option<Stamps>) -> Result<usize> {
        self.lockstep
            .start
            .get_or_init(|| self.lockstep.watch.read());
        self.wait_until_in_flight(MAX_IN_FLIGHT)?;
        let taken = self.source.send(count, stamps)?;
        self.lockstep.expected.fetch_add(taken as u64, Relaxed);
        if taken == 0 {
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(taken)
    }

    fn finish(&mut self) -> Result<Option<u64>> {
        self.wait_until_in_flight(0)?;
        if let Some(&start) = self.lockstep.start.get() {
            let busy = self.lockstep.watch.read().busy_since(start);
            self.lockstep.busy.fetch_max(busy, Relaxed);
        }
        self.source.finish()
    }
}
