//! sysfs trees of three kinds of machine, with the files that the kernel would have.

use std::fs;

use itertools::Itertools;

use crate::machine::Topology;

pub struct Tree(tempfile::TempDir);

impl Tree {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn write(&self, path: &str, value: impl std::fmt::Display) -> &Self {
        let path = self.0.path().join("devices").join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{value}\n")).unwrap();
        self
    }

    pub fn of_cpu(&self, cpu: usize, name: &str, value: impl std::fmt::Display) -> &Self {
        self.write(&format!("system/cpu/cpu{cpu}/{name}"), value)
    }

    /// Each cache has its size in KiB and the CPUs that share it. The first is L1.
    fn add_cpu(&self, cpu: usize, threads: &str, caches: &[(u32, &str)]) {
        self.of_cpu(cpu, "topology/thread_siblings_list", threads);
        let levels = caches
            .iter()
            .zip(1..)
            .map(|(&cache, level)| (level, "Unified", cache));
        let all = [(1, "Instruction", (4096, threads))]
            .into_iter()
            .chain(levels);
        for (index, (level, kind, (kibibytes, sharers))) in all.enumerate() {
            let file = |name| format!("cache/index{index}/{name}");
            self.of_cpu(cpu, &file("level"), level)
                .of_cpu(cpu, &file("type"), kind);
            self.of_cpu(cpu, &file("size"), format!("{kibibytes}K"));
            self.of_cpu(cpu, &file("shared_cpu_list"), sharers);
        }
    }

    fn add_nodes(&self, cpus: &[&str]) {
        for (node, list) in cpus.iter().enumerate() {
            let mut distances = (0..cpus.len()).map(|other| 10 + 11 * node.abs_diff(other));
            self.write(&format!("system/node/node{node}/cpulist"), list);
            self.write(
                &format!("system/node/node{node}/distance"),
                distances.join(" "),
            );
        }
    }

    pub fn read(&self) -> &'static Topology {
        Box::leak(Topology::read(self.0.path()).into())
    }

    /// Four performance cores of two threads, of which CPUs 2 and 3 boost highest. Then four efficiency cores,
    /// and two that have no L3.
    pub fn hybrid_laptop() -> Self {
        let tree = Self::new();
        for cpu in 0..14 {
            let (core, own) = (format!("{}-{}", cpu & !1, cpu | 1), cpu.to_string());
            let l3 = (24_576, "0-11");
            let (threads, caches, khz, governor) = match cpu {
                2..4 => (
                    &core,
                    vec![(48, &*core), (2048, &core), l3],
                    4_800_000,
                    "performance",
                ),
                0..8 => (
                    &core,
                    vec![(48, &*core), (2048, &core), l3],
                    4_500_000,
                    "performance",
                ),
                8..12 => (
                    &own,
                    vec![(32, &*own), (2048, "8-11"), l3],
                    3_800_000,
                    "powersave",
                ),
                _ => (
                    &own,
                    vec![(32, &*own), (2048, "12-13")],
                    2_500_000,
                    "powersave",
                ),
            };
            tree.add_cpu(cpu, threads, &caches);
            tree.of_cpu(cpu, "cpufreq/cpuinfo_max_freq", khz).of_cpu(
                cpu,
                "cpufreq/scaling_governor",
                governor,
            );
        }
        tree.write("cpu_core/cpus", "0-7")
            .write("cpu_atom/cpus", "8-13");
        tree.add_nodes(&["0-13"]);
        tree
    }

    /// Eight cores to a socket. CPU n + 16 is the other thread of CPU n.
    pub fn two_socket_server() -> Self {
        let tree = Self::new();
        let sockets = ["0-7,16-23", "8-15,24-31"];
        for cpu in 0..32 {
            let core = format!("{},{}", cpu % 16, cpu % 16 + 16);
            tree.add_cpu(
                cpu,
                &core,
                &[(48, &core), (1280, &core), (107_520, sockets[cpu % 16 / 8])],
            );
        }
        tree.write("system/cpu/isolated", "")
            .write("system/cpu/nohz_full", "(null)");
        tree.add_nodes(&sockets);
        tree
    }

    /// Sixteen Neoverse N1, whose firmware lists no L3, and a third node that has only memory.
    pub fn arm64_server() -> Self {
        let tree = Self::new();
        for cpu in 0..16 {
            let own = cpu.to_string();
            tree.add_cpu(cpu, &own, &[(64, &own), (1024, &own)]);
            tree.of_cpu(cpu, "regs/identification/midr_el1", "0x00000000413fd0c1")
                .of_cpu(cpu, "cpu_capacity", 1024);
        }
        tree.add_nodes(&["0-7", "8-15", ""]);
        tree
    }
}
