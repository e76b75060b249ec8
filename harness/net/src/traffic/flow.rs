//! The pinned threads and the children behind some traffic, and what they share with their host.

use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use hookbench_programs::layout;
use serde::{Deserialize, Serialize};

use super::cold;
use super::meter::Meter;
use crate::child::Child;
use crate::sys::{self, Confinement};
use crate::testbed::Device;
use hookbench_base::error::CommandEnded;
use hookbench_record::Histogram;

/// How long a thread blocks before it looks whether it should stop.
pub const PATIENCE: Duration = Duration::from_millis(50);

/// Times packets from their stamps to now.
#[derive(Default)]
pub struct Stopwatch {
    times: Mutex<layout::Histogram>,
    /// A packet that was sent before this is left over from another arm's pass.
    pass_began_at: AtomicU64,
}

impl Stopwatch {
    pub fn record_since(&self, stamp: u64) {
        if stamp >= self.pass_began_at.load(Relaxed) {
            Histogram::record(&mut lock(&self.times), sys::now_ns().saturating_sub(stamp));
        }
    }

    pub fn clear(&self) {
        *lock(&self.times) = layout::Histogram::default();
    }

    /// What has been recorded since it was last taken or cleared.
    pub fn take(&self) -> Option<Histogram> {
        let taken = std::mem::take(&mut *lock(&self.times));
        Some(Histogram::from(&taken)).filter(|histogram| histogram.count() > 0)
    }
}

/// What the senders did, once they have finished.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Totals {
    pub submitted: u64,
    /// Only AF_XDP reports completions.
    pub completed: Option<u64>,
    pub started_at: Option<u64>,
    pub ended_at: Option<u64>,
    /// Only across an emulated cable.
    pub busy: Option<u64>,
}

impl Totals {
    /// From the first sender's start to the last one's end.
    pub fn elapsed_ns(&self) -> u64 {
        match (self.started_at, self.ended_at) {
            (Some(start), Some(end)) => end - start,
            _ => 0,
        }
    }
}

pub struct Shared {
    stop: AtomicBool,
    deadline: u64,
    /// Goes up by one with each pass.
    pass: AtomicU32,
    is_marked: AtomicBool,
    pub meter: Meter,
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

    pub fn is_marked(&self) -> bool {
        self.is_marked.load(Relaxed)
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
    /// A child whose connections are not to outlive it.
    pub(super) to_reset: Option<u32>,
    /// Of a cold netperf. It is dropped after the children, when they have stopped sending.
    pub(super) bookmark: Option<cold::Bookmark>,
}

impl Flow {
    pub fn new(lifetime: Duration) -> Self {
        let deadline = sys::now_ns().saturating_add(lifetime.as_nanos() as u64);
        let shared = Shared {
            stop: false.into(),
            deadline,
            pass: 0.into(),
            is_marked: false.into(),
            meter: Meter::default(),
            rtt: Stopwatch::default(),
            oneway: Stopwatch::default(),
            totals: Mutex::default(),
        };
        Self {
            shared: Arc::new(shared),
            threads: Vec::new(),
            children: Vec::new(),
            command: None,
            to_reset: None,
            bookmark: None,
        }
    }

    pub fn spawn(
        &mut self,
        cpu: usize,
        work: impl FnOnce(&Shared) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let shared = self.shared.clone();
        let (tell, told) = mpsc::channel();
        let thread = std::thread::Builder::new()
            .name("traffic".into())
            .spawn(move || {
                let _ = tell.send(nix::unistd::gettid().as_raw());
                sys::pin_this_thread(cpu)
                    .with_context(|| format!("pinning a thread to CPU {cpu}"))?;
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
        shell
            .args(["-c", command])
            .env("HOOKBENCH_DEV", &device.name);
        let confinement = Confinement {
            netns: device.netns.for_child()?,
            cpu,
            ..Confinement::default()
        };
        let mut child = Child::spawn_family(&shell, confinement)?;
        child.name = "the traffic command".into();
        self.command = Some(child);
        Ok(())
    }

    /// The thread and process ids.
    pub fn tasks(&self) -> Vec<i32> {
        let children = self
            .children
            .iter()
            .chain(&self.command)
            .map(|child| child.process.id() as i32);
        self.threads
            .iter()
            .map(|(id, _)| *id)
            .chain(children)
            .collect()
    }

    pub fn begin_pass(&self, is_marked: bool) {
        let now = sys::now_ns();
        self.shared.rtt.pass_began_at.store(now, Relaxed);
        self.shared.oneway.pass_began_at.store(now, Relaxed);
        self.shared.is_marked.store(is_marked, Relaxed);
        self.shared.pass.fetch_add(1, Relaxed);
    }

    /// Fails if a child has ended or a thread has failed. Returns whether any still runs.
    pub fn check(&mut self) -> Result<bool> {
        if let Some(command) = &mut self.command
            && let Err(ended) = command.check()
        {
            let is_at_fault = command
                .process
                .try_wait()?
                .is_none_or(|status| !status.success());
            return Err(if is_at_fault {
                ended
            } else {
                CommandEnded.into()
            });
        }
        self.children
            .iter_mut()
            .try_for_each(Child::check)
            .map_err(explain_refusal)?;
        self.threads
            .extract_if(.., |(_, thread)| thread.is_finished())
            .try_for_each(join)?;
        Ok(!self.threads.is_empty() || !self.children.is_empty())
    }

    pub fn finish(mut self) -> Result<Totals> {
        self.shared.stop.store(true, Relaxed);
        std::mem::take(&mut self.threads)
            .into_iter()
            .try_for_each(join)?;
        Ok(*self.shared.totals())
    }
}

/// netperf ends at the first ICMP error.
fn explain_refusal(error: anyhow::Error) -> anyhow::Error {
    if !error.to_string().contains("Connection refused") {
        return error;
    }
    error.context("the packets found no socket: if the program changes their port, have it give them the receiver's")
}

fn join((_, thread): (i32, JoinHandle<Result<()>>)) -> Result<()> {
    thread
        .join()
        .unwrap_or_else(|_| Err(anyhow!("a traffic thread panicked")))
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.shared.stop.store(true, Relaxed);
        for thread in self.threads.drain(..) {
            let _ = join(thread);
        }
        // The id of one that has ended may be a stranger's by now.
        for child in self
            .children
            .iter_mut()
            .filter(|child| Some(child.process.id()) == self.to_reset)
        {
            if let Ok(None) = child.process.try_wait() {
                for file in sys::net::files_of_child(child.process.id()).unwrap_or_default() {
                    let _ = sys::net::reset_on_close(file);
                }
            }
        }
    }
}

/// Whether an I/O error only means "not now".
fn is_passing(error: &std::io::Error) -> bool {
    use libc::{EAGAIN, ECONNREFUSED, EHOSTUNREACH, EINTR, ENOBUFS};
    matches!(
        error.raw_os_error(),
        Some(EAGAIN | EINTR | ENOBUFS | ECONNREFUSED | EHOSTUNREACH)
    )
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packet_from_an_earlier_pass_belongs_to_no_arm() {
        let flow = Flow::new(Duration::ZERO);
        let left_over = sys::now_ns() - 1;
        flow.begin_pass(false);
        flow.shared.oneway.record_since(left_over);
        flow.shared.oneway.record_since(sys::now_ns());
        assert_eq!(flow.shared.oneway.take().unwrap().count(), 1);
    }
}
