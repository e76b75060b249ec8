//! The pinned threads and the children behind some traffic, and what they share with the runner.

use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bytemuck::Zeroable;
use hookbench_programs::layout;

use crate::child::Child;
use crate::record::Histogram;
use crate::sys::{self, Confinement};
use crate::testbed::Device;

/// How long a thread blocks before it looks whether it should stop.
pub const PATIENCE: Duration = Duration::from_millis(50);

pub struct Stopwatch(Mutex<layout::Histogram>);

impl Stopwatch {
    pub fn record_since(&self, stamp: u64) {
        Histogram::record(&mut lock(&self.0), sys::now_ns().saturating_sub(stamp));
    }

    /// What has been recorded since the last call.
    pub fn take(&self) -> Option<Histogram> {
        let taken = std::mem::replace(&mut *lock(&self.0), Zeroable::zeroed());
        Some(Histogram::from(&taken)).filter(|histogram| histogram.count() > 0)
    }
}

/// What the senders did, once they have finished.
#[derive(Debug, Clone, Copy, Default)]
pub struct Totals {
    pub submitted: u64,
    /// Only AF_XDP reports completions.
    pub completed: Option<u64>,
    pub started_at: Option<u64>,
    pub ended_at: u64,
}

pub struct Shared {
    stop: AtomicBool,
    deadline: u64,
    /// Counts the runner's passes. It is odd during a timed one.
    pass: AtomicU32,
    pub rtt: Stopwatch,
    pub oneway: Stopwatch,
    totals: Mutex<Totals>,
}

impl Shared {
    pub fn is_running(&self) -> bool {
        !self.stop.load(Relaxed) && sys::now_ns() < self.deadline
    }

    pub fn pass(&self) -> u32 {
        self.pass.load(Relaxed)
    }

    pub fn totals(&self) -> MutexGuard<'_, Totals> {
        lock(&self.totals)
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Stops everything when dropped.
#[must_use]
pub struct Flow {
    pub shared: Arc<Shared>,
    threads: Vec<(i32, JoinHandle<Result<()>>)>,
    children: Vec<Child>,
    /// The user's own command, which may end without being at fault.
    command: Option<Child>,
}

#[derive(Debug)]
pub struct CommandEnded;

impl std::fmt::Display for CommandEnded {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("the traffic command ended before the measuring did")
    }
}

impl std::error::Error for CommandEnded {}

impl Flow {
    pub fn new(lifetime: Duration) -> Self {
        let [rtt, oneway] = [(); 2].map(|()| Stopwatch(Mutex::new(Zeroable::zeroed())));
        let deadline = sys::now_ns().saturating_add(lifetime.as_nanos() as u64);
        let shared = Shared {
            stop: false.into(),
            deadline,
            pass: 0.into(),
            rtt,
            oneway,
            totals: Mutex::default(),
        };
        Self { shared: Arc::new(shared), threads: Vec::new(), children: Vec::new(), command: None }
    }

    pub fn spawn(
        &mut self,
        cpu: usize,
        work: impl FnOnce(&Shared) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (shared, (tell, told)) = (self.shared.clone(), mpsc::channel());
        let thread = std::thread::Builder::new().name("traffic".into()).spawn(move || {
            let _ = tell.send(nix::unistd::gettid().as_raw());
            sys::pin_this_thread(cpu).with_context(|| format!("pinning a thread to CPU {cpu}"))?;
            work(&shared)
        })?;
        self.threads.push((told.recv()?, thread));
        Ok(())
    }

    pub fn adopt(&mut self, child: Child) {
        self.children.push(child);
    }

    pub fn run_command(
        &mut self,
        command: &str,
        device: &Device,
        cpu: Option<usize>,
    ) -> Result<()> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", command]).env("HOOKBENCH_DEV", &device.name);
        let confinement =
            Confinement { netns: device.netns.for_child()?, cpu, ..Confinement::default() };
        let mut child = Child::spawn_family(&shell, confinement)?;
        child.name = "the traffic command".into();
        self.command = Some(child);
        Ok(())
    }

    /// The thread and process ids, for the profiler.
    pub fn tasks(&self) -> Vec<i32> {
        let children =
            self.children.iter().chain(&self.command).map(|child| child.process.id() as i32);
        self.threads.iter().map(|(id, _)| *id).chain(children).collect()
    }

    pub fn next_pass(&self, timed: bool) {
        self.shared.pass.store((self.shared.pass() | 1) + 1 + u32::from(timed), Relaxed);
    }

    /// Fails if a child has ended or a thread has failed. Returns whether any still runs.
    pub fn check(&mut self) -> Result<bool> {
        if let Some(command) = &mut self.command
            && let Err(ended) = command.check()
        {
            let is_at_fault = command.process.try_wait()?.is_none_or(|status| !status.success());
            return Err(if is_at_fault { ended } else { CommandEnded.into() });
        }
        self.children.iter_mut().try_for_each(Child::check)?;
        self.threads.extract_if(.., |(_, thread)| thread.is_finished()).try_for_each(join)?;
        Ok(!self.threads.is_empty() || !self.children.is_empty())
    }

    pub fn finish(mut self) -> Result<Totals> {
        self.shared.stop.store(true, Relaxed);
        std::mem::take(&mut self.threads).into_iter().try_for_each(join)?;
        Ok(*self.shared.totals())
    }
}

fn join((_, thread): (i32, JoinHandle<Result<()>>)) -> Result<()> {
    thread.join().unwrap_or_else(|_| Err(anyhow!("a traffic thread panicked")))
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.shared.stop.store(true, Relaxed);
        self.threads.drain(..).for_each(|thread| drop(join(thread)));
    }
}

/// Whether an I/O error only means "not now".
fn is_passing(error: &std::io::Error) -> bool {
    use libc::{EAGAIN, ECONNREFUSED, EINTR, ENOBUFS};
    matches!(error.raw_os_error(), Some(EAGAIN | EINTR | ENOBUFS | ECONNREFUSED))
}

/// The outcome of an I/O call, or `None` for "not now".
pub fn attempt<T>(
    result: Result<T, impl Into<std::io::Error>>,
    what: &'static str,
) -> Result<Option<T>> {
    match result.map_err(Into::into) {
        Ok(value) => Ok(Some(value)),
        Err(error) if is_passing(&error) => Ok(None),
        Err(error) => Err(error).context(what),
    }
}
