//! The host CPUs that a KVM guest's vCPUs are pinned to.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use itertools::Itertools;

use hookbench_base::files::read_setting;
use hookbench_base::signals;
use hookbench_measure::host::local::health;
use hookbench_net::child::Child;
use hookbench_net::machine::{
    CpuCache, CpuLoad, HousekeepingGuard, Placement, PlacementRequest, Topology,
};
use hookbench_net::sys;
use hookbench_net::traffic::cold;
use hookbench_record::Record;
use hookbench_record::model::Fact;

/// Chosen once, so that every boot gets the same.
pub struct KvmCpus {
    placement: Placement,
    /// Indexed by vCPU. The guest sends on its last.
    pub host_cpus: Vec<usize>,
    /// QEMU inherits our CPU affinity and memory policy for its other threads.
    _housekeeping: HousekeepingGuard,
}

impl KvmCpus {
    pub fn choose() -> Result<Self> {
        let placement =
            Placement::on_this_machine(&PlacementRequest::default(), CpuLoad::measure()?)?;
        let cpus = placement.cpus;
        Ok(Self {
            host_cpus: cpus.distinct().into_iter().rev().collect(),
            _housekeeping: placement.confine_other_threads(&[cpus.sender], &[cpus.receiver])?,
            placement,
        })
    }

    /// The host's caches, which the guest's payloads really pass through.
    pub fn caches(&self) -> Vec<CpuCache> {
        let sender = self.placement.cpus.sender;
        self.placement.cpu(sender).caches.clone()
    }

    pub fn cold_pool_bytes(&self) -> u64 {
        cold::payload_file_bytes(self.placement.cpus.sender)
    }

    /// Returns as soon as QEMU has created the vCPU threads, long before the guest has booted.
    pub fn pin(&self, qemu: &mut Child, timeout: Duration) -> Result<()> {
        let process = Path::new("/proc").join(qemu.process.id().to_string());
        for (vcpu, &cpu) in self.host_cpus.iter().enumerate() {
            let name = format!("CPU {vcpu}/KVM");
            let is_vcpu = |id: &i32| {
                read_setting(process.join(format!("task/{id}/comm"))).as_ref() == Some(&name)
            };
            let thread = signals::wait_for(timeout, || {
                qemu.check()?;
                Ok(sys::threads_of(&process).into_iter().find(is_vcpu))
            })?
            .with_context(|| format!("{} has no thread named {name} to pin", qemu.name))?;
            sys::pin_thread(thread, cpu)
                .with_context(|| format!("pinning vCPU {vcpu} to CPU {cpu}"))?;
        }
        Ok(())
    }

    /// Adds the facts and warnings about the host CPUs, which a guest can't see.
    pub fn describe(&self, record: &mut Record) {
        let cpus = BTreeSet::from_iter(self.host_cpus.iter().copied());
        let facts = Topology::of_this_machine().facts_of(&cpus);
        record.environment.merge(&facts);
        let warnings = health::of_cpus(&cpus, &self.placement.load);
        record.warnings.add(warnings);
        let describe = |(vcpu, cpu)| format!("CPU {vcpu} is the host's CPU {cpu}");
        let on_host = self.host_cpus.iter().enumerate().map(describe).join(", ");
        for case in &mut record.cases {
            let in_guest = case.facts.get(Fact::Pinning).unwrap_or_default();
            case.facts
                .set(Fact::Pinning, format!("{in_guest} ({on_host})"));
        }
    }
}
