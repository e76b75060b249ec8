//! The pinned threads and child processes of a flow, and the state that they share with the host.

use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};

use hookbench_programs::layout;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::cold;
use super::quota::Quota;
use crate::child::Child;
use crate::sys::{self, Confinement};
use crate::testbed::Device;
use hookbench_base::error::CommandEnded;
use hookbench_record::Histogram;

/// A paused flow has well under a millisecond of work left, unless something else has its CPU.
const REST_TIMEOUT: Duration = Duration::from_millis(50);

/// A histogram of the time from each packet's timestamp to its arrival.
#[derive(Default)]
pub struct LatencyRecorder {
    times: Mutex<layout::Histogram>,
    /// A packet stamped before this is left over from another arm's pass, and is ignored.
    pass_began_at: AtomicU64,
}

impl LatencyRecorder {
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
    /// The CPUs' busy time in ns. Only across an emulated cable.
    pub busy: Option<u64>,
}

impl Totals {
    /// From the first sender's start to the last one's end.
    pub fn elapsed_ns(&self) -> u64 {
        let span = self.started_at.zip(self.ended_at);
        span.map_or(0, |(start, end)| end - start)
    }
}

#[derive(Default)]
pub struct FlowState {
    stop: AtomicBool,
    is_paused: AtomicBool,
    deadline: u64,
    /// Goes up by one with each pass.
    pass: AtomicU32,
    is_marked: AtomicBool,
    pub quota: Quota,
    pub rtt: LatencyRecorder,
    pub oneway: LatencyRecorder,
    totals: Mutex<Totals>,
}

impl FlowState {
    pub fn is_running(&self) -> bool {
        !self.stop.load(Relaxed) && sys::now_ns() < self.deadline
    }

