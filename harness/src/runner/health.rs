//! What spoils a measurement, each with what to do about it.

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use libbpf_rs::query::{LinkInfoIter, LinkTypeInfo};

use crate::files::read_setting;
use crate::machine::{self, Cpus};
use crate::record::{Clock, Unit};
use crate::signals;
use crate::testbed::Device;

/// A TSC read through a BPF helper takes 15 to 60 ns; HPET and ACPI PM take over 500.
const SLOW_CLOCK_NS: f64 = 150.0;
const BUSY_SHARE: f64 = 0.3;
/// Below this, the trimmed mean has discarded the rounds that it touched.
const STEAL_SHARE: f64 = 0.03;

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
        out.write_str(&match self {
            Self::Emulated => "this machine is emulated, so its times mean nothing: use `hookbench vm --clock instructions`".into(),
            Self::FrequencyScaling { cpu, governor } => format!(
                "frequency scaling: CPU {cpu} has the {governor} governor. Try `cpupower frequency-set -g performance`"
            ),
            Self::SlowClock { source, read_cost } => format!(
                "slow clock source: reading {source} takes {read_cost:.0} ns, which every figure includes. Use tsc if the machine has it"
            ),
            Self::BusyCpu { cpu, share } => format!(
                "CPU {cpu} was {:.0}% busy before the run. Stop the other work, or choose others with --cpus", share * 100.0
            ),
            Self::Steal { share } => format!(
                "steal time: the hypervisor took {:.0}% of the CPU time. Trust tails and rates less, or count with `hookbench vm`",
                share * 100.0
            ),
            Self::Tracer => "another BPF program, perhaps another hookbench, was on the netif_receive_skb tracepoint. \
                Its time may be in entry and total, and it slows the rates: detach it, or trust only the differences".into(),
            Self::Sniffer => "a sniffer is listening on the device. It clones every skb ahead of the tc hooks: stop it".into(),
            Self::RemoteNode { device, cpu } => {
                format!("the NIC is on NUMA node {device} and the CPU on node {cpu}. Choose CPUs beside it with --cpus")
            }
            Self::Drops(count) => format!(
                "the device dropped {count} packets on receive, which no figure covers. Send less, or enlarge its ring"
            ),
            Self::Shadowed(others) => format!(
                "already on the device and left alone: {}. What runs ahead of our tc arms is in their entry, and \
                 shadows them by ending the chain; packets kept from them count as lost", others.join(", ")
            ),
            Self::Repaired => "a killed run had left changes on the device; they have been undone".into(),
        })
    }
}

/// Takes a tenth of a second, to see whether the CPUs are idle.
pub fn of_machine(clock: &Clock, cpus: Cpus) -> Result<Vec<Warning>> {
    if clock.unit == Unit::Instructions {
        return Ok(Vec::new());
    }
    let mut warnings =
        Vec::from_iter((machine::platform() == machine::EMULATED).then_some(Warning::Emulated));
    if clock.read_cost > SLOW_CLOCK_NS {
        warnings.push(Warning::SlowClock {
            source: machine::clock_source().unwrap_or_default(),
            read_cost: clock.read_cost,
        });
    }
    let cpus = std::collections::BTreeSet::from([cpus.sender, cpus.receiver]);
    let before: Vec<Ticks> = cpus.iter().map(|cpu| Ticks::of(&format!("cpu{cpu}"))).collect();
    signals::sleep(Duration::from_millis(100))?;
    for (&cpu, before) in cpus.iter().zip(before) {
        let scaling = machine::governor(cpu).filter(|governor| governor != "performance");
        warnings.extend(scaling.map(|governor| Warning::FrequencyScaling { cpu, governor }));
        let share = Ticks::of(&format!("cpu{cpu}")).since(before).busy_share();
        warnings.extend((share > BUSY_SHARE).then_some(Warning::BusyCpu { cpu, share }));
    }
    Ok(warnings)
}

pub fn of_device(device: &Device, cpus: Cpus) -> Vec<Warning> {
    let nodes = device
        .numa_node()
        .zip(machine::numa_node(cpus.receiver))
        .filter(|(device, cpu)| device != cpu);
    let sniffer = device.netns.has_sniffer(device.ifindex).then_some(Warning::Sniffer);
    sniffer
        .into_iter()
        .chain(nodes.map(|(device, cpu)| Warning::RemoteNode { device, cpu }))
        .collect()
}

/// How many BPF programs are on the marker's tracepoint. Without CAP_SYS_ADMIN, it sees none.
pub fn tracers() -> usize {
    let is_tracer = |info: &LinkTypeInfo| matches!(info, LinkTypeInfo::RawTracepoint(t) if t.name == "netif_receive_skb");
    LinkInfoIter::default().filter(|link| is_tracer(&link.info)).count()
}

/// A line of /proc/stat: user, nice, system, idle, iowait, irq, softirq and steal.
#[derive(Clone, Copy)]
struct Ticks([f64; 8]);

impl Ticks {
    fn of(cpu: &str) -> Self {
        Self::parse(&read_setting("/proc/stat").unwrap_or_default(), cpu)
    }

    fn parse(stat: &str, cpu: &str) -> Self {
        let line = stat.lines().find_map(|line| line.strip_prefix(cpu)?.strip_prefix(' '));
        let mut numbers = line.unwrap_or_default().split_whitespace().flat_map(str::parse);
        Self([(); 8].map(|()| numbers.next().unwrap_or(0.0)))
    }

    fn since(self, before: Self) -> Self {
        Self(std::array::from_fn(|field| self.0[field] - before.0[field]))
    }

    fn share(self, fields: &[usize]) -> f64 {
        fields.iter().map(|&field| self.0[field]).sum::<f64>() / self.0.iter().sum::<f64>().max(1.0)
    }

    fn busy_share(self) -> f64 {
        self.share(&[0, 1, 2, 5, 6])
    }

    fn steal_share(self) -> f64 {
        self.share(&[7])
    }
}

/// Watches for what can be told only afterwards.
pub struct Watch {
    ticks: Ticks,
    /// An existing device, and its drops at the start.
    device: Option<(Device, u64)>,
}

impl Watch {
    pub fn start(device: Option<&Device>) -> Result<Self> {
        let existing = device.filter(|device| !device.netns.is_private);
        let device = existing
            .map(|device| device.counters().map(|now| (device.clone(), now.dropped)))
            .transpose()?;
        Ok(Self { ticks: Ticks::of("cpu"), device })
    }

    pub fn warnings(&self) -> Result<Vec<Warning>> {
        let share = Ticks::of("cpu").since(self.ticks).steal_share();
        let mut warnings =
            Vec::from_iter((share > STEAL_SHARE).then_some(Warning::Steal { share }));
        if let Some((device, before)) = &self.device {
            let drops = device.counters()?.dropped.saturating_sub(*before);
            warnings.extend((drops > 0).then_some(Warning::Drops(drops)));
        }
        Ok(warnings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_come_from_the_right_line_and_fields() {
        let before =
            "cpu  9 9 9 9 9 9 9 9 0 0\ncpu10 7 7 7 7 7 7 7 7\ncpu1 10 0 10 100 0 0 0 0 0 0";
        let after =
            "cpu  9 9 9 9 9 9 9 9 0 0\ncpu10 7 7 7 7 7 7 7 7\ncpu1 30 0 20 150 0 0 10 10 0 0";
        let ticks = Ticks::parse(after, "cpu1").since(Ticks::parse(before, "cpu1"));
        assert_eq!((ticks.busy_share(), ticks.steal_share()), (0.4, 0.1));
    }
}
