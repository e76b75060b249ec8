//! How far apart two CPUs are: half the round trip of a cache line that they hand back and forth.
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
const PATIENCE: Duration = Duration::from_secs(5);

/// Alone in its cache line, and in the neighbouring line that some CPUs fetch with it.
#[repr(align(128))]
struct Ball(AtomicU64);

impl Ball {
    /// Waits until it shows `turn`, and then hands it on.
    fn play(&self, turn: u64, deadline: Instant) -> Result<()> {
        const SPINS_PER_CLOCK_READ: u32 = 100_000;
        loop {
            for _ in 0..SPINS_PER_CLOCK_READ {
                if self.0.load(Ordering::Acquire) == turn {
                    self.0.store(turn + 1, Ordering::Release);
                    return Ok(());
                }
            }
            ensure!(Instant::now() < deadline, "the other CPU didn't answer");
        }
    }
}

/// In nanoseconds. The median over short batches leaves out those that were interrupted.
pub fn measure(cpus: Cpus) -> Result<f64> {
    let ball = Ball(AtomicU64::new(0));
    let both_in_place = Barrier::new(2);
    let deadline = Instant::now() + PATIENCE;
    let player = |cpu: usize, first_turn: u64| -> Result<Vec<u64>> {
        let pinned = sys::pin_this_thread(cpu);
        // Without real-time priority it only takes longer.
        let _ = sys::schedule_this_thread(sys::Policy::RealTime);
        both_in_place.wait();
        pinned?;
        let mut times = Vec::new();
        let mut turn = first_turn;
        for _ in 0..BATCHES {
            let start = sys::now_ns();
            for _ in 0..TRIPS_PER_BATCH {
                ball.play(turn, deadline)?;
                turn += 2;
            }
            times.push(sys::now_ns() - start);
        }
        Ok(times)
    };
    let timed = std::thread::scope(|scope| {
        scope.spawn(|| player(cpus.receiver, 1));
        scope.spawn(|| player(cpus.sender, 0)).join()
    });
    let timed = timed.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    let mut times = timed.context("measuring the distance between the two CPUs")?;
    times.sort();
    Ok(times[times.len() / 2] as f64 / (2 * TRIPS_PER_BATCH) as f64)
}
