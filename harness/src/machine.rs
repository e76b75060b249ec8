//! Facts about this machine that a reviewer asks for. None of them names or locates it.

use std::fs;
use std::net::IpAddr;

use anyhow::{Result, bail};

use crate::error::ensure_usage;
use crate::files::read_setting;
use crate::record::Facts;
use crate::sys;

const CPU: &str = "/sys/devices/system/cpu";

pub fn facts() -> Facts {
    let release = read_setting("/proc/sys/kernel/osrelease");
    let cpuinfo = read_setting("/proc/cpuinfo").unwrap_or_default();
    let cpus = cpuinfo.lines().filter(|line| line.starts_with("processor")).count();
    let model = field(&cpuinfo, "model name").unwrap_or("unknown model");
    let nodes = read_setting("/sys/devices/system/node/online");
    let jit = read_setting("/proc/sys/net/core/bpf_jit_enable")
        .map(|on| if on == "0" { "off" } else { "on" }.into());
    let facts = [
        ("kernel", release.map(|release| format!("{release} {}", std::env::consts::ARCH))),
        (
            "cpu",
            Some(format!(
                "{cpus} x {model}{}",
                nodes.map(|n| format!(", NUMA nodes {n}")).unwrap_or_default()
            )),
        ),
        ("platform", Some(platform())),
        ("mitigations", Some(mitigations())),
        ("clock source", clock_source()),
        ("governor", governor(0)),
        ("BPF JIT", jit),
    ];
    facts.into_iter().filter_map(|(name, fact)| Some((name.into(), fact?))).collect()
}

/// The value of the first `name: value` line.
fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines()
        .filter_map(|line| line.split_once(':'))
        .find(|(key, _)| key.trim() == name)
        .map(|(_, value)| value.trim())
}

pub fn has_cpu_flag(flag: &str) -> bool {
    let cpuinfo = read_setting("/proc/cpuinfo").unwrap_or_default();
    field(&cpuinfo, "flags").is_some_and(|flags| flags.split(' ').any(|known| known == flag))
}

pub const EMULATED: &str = "emulated (QEMU TCG)";

#[cfg(target_arch = "x86_64")]
pub fn platform() -> String {
    if !has_cpu_flag("hypervisor") {
        return "bare metal".into();
    }
    let leaf = std::arch::x86_64::__cpuid(0x4000_0000);
    let signature = [leaf.ebx, leaf.ecx, leaf.edx].map(u32::to_le_bytes);
    match String::from_utf8_lossy(signature.as_flattened()).trim_matches('\0') {
        "TCGTCGTCGTCG" => EMULATED.into(),
        "KVMKVMKVM" => "virtual machine (KVM)".into(),
        other => format!("virtual machine ({other})"),
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub fn platform() -> String {
    read_setting("/sys/class/dmi/id/sys_vendor").unwrap_or_else(|| "unknown".into())
}

/// Each vulnerability that affects the CPU, with the first clause of what is done about it.
fn mitigations() -> String {
    let entries = fs::read_dir(format!("{CPU}/vulnerabilities")).into_iter().flatten().flatten();
    let mut found: Vec<String> = entries
        .filter_map(|entry| {
            let state = read_setting(entry.path()).filter(|state| state != "Not affected")?;
            let first =
                state.trim_start_matches("Mitigation: ").split([';', ',']).next()?.to_string();
            Some(format!("{} ({first})", entry.file_name().display()))
        })
        .collect();
    found.sort();
    if found.is_empty() { "none reported".into() } else { found.join(", ") }
}

pub fn clock_source() -> Option<String> {
    read_setting("/sys/devices/system/clocksource/clocksource0/current_clocksource")
}

pub fn governor(cpu: usize) -> Option<String> {
    read_setting(format!("{CPU}/cpu{cpu}/cpufreq/scaling_governor"))
}

pub fn numa_node(cpu: usize) -> Option<u32> {
    let entries = fs::read_dir(format!("{CPU}/cpu{cpu}")).ok()?.flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok())
        .next()
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Cpus {
    pub sender: usize,
    pub receiver: usize,
}

impl Cpus {
    /// Without a wish, two different cores from the top: CPU 0 takes most of the housekeeping.
    pub fn choose(wanted: &[usize]) -> Result<Self> {
        let allowed = sys::allowed_cpus()?;
        let is_usable = wanted.len() <= 2 && wanted.iter().all(|cpu| allowed.contains(cpu));
        ensure_usage!(is_usable, "--cpus takes one or two of the CPUs {allowed:?}");
        if let (Some(&sender), Some(&receiver)) = (wanted.first(), wanted.last()) {
            return Ok(Self { sender, receiver });
        }
        let core =
            |cpu: &usize| read_setting(format!("{CPU}/cpu{cpu}/topology/thread_siblings_list"));
        let sender = allowed[allowed.len() - 1];
        let other_core = allowed.iter().rev().find(|cpu| core(cpu) != core(&sender));
        Ok(Self { sender, receiver: *other_core.unwrap_or(&allowed[0]) })
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Capability {
    NetAdmin = 12,
    NetRaw = 13,
    SysAdmin = 21,
    Perfmon = 38,
    Bpf = 39,
}

/// Names what is missing of `needed`.
pub fn require_capabilities(needed: &[Capability]) -> Result<()> {
    use Capability::*;
    let status = read_setting("/proc/self/status").unwrap_or_default();
    let bits =
        field(&status, "CapEff").and_then(|hex| u64::from_str_radix(hex, 16).ok()).unwrap_or(0);
    let has = |capability: Capability| bits >> capability as u32 & 1 == 1;
    let missing = needed
        .iter()
        .filter(|&&needed| !(has(needed) || matches!(needed, Bpf | Perfmon) && has(SysAdmin)));
    let names: Vec<&str> = missing
        .map(|capability| match capability {
            NetAdmin => "CAP_NET_ADMIN",
            NetRaw => "CAP_NET_RAW",
            SysAdmin => "CAP_SYS_ADMIN",
            Perfmon => "CAP_PERFMON",
            Bpf => "CAP_BPF",
        })
        .collect();
    if !names.is_empty() {
        bail!("missing privileges ({}): run it as root, for example with sudo", names.join(", "));
    }
    Ok(())
}

pub fn require_btf() -> Result<()> {
    let path = sys::btf::KERNEL_BTF;
    if fs::metadata(path).map_or(0, |file| file.len()) == 0 {
        bail!("this kernel has no BTF at {path}: use one built with CONFIG_DEBUG_INFO_BTF=y");
    }
    Ok(())
}

/// The client and the server of the SSH session that we run under. sudo drops the variable,
/// so our ancestors are asked as well.
pub fn ssh_session() -> Option<[IpAddr; 2]> {
    let parent = |pid: &String| {
        Some(field(&read_setting(format!("/proc/{pid}/status"))?, "PPid")?.to_string())
    };
    std::iter::successors(Some("self".to_string()), parent).take(64).find_map(|pid| {
        let environment = fs::read(format!("/proc/{pid}/environ")).ok()?;
        let value = environment
            .split(|&byte| byte == 0)
            .find_map(|entry| entry.strip_prefix(b"SSH_CONNECTION="))?;
        let words: Vec<&str> = std::str::from_utf8(value).ok()?.split(' ').collect();
        let address = |at: usize| {
            words.get(at)?.split('%').next()?.parse::<IpAddr>().ok().map(|ip| ip.to_canonical())
        };
        Some([address(0)?, address(2)?])
    })
}
