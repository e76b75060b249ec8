//! The facts about a machine that a reviewer asks for.

use std::{fmt, fs};

use super::{CPU_FOLDER, field, governor};
use crate::files::read_setting;
use crate::model::{Facts, fact};

pub fn facts() -> Facts {
    let mut facts = Facts::default();
    if let Some(release) = read_setting("/proc/sys/kernel/osrelease") {
        facts.set(
            fact::KERNEL,
            format!("{release} {}", std::env::consts::ARCH),
        );
    }
    facts.set(fact::CPU, cpus());
    facts.note("caches", caches());
    facts.set(fact::PLATFORM, platform().to_string());
    facts.merge(&super::kernel::facts());
    facts.set(fact::MITIGATIONS, mitigations());
    if let Some(source) = clock_source() {
        facts.note("clock source", source);
    }
    if let Some(governor) = governor(0) {
        facts.note("governor", governor);
    }
    if let Some(setting) = read_setting("/proc/sys/net/core/bpf_jit_enable") {
        facts.note("BPF JIT", if setting == "0" { "off" } else { "on" });
    }
    facts
}

fn cpus() -> String {
    let cpuinfo = read_setting("/proc/cpuinfo").unwrap_or_default();
    let count = cpuinfo
        .lines()
        .filter(|line| line.starts_with("processor"))
        .count();
    let model = field(&cpuinfo, "model name").unwrap_or("unknown model");
    match read_setting("/sys/devices/system/node/online") {
        Some(nodes) => format!("{count} x {model}, NUMA nodes {nodes}"),
        None => format!("{count} x {model}"),
    }
}

fn caches() -> String {
    const MEBIBYTE: u64 = 1 << 20;
    let describe = |(level, bytes): (u32, u64)| {
        if bytes.is_multiple_of(MEBIBYTE) {
            format!("L{level} {} MiB", bytes / MEBIBYTE)
        } else {
            format!("L{level} {} KiB", bytes >> 10)
        }
    };
    let all: Vec<String> = super::cpus::caches().into_iter().map(describe).collect();
    if all.is_empty() {
        "unknown".into()
    } else {
        all.join(", ")
    }
}

#[derive(PartialEq)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub enum Platform {
    Emulated,
    /// Bare metal, or a virtual machine whose CPUs are real.
    Native(String),
}

impl fmt::Display for Platform {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Emulated => out.write_str("emulated (QEMU TCG)"),
            Self::Native(description) => out.write_str(description),
        }
    }
}

#[cfg(target_arch = "x86_64")]
pub fn platform() -> Platform {
    const HYPERVISOR_LEAF: u32 = 0x4000_0000;
    if !super::has_cpu_flag("hypervisor") {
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
    let entries = fs::read_dir(format!("{CPU_FOLDER}/vulnerabilities"))
        .into_iter()
        .flatten();
    let mut found = Vec::new();
    for entry in entries.flatten() {
        let Some(state) = read_setting(entry.path()) else {
            continue;
        };
        if state != "Not affected" {
            let mut clauses = state.trim_start_matches("Mitigation: ").split([';', ',']);
            let first = clauses.next().unwrap_or_default();
            found.push(format!("{} ({first})", entry.file_name().display()));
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
