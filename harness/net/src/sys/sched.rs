//! CPU affinity and scheduling policy.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use super::numa;
use hookbench_base::files;

const THIS_THREAD: Pid = Pid::from_raw(0);

fn set_of(cpus: impl IntoIterator<Item = usize>) -> nix::Result<CpuSet> {
    let mut set = CpuSet::new();
    cpus.into_iter().try_for_each(|cpu| set.set(cpu))?;
    Ok(set)
}

/// The calling thread's affinity.
pub fn allowed_cpus() -> Result<BTreeSet<usize>> {
    let set = sched_getaffinity(THIS_THREAD).context("sched_getaffinity")?;
    let is_set = |&cpu: &usize| set.is_set(cpu) == Ok(true);
    Ok((0..CpuSet::count()).filter(is_set).collect())
}

/// The CPUs of its cpuset, which is what the kernel grants when asked for all.
pub fn permitted_cpus() -> Result<BTreeSet<usize>> {
    let _everywhere = Affinity::of_thread(0..CpuSet::count())?;
    allowed_cpus()
}

/// Also resets its inherited memory policy, so that it allocates on that CPU's node.
pub fn pin_this_thread(cpu: usize) -> nix::Result<()> {
    numa::allocate_locally();
    pin_thread(THIS_THREAD.as_raw(), cpu)
}

pub fn pin_thread(id: i32, cpu: usize) -> nix::Result<()> {
    sched_setaffinity(Pid::from_raw(id), &set_of([cpu])?)
}

/// The ids of a process's threads. `process` is its folder in /proc.
pub fn threads_of(process: &Path) -> Vec<i32> {
    let tasks = files::dir_entries(&process.join("task"));
    tasks.flat_map(|id| files::name_of(&id).parse()).collect()
}

/// Whether a thread or a process is running, or waiting for a CPU.
pub fn is_runnable(id: i32) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{id}/stat")).unwrap_or_default();
    // The state follows the name, which is in parentheses and may hold more of them.
    let state = stat.rsplit_once(") ");
    state.is_some_and(|(_, rest)| rest.starts_with('R'))
}

/// Keeps threads on some CPUs until it is dropped.
#[must_use]
pub struct Affinity {
    threads: Vec<Pid>,
    before: CpuSet,
}

impl Affinity {
    pub fn of_thread(cpus: impl IntoIterator<Item = usize>) -> Result<Self> {
        let before = sched_getaffinity(THIS_THREAD).context("sched_getaffinity")?;
        sched_setaffinity(THIS_THREAD, &set_of(cpus)?).context("sched_setaffinity")?;
        Ok(Self {
            threads: vec![THIS_THREAD],
            before,
        })
    }

    /// Applies to all current threads. On drop, each gets the calling thread's previous affinity.
    pub fn of_process(cpus: &BTreeSet<usize>) -> Result<Self> {
        let mut affinity = Self::of_thread(cpus.iter().copied())?;
        let set = set_of(cpus.iter().copied())?;
        for id in threads_of("/proc/self".as_ref())
            .into_iter()
            .map(Pid::from_raw)
        {
            // A thread may have exited meanwhile.
            if is_ours(id) && sched_setaffinity(id, &set).is_ok() {
                affinity.threads.push(id);
            }
        }
        Ok(affinity)
    }
}

impl Drop for Affinity {
    fn drop(&mut self) {
        for &id in self.threads.iter().filter(|&&id| is_ours(id)) {
            let _ = sched_setaffinity(id, &self.before);
        }
    }
}

/// The id of an exited thread, or one from another PID namespace's /proc, may belong to another
/// process.
fn is_ours(thread: Pid) -> bool {
    // SAFETY: the call takes no pointers, and signal 0 is not sent.
    thread == THIS_THREAD
        || unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), thread.as_raw(), 0) } == 0
}

#[derive(Debug, Clone, Copy, PartialEq, strum::Display)]
pub enum Policy {
    /// It doesn't preempt another thread when it wakes.
    #[strum(to_string = "SCHED_BATCH")]
    Batch,
    /// It goes ahead of every ordinary thread on its CPU.
    #[strum(to_string = "SCHED_FIFO")]
    RealTime,
}

pub fn schedule_this_thread(policy: Policy) -> nix::Result<()> {
    const LOWEST_PRIORITY: i32 = 1;
    match policy {
        Policy::Batch => set_scheduler(libc::SCHED_BATCH, 0),
        Policy::RealTime => set_scheduler(libc::SCHED_FIFO, LOWEST_PRIORITY),
    }
}

fn set_scheduler(policy: i32, sched_priority: i32) -> nix::Result<()> {
    let parameter = libc::sched_param { sched_priority };
    // SAFETY: the parameter is a live struct of the type that the call takes.
    let returned = unsafe { libc::sched_setscheduler(0, policy, &parameter) };
    Errno::result(returned).map(drop)
}

/// Runs a `SCHED_OTHER` thread as [`Policy::RealTimeGuard`] until dropped.
#[must_use]
pub struct RealTimeGuard;

impl RealTimeGuard {
    pub fn if_allowed() -> Option<Self> {
        // SAFETY: the call takes no pointers.
        let is_ordinary = unsafe { libc::sched_getscheduler(0) } == libc::SCHED_OTHER;
        (is_ordinary && schedule_this_thread(Policy::RealTime).is_ok()).then(|| Self)
    }
}

impl Drop for RealTimeGuard {
    fn drop(&mut self) {
        let _ = set_scheduler(libc::SCHED_OTHER, 0);
    }
}

/// Whether a thread of ours may have this policy.
pub fn is_allowed(policy: Policy) -> bool {
    let trial = std::thread::Builder::new().spawn(move || schedule_this_thread(policy).is_ok());
    trial.is_ok_and(|trial| trial.join().unwrap_or(false))
}
