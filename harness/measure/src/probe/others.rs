//! How long each CPU has run processes that aren't ours. That time would pass for the packets' cost.

use std::os::fd::OwnedFd;

use anyhow::Result;
use libbpf_sys as k;

use super::per_cpu::PerCpu;
use hookbench_net::sys;

pub struct OthersWatch {
    times: PerCpu<u64>,
    started_at: u64,
    _attached: OwnedFd,
}

impl OthersWatch {
    pub fn start() -> Result<Self> {
        let (linked, times) = PerCpu::link(hookbench_programs::OTHERS, "others_time")?;
        let introduce = linked.load_unchanged("introduce", k::BPF_PROG_TYPE_XDP)?;
        introduce.test_run(&[0; 64])?;
        let program = linked.load_unchanged("on_switch", k::BPF_PROG_TYPE_RAW_TRACEPOINT)?;
        Ok(Self {
            _attached: program.attach_raw_tracepoint(c"sched_switch")?,
            times,
            started_at: sys::now_ns(),
        })
    }

    /// In ns since the start. A process's time is added when it leaves the CPU.
    pub fn time(&self, cpu: usize) -> u64 {
        self.times.of(cpu)
    }

    /// The same as a share of the time since the start.
    pub fn share(&self, cpu: usize) -> f64 {
        self.time(cpu) as f64 / (sys::now_ns() - self.started_at) as f64
    }
}
