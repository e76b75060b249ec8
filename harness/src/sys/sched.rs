//! Where a thread runs, and at what priority.

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sched::CpuSet;
use nix::unistd::Pid;

const THIS_THREAD: Pid = Pid::from_raw(0);

/// The CPUs that this thread may run on.
pub fn allowed_cpus() -> Result<Vec<usize>> {
    let set = nix::sched::sched_getaffinity(THIS_THREAD).context("sched_getaffinity")?;
    Ok((0..CpuSet::count())
        .filter(|&cpu| set.is_set(cpu) == Ok(true))
        .collect())
}

pub fn pin_this_thread(cpu: usize) -> nix::Result<()> {
    pin_thread(THIS_THREAD.as_raw(), cpu)
}

pub fn pin_thread(id: i32, cpu: usize) -> nix::Result<()> {
    let mut set = CpuSet::new();
    set.set(cpu)?;
    nix::sched::sched_setaffinity(Pid::from_raw(id), &set)
}

/// Keeps the calling thread off some CPUs until it is dropped, if that leaves it any.
#[must_use]
pub struct KeptOff {
    allowed_before: CpuSet,
}

impl KeptOff {
    pub fn these(cpus: &[usize]) -> Result<Self> {
        let allowed_before = nix::sched::sched_getaffinity(THIS_THREAD)?;
        if allowed_cpus()?.iter().any(|cpu| !cpus.contains(cpu)) {
            let mut others = allowed_before;
            for &cpu in cpus {
                others.unset(cpu)?;
            }
            nix::sched::sched_setaffinity(THIS_THREAD, &others)?;
        }
        Ok(Self { allowed_before })
    }
}

impl Drop for KeptOff {
    fn drop(&mut self) {
        let _ = nix::sched::sched_setaffinity(THIS_THREAD, &self.allowed_before);
    }
}

/// Moves the calling thread to one CPU until it is dropped.
#[must_use]
pub struct Visit {
    _way_back: KeptOff,
}

impl Visit {
    pub fn to(cpu: usize) -> Result<Self> {
        let _way_back = KeptOff::these(&[])?;
        pin_this_thread(cpu).with_context(|| format!("moving to CPU {cpu}"))?;
        Ok(Self { _way_back })
    }
}

/// Puts it ahead of every ordinary thread on its CPU.
pub fn make_this_thread_real_time() -> Result<()> {
    const LOWEST_PRIORITY: i32 = 1;
    set_policy(libc::SCHED_FIFO, LOWEST_PRIORITY).context("sched_setscheduler")
}

/// Keeps it from preempting another thread when it wakes.
pub fn make_this_thread_batch() -> nix::Result<()> {
    set_policy(libc::SCHED_BATCH, 0)
}

fn set_policy(policy: i32, sched_priority: i32) -> nix::Result<()> {
    let parameter = libc::sched_param { sched_priority };
    // SAFETY: the parameter is a live struct of the type that the call takes.
    let returned = unsafe { libc::sched_setscheduler(0, policy, &parameter) };
    Errno::result(returned).map(drop)
}
