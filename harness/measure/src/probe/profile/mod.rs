//! Samples the stacks of the CPUs that handle the packets, a window at a time.

mod jitter;
mod sampler;
mod symbols;

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use anyhow::{Context, Result};

use hookbench_net::machine::{self, Platform};
use hookbench_record::{CallTree, Profile, Sampled, StackFrame, TreeBuilder};
use sampler::{Event, Sampler, Target};
use symbols::Symbols;

const EVENTS_FROM_THE_BEST: [Event; 2] = [Event::Cycles, Event::Clock];
/// Where a CPU waits for work, on each of the kernel's ways of idling.
const IDLING: [&str; 3] = ["default_idle_call", "cpuidle_enter_state", "cpu_idle_poll"];

pub struct Profiler {
    event: Event,
    symbols: Symbols,
    tree: TreeBuilder,
    /// What is known of the return addresses that samples have had. Most samples share theirs.
    callers: HashMap<Vec<u64>, Place>,
    aimed: Option<(BTreeSet<usize>, Sampler)>,
    shortest_period: Duration,
    needs_jitter: bool,
}

/// Where a stack has led so far.
#[derive(Clone, Copy, Default)]
struct Place {
    call: Option<u32>,
    is_idle: bool,
}

impl Profiler {
    /// Only the clock's samples show how long a CPU was busy, which `needs_time` asks for.
    pub fn new(needs_time: bool) -> Result<Self> {
        let candidates: &[Event] = if needs_time {
            &[Event::Clock]
        } else {
            &EVENTS_FROM_THE_BEST
        };
        Ok(Self {
            symbols: Symbols::read()?,
            event: Event::first_of(candidates)?,
            tree: TreeBuilder::default(),
            callers: HashMap::new(),
            aimed: None,
            shortest_period: Duration::ZERO,
            needs_jitter: machine::platform() == Platform::Emulated,
        })
    }

    pub fn describe(&self, functions: &[String]) -> Profile {
        let with_symbol = |name: &String| (name.clone(), self.symbols.has(name));
        Profile {
            event: self.event.name().into(),
            functions: functions.iter().map(with_symbol).collect(),
            ..Profile::default()
        }
    }

    /// Gets ready to sample these CPUs, under the programs that are loaded now.
    pub fn aim(&mut self, cpus: BTreeSet<usize>) -> Result<()> {
        if self.symbols.learn_new_programs() {
            self.callers.clear();
        }
        if self.aimed.as_ref().is_none_or(|(known, _)| *known != cpus) {
            let mut sampler = Sampler::open(self.event, &Target::Cpus(&cpus))?;
            if self.needs_jitter {
                sampler.run_before_each_sample(&jitter::load()?)?;
            }
            self.aimed = Some((cpus, sampler));
        }
        // The kernel lowers its limit when it finds samples slow.
        self.shortest_period = sampler::shortest_period();
        Ok(())
    }

    /// Each of `stretches` is a length and a period. Also returns what the tree of calls has gained.
    pub fn sample(
        &mut self,
        stretches: impl Iterator<Item = (Duration, Duration)>,
    ) -> Result<(Sampled, CallTree)> {
        let (cpus, mut sampler) = self.aimed.take().context("the profiler has no CPUs")?;
        let mut sampled = Sampled::default();
        for (length, period) in stretches {
            // A multiple of a random period is as random.
            let factor = self.shortest_period.div_duration_f64(period).ceil() as u32;
            let period = period * factor.max(1) + jitter::LONGEST_DELAY * self.needs_jitter.into();
            let elapsed = sampler.run(length, period)?;
            sampled.elapsed += elapsed.as_nanos() as u64;
            for taken in sampler.drain() {
                let time_of_one = match elapsed.checked_div(taken.stacks.len() as u32) {
                    Some(share) if taken.was_throttled => share,
                    _ => period,
                };
                for stack in &taken.stacks {
                    let place = self.place_of(stack);
                    if let Some(call) = place.call.filter(|_| !place.is_idle) {
                        *sampled.samples.entry(call).or_default() += 1;
                        sampled.busy += time_of_one.as_nanos() as u64;
                    }
                }
            }
        }
        self.aimed = Some((cpus, sampler));
        Ok((sampled, self.tree.take_additions()))
    }

    fn place_of(&mut self, stack: &[u64]) -> Place {
        let stack = &stack[..stack.len().min(CallTree::MAX_DEPTH)];
        let Some((&innermost, callers)) = stack.split_first() else {
            return self.enter(
                Place::default(),
                &StackFrame::Function(Profile::USER.into()),
            );
        };
        let place = self.place_of_callers(callers);
        self.enter(place, &self.symbols.at(innermost))
    }

    fn place_of_callers(&mut self, addresses: &[u64]) -> Place {
        let Some((&nearest, outer)) = addresses.split_first() else {
            return Place::default();
        };
        if let Some(&known) = self.callers.get(addresses) {
            return known;
        }
        let outer = self.place_of_callers(outer);
        // A return address lies just past its call, which may end a function or a line.
        let place = self.enter(outer, &self.symbols.at(nearest.saturating_sub(1)));
        self.callers.insert(addresses.to_vec(), place);
        place
    }

    /// An idle CPU that runs a softirq is at work.
    fn enter(&mut self, caller: Place, frame: &StackFrame) -> Place {
        let is_idle = match frame {
            StackFrame::Function(name) if IDLING.contains(&name.as_str()) => true,
            StackFrame::Function(name) if name.contains("softirq") => false,
            _ => caller.is_idle,
        };
        Place {
            call: Some(self.tree.call(caller.call, frame)),
            is_idle,
        }
    }

    /// The kernel functions that these threads are seen in during `duration`.
    pub fn functions_of(&self, tasks: &[i32], duration: Duration) -> Result<BTreeSet<String>> {
        const PERIOD: Duration = Duration::from_micros(200);
        // On a hybrid processor, a task's cycles are counted on the performance cores alone.
        let mut sampler = Sampler::open(Event::Clock, &Target::Tasks(tasks))?;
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
