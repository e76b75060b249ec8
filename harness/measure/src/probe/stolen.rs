//! The clocks that tell how long a CPU was taken from us, by other processes and by the hypervisor.

use std::os::fd::OwnedFd;
use std::sync::LazyLock;

use anyhow::Result;
use libbpf_sys::BPF_PROG_TYPE_XDP;

use super::maps::{self, PerCpu};
use super::tracepoint::RawTracepoint;
use hookbench_net::program::Linked;
use hookbench_net::sys::bpf::Program;
use hookbench_rewrite::btf::Btf;

const ANY_FRAME: [u8; 64] = [0; 64];

/// From a CPU's run queue to its `steal_time`. Both are per-CPU variables, whose offsets BTF gives.
static STEAL_OFFSET: LazyLock<Option<i64>> = LazyLock::new(|| {
    let variables = Btf::kernel().ok()?.variables_in(".data..percpu");
    let start_of = |wanted: &str| {
        let (_, bytes) = variables.iter().find(|(name, _)| name == wanted)?;
        Some(bytes.start as i64)
    };
    Some(start_of("steal_time")? - start_of("runqueues")?)
});

pub struct StolenTime {
    /// In ns. It is added when such a process leaves the CPU.
    by_processes: PerCpu<u64>,
    /// In ns, as of the last run of `read_steal_time` there.
    by_hypervisor: PerCpu<u64>,
    /// `None` unless KVM reports steal time to this kernel.
    read_steal_time: Option<Program>,
    _sched_switch: OwnedFd,
}

impl StolenTime {
    pub fn start() -> Result<Self> {
        let names = ["others_time", "steal_time"];
        let (linked, [by_processes, by_hypervisor]) =
            PerCpu::link_each(hookbench_programs::OTHERS, names)?;
        let introduce = linked.load_unchanged("introduce", BPF_PROG_TYPE_XDP)?;
        introduce.test_run(&ANY_FRAME)?;
        Ok(Self {
            by_processes,
            by_hypervisor,
            read_steal_time: steal_reader(&linked)?,
            _sched_switch: RawTracepoint::load(&linked, "on_switch", c"sched_switch")?.attach()?,
        })
    }

    pub fn has_steal_clock(&self) -> bool {
        self.read_steal_time.is_some()
    }

    /// The steal time of `cpu` so far, in ns. The caller must be running there.
    pub fn by_hypervisor(&self, cpu: usize) -> Result<u64> {
        if let Some(program) = &self.read_steal_time {
            program.test_run(&ANY_FRAME)?;
        }
        Ok(self.by_hypervisor.of(cpu))
    }

    pub fn by_processes(&self, cpu: usize) -> u64 {
        self.by_processes.of(cpu)
    }
}

fn steal_reader(linked: &Linked) -> Result<Option<Program>> {
    let Some(offset) = *STEAL_OFFSET else {
        return Ok(None);
    };
    maps::write(linked, "steal_offset", 0, &offset)?;
    let program = linked.load_unchanged("read_steal_time", BPF_PROG_TYPE_XDP)?;
    let can_tell = program.test_run(&ANY_FRAME)?.returned != 0;
    Ok(can_tell.then_some(program))
}

#[cfg(test)]
mod tests {
    use super::*;
    use hookbench_net::sys;

    /// In ns, to the tick.
    fn steal_in_proc_stat(cpu: usize) -> u64 {
        let stat = std::fs::read_to_string("/proc/stat").unwrap();
        let line = stat
            .lines()
            .find(|line| line.starts_with(&format!("cpu{cpu} ")));
        let ticks: u64 = line.unwrap().split(' ').nth(8).unwrap().parse().unwrap();
        ticks * 10_000_000
    }

    #[test_tag::tag(root)]
    #[test]
    fn the_steal_time_of_each_cpu_is_that_of_proc_stat() {
        // /proc/stat begins to count a little later in the boot, and catches up at each tick.
        const TOLERANCE: u64 = 1_000_000_000;
        let stolen = StolenTime::start().unwrap();
        for cpu in sys::allowed_cpus().unwrap() {
            let _there = sys::Affinity::of_thread([cpu]).unwrap();
            let ours = stolen.by_hypervisor(cpu).unwrap();
            assert!(ours > 0 || steal_in_proc_stat(cpu) == 0);
            assert!(ours.abs_diff(steal_in_proc_stat(cpu)) < TOLERANCE, "{ours}");
        }
    }
}
