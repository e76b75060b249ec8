//! How long CPUs have been busy, to the nanosecond. /proc/stat counts in steps of 10 ms, which
//! is most of a window.

use std::os::fd::OwnedFd;

use anyhow::Result;

use super::maps::PerCpu;
use super::tracepoint::RawTracepoint;
use hookbench_net::sys;

/// A CPU that was idle when the watch began counts as busy until it first wakes.
pub struct BusyWatch {
    idle_time: PerCpu<i64>,
    _attached: Vec<OwnedFd>,
    cpus: Vec<usize>,
}

#[derive(Clone, Copy)]
pub struct BusyTime {
    at: u64,
    /// Summed over the CPUs, from an arbitrary start.
    busy: i64,
}

impl BusyWatch {
    /// `has_device` is for packets that come with a device's interrupts, which may find a CPU idle.
    pub fn start(cpus: Vec<usize>, has_device: bool) -> Result<Self> {
        let (linked, idle_time) = PerCpu::link(hookbench_programs::IDLE, "idle_time")?;
        let attach = |name, tracepoint| RawTracepoint::load(&linked, name, tracepoint)?.attach();
        let mut _attached = vec![attach("idle", c"cpu_idle")?];
        if has_device {
            _attached.push(attach("interrupted", c"irq_handler_entry")?);
        }
        Ok(Self {
            idle_time,
            _attached,
            cpus,
        })
    }

    pub fn read(&self) -> BusyTime {
        let idle_times = Vec::from_iter(self.cpus.iter().map(|&cpu| self.idle_time.of(cpu)));
        let at = sys::now_ns();
        let mut busy = 0;
        for mut idle in idle_times {
            let is_idle_now = idle < 0;
            if is_idle_now {
                idle += at as i64;
            }
            busy += at as i64 - idle;
        }
        BusyTime { at, busy }
    }
}

impl BusyTime {
    /// Leaves out `ns` during which one of the CPUs was busy.
    pub fn without(self, ns: u64) -> Self {
        Self {
            at: self.at - ns,
            busy: self.busy - ns as i64,
        }
    }

    pub fn busy_since(self, start: Self) -> u64 {
        (self.busy - start.busy).max(0) as u64
    }

    /// How many of the CPUs were busy since `start`, on average.
    pub fn cpus_busy_since(self, start: Self) -> f64 {
        self.busy_since(start) as f64 / (self.at - start.at) as f64
    }
}
