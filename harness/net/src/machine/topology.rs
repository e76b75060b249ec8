//! The CPUs as sysfs describes them: their cores, kinds, caches, nodes and isolation.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::OnceLock;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::midr;
use hookbench_base::files::{self, read_setting};
use hookbench_record::model::{Fact, Facts};

/// Favoured cores boost up to 10% higher than others of their type. A smaller type is 25% slower.
const MIN_SPEED_RATIO: f64 = 0.85;

static OF_THIS_MACHINE: OnceLock<Topology> = OnceLock::new();

#[derive(Debug, Default)]
pub struct Topology {
    /// The online CPUs, by number.
    cpus: BTreeMap<usize, Cpu>,
    /// The NUMA distance matrix. Empty on a kernel without NUMA.
    distances: BTreeMap<u32, BTreeMap<u32, u32>>,
}

#[derive(Debug, Clone, Default)]
pub struct Cpu {
    pub number: usize,
    /// The lowest-numbered of its SMT siblings, which identifies the core.
    pub core: usize,
    pub node: Option<u32>,
    /// The data and unified caches, innermost first.
    pub caches: Vec<CpuCache>,
    pub governor: Option<String>,
    /// By `isolcpus`.
    is_isolated: bool,
    is_nohz_full: bool,
    core_type: Option<CoreType>,
    /// Only on arm64.
    model: Option<String>,
    /// `cpu_capacity`, where the fastest CPU has 1024. 0 if unknown.
    capacity: u64,
    /// 0 where it isn't known.
    max_khz: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct CpuCache {
    level: u32,
    pub bytes: u64,
    /// The lowest of the CPUs that share it.
    first_cpu: usize,
}

/// On Intel's hybrid processors, each has a PMU of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
enum CoreType {
    #[strum(to_string = "low-power core")]
    LowPower,
    #[strum(to_string = "efficiency core")]
    Efficiency,
    #[strum(to_string = "performance core")]
    Performance,
}

const PMUS: [(&str, CoreType); 3] = [
    ("cpu_lowpower", CoreType::LowPower),
    ("cpu_atom", CoreType::Efficiency),
    ("cpu_core", CoreType::Performance),
];

impl Topology {
    pub fn of_this_machine() -> &'static Self {
        OF_THIS_MACHINE.get_or_init(|| Self::read("/sys".as_ref()))
    }

    /// For a guest, whose caches QEMU may have made up: uses the host's. Call before any other use.
    pub fn adopt_caches(caches: &[CpuCache]) {
        let mut topology = Self::read("/sys".as_ref());
        for cpu in topology.cpus.values_mut() {
            cpu.caches = caches.to_vec();
        }
        OF_THIS_MACHINE.get_or_init(|| topology);
    }

    pub fn read(sysfs: &Path) -> Self {
        let system = sysfs.join("devices/system");
        let isolated = read_list(&system.join("cpu/isolated"));
        let nohz_full = read_list(&system.join("cpu/nohz_full"));
        let of_pmu = |name: &str| read_list(&sysfs.join("devices").join(name).join("cpus"));
        let types = PMUS.map(|(name, core_type)| (core_type, of_pmu(name)));
        let nodes = numbered(&system.join("node"), "node");
        let of_node = |node: &usize| system.join(format!("node/node{node}"));
        let members: Vec<(u32, BTreeSet<usize>)> = nodes
            .iter()
            .map(|node| (*node as u32, read_list(&of_node(node).join("cpulist"))))
            .collect();

        let mut topology = Self::default();
        for number in numbered(&system.join("cpu"), "cpu") {
            let folder = system.join(format!("cpu/cpu{number}"));
            let read = |name| read_setting(folder.join(name));
            if read("online").as_deref() == Some("0") {
                continue;
            }
            let amount = |name| read(name).and_then(|text| text.parse().ok()).unwrap_or(0);
            let threads = read_list(&folder.join("topology/thread_siblings_list"));
            let cpu = Cpu {
                number,
                core: threads.first().copied().unwrap_or(number),
                node: group_of(&members, number),
                caches: read_caches(&folder.join("cache"), number),
                governor: read("cpufreq/scaling_governor"),
                is_isolated: isolated.contains(&number),
                is_nohz_full: nohz_full.contains(&number),
                core_type: group_of(&types, number),
                model: read("regs/identification/midr_el1").and_then(|text| midr::name(&text)),
                capacity: amount("cpu_capacity"),
                max_khz: amount("cpufreq/cpuinfo_max_freq"),
            };
            topology.cpus.insert(number, cpu);
        }
        for node in &nodes {
            let row = read_setting(of_node(node).join("distance")).unwrap_or_default();
            let row = row.split_whitespace().flat_map(str::parse);
            let row = nodes.iter().map(|&other| other as u32).zip(row).collect();
            topology.distances.insert(*node as u32, row);
        }
        topology
    }

