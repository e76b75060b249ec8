//! The CPUs: which to use, how they are set up, and what they have been doing.

use std::fs;

use anyhow::Result;

use super::{CPU_FOLDER, field};
use crate::error::ensure_usage;
use crate::files::read_setting;
use crate::sys;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Cpus {
    pub sender: usize,
    pub receiver: usize,
}

impl Cpus {
    /// One CPU, or two.
    pub fn distinct(self) -> Vec<usize> {
        let mut all = vec![self.sender, self.receiver];
        all.dedup();
        all
    }

    /// Without a wish, two different cores from the top: CPU 0 takes most of the housekeeping.
    pub fn choose(wanted: &[usize]) -> Result<Self> {
        let allowed = sys::allowed_cpus()?;
        let is_usable = wanted.len() <= 2 && wanted.iter().all(|cpu| allowed.contains(cpu));
        ensure_usage!(is_usable, "--cpus takes one or two of the CPUs {allowed:?}");
        if let (Some(&sender), Some(&receiver)) = (wanted.first(), wanted.last()) {
            return Ok(Self { sender, receiver });
        }
        let sender = allowed[allowed.len() - 1];
        let senders_core = core_of(sender);
        let on_other_core = allowed
            .iter()
            .rev()
            .find(|&&cpu| core_of(cpu) != senders_core);
        Ok(Self {
            sender,
            receiver: *on_other_core.unwrap_or(&allowed[0]),
        })
    }
}

/// The CPUs that share a core with this one, as the kernel lists them.
fn core_of(cpu: usize) -> Option<String> {
    read_setting(format!(
        "{CPU_FOLDER}/cpu{cpu}/topology/thread_siblings_list"
    ))
}

pub fn has_cpu_flag(flag: &str) -> bool {
    let cpuinfo = read_setting("/proc/cpuinfo").unwrap_or_default();
    let flags = field(&cpuinfo, "flags").unwrap_or_default();
    flags.split(' ').any(|known| known == flag)
}

/// The caches that hold data, innermost first: the level of each, and its size in bytes.
pub(super) fn caches() -> Vec<(u32, u64)> {
    let mut caches = Vec::new();
    for index in 0.. {
        let read = |name| read_setting(format!("{CPU_FOLDER}/cpu0/cache/index{index}/{name}"));
        let Some(kind) = read("type") else { break };
        let level = read("level").and_then(|level| level.parse().ok());
        let kibibytes = read("size").and_then(|size| size.strip_suffix('K')?.parse::<u64>().ok());
        if kind != "Instruction"
            && let (Some(level), Some(kibibytes)) = (level, kibibytes)
        {
            caches.push((level, kibibytes << 10));
        }
    }
    caches
}

pub fn largest_cache_bytes() -> Option<u64> {
    caches().into_iter().map(|(_, bytes)| bytes).max()
}

pub fn governor(cpu: usize) -> Option<String> {
    read_setting(format!("{CPU_FOLDER}/cpu{cpu}/cpufreq/scaling_governor"))
}

pub fn numa_node(cpu: usize) -> Option<u32> {
    let mut entries = fs::read_dir(format!("{CPU_FOLDER}/cpu{cpu}"))
        .ok()?
        .flatten();
    entries.find_map(|entry| {
        entry
            .file_name()
            .to_str()?
            .strip_prefix("node")?
            .parse()
            .ok()
    })
}

/// One line of /proc/stat: how a CPU, or all of them, has spent its time since the boot.
#[derive(Clone, Copy)]
pub struct Ticks {
    busy: f64,
    stolen: f64,
    all: f64,
}

impl Ticks {
    pub fn of_cpu(cpu: usize) -> Self {
        Self::read(&format!("cpu{cpu}"))
    }

    pub fn of_all_cpus() -> Self {
        Self::read("cpu")
    }

    fn read(name: &str) -> Self {
        Self::parse(&read_setting("/proc/stat").unwrap_or_default(), name)
    }

    fn parse(stat: &str, name: &str) -> Self {
        let line = stat
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        let mut numbers = line
            .unwrap_or_default()
            .split_whitespace()
            .flat_map(str::parse);
        let [user, nice, system, idle, iowait, irq, softirq, stolen] =
            std::array::from_fn(|_| numbers.next().unwrap_or(0.0));
        let busy = user + nice + system + irq + softirq;
        Self {
            busy,
            stolen,
            all: busy + stolen + idle + iowait,
        }
    }

    pub fn busy_share_since(self, before: Self) -> f64 {
        (self.busy - before.busy) / (self.all - before.all).max(1.0)
    }

    pub fn steal_share_since(self, before: Self) -> f64 {
        (self.stolen - before.stolen) / (self.all - before.all).max(1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_come_from_the_right_line_and_fields() {
        let others = "cpu  9 9 9 9 9 9 9 9 0 0\ncpu10 7 7 7 7 7 7 7 7";
        let before = Ticks::parse(&format!("{others}\ncpu1 10 0 10 100 0 0 0 0 0 0"), "cpu1");
        let after = Ticks::parse(&format!("{others}\ncpu1 30 0 20 150 0 0 10 10 0 0"), "cpu1");
        assert_eq!(after.busy_share_since(before), 0.4);
        assert_eq!(after.steal_share_since(before), 0.1);
    }
}
