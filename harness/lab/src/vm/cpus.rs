//! A guest's CPUs: emulated ones of a fixed model, or under KVM two of the host's.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use itertools::Itertools;

use hookbench_base::files::read_setting;
use hookbench_base::signals;
use hookbench_measure::host::local::health;
use hookbench_net::child::Child;
use hookbench_net::machine::{Cache, Load, MadeWay, Placement, Topology, Wish};
use hookbench_net::sys;
use hookbench_net::traffic::cold;
use hookbench_record::Record;
use hookbench_record::model::{Unit, fact};

/// The guest runs the host's libraries, which may be built for x86-64-v3. It is the same on every host, so
/// that counts can be compared. It has no ERMS or FSRM, with which the kernel would copy by `rep movsb`, a
/// byte to an instruction. With XSAVE but no XSAVEOPT, QEMU hangs the kernel.
const EMULATED_MODEL: &str = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,\
    +xsave,+xsaveopt,+avx,+avx2,+bmi1,+bmi2,+f16c,+fma,+abm,+movbe";

pub enum GuestCpus {
    Emulated,
    Kvm(Box<HostCpus>),
}

/// The same for every boot.
pub struct HostCpus {
    placement: Placement,
    /// By vCPU. The guest works on its last.
    of_vcpus: Vec<usize>,
    /// QEMU's other threads and its memory follow ours.
    _made_way: MadeWay,
}

impl GuestCpus {
    pub fn for_counting(unit: Unit) -> Result<Self> {
        if unit == Unit::Instructions {
            return Ok(Self::Emulated);
        }
        let placement = Placement::on_this_machine(&Wish::default(), Load::measure()?)?;
        let cpus = placement.cpus;
        Ok(Self::Kvm(Box::new(HostCpus {
            of_vcpus: cpus.distinct().into_iter().rev().collect(),
            _made_way: placement.make_way(&[cpus.sender], &[cpus.receiver])?,
            placement,
        })))
    }

    pub fn unit(&self) -> Unit {
        match self {
            Self::Emulated => Unit::Instructions,
            Self::Kvm(_) => Unit::Ns,
        }
    }

    fn host(&self) -> Option<&HostCpus> {
        match self {
            Self::Emulated => None,
            Self::Kvm(host) => Some(host),
        }
    }

    /// Words for QEMU's command line, and for the kernel's.
    pub fn settings(&self) -> (String, &'static str) {
        match self.host().map(|host| host.of_vcpus.len()) {
            Some(count) => (
                format!(
                    "-accel kvm -cpu host,host-cache-info=on -smp {count},sockets={count} -name hookbench,debug-threads=on"
                ),
                "",
            ),
            // One guest nanosecond is then one instruction. Calibrating and checking the APIC timer
            // would spin for most of the boot, so the guest does without it.
            None => (
                format!(
                    "-accel tcg -cpu {EMULATED_MODEL} -icount shift=0,sleep=off -smp 1 -rtc clock=vm"
                ),
                "tsc=reliable tsc_early_khz=1000000 nolapic_timer no_timer_check",
            ),
        }
    }

    /// Those that its payloads really pass through.
    pub fn caches(&self) -> Option<Vec<Cache>> {
        let placement = &self.host()?.placement;
        Some(placement.cpu(placement.cpus.sender).caches.clone())
    }

    /// An emulated guest's is the smallest, for which it has room anyway.
    pub fn cold_pool_bytes(&self) -> u64 {
        self.host()
            .map_or(0, |host| cold::pool_bytes(host.placement.cpus.sender))
    }

    /// Returns as soon as QEMU has made the vCPUs' threads, long before the guest has booted.
    pub fn pin(&self, qemu: &mut Child, limit: Duration) -> Result<()> {
        let Some(host) = self.host() else {
            return Ok(());
        };
        let process = Path::new("/proc").join(qemu.process.id().to_string());
        for (vcpu, &cpu) in host.of_vcpus.iter().enumerate() {
            let name = format!("CPU {vcpu}/KVM");
            let has_the_name = |id: &i32| {
                read_setting(process.join(format!("task/{id}/comm"))).as_ref() == Some(&name)
            };
            let thread = signals::wait_for(limit, || {
                qemu.check()?;
                Ok(sys::threads_of(&process).into_iter().find(has_the_name))
            })?;
            let thread = thread
                .with_context(|| format!("{} has no thread named {name} to pin", qemu.name))?;
            sys::pin_thread(thread, cpu)
                .with_context(|| format!("pinning vCPU {vcpu} to CPU {cpu}"))?;
        }
        Ok(())
    }

    /// Adds what a guest can't see of the CPUs that it ran on.
    pub fn describe(&self, record: &mut Record) {
        let Some(HostCpus {
            placement,
            of_vcpus,
            ..
        }) = self.host()
        else {
            return;
        };
        let cpus = BTreeSet::from_iter(of_vcpus.iter().copied());
        record
            .environment
            .merge(&Topology::of_this_machine().facts_of(&cpus));
        record.warnings.add(health::of_cpus(&cpus, &placement.load));
        let describe = |(vcpu, cpu)| format!("CPU {vcpu} is the host's CPU {cpu}");
        let on_host = of_vcpus.iter().enumerate().map(describe).join(", ");
        for case in &mut record.cases {
            let in_guest = case.facts.get(fact::PINNING).unwrap_or_default();
            case.facts
                .set(fact::PINNING, format!("{in_guest} ({on_host})"));
        }
    }
}