    pub fn cpus(&self) -> impl ExactSizeIterator<Item = &Cpu> + Clone {
        self.cpus.values()
    }

    pub fn cpu(&self, number: usize) -> Option<&Cpu> {
        self.cpus.get(&number)
    }

    /// The one of `nodes` that is nearest to `from`. `None` on a machine of one node.
    pub fn nearest_node(&self, from: u32, nodes: &BTreeSet<usize>) -> Option<u32> {
        if self.distances.len() < 2 {
            return None;
        }
        let row = self.distances.get(&from)?.iter();
        let among = row.filter(|(node, _)| nodes.contains(&(**node as usize)));
        let (&nearest, _) = among.min_by_key(|(node, distance)| (**node != from, **distance))?;
        Some(nearest)
    }

    /// Such as `2 x AMD EPYC, NUMA nodes 0`. `model` is for CPUs that sysfs doesn't name.
    pub fn summary(&self, model: &str) -> String {
        let models = self.cpus().map(|cpu| cpu.model.as_deref().unwrap_or(model));
        let counted = models.sorted().dedup_with_count();
        let mut text = counted
            .map(|(count, name)| format!("{count} x {name}"))
            .join(" and ");
        if !self.distances.is_empty() {
            let nodes = self.distances.keys().map(|&node| node as usize);
            text += &format!(", NUMA nodes {}", write_list(nodes));
        }
        text
    }

    /// The [`Self::facts_of`] that all CPUs share.
    pub fn common_facts(&self) -> Facts {
        Facts::shared_by(self.cpus.keys().map(|&cpu| self.facts_of(&[cpu].into())))
    }

    /// Describes these CPUs. Where they differ, a fact lists each value.
    pub fn facts_of(&self, numbers: &BTreeSet<usize>) -> Facts {
        let cpus = numbers.iter().filter_map(|&number| self.cpu(number));
        let each = |of: &dyn Fn(&Cpu) -> Option<String>| {
            Some(cpus.clone().filter_map(of).sorted().dedup().join(" and "))
                .filter(|all| !all.is_empty())
        };
        let mut facts = Facts::default();
        facts.set_if_some(Fact::Caches, each(&|cpu| Some(cpu.describe_caches())));
        facts.set_if_some(Fact::Governor, each(&|cpu| cpu.governor.clone()));
        let has_isolated = cpus.clone().any(Cpu::is_reserved);
        facts.set_if_some(
            Fact::Core,
            each(&|cpu| self.describe_core(cpu, has_isolated)),
        );
        facts
    }

    /// What distinguishes a CPU from the machine's others, if anything.
    fn describe_core(&self, cpu: &Cpu, is_beside_isolated: bool) -> Option<String> {
        let mut words = Vec::new();
        if self.cpus().any(|other| !other.is_like(cpu)) {
            let like = self.cpus().filter(|other| other.is_like(cpu));
            let speeds = like.map(|other| (other.max_khz, other.capacity));
            let name = cpu.core_type.map(|core_type| core_type.to_string());
            let name = name.or(cpu.model.clone()).unwrap_or("core".into());
            words.push(match speeds.max()? {
                (0, 0) => name,
                (0, capacity) => format!("{name} of capacity {capacity}"),
                (khz, _) => format!("{name} of up to {:.1} GHz", khz as f64 / 1e6),
            });
        }
        words.extend((is_beside_isolated && !cpu.is_reserved()).then(|| "not isolated".into()));
        words.extend(cpu.is_isolated.then(|| "isolated".into()));
        words.extend(cpu.is_nohz_full.then(|| "nohz_full".into()));
        (!words.is_empty()).then(|| words.join(", "))
    }
}

