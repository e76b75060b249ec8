//! What spoils a measurement, each with what to do about it.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use anyhow::Result;
use libbpf_rs::query::{LinkInfo, LinkInfoIter, LinkTypeInfo};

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
    RemoteNode { device: u32, cpu: usize, node: u32 },
    Drops(u64),
    Shadowed(Vec<String>),
    Repaired(String),
    NoCarrier,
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
            Self::RemoteNode { device, cpu, node } => write!(
                out,
                "the NIC is on NUMA node {device}, and CPU {cpu}, which handles its packets, on node {node}. \
                 Move its interrupts, or choose CPUs beside it with --cpus"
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
            Self::Repaired(steps) => write!(
                out,
                "a killed run had left changes on the device; they have been undone: {steps}"
            ),
            Self::NoCarrier => write!(
                out,
                "the link had no carrier when the run ended: check it before you rely on it"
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
    warnings.extend(of_cpus(cpus.distinct(), &Load::measure()?));
    Ok(warnings)
}

/// How busy each CPU was before any traffic of ours.
#[derive(Default)]
pub struct Load(Vec<f64>);

impl Load {
    pub fn measure() -> Result<Self> {
        let cpus = 0..libbpf_rs::num_possible_cpus()?;
        let before: Vec<Ticks> = cpus.clone().map(Ticks::of_cpu).collect();
        signals::sleep(IDLE_CHECK)?;
        Ok(Self(
            cpus.map(|cpu| Ticks::of_cpu(cpu).busy_share_since(before[cpu]))
                .collect(),
        ))
    }
}

pub fn of_cpus(cpus: impl IntoIterator<Item = usize>, load: &Load) -> Vec<Warning> {
    let mut warnings = Vec::new();
    for cpu in cpus {
        if let Some(governor) = machine::governor(cpu)
            && governor != "performance"
        {
            warnings.push(Warning::FrequencyScaling { cpu, governor });
        }
        if let Some(&share) = load.0.get(cpu)
            && share > BUSY_SHARE
        {
            warnings.push(Warning::BusyCpu { cpu, share });
        }
    }
    warnings
}

pub fn of_device(device: &Device) -> Option<Warning> {
    device
        .netns
        .has_sniffer(device.ifindex)
        .then_some(Warning::Sniffer)
}

/// Names the first of the CPUs that is on another node than the device.
pub fn of_placement(device: &Device, cpus: &BTreeSet<usize>) -> Option<Warning> {
    let device = device.hardware().iter().find_map(Device::numa_node)?;
    cpus.iter().find_map(|&cpu| {
        let node = machine::numa_node(cpu)?;
        (node != device).then_some(Warning::RemoteNode { device, cpu, node })
    })
}

/// How many BPF programs are on the marker's tracepoint. Without CAP_SYS_ADMIN, it sees none.
pub fn count_tracers() -> usize {
    let is_on_it = |link: &LinkInfo| match &link.info {
        LinkTypeInfo::RawTracepoint(tracepoint) => tracepoint.name == "netif_receive_skb",
        _ => false,
    };
    LinkInfoIter::default().filter(is_on_it).count()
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
