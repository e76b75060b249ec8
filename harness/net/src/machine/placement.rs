//! Which CPUs do the work, where hookbench's other threads go meanwhile, and on which node memory lies.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::topology::{Cpu, Topology, write_list};
use super::{Load, memory};
use crate::sys;
use hookbench_base::error::ensure_usage;
use hookbench_record::model::Side;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Cpus {
    pub sender: usize,
    pub receiver: usize,
}

impl Cpus {
    /// One CPU, or two.
    pub fn distinct(self) -> Vec<usize> {
        let mut all = vec![self.sender, self.receiver];
        all.dedup();
        all
    }

    pub fn of(self, side: Side) -> usize {
        match side {
            Side::Receiver => self.receiver,
            Side::Sender => self.sender,
        }
    }
}

/// What this process has been given.
pub struct Access {
    /// The CPUs on which it was started.
    pub affinity: BTreeSet<usize>,
    /// Those that its cpuset lets it move to.
    pub permitted: BTreeSet<usize>,
    /// The nodes that have memory for it.
    pub memory_nodes: BTreeSet<usize>,
}

impl Access {
    pub fn of_this_thread() -> Result<Self> {
        Ok(Self {
            affinity: sys::allowed_cpus()?,
            permitted: sys::permitted_cpus()?,
            memory_nodes: memory::nodes(),
        })
    }
}

/// What is known of where the work should be.
#[derive(Default)]
pub struct Wish<'a> {
    /// The sender's and the receiver's, where the user chose them.
    pub cpus: &'a [usize],
    /// The side of an existing device, which gets the best CPU.
    pub side: Option<Side>,
    /// That device's.
    pub node: Option<u32>,
}

#[derive(Clone)]
pub struct Placement {
    pub cpus: Cpus,
    /// From before any traffic of ours.
    pub load: Load,
    /// That of the memory which packets touch. `None` where there is no choice.
    pub node: Option<u32>,
    topology: &'static Topology,
    /// Those that may be taken without the user naming them.
    candidates: Vec<&'static Cpu>,
    /// The cores of which a thread was at work.
    busy_cores: BTreeSet<usize>,
}

impl Placement {
    pub fn on_this_machine(wish: &Wish, load: Load) -> Result<Self> {
        Self::new(
            Topology::of_this_machine(),
            &Access::of_this_thread()?,
            wish,
            load,
        )
    }

    pub fn new(
        topology: &'static Topology,
        access: &Access,
        wish: &Wish,
        load: Load,
    ) -> Result<Self> {
        let permitted = topology
            .cpus()
            .filter(|cpu| access.permitted.contains(&cpu.number));
        let is_permitted = |&number: &usize| permitted.clone().any(|cpu| cpu.number == number);
        ensure_usage!(
            wish.cpus.len() <= 2 && wish.cpus.iter().all(is_permitted),
            "--cpus takes one or two of the CPUs {}",
            write_list(access.permitted.iter().copied())
        );
        // Every process starts without the CPUs that are set aside. A narrower affinity is the user's own.
        let is_given = |cpu: &&Cpu| access.affinity.contains(&cpu.number);
        let mut ordinary = permitted
            .clone()
            .filter(|cpu| !cpu.is_set_aside())
            .peekable();
        let is_unconfined = ordinary.peek().is_some() && ordinary.all(|cpu| is_given(&cpu));
        let busy = topology
            .cpus()
            .filter(|cpu| load.busy(cpu.number).is_some());
        let mut placement = Self {
            cpus: Cpus {
                sender: 0,
                receiver: 0,
            },
            node: None,
            topology,
            candidates: permitted
                .filter(|cpu| is_unconfined || is_given(cpu))
                .collect(),
            busy_cores: busy.map(|cpu| cpu.core).collect(),
            load,
        };
        let side = wish.side.unwrap_or(Side::Sender);
        let (sender, receiver) = match *wish.cpus {
            [only] => (only, only),
            [sender, receiver] => (sender, receiver),
            _ => {
                let best = placement.best(wish.node, access);
                let best =
                    best.context("/sys/devices/system/cpu lists none of this process's CPUs")?;
                let next = placement.next_after(&[best]).unwrap_or(best);
                match side {
                    Side::Sender => (best.number, next.number),
                    Side::Receiver => (next.number, best.number),
                }
            }
        };
        placement.cpus = Cpus { sender, receiver };
        let home = wish.node.or(placement.cpu(placement.cpus.of(side)).node);
        placement.node = home.and_then(|home| topology.nearest_node(home, &access.memory_nodes));
        Ok(placement)
    }

