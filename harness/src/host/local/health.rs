//! Looks for what spoils a measurement.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use libbpf_rs::query::{LinkInfo, LinkInfoIter, LinkTypeInfo};

use crate::machine::{self, Cpus, Ticks};
use crate::model::Unit;
use crate::probe::gauge::Gauge;
use crate::record::{Clock, Warning};
use crate::signals;
use crate::testbed::Device;

/// A TSC read through a BPF helper takes 15 to 60 ns; HPET and ACPI PM take over 500.
const SLOW_CLOCK_NS: f64 = 150.0;
const BUSY_SHARE: f64 = 0.3;
/// Less than this is within the margins of most runs.
const STEAL_SHARE: f64 = 0.03;
/// With less, few windows are lost to other processes.
const OTHERS_SHARE: f64 = 0.05;
/// How long the CPUs are watched, to see whether they are idle.
const IDLE_CHECK: Duration = Duration::from_millis(100);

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

pub fn of_other_processes(gauge: &Gauge) -> Result<Vec<Warning>> {
    let shares = gauge.shares_of_others()?.into_iter();
    let large = shares.filter(|&(_, share)| share > OTHERS_SHARE);
    let warning = |(cpu, share)| Warning::OtherProcesses { cpu, share };
    Ok(large.map(warning).collect())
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
                warnings.push(Warning::Drops { count: drops });
            }
        }
        Ok(warnings)
    }
}
