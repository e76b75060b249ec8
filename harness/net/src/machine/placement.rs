//! Chooses the CPUs for traffic and for hookbench's other threads, and the NUMA node for memory.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::topology::{Cpu, Topology, write_list};
use super::{CpuLoad, memory};
use crate::sys;
use hookbench_base::error::ensure_usage;
use hookbench_record::model::Side;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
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

/// The CPUs and memory nodes that this process may use.
pub struct Access {
    /// The CPUs on which it was started.
    pub affinity: BTreeSet<usize>,
    /// Those that its cpuset lets it move to.
    pub permitted: BTreeSet<usize>,
    /// The nodes that have memory for it.
    pub memory_nodes: BTreeSet<usize>,
}

/// The constraints on a placement.
#[derive(Default)]
pub struct PlacementRequest<'a> {
    /// The sender's and the receiver's, where the user chose them.
    pub cpus: &'a [usize],
    /// The side of an existing device, which gets the best CPU.
    pub side: Option<Side>,
    /// That device's NUMA node.
    pub node: Option<u32>,
}

#[derive(Clone)]
pub struct Placement {
    pub cpus: Cpus,
    /// Sampled before we send any traffic.
    pub load: CpuLoad,
    /// The node for packet memory. `None` on a machine with one node.
    pub node: Option<u32>,
    topology: &'static Topology,
    /// The CPUs that may be chosen without the user naming them.
    candidates: Vec<&'static Cpu>,
    /// The cores on which any SMT sibling was busy.
    busy_cores: BTreeSet<usize>,
}

impl Placement {
    pub fn on_this_machine(wish: &PlacementRequest, load: CpuLoad) -> Result<Self> {
        let access = Access {
            affinity: sys::allowed_cpus()?,
            permitted: sys::permitted_cpus()?,
            memory_nodes: memory::nodes(),
        };
        Self::new(Topology::of_this_machine(), &access, wish, load)
    }

    pub(super) fn new(
        topology: &'static Topology,
        access: &Access,
        wish: &PlacementRequest,
        load: CpuLoad,
    ) -> Result<Self> {
        let all = topology.cpus();
        let permitted = all.filter(|cpu| access.permitted.contains(&cpu.number));
        let is_permitted = |&number: &usize| permitted.clone().any(|cpu| cpu.number == number);
        ensure_usage!(
            wish.cpus.len() <= 2 && wish.cpus.iter().all(is_permitted),
            "--cpus takes one or two of the CPUs {}",
            write_list(access.permitted.iter().copied())
        );
        // Every process starts without the reserved CPUs. Any narrower affinity is the user's
        // choice.
        let is_given = |cpu: &&Cpu| access.affinity.contains(&cpu.number);
        let ordinary = || permitted.clone().filter(|cpu| !cpu.is_reserved());
        let is_unconfined = ordinary().next().is_some() && ordinary().all(|cpu| is_given(&cpu));
        let is_busy = |cpu: &&Cpu| load.busy(cpu.number).is_some();
        let candidates = permitted.filter(|cpu| is_unconfined || is_given(cpu));
        let mut placement = Self {
            cpus: Cpus::default(),
            node: None,
            topology,
            candidates: candidates.collect(),
            busy_cores: topology
                .cpus()
                .filter(is_busy)
                .map(|cpu| cpu.core)
                .collect(),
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

    /// `number` must be one of the chosen CPUs.
    pub fn cpu(&self, number: usize) -> &'static Cpu {
        let cpu = self.topology.cpu(number);
        cpu.expect("only online CPUs are chosen")
    }

    /// Whether any of these CPUs is off the memory's node, as on a memoryless node.
    pub fn has_remote_memory(&self, cpus: &BTreeSet<usize>) -> bool {
        self.node.is_some() && cpus.iter().any(|&cpu| self.cpu(cpu).node != self.node)
    }

    fn is_idle(&self, cpu: &Cpu) -> bool {
        !self.busy_cores.contains(&cpu.core)
    }

    /// A reserved CPU that is busy is running someone else's workload.
    fn is_taken(&self, cpu: &Cpu) -> bool {
        cpu.is_reserved() && !self.is_idle(cpu)
    }

    /// The tie-break. Core 0 does most of the kernel's housekeeping.
    fn preference(&self, cpu: &Cpu) -> impl Ord + use<> {
        (cpu.core != 0, cpu.speed(), cpu.number)
    }

    fn best(&self, node: Option<u32>, access: &Access) -> Option<&'static Cpu> {
        let has_memory = |node: u32| access.memory_nodes.contains(&(node as usize));
        let finalists = self.candidates.iter().copied().max_set_by_key(|cpu| {
            (
                !self.is_taken(cpu),
                node.is_some() && cpu.node == node,
                cpu.node.is_none_or(has_memory),
                cpu.is_reserved(),
            )
        });
        let speed = |cpu: &&Cpu| (cpu.speed(), cpu.number);
        let fastest = finalists.iter().copied().max_by_key(speed)?;
        let as_fast = finalists.into_iter().filter(|cpu| cpu.is_like(fastest));
        as_fast.max_by_key(|cpu| (self.is_idle(cpu), self.preference(cpu)))
    }

