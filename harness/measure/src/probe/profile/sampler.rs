//! Takes kernel stacks at a period, as lists of addresses.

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
/// Only the number of samples depends on how true this is.
const CYCLES_PER_NS: u64 = 3;
const MOST_RATE: &str = "/proc/sys/kernel/perf_event_max_sample_rate";

pub enum Target<'a> {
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
    /// The first of `candidates` that this machine has.
    pub fn first_of(candidates: &[Self]) -> Result<Self> {
        let this_thread = [nix::unistd::gettid().as_raw()];
        let mut found = Err(anyhow::anyhow!("there is no event to sample"));
        for &event in candidates {
            found = Sampler::open(event, &Target::Tasks(&this_thread)).map(|_| event);
            if found.is_ok() {
                break;
            }
        }
        found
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
        let per_ns = if self == Self::Clock {
            1
        } else {
            CYCLES_PER_NS
        };
        period.as_nanos() as u64 * per_ns
    }
}

pub struct Sampler {
    event: Event,
    /// One for each task or CPU.
    buffers: Vec<perf_event::Sampler>,
}

impl Sampler {
    /// It takes no sample before it is run.
    pub fn open(event: Event, target: &Target) -> Result<Self> {
        let mut builder = event.builder();
        let counters: std::io::Result<Vec<_>> = match target {
            Target::Tasks(tasks) => tasks
                .iter()
                .map(|&task| builder.observe_pid(task).build())
                .collect(),
            Target::Cpus(cpus) => cpus
                .iter()
                .map(|&cpu| builder.any_pid().one_cpu(cpu).build())
                .collect(),
        };
        let counters = counters.context("perf_event_open, which needs CAP_PERFMON")?;
        let buffers = counters.into_iter().map(|of| of.sampled(BUFFER_BYTES));
        let buffers = buffers.collect::<Result<_, _>>();
        Ok(Self {
            event,
            buffers: buffers.context("mapping the profiler's buffer")?,
        })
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
    pub fn drain(&mut self) -> impl Iterator<Item = Taken> {
        self.buffers.iter_mut().map(|buffer| {
            let mut taken = Taken::default();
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
pub struct Taken {
    /// Innermost address first. That of a sample in user space is empty.
    pub stacks: Vec<Vec<u64>>,
    /// The kernel allows so many samples between two ticks, and a CPU that is mostly idle has no ticks.
    pub was_throttled: bool,
}

/// With a shorter period, the kernel might pause the sampler for the rest of a tick.
pub fn shortest_period() -> Duration {
    const SAFETY_FACTOR: u32 = 2;
    let rate = files::read_setting(MOST_RATE).and_then(|rate| rate.parse().ok());
    let period = rate.and_then(|rate| Duration::from_secs(1).checked_div(rate));
    period.unwrap_or_default() * SAFETY_FACTOR
}
