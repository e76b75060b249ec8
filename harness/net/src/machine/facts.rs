//! The facts about a machine that a reviewer asks for.

use std::sync::LazyLock;

use super::{Topology, field};
use hookbench_base::files::{self, read_setting};
use hookbench_record::model::{Fact, Facts};

/// Read once, as the kernel is slow to produce it on a machine with many CPUs.
static CPUINFO: LazyLock<String> =
    LazyLock::new(|| read_setting("/proc/cpuinfo").unwrap_or_default());

/// Without those that differ from one CPU to the next, which [`Topology::facts_of`] has.
pub fn facts() -> Facts {
    let mut facts = Facts::default();
    if let Some(release) = read_setting("/proc/sys/kernel/osrelease") {
        facts.set(
            Fact::Kernel,
            format!("{release} {}", std::env::consts::ARCH),
        );
    }
    facts.set(Fact::Cpu, cpus());
    facts.set(Fact::Platform, platform());
    facts.merge(&super::kernel::facts());
    facts.set(Fact::Mitigations, mitigations());
    if let Some(source) = clock_source() {
        facts.set("clock source", source);
    }
    if let Some(setting) = read_setting("/proc/sys/net/core/bpf_jit_enable") {
        facts.set("BPF JIT", if setting == "0" { "off" } else { "on" });
    }
    facts
}

fn cpus() -> String {
    let mut model = field(&CPUINFO, "model name")
        .unwrap_or("unknown model")
        .to_string();
    // QEMU gives its model the same name with any features, and they decide which instructions run.
    if platform() == Platform::Emulated {
        let levels = [("avx2", " (x86-64-v3)"), ("sse4_2", " (x86-64-v2)")];
        let level = levels.into_iter().find(|(flag, _)| has_cpu_flag(flag));
        model.extend(level.map(|(_, level)| level));
    }
    Topology::of_this_machine().summary(&model)
}

pub fn has_cpu_flag(flag: &str) -> bool {
    let flags = field(&CPUINFO, "flags").unwrap_or_default();
    flags.split(' ').any(|known| known == flag)
}

#[derive(PartialEq, strum::Display)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub enum Platform {
    #[strum(to_string = "emulated (QEMU TCG)")]
    Emulated,
    /// Bare metal, or a virtual machine whose CPUs are real.
    #[strum(transparent)]
    Native(String),
}

#[cfg(target_arch = "x86_64")]
pub fn platform() -> Platform {
    const HYPERVISOR_LEAF: u32 = 0x4000_0000;
    if !has_cpu_flag("hypervisor") {
        return Platform::Native("bare metal".into());
    }
    let leaf = std::arch::x86_64::__cpuid(HYPERVISOR_LEAF);
    let signature = [leaf.ebx, leaf.ecx, leaf.edx].map(u32::to_le_bytes);
    match String::from_utf8_lossy(signature.as_flattened()).trim_matches('\0') {
        "TCGTCGTCGTCG" => Platform::Emulated,
        "KVMKVMKVM" => Platform::Native("virtual machine (KVM)".into()),
        other => Platform::Native(format!("virtual machine ({other})")),
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub fn platform() -> Platform {
    let vendor = read_setting("/sys/class/dmi/id/sys_vendor");
    Platform::Native(vendor.unwrap_or_else(|| "unknown".into()))
}

/// Each vulnerability that affects the CPU, with the first clause of what is done about it.
fn mitigations() -> String {
    let mut found = Vec::new();
    for path in files::dir_entries("/sys/devices/system/cpu/vulnerabilities".as_ref()) {
        let Some(state) = read_setting(&path) else {
            continue;
        };
        if state != "Not affected" {
            let mut clauses = state.trim_start_matches("Mitigation: ").split([';', ',']);
            let first = clauses.next().unwrap_or_default();
            found.push(format!("{} ({first})", files::name_of(&path)));
        }
    }
    found.sort();
    if found.is_empty() {
        "none reported".into()
    } else {
        found.join(", ")
    }
}

pub fn clock_source() -> Option<String> {
    read_setting("/sys/devices/system/clocksource/clocksource0/current_clocksource")
}