    /// A sender calls this between its writes.
    pub(super) fn wait_while_paused(&self) {
        while self.is_paused.load(Relaxed) && self.is_running() {
            std::thread::park_timeout(Duration::from_nanos(
                self.deadline.saturating_sub(sys::now_ns()),
            ));
        }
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

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Stops everything when dropped.
#[must_use]
pub struct Flow {
    pub shared: Arc<FlowState>,
    threads: Vec<(i32, JoinHandle<Result<()>>)>,
    pub(super) children: Vec<Child>,
    /// The process of `--traffic-cmd`, which may exit successfully at any time.
    command: Option<Child>,
    /// The pid of a child whose connections are reset when the flow ends, so that its ports are free at
    /// once.
    pub(super) to_reset: Option<u32>,
    /// The child that is stopped to pause the flow.
    pub(super) to_stop: Option<u32>,
    /// Only for netperf with `--cache cold`. It is dropped after the children have stopped sending.
    pub(super) bookmark: Option<cold::Bookmark>,
}

impl Flow {
    pub fn new(lifetime: Duration) -> Self {
        let shared = FlowState {
            deadline: sys::now_ns().saturating_add(lifetime.as_nanos() as u64),
            ..FlowState::default()
        };
        Self {
            shared: Arc::new(shared),
            threads: Vec::new(),
            children: Vec::new(),
            command: None,
            to_reset: None,
            to_stop: None,
            bookmark: None,
        }
    }

    pub(super) fn spawn(
        &mut self,
        cpu: usize,
        policy: Option<sys::Policy>,
        work: impl FnOnce(&FlowState) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let shared = self.shared.clone();
        let (send_tid, tid) = mpsc::channel();
        let builder = std::thread::Builder::new().name("traffic".into());
        let thread = builder.spawn(move || {
            let _ = send_tid.send(nix::unistd::gettid().as_raw());
            sys::pin_this_thread(cpu).with_context(|| format!("pinning a thread to CPU {cpu}"))?;
            policy.map(sys::schedule_this_thread).transpose()?;
            work(&shared)
        })?;
        self.threads.push((tid.recv()?, thread));
        Ok(())
    }

    pub fn run_command(
        &mut self,
        command: &str,
        device: &Device,
        cpu: Option<usize>,
    ) -> Result<()> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", command]);
        shell.env("HOOKBENCH_DEV", &device.name);
        let confinement = Confinement {
            netns: device.netns.for_child()?,
            cpu,
            ..Confinement::default()
        };
        let mut child = Child::spawn_session(&shell, confinement)?;
        child.name = "the traffic command".into();
        self.command = Some(child);
        Ok(())
    }

    /// The thread and process ids.
    pub fn tasks(&self) -> Vec<i32> {
        let threads = self.threads.iter().map(|(tid, _)| *tid);
        let children = self.children.iter().chain(&self.command);
        let children = children.map(|child| child.process.id() as i32);
        threads.chain(children).collect()
    }

    pub fn begin_pass(&self, is_marked: bool) {
        let now = sys::now_ns();
        self.shared.rtt.pass_began_at.store(now, Relaxed);
        self.shared.oneway.pass_began_at.store(now, Relaxed);
        self.shared.is_marked.store(is_marked, Relaxed);
        self.shared.pass.fetch_add(1, Relaxed);
    }

    /// Tells the sender to pause. It finishes its write first: see [`Self::await_rest`].
    pub fn pause(&mut self) -> Result<()> {
        self.shared.is_paused.store(true, Relaxed);
        self.signal(Signal::SIGSTOP)
    }

    /// Returns once none of a paused flow's tasks has work left.
    pub fn await_rest(&self) {
        let (start, tasks) = (Instant::now(), self.tasks());
        // One end may wake the other and fall asleep between two looks, so each is looked at twice.
        let is_at_work = || tasks.iter().chain(&tasks).any(|&id| sys::is_runnable(id));
        while is_at_work() && start.elapsed() < REST_TIMEOUT {
            std::thread::yield_now();
        }
    }

    pub fn resume(&mut self) -> Result<()> {
        // A paced sender then doesn't make up for the pause.
        self.shared.pass.fetch_add(1, Relaxed);
        self.wake_threads();
        self.signal(Signal::SIGCONT)
    }

    fn wake_threads(&self) {
        self.shared.is_paused.store(false, Relaxed);
        for (_, thread) in &self.threads {
            thread.thread().unpark();
        }
    }

    fn signal(&mut self, signal: Signal) -> Result<()> {
        for child in &mut self.children {
            let pid = child.process.id();
            // The pid of a child that has exited may have been reused.
            if self.to_stop == Some(pid) && child.process.try_wait()?.is_none() {
                kill(Pid::from_raw(pid as i32), signal)
                    .with_context(|| format!("sending {signal} to {}", child.name))?;
            }
        }
        Ok(())
    }

    /// Fails if a child has ended or a thread has failed. Returns whether any still runs.
    pub fn check(&mut self) -> Result<bool> {
        if let Some(command) = &mut self.command
            && let Err(ended) = command.check()
        {
            let status = command.process.try_wait()?;
            ensure!(status.is_some_and(|status| status.success()), ended);
            bail!(CommandEnded);
        }
        for child in &mut self.children {
            child.check().map_err(explain_refusal)?;
        }
        self.threads
            .extract_if(.., |(_, thread)| thread.is_finished())
            .try_for_each(join)?;
        Ok(!self.threads.is_empty() || !self.children.is_empty())
    }

    pub fn finish(mut self) -> Result<Totals> {
        self.shared.stop.store(true, Relaxed);
        self.threads.drain(..).try_for_each(join)?;
        Ok(*self.shared.totals())
    }
}

/// netperf exits at the first ICMP port unreachable.
fn explain_refusal(error: anyhow::Error) -> anyhow::Error {
    if !error.to_string().contains("Connection refused") {
        return error;
    }
    error.context("the packets found no socket: if the program changes their port, have it give them the receiver's")
}

fn join((_, thread): (i32, JoinHandle<Result<()>>)) -> Result<()> {
    let panicked = |_| anyhow!("a traffic thread panicked");
    thread.join().map_err(panicked)?
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.shared.stop.store(true, Relaxed);
        self.wake_threads();
        for thread in self.threads.drain(..) {
            let _ = join(thread);
        }
        for child in &mut self.children {
            let pid = child.process.id();
            // The pid of a child that has exited may have been reused.
            if self.to_reset == Some(pid) && matches!(child.process.try_wait(), Ok(None)) {
                for file in sys::net::files_of_child(pid).unwrap_or_default() {
                    let _ = sys::net::reset_on_close(file);
                }
            }
        }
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