    /// One that has been chosen.
    pub fn cpu(&self, number: usize) -> &'static Cpu {
        self.topology
            .cpu(number)
            .expect("only online CPUs are chosen")
    }

    /// As one on a node without memory has.
    pub fn has_remote_memory(&self, cpus: &BTreeSet<usize>) -> bool {
        self.node.is_some() && cpus.iter().any(|&cpu| self.cpu(cpu).node != self.node)
    }

    fn is_idle(&self, cpu: &Cpu) -> bool {
        !self.busy_cores.contains(&cpu.core)
    }

    /// Then someone has set it aside for work of their own.
    fn is_spoken_for(&self, cpu: &Cpu) -> bool {
        cpu.is_set_aside() && !self.is_idle(cpu)
    }

    /// Between CPUs that are otherwise as good. The first core takes most of the kernel's housekeeping.
    fn preference(&self, cpu: &Cpu) -> impl Ord + use<> {
        (cpu.core != 0, cpu.speed(), cpu.number)
    }

    fn best(&self, node: Option<u32>, access: &Access) -> Option<&'static Cpu> {
        let has_memory = |node: u32| access.memory_nodes.contains(&(node as usize));
        let finalists = self.candidates.iter().copied().max_set_by_key(|cpu| {
            (
                !self.is_spoken_for(cpu),
                node.is_some() && cpu.node == node,
                cpu.node.is_none_or(has_memory),
                cpu.is_set_aside(),
            )
        });
        let fastest = *finalists
            .iter()
            .max_by_key(|cpu| (cpu.speed(), cpu.number))?;
        let as_fast = finalists.into_iter().filter(|cpu| cpu.is_like(fastest));
        as_fast.max_by_key(|cpu| (self.is_idle(cpu), self.preference(cpu)))
    }

    /// The best to work beside those that are `taken`: on a core of its own, and near and like the first.
    fn next_after(&self, taken: &[&Cpu]) -> Option<&'static Cpu> {
        let first = taken.first()?;
        let numbers: BTreeSet<usize> = taken.iter().map(|cpu| cpu.number).collect();
        let cores: BTreeSet<usize> = taken.iter().map(|cpu| cpu.core).collect();
        let free = self
            .candidates
            .iter()
            .copied()
            .filter(|cpu| !numbers.contains(&cpu.number));
        free.max_by_key(|cpu| {
            (
                !self.is_spoken_for(cpu),
                !cores.contains(&cpu.core),
                cpu.node == first.node,
                cpu.is_like(first),
                self.is_idle(cpu),
                cpu.is_set_aside(),
                cpu.shares_last_level_cache(first),
                self.preference(cpu),
            )
        })
    }

    /// One for each of so many senders, while there are enough: the sender's, the receiver's, and others.
    pub fn for_threads(&self, threads: usize) -> Vec<usize> {
        let mut taken = self
            .cpus
            .distinct()
            .into_iter()
            .map(|cpu| self.cpu(cpu))
            .collect_vec();
        while taken.len() < threads
            && let Some(next) = self.next_after(&taken)
        {
            taken.push(next);
        }
        taken.iter().take(threads).map(|cpu| cpu.number).collect()
    }

    /// Where the threads go that aren't traffic. They are off the cores of the `working` CPUs, and of
    /// those that work `at_times`, as far as there are others. Their node is that of what they allocate.
    pub fn for_other_threads(&self, working: &[usize], at_times: &[usize]) -> BTreeSet<usize> {
        let is_beside = |cpu: &Cpu, others: &[usize]| {
            others.iter().any(|&other| self.cpu(other).core == cpu.core)
        };
        let best = self.candidates.iter().max_set_by_key(|cpu| {
            (
                !self.is_spoken_for(cpu),
                !working.contains(&cpu.number),
                !is_beside(cpu, working),
                !at_times.contains(&cpu.number),
                !is_beside(cpu, at_times),
                cpu.node == self.node,
                !cpu.is_set_aside(),
            )
        });
        best.iter().map(|cpu| cpu.number).collect()
    }

    /// Until this is dropped, the process's threads and those that they start are where
    /// [`Self::for_other_threads`] says, and the calling thread's memory is on the working node.
    pub fn make_way(&self, working: &[usize], at_times: &[usize]) -> Result<MadeWay> {
        let cpus = self.for_other_threads(working, at_times);
        let mut memory = self.node.map(sys::MemoryPolicy::prefer).transpose();
        // Where a container forbids policies, memory comes from the node of the CPU that asks.
        if cpus.iter().all(|&cpu| self.cpu(cpu).node == self.node) {
            memory = memory.or(Ok(None));
        }
        Ok(MadeWay {
            _memory: memory?,
            _affinity: sys::Affinity::of_process(&cpus)?,
        })
    }
}

#[must_use]
pub struct MadeWay {
    _affinity: sys::Affinity,
    _memory: Option<sys::MemoryPolicy>,
}
