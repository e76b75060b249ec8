//! How long each CPU has run processes that aren't ours. That time would pass for the packets' cost.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use libbpf_rs::{MapCore, MapFlags, MapHandle};
use libbpf_sys as k;

use crate::program::Linked;
use crate::sys::{self, bpf::FIRST_KEY};

pub struct OthersWatch {
    times: MapHandle,
    started_at: u64,
    _attached: OwnedFd,
}

impl OthersWatch {
    pub fn start() -> Result<Self> {
        let linked = Linked::built_in(hookbench_programs::OTHERS, &[])?;
        let introduce = linked.load_unchanged("introduce", k::BPF_PROG_TYPE_XDP)?;
        introduce.test_run(&[0; 64])?;
        let program = linked.load_unchanged("on_switch", k::BPF_PROG_TYPE_RAW_TRACEPOINT)?;
        Ok(Self {
            _attached: program.attach_raw_tracepoint(c"sched_switch")?,
            times: MapHandle::try_from(&linked.map("others_time")?.handle)?,
            started_at: sys::now_ns(),
        })
    }

    /// In ns since the start, by CPU. A process's time is added when it leaves the CPU.
    pub fn times(&self) -> Result<Vec<u64>> {
        let values = self.times.lookup_percpu(&FIRST_KEY, MapFlags::ANY)?;
        let values = values.context("the other processes' times are gone")?;
        let as_number = |bytes: Vec<u8>| bytemuck::pod_read_unaligned(&bytes);
        Ok(values.into_iter().map(as_number).collect())
    }

    /// The same as shares of the time since the start.
    pub fn shares(&self) -> Result<Vec<f64>> {
        let elapsed = (sys::now_ns() - self.started_at) as f64;
        let times = self.times()?.into_iter();
        Ok(times.map(|time| time as f64 / elapsed).collect())
    }
}
