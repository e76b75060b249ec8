//! What spoils a measurement, each with what to do about it.

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use libbpf_rs::query::{LinkInfoIter, LinkTypeInfo};

use crate::machine::{self, Cpus, Ticks};
use crate::model::{Condition, Unit};
use crate::record::Clock;
use crate::signals;
use crate::testbed::Device;

/// A TSC read through a BPF helper takes 15 to 60 ns; HPET and ACPI PM take over 500.
const SLOW_CLOCK_NS: f64 = 150.0;
const BUSY_SHARE: f64 = 0.3;
/// Below this, the trimmed mean has discarded the rounds that it touched.
const STEAL_SHARE: f64 = 0.03;
/// How long the CPUs are watched, to see whether they are idle.
const IDLE_CHECK: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, PartialEq)]
pub enum Warning {
    Emulated,
    FrequencyScaling { cpu: usize, governor: String },
    SlowClock { source: String, read_cost: f64 },
    BusyCpu { cpu: usize, share: f64 },
    Steal { share: f64 },
    Tracer,
    Sniffer,
    RemoteNode { device: u32, cpu: u32 },
    Drops(u64),
    Shadowed(Vec<String>),
    Repaired,
}

impl fmt::Display for Warning {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Emulated => write!(
                out,
                "{}, so its times mean nothing: use `hookbench vm --clock instructions`",
                Condition::Emulated
            ),
            Self::FrequencyScaling { cpu, governor } => write!(
                out,
                "frequency scaling: CPU {cpu} has the {governor} governor. Try \
                 `cpupower frequency-set -g performance`"
            ),
            Self::SlowClock { source, read_cost } => write!(
                out,
                "slow clock source: reading {source} takes {read_cost:.0} ns, which every \
                 figure includes. Use tsc if the machine has it"
            ),
            Self::BusyCpu { cpu, share } => write!(
                out,
                "CPU {cpu} was {:.0}% busy before the run. Stop the other work, or choose \
                 others with --cpus",
                share * 100.0
            ),
            Self::Steal { share } => write!(
                out,
                "steal time: the hypervisor took {:.0}% of the CPU time. Trust tails and rates \
                 less, or count with `hookbench vm`",
                share * 100.0
            ),
            Self::Tracer => write!(
                out,
                "another BPF program, perhaps another hookbench, was on the netif_receive_skb \
                 tracepoint. Its time may be in entry and total, and it slows the rates: detach \
                 it, or trust only the differences"
            ),
            Self::Sniffer => write!(
                out,
                "{}. It clones every skb ahead of the tc hooks: stop it",
                Condition::Sniffer
            ),
            Self::RemoteNode { device, cpu } => write!(
                out,
                "the NIC is on NUMA node {device} and the CPU on node {cpu}. Choose CPUs beside \
                 it with --cpus"
            ),
            Self::Drops(count) => write!(
                out,
                "the device dropped {count} packets on receive, which no figure covers. Send \
                 less, or enlarge its ring"
            ),
            Self::Shadowed(others) => write!(
                out,
                "{}: {}. What runs ahead of our tc arms is in \
                 their entry, and shadows them by ending the chain; packets kept from them count \
                 as lost",
                Condition::OthersAhead,
                others.join(", ")
            ),
            Self::Repaired => write!(
                out,
                "a killed run had left changes on the device; they have been undone"
            ),
        }
    }
}

/// As a result keeps them.
pub fn to_text(warnings: &[Warning]) -> Vec<String> {
    warnings.iter().map(Warning::to_string).collect()
}

pub fn of_machine(clock: &Clock, cpus: Cpus) -> Result<Vec<Warning>> {
    let mut warnings = Vec::new();
    if clock.unit == Unit::Instructions {
        return Ok(warnings);
    }
    if machine::platform() == machine::Platform::Emulated {
        warnings.push(Warning::Emulated);
    }
    if clock.read_cost > SLOW_CLOCK_NS {
        let source = machine::clock_source().unwrap_or_default();
        warnings.push(Warning::SlowClock {
            source,
            read_cost: clock.read_cost,
        });
    }
    let cpus = cpus.distinct();
    let before: Vec<Ticks> = cpus.iter().map(|&cpu| Ticks::of_cpu(cpu)).collect();
    signals::sleep(IDLE_CHECK)?;
    for (&cpu, before) in cpus.iter().zip(before) {
        if let Some(governor) = machine::governor(cpu)
            && governor != "performance"
        {
            warnings.push(Warning::FrequencyScaling { cpu, governor });
        }
        let share = Ticks::of_cpu(cpu).busy_share_since(before);
        if share > BUSY_SHARE {
            warnings.push(Warning::BusyCpu { cpu, share });
        }
    }
    Ok(warnings)
}

pub fn of_device(device: &Device, cpus: Cpus) -> Vec<Warning> {
    let mut warnings = Vec::new();
    if device.netns.has_sniffer(device.ifindex) {
        warnings.push(Warning::Sniffer);
    }
    if let Some(device) = device.numa_node()
        && let Some(cpu) = machine::numa_node(cpus.receiver)
        && device != cpu
    {
        warnings.push(Warning::RemoteNode { device, cpu });
    }
    warnings
}

/// Whether a BPF program is on the marker's tracepoint. Without CAP_SYS_ADMIN, it sees none.
pub fn has_tracer() -> bool {
    LinkInfoIter::default().any(|link| match link.info {
        LinkTypeInfo::RawTracepoint(tracepoint) => tracepoint.name == "netif_receive_skb",
        _ => false,
    })
}

/// Watches for what can be told only afterwards.
pub struct Watch {
    ticks: Ticks,
    /// An existing device, and its drops at the start.
    device: Option<(Device, u64)>,
}

impl Watch {
    pub fn start(existing: Option<&Device>) -> Result<Self> {
        let mut watch = Self {
            ticks: Ticks::of_all_cpus(),
            device: None,
        };
        if let Some(device) = existing {
            watch.device = Some((device.clone(), device.counters()?.dropped));
        }
        Ok(watch)
    }

    pub fn warnings(&self) -> Result<Vec<Warning>> {
        let mut warnings = Vec::new();
        let share = Ticks::of_all_cpus().steal_share_since(self.ticks);
        if share > STEAL_SHARE {
            warnings.push(Warning::Steal { share });
        }
        if let Some((device, before)) = &self.device {
            let drops = device.counters()?.dropped.saturating_sub(*before);
            if drops > 0 {
                warnings.push(Warning::Drops(drops));
            }
        }
        Ok(warnings)
    }
}
