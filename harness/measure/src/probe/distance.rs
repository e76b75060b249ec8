//! Core-to-core latency: half the round trip of a cache line that two CPUs hand back and forth.
//!
//! It is tens of nanoseconds where they share a cache, and a hundred or more between dies or
//! sockets. A hypervisor may move its CPUs from one case to the other at any time.

use std::sync::Barrier;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use hookbench_net::machine::Cpus;
use hookbench_net::sys;

const BATCHES: u64 = 41;
const TRIPS_PER_BATCH: u64 = 25;
/// Both threads must be running at once, which takes a while on busy CPUs.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Alone in its cache line, and in the neighbouring line that some CPUs fetch with it.
#[repr(align(128))]
struct CacheLine(AtomicU64);

impl CacheLine {
    /// Spins until it holds `value`, and then increments it.
    fn hand_back(&self, value: u64, deadline: Instant) -> Result<()> {
        const SPINS_PER_CLOCK_READ: u32 = 100_000;
        loop {
            for _ in 0..SPINS_PER_CLOCK_READ {
                if self.0.load(Ordering::Acquire) == value {
                    self.0.store(value + 1, Ordering::Release);
                    return Ok(());
                }
            }
            ensure!(Instant::now() < deadline, "the other CPU didn't answer");
        }
    }
}

/// In nanoseconds. The median over short batches leaves out those that were interrupted.
pub fn measure(cpus: Cpus) -> Result<f64> {
    let line = CacheLine(AtomicU64::new(0));
    let both_pinned = Barrier::new(2);
    let deadline = Instant::now() + TIMEOUT;
    let ping_pong = |cpu: usize, first_value: u64| -> Result<Vec<u64>> {
        let pinned = sys::pin_this_thread(cpu);
        // Without real-time priority it only takes longer.
        let _ = sys::schedule_this_thread(sys::Policy::RealTime);
        both_pinned.wait();
        pinned?;
        let mut times = Vec::new();
        let mut value = first_value;
        for _ in 0..BATCHES {
            let start = sys::now_ns();
            for _ in 0..TRIPS_PER_BATCH {
                line.hand_back(value, deadline)?;
                value += 2;
            }
            times.push(sys::now_ns() - start);
        }
        Ok(times)
    };
    let timed = std::thread::scope(|scope| {
        scope.spawn(|| ping_pong(cpus.receiver, 1));
        scope.spawn(|| ping_pong(cpus.sender, 0)).join()
    });
    let timed = timed.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    let mut times = timed.context("measuring the distance between the two CPUs")?;
    times.sort();
    Ok(times[times.len() / 2] as f64 / (2 * TRIPS_PER_BATCH) as f64)
}