impl Cpu {
    /// Whether `isolcpus` or `nohz_full` lists it.
    pub fn is_reserved(&self) -> bool {
        self.is_isolated || self.is_nohz_full
    }

    /// The higher, the faster.
    pub fn speed(&self) -> impl Ord + use<> {
        (self.core_type, self.capacity, self.max_khz)
    }

    /// Whether the two are cores of one kind, which would give the same figures.
    pub fn is_like(&self, other: &Self) -> bool {
        let are_close = |a: u64, b: u64| a.min(b) as f64 >= MIN_SPEED_RATIO * a.max(b) as f64;
        (self.core_type, &self.model) == (other.core_type, &other.model)
            && are_close(self.capacity, other.capacity)
            && are_close(self.max_khz, other.max_khz)
            && self.cache_sizes().eq(other.cache_sizes())
    }

    fn cache_sizes(&self) -> impl Iterator<Item = u64> {
        self.caches.iter().map(|cache| cache.bytes)
    }

    pub fn shares_last_level_cache(&self, other: &Self) -> bool {
        self.caches.last() == other.caches.last()
    }

    /// 0 where its caches aren't known.
    pub fn largest_cache_bytes(&self) -> u64 {
        self.cache_sizes().max().unwrap_or(0)
    }

    fn describe_caches(&self) -> String {
        const MEBIBYTE: u64 = 1 << 20;
        let describe = |&CpuCache { level, bytes, .. }: &CpuCache| {
            if bytes.is_multiple_of(MEBIBYTE) {
                format!("L{level} {} MiB", bytes / MEBIBYTE)
            } else {
                format!("L{level} {} KiB", bytes >> 10)
            }
        };
        if self.caches.is_empty() {
            return "unknown".into();
        }
        self.caches.iter().map(describe).join(", ")
    }
}

fn read_caches(folder: &Path, cpu: usize) -> Vec<CpuCache> {
    let cache = |index: usize| {
        let folder = folder.join(format!("index{index}"));
        let read = |name| read_setting(folder.join(name));
        read("type").filter(|kind| kind != "Instruction")?;
        let sharers = read_list(&folder.join("shared_cpu_list"));
        Some(CpuCache {
            level: read("level")?.parse().ok()?,
            bytes: read("size")?.strip_suffix('K')?.parse::<u64>().ok()? << 10,
            first_cpu: sharers.first().copied().unwrap_or(cpu),
        })
    };
    let indexes = numbered(folder, "index");
    indexes.into_iter().filter_map(cache).collect()
}

/// The numbers of a folder's entries `PREFIX0`, `PREFIX1` and so on.
fn numbered(folder: &Path, prefix: &str) -> BTreeSet<usize> {
    files::dir_entries(folder)
        .filter_map(|path| files::name_of(&path).strip_prefix(prefix)?.parse().ok())
        .collect()
}

fn group_of<T: Copy>(groups: &[(T, BTreeSet<usize>)], cpu: usize) -> Option<T> {
    let (group, _) = groups.iter().find(|(_, cpus)| cpus.contains(&cpu))?;
    Some(*group)
}

fn read_list(path: &Path) -> BTreeSet<usize> {
    parse_list(&read_setting(path).unwrap_or_default())
}

/// Reads a list of CPUs or nodes, such as `0-3,8`.
pub fn parse_list(list: &str) -> BTreeSet<usize> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    list.split(',').filter_map(range).flatten().collect()
}

/// `numbers` are in order.
pub(super) fn write_list(numbers: impl IntoIterator<Item = usize>) -> String {
    let numbers = Vec::from_iter(numbers);
    let range = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run.iter().join(""),
    };
    numbers.chunk_by(|a, b| a + 1 == *b).map(range).join(",")
}
