//! Samples the kernel stacks of our own traffic, or of the CPUs that handle a device's.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use perf_event::events::{Hardware, Software};
use perf_event::{Builder, SampleFlag, SampleSkid, Sampler};

use crate::record::Profile;
use crate::signals;

/// A prime, so as not to keep step with the timer tick.
const SAMPLES_PER_SECOND: u64 = 4999;
const PERF_RECORD_SAMPLE: u32 = 9;
const BUFFER_BYTES: usize = 512 << 10;
/// Entries from here up mark a change of context and are no addresses.
const CONTEXT_MARKERS: u64 = -4095i64 as u64;

#[derive(PartialEq)]
pub enum Target {
    /// On a private link, all the work is done in these threads and processes.
    Tasks(Vec<i32>),
    /// A NIC's work is done where its interrupts go, in whichever task is there.
    Cpus(BTreeSet<usize>),
}

pub struct Profiler {
    /// The kernel's functions, by address.
    symbols: Vec<(u64, String)>,
}

impl Profiler {
    /// Make it after loading the programs, so that it knows their names too.
    pub fn new() -> Result<Self> {
        let list = std::fs::read_to_string("/proc/kallsyms").context("reading /proc/kallsyms")?;
        let symbol = |line: &str| {
            let mut fields = line.split_whitespace();
            let address = u64::from_str_radix(fields.next()?, 16).ok()?;
            let kind = fields.next()?;
            let name = fields.next()?;
            // Compilers name their copies of a function NAME.isra.0 and the like.
            let name = name.split('.').next()?;
            (address != 0 && "tTwW".contains(kind)).then(|| (address, name.to_string()))
        };
        let mut symbols: Vec<_> = list.lines().filter_map(symbol).collect();
        ensure!(
            !symbols.is_empty(),
            "/proc/kallsyms hides its addresses: see kernel.kptr_restrict and CAP_SYSLOG"
        );
        symbols.sort_by_key(|(address, _)| *address);
        Ok(Self { symbols })
    }

    pub fn sample(
        &self,
        target: &Target,
        duration: Duration,
        functions: &[String],
    ) -> Result<Profile> {
        let (event, mut samplers) = open(target)?;
        let start = Instant::now();
        let mut chains = HashMap::<Vec<u64>, u64>::new();
        while start.elapsed() < duration {
            signals::sleep(Duration::from_millis(50).min(duration))?;
            for sampler in &mut samplers {
                while let Some(record) = sampler.next_record() {
                    // A sample is its chain's length and then the chain. It is read here because
                    // the crate's parser fails on an empty chain, which every user-space sample has.
                    if record.ty() == PERF_RECORD_SAMPLE {
                        let words: Vec<u64> = bytemuck::pod_collect_to_vec(&record.to_contiguous());
                        *chains
                            .entry(words.into_iter().skip(1).collect())
                            .or_default() += 1;
                    }
                }
            }
        }
        ensure!(!chains.is_empty(), "the profiler got no samples");
        let mut stacks = BTreeMap::new();
        for (chain, count) in chains {
            let stack = self.fold(&chain);
            let is_idle = stack.contains("do_idle") && !stack.contains("softirq");
            if !is_idle {
                *stacks.entry(stack).or_default() += count;
            }
        }
        let has_symbol = |function: &String| self.symbols.iter().any(|(_, name)| name == function);
        let functions = functions
            .iter()
            .map(|function| (function.clone(), has_symbol(function)))
            .collect();
        Ok(Profile {
            event: event.into(),
            functions,
            stacks,
        })
    }

    fn fold(&self, chain: &[u64]) -> String {
        let addresses = chain
            .iter()
            .filter(|&&address| address < CONTEXT_MARKERS)
            .enumerate();
        let mut names: Vec<&str> = addresses
            .map(|(depth, address)| {
                // A return address lies just past its call, which may end a function.
                let after = self
                    .symbols
                    .partition_point(|(start, _)| *start + u64::from(depth > 0) <= *address);
                after
                    .checked_sub(1)
                    .map_or("[unknown]", |index| &self.symbols[index].1)
            })
            .collect();
        names.reverse();
        if names.is_empty() {
            Profile::USER.into()
        } else {
            names.join(";")
        }
    }
}

/// The event that a profile would use. Fails if none can be taken here.
pub fn best_event() -> Result<&'static str> {
    Profiler::new()?;
    open(&Target::Tasks(vec![nix::unistd::gettid().as_raw()])).map(|(event, _)| event)
}

/// The best event that the machine has, and a running sampler for each task or CPU.
fn open(target: &Target) -> Result<(&'static str, Vec<Sampler>)> {
    let start = |mut builder: Builder, skid| -> std::io::Result<Vec<Sampler>> {
        builder
            .include_kernel()
            .include_hv()
            .precise_ip(skid)
            .enabled(true);
        builder
            .sample(SampleFlag::CALLCHAIN)
            .exclude_callchain_user(true)
            .sample_frequency(SAMPLES_PER_SECOND);
        match target {
            Target::Tasks(tasks) => tasks
                .iter()
                .map(|&task| builder.observe_pid(task).build()?.sampled(BUFFER_BYTES))
                .collect(),
            Target::Cpus(cpus) => cpus
                .iter()
                .map(|&cpu| {
                    builder
                        .any_pid()
                        .one_cpu(cpu)
                        .build()?
                        .sampled(BUFFER_BYTES)
                })
                .collect(),
        }
    };
    let cycles = || Builder::new(Hardware::CPU_CYCLES);
    (start(cycles(), SampleSkid::RequestZero).map(|samplers| ("precise cycles", samplers)))
        .or_else(|_| start(cycles(), SampleSkid::Arbitrary).map(|samplers| ("cycles", samplers)))
        .or_else(|_| {
            start(Builder::new(Software::CPU_CLOCK), SampleSkid::Arbitrary)
                .map(|samplers| ("cpu-clock", samplers))
        })
        .context("perf_event_open, which needs CAP_PERFMON")
}
