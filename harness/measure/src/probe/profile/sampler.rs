//! Samples kernel stacks with `perf_event_open`, as lists of addresses.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use perf_event::events::{Hardware, Software};
use perf_event::{Builder, SampleFlag};

use hookbench_base::{files, signals};
use hookbench_net::sys;

const PERF_RECORD_THROTTLE: u32 = 5;
const PERF_RECORD_SAMPLE: u32 = 9;
const BUFFER_BYTES: usize = 512 << 10;
/// Entries from here up mark a change of context and are no addresses.
const CONTEXT_MARKERS: u64 = -4095i64 as u64;
/// A rough guess, on which only the number of samples depends.
const CYCLES_PER_NS: u64 = 3;
const MAX_SAMPLE_RATE: &str = "/proc/sys/kernel/perf_event_max_sample_rate";

pub enum SampleTarget<'a> {
    Tasks(&'a [i32]),
    Cpus(&'a BTreeSet<usize>),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Event {
    /// Precise cycles would be no better: the kernel makes their stacks from the interrupt too.
    Cycles,
    /// A timer, which can't interrupt code that has turned interrupts off.
    Clock,
}

impl Event {
    /// Cycles where the machine has them, unless `needs_time`: only the clock's samples show how
    /// long a CPU was busy.
    pub fn best(needs_time: bool) -> Result<Self> {
        let this_thread = [nix::unistd::gettid().as_raw()];
        let try_event =
            |event| Sampler::open(event, &SampleTarget::Tasks(&this_thread)).map(|_| event);
        if !needs_time && try_event(Self::Cycles).is_ok() {
            return Ok(Self::Cycles);
        }
        try_event(Self::Clock)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Cycles => "cycles",
            Self::Clock => "cpu-clock",
        }
    }

    fn builder(self) -> Builder<'static> {
        let mut builder = match self {
            Self::Cycles => Builder::new(Hardware::CPU_CYCLES),
            Self::Clock => Builder::new(Software::CPU_CLOCK),
        };
        builder
            .include_kernel()
            .include_hv()
            .sample(SampleFlag::CALLCHAIN)
            .exclude_callchain_user(true)
            .sample_period(self.count_in(Duration::from_millis(1)));
        builder
    }

    fn count_in(self, period: Duration) -> u64 {
        match self {
            Self::Cycles => period.as_nanos() as u64 * CYCLES_PER_NS,
            Self::Clock => period.as_nanos() as u64,
        }
    }
}

pub struct Sampler {
    event: Event,
    /// One for each task or CPU.
    buffers: Vec<perf_event::Sampler>,
}

impl Sampler {
    /// It takes no sample before it is run.
    pub fn open(event: Event, target: &SampleTarget) -> Result<Self> {
        let mut builder = event.builder();
        let mut buffers = Vec::new();
        let mut add = |builder: &Builder| {
            let counter = builder.build();
            let counter = counter.context("perf_event_open, which needs CAP_PERFMON")?;
            let buffer = counter.sampled(BUFFER_BYTES);
            buffers.push(buffer.context("mapping the profiler's buffer")?);
            anyhow::Ok(())
        };
        match *target {
            SampleTarget::Tasks(tasks) => {
                for &task in tasks {
                    add(builder.observe_pid(task))?;
                }
            }
            SampleTarget::Cpus(cpus) => {
                for &cpu in cpus {
                    add(builder.any_pid().one_cpu(cpu))?;
                }
            }
        }
        Ok(Self { event, buffers })
    }

    pub fn run_before_each_sample(&mut self, program: &impl AsFd) -> Result<()> {
        for buffer in &mut self.buffers {
            let attached = buffer.set_bpf(program.as_fd().as_raw_fd());
            attached.context("attaching a program to the profiler")?;
        }
        Ok(())
    }

    /// Samples for about `length`, and returns how long that was.
    pub fn run(&mut self, length: Duration, period: Duration) -> Result<Duration> {
        for buffer in &mut self.buffers {
            sys::set_sampling_period(buffer.as_counter(), self.event.count_in(period))?;
            buffer.enable().context("starting the profiler")?;
        }
        let start = Instant::now();
        signals::sleep(length)?;
        let elapsed = start.elapsed();
        for buffer in &mut self.buffers {
            buffer.disable().context("stopping the profiler")?;
        }
        Ok(elapsed)
    }

    /// All that has been sampled so far, for each task or CPU.
    pub fn drain(&mut self) -> impl Iterator<Item = StackSamples> {
        self.buffers.iter_mut().map(|buffer| {
            let mut taken = StackSamples::default();
            while let Some(record) = buffer.next_record() {
                taken.was_throttled |= record.ty() == PERF_RECORD_THROTTLE;
                // A sample is its chain's length and then the chain. It is read here because the
                // crate's parser fails on an empty chain.
                if record.ty() == PERF_RECORD_SAMPLE {
                    let mut words: Vec<u64> = bytemuck::pod_collect_to_vec(&record.to_contiguous());
                    let markers = words[1..].iter().take_while(|&&w| w >= CONTEXT_MARKERS);
                    words.drain(..1 + markers.count());
                    taken.stacks.push(words);
                }
            }
            taken
        })
    }
}

#[derive(Default)]
pub struct StackSamples {
    /// Innermost address first. That of a sample in user space is empty.
    pub stacks: Vec<Vec<u64>>,
    /// The kernel limits the samples between two ticks, and a mostly idle CPU has no ticks.
    pub was_throttled: bool,
}

/// With a shorter period, the kernel might throttle the event for the rest of a tick.
pub fn min_period() -> Duration {
    const SAFETY_FACTOR: u32 = 2;
    let rate = files::read_setting(MAX_SAMPLE_RATE).and_then(|rate| rate.parse().ok());
    let period = rate.and_then(|rate| Duration::from_secs(1).checked_div(rate));
    period.unwrap_or_default() * SAFETY_FACTOR
}
