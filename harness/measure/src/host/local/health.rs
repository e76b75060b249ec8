//! Warnings about conditions on this machine that distort a measurement.

use std::collections::BTreeSet;

use libbpf_rs::query::{LinkInfo, LinkInfoIter, LinkTypeInfo};

use crate::probe::smt::SmtProbe;
use hookbench_net::machine::{self, CpuLoad, Topology};
use hookbench_net::testbed::Device;
use hookbench_record::model::Unit;
use hookbench_record::{Clock, Warning};

/// A TSC read through a BPF helper takes 15 to 60 ns; HPET and ACPI PM take over 500.
const SLOW_CLOCK_NS: f64 = 150.0;
/// Less steal time than this is within the margins of most runs.
const STEAL_SHARE: f64 = 0.03;
/// If other processes take less of a CPU than this, few windows are lost to them.
const OTHERS_SHARE: f64 = 0.05;

pub(super) fn of_clock(clock: &Clock) -> Vec<Warning> {
    let mut warnings = Vec::new();
    if clock.unit == Unit::Instructions {
        return warnings;
    }
    if machine::platform() == machine::Platform::Emulated {
        warnings.push(Warning::Emulated);
    }
    if clock.read_cost > SLOW_CLOCK_NS {
        warnings.push(Warning::SlowClock {
            source: machine::clock_source().unwrap_or_default(),
            read_cost: clock.read_cost,
        });
    }
    warnings
}

/// `load` is from before any traffic of ours.
pub fn of_cpus(cpus: &BTreeSet<usize>, load: &CpuLoad) -> Vec<Warning> {
    let mut warnings = Vec::new();
    for &cpu in cpus {
        let known = Topology::of_this_machine().cpu(cpu);
        let governor = known.and_then(|cpu| cpu.governor.clone());
        if let Some(governor) = governor.filter(|governor| governor != "performance") {
            warnings.push(Warning::FrequencyScaling { cpu, governor });
        }
        warnings.extend(load.busy(cpu).map(|share| Warning::BusyCpu { cpu, share }));
    }
    warnings
}

/// Names the one of `cpus` with the most steal time. `load` covers the measurement.
pub(super) fn of_steal(cpus: &BTreeSet<usize>, load: &CpuLoad) -> Option<Warning> {
    let shares = cpus.iter().map(|&cpu| (cpu, load.stolen(cpu)));
    let (cpu, share) = shares.max_by(|a, b| a.1.total_cmp(&b.1))?;
    (share > STEAL_SHARE).then_some(Warning::Steal { cpu, share })
}

pub(super) fn of_other_processes(probe: &SmtProbe) -> impl Iterator<Item = Warning> {
    let shares = probe.shares_of_others();
    let large = shares.filter(|&(_, share)| share > OTHERS_SHARE);
    large.map(|(cpu, share)| Warning::BusyCpu { cpu, share })
}

pub(super) fn of_device(device: &Device) -> Option<Warning> {
    let has_sniffer = device.netns.has_sniffer(device.ifindex);
    has_sniffer.then_some(Warning::Sniffer)
}

/// Names the first of the CPUs that is on another node than the device.
pub(super) fn of_placement(device: &Device, cpus: &BTreeSet<usize>) -> Option<Warning> {
    let device = device.numa_node()?;
    cpus.iter().find_map(|&cpu| {
        let node = Topology::of_this_machine().cpu(cpu)?.node?;
        (node != device).then_some(Warning::RemoteNode { device, cpu, node })
    })
}

/// How many BPF programs are on the marker's tracepoint. Without CAP_SYS_ADMIN, it sees none.
pub(super) fn count_tracers() -> usize {
    let is_on_it = |link: &LinkInfo| match &link.info {
        LinkTypeInfo::RawTracepoint(tracepoint) => tracepoint.name == "netif_receive_skb",
        _ => false,
    };
    LinkInfoIter::default().filter(is_on_it).count()
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn steal_is_that_of_the_working_cpus() {
        let stat = |idle: u32, stolen_from_31: u32| {
            let line = |cpu| {
                let stolen = if cpu == 31 { stolen_from_31 } else { 0 };
                format!("cpu{cpu} 0 0 0 {} 0 0 0 {stolen} 0 0", idle - stolen)
            };
            machine::Ticks::parse(&(0..32).map(line).join("\n"))
        };
        let load = stat(100, 50).since(&stat(0, 0));
        let warning = of_steal(&[30, 31].into(), &load).unwrap();
        assert!(
            warning.to_string().contains("took 50% of CPU 31's time"),
            "{warning}"
        );
        assert_eq!(of_steal(&[30].into(), &load), None);
    }
}
