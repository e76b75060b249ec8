//! Samples the stacks of the CPUs that handle the packets, a window at a time.

mod jitter;
mod sampler;
mod symbols;

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::plan::SamplingInterval;
use hookbench_net::machine::{self, Platform};
use hookbench_record::model::Scale;
use hookbench_record::{CallTree, Profile, Sampled, StackFrame, TreeBuilder};
use sampler::{Event, SampleTarget, Sampler};
use symbols::KernelSymbols;

/// The functions in which an idle CPU waits, for each of the kernel's idle loops.
const IDLING: [&str; 3] = ["default_idle_call", "cpuidle_enter_state", "cpu_idle_poll"];

pub(crate) struct Profiler {
    event: Event,
    symbols: KernelSymbols,
    tree: TreeBuilder,
    /// A cache of the call chains seen so far, by their return addresses. Most samples share theirs.
    callers: HashMap<Vec<u64>, CallNode>,
    sampler: Option<(BTreeSet<usize>, Sampler)>,
    min_period: Duration,
    needs_jitter: bool,
}

/// A position in the call tree.
#[derive(Clone, Copy, Default)]
struct CallNode {
    call: Option<u32>,
    is_idle: bool,
}

impl Profiler {
    /// `needs_time` asks for samples that show how long a CPU was busy.
    pub fn new(needs_time: bool) -> Result<Self> {
        Ok(Self {
            symbols: KernelSymbols::read()?,
            event: Event::best(needs_time)?,
            tree: TreeBuilder::default(),
            callers: HashMap::new(),
            sampler: None,
            min_period: Duration::ZERO,
            needs_jitter: machine::platform() == Platform::Emulated,
        })
    }

    pub fn describe(&self, functions: &[String], scale: Scale) -> Profile {
        let with_symbol = |name: &String| (name.clone(), self.symbols.has(name));
        Profile {
            event: self.event.name().into(),
            functions: functions.iter().map(with_symbol).collect(),
            scale: Some(scale),
        }
    }

    /// Gets ready to sample these CPUs, under the programs that are loaded now.
    pub fn prepare(&mut self, cpus: BTreeSet<usize>) -> Result<()> {
        if self.symbols.learn_new_programs() {
            self.callers.clear();
        }
        if !matches!(&self.sampler, Some((known, _)) if *known == cpus) {
            let mut sampler = Sampler::open(self.event, &SampleTarget::Cpus(&cpus))?;
            if self.needs_jitter {
                sampler.run_before_each_sample(&jitter::load()?)?;
            }
            self.sampler = Some((cpus, sampler));
        }
        // The kernel lowers its limit when it finds samples slow.
        self.min_period = sampler::min_period();
        Ok(())
    }

    /// Samples through each of the intervals in turn. Also returns the call tree's new nodes.
    pub fn sample(&mut self, intervals: &[SamplingInterval]) -> Result<(Sampled, CallTree)> {
        let (cpus, mut sampler) = self.sampler.take().context("the profiler has no CPUs")?;
        let mut sampled = Sampled::default();
        for &SamplingInterval { length, period } in intervals {
            // A whole multiple of a random period is still random.
            let factor = self.min_period.div_duration_f64(period).ceil() as u32;
            let period = period * factor.max(1) + jitter::MAX_DELAY * self.needs_jitter.into();
            let elapsed = sampler.run(length, period)?;
            sampled.elapsed += elapsed.as_nanos() as u64;
            for taken in sampler.drain() {
                let time_of_one = match elapsed.checked_div(taken.stacks.len() as u32) {
                    Some(share) if taken.was_throttled => share,
                    _ => period,
                };
                for stack in &taken.stacks {
                    let node = self.node_of(stack);
                    if let Some(call) = node.call.filter(|_| !node.is_idle) {
                        *sampled.samples.entry(call).or_default() += 1;
                        sampled.busy += time_of_one.as_nanos() as u64;
                    }
                }
            }
        }
        self.sampler = Some((cpus, sampler));
        Ok((sampled, self.tree.take_additions()))
    }

    fn node_of(&mut self, stack: &[u64]) -> CallNode {
        let stack = &stack[..stack.len().min(CallTree::MAX_DEPTH)];
        let Some((&innermost, callers)) = stack.split_first() else {
            let user = StackFrame::Function(Profile::USER.into());
            return self.enter(CallNode::default(), &user);
        };
        let node = self.node_of_callers(callers);
        self.enter(node, &self.symbols.at(innermost))
    }

    fn node_of_callers(&mut self, addresses: &[u64]) -> CallNode {
        let Some((&nearest, outer)) = addresses.split_first() else {
            return CallNode::default();
        };
        if let Some(&known) = self.callers.get(addresses) {
            return known;
        }
        let outer = self.node_of_callers(outer);
        // A return address lies just past its call, which may end a function or a line.
        let node = self.enter(outer, &self.symbols.at(nearest.saturating_sub(1)));
        self.callers.insert(addresses.to_vec(), node);
        node
    }

    /// An idle CPU that runs a softirq is at work.
    fn enter(&mut self, caller: CallNode, frame: &StackFrame) -> CallNode {
        let is_idle = match frame {
            StackFrame::Function(name) if IDLING.contains(&name.as_str()) => true,
            StackFrame::Function(name) if name.contains("softirq") => false,
            _ => caller.is_idle,
        };
        CallNode {
            call: Some(self.tree.call(caller.call, frame)),
            is_idle,
        }
    }

    /// The kernel functions that these threads are seen in during `duration`.
    pub fn functions_of(&self, tasks: &[i32], duration: Duration) -> Result<BTreeSet<String>> {
        const PERIOD: Duration = Duration::from_micros(200);
        // On a hybrid processor, a task's cycles are counted on the performance cores alone.
        let mut sampler = Sampler::open(Event::Clock, &SampleTarget::Tasks(tasks))?;
        sampler.run(duration, PERIOD)?;
        let stacks = sampler.drain().flat_map(|taken| taken.stacks);
        let addresses = BTreeSet::from_iter(stacks.flatten());
        let name = |address: u64| match self.symbols.at(address.saturating_sub(1)) {
            StackFrame::Function(name) => Some(name),
            StackFrame::Program(_) => None,
        };
        Ok(addresses.into_iter().filter_map(name).collect())
    }
}

/// The event that a profile would use. Fails if none can be taken here.
pub fn best_event() -> Result<&'static str> {
    Ok(Profiler::new(false)?.event.name())
}
