//! Keeps a sender from outrunning an emulated cable, and counts only the work that was done.
//!
//! An emulated port sends at no cost, so what the receiver can't take in time is lost. And while a
//! guest waits for its devices, the instruction clock runs on.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::sink::ArrivalCount;
use crate::probe::busy::{BusyTime, BusyWatch};
use hookbench_net::traffic::datagram::{Source, Stamps};

/// With the largest batch on top, this fits a guest's igb ring. QEMU's other models queue more.
const MOST_IN_FLIGHT: u64 = 1024;
/// About one interval between a NIC's interrupts.
const NAP: Duration = Duration::from_micros(200);
/// Frames that take longer than this have been lost after all.
const PATIENCE: Duration = Duration::from_millis(50);

/// Shared by the threads of one pass.
pub struct Lockstep {
    arrivals: Arc<ArrivalCount>,
    watch: Arc<BusyWatch>,
    /// What the count of arrivals will be once every frame is in.
    expected: AtomicU64,
    start: OnceLock<BusyTime>,
    busy: AtomicU64,
}

impl Lockstep {
    pub fn new(arrivals: Arc<ArrivalCount>, watch: Arc<BusyWatch>) -> Result<Arc<Self>> {
        let expected = arrivals.read().packets.into();
        Ok(Arc::new(Self {
            arrivals,
            watch,
            expected,
            start: OnceLock::new(),
            busy: 0.into(),
        }))
    }

    pub fn hold(self: &Arc<Self>, source: Box<dyn Source>) -> Box<dyn Source> {
        Box::new(Held {
            source,
            lockstep: self.clone(),
        })
    }

    /// From the first frame's sending to the last one's arrival.
    pub fn busy(&self) -> u64 {
        self.busy.load(Relaxed)
    }
}

struct Held {
    source: Box<dyn Source>,
    lockstep: Arc<Lockstep>,
}

impl Held {
    fn wait_until_in_flight(&mut self, most: u64) -> Result<()> {
        let Lockstep {
            arrivals, expected, ..
        } = self.lockstep.as_ref();
        let start = Instant::now();
        loop {
            let arrived = arrivals.read().packets;
            if expected.load(Relaxed).saturating_sub(arrived) <= most {
                return Ok(());
            }
            if start.elapsed() > PATIENCE {
                expected.store(arrived, Relaxed);
                return Ok(());
            }
            std::thread::sleep(NAP);
            // AF_XDP may have frames in its ring that need another system call.
            self.source.send(0, None)?;
        }
    }
}

impl Source for Held {
    fn send(&mut self, count: usize, stamps: Option<Stamps>) -> Result<usize> {
        if self.lockstep.start.get().is_none() {
            let now = self.lockstep.watch.read();
            self.lockstep.start.get_or_init(|| now);
        }
        self.wait_until_in_flight(MOST_IN_FLIGHT)?;
        let taken = self.source.send(count, stamps)?;
        self.lockstep.expected.fetch_add(taken as u64, Relaxed);
        if taken == 0 {
            std::thread::sleep(NAP);
        }
        Ok(taken)
    }

    fn finish(&mut self) -> Result<Option<u64>> {
        self.wait_until_in_flight(0)?;
        let Lockstep {
            watch, start, busy, ..
        } = self.lockstep.as_ref();
        if let Some(&start) = start.get() {
            busy.fetch_max(watch.read().busy_since(start), Relaxed);
        }
        self.source.finish()
    }
}