    /// The best CPU to add to `taken`: on another core, and near and similar to the first.
    fn next_after(&self, taken: &[&Cpu]) -> Option<&'static Cpu> {
        let first = taken.first()?;
        let numbers: BTreeSet<usize> = taken.iter().map(|cpu| cpu.number).collect();
        let cores: BTreeSet<usize> = taken.iter().map(|cpu| cpu.core).collect();
        let candidates = self.candidates.iter().copied();
        let free = candidates.filter(|cpu| !numbers.contains(&cpu.number));
        free.max_by_key(|cpu| {
            (
                !self.is_taken(cpu),
                !cores.contains(&cpu.core),
                cpu.node == first.node,
                cpu.is_like(first),
                self.is_idle(cpu),
                cpu.is_reserved(),
                cpu.shares_last_level_cache(first),
                self.preference(cpu),
            )
        })
    }

    /// A CPU for each sending thread, while any are left. The sender's and the receiver's come
    /// first.
    pub fn for_threads(&self, threads: usize) -> Vec<usize> {
        let chosen = self.cpus.distinct();
        let mut taken = chosen.iter().map(|&cpu| self.cpu(cpu)).collect_vec();
        while taken.len() < threads
            && let Some(next) = self.next_after(&taken)
        {
            taken.push(next);
        }
        taken.iter().take(threads).map(|cpu| cpu.number).collect()
    }

    /// The CPUs for threads that send no traffic. If possible they avoid the cores of the `working`
    /// CPUs and of those that work `at_times`, and are on the memory's node.
    pub fn for_other_threads(&self, working: &[usize], at_times: &[usize]) -> BTreeSet<usize> {
        let is_beside = |cpu: &Cpu, others: &[usize]| {
            others.iter().any(|&other| self.cpu(other).core == cpu.core)
        };
        let best = self.candidates.iter().max_set_by_key(|cpu| {
            (
                !self.is_taken(cpu),
                !working.contains(&cpu.number),
                !is_beside(cpu, working),
                !at_times.contains(&cpu.number),
                !is_beside(cpu, at_times),
                cpu.node == self.node,
                !cpu.is_reserved(),
            )
        });
        best.iter().map(|cpu| cpu.number).collect()
    }

    /// Until the guard is dropped, confines all threads to [`Self::for_other_threads`], and has the
    /// calling thread prefer the memory's node.
    pub fn confine_other_threads(
        &self,
        working: &[usize],
        at_times: &[usize],
    ) -> Result<HousekeepingGuard> {
        let cpus = self.for_other_threads(working, at_times);
        let mut memory = self.node.map(sys::MemoryPolicy::prefer).transpose();
        // A container may forbid memory policies. Local allocation is then just as good here.
        if cpus.iter().all(|&cpu| self.cpu(cpu).node == self.node) {
            memory = memory.or(Ok(None));
        }
        Ok(HousekeepingGuard {
            _memory: memory?,
            _affinity: sys::Affinity::of_process(&cpus)?,
        })
    }
}

#[must_use]
pub struct HousekeepingGuard {
    _affinity: sys::Affinity,
    _memory: Option<sys::MemoryPolicy>,
}
