//! The SMT probe: two short loops that show a core's frequency, and whether its sibling thread is busy.
//!
//! A chain of dependent multiplies takes three cycles each, whatever the sibling does, and so gives the
//! frequency. A run of no-ops gives the IPC, which drops while the core issues for a sibling too.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::stolen::StolenTime;
use hookbench_net::machine::{self, Platform, Topology};
use hookbench_net::sys::{self, loops};
use hookbench_record::SmtProbing;
use hookbench_record::model::Unread;

/// A hypervisor may stop a CPU, but not for longer than this.
const READ_TIMEOUT: Duration = Duration::from_secs(10);
const SURVEYED_CPUS: usize = 3;
const READINGS_PER_SURVEYED_CPU: usize = 16;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct SmtReading {
    /// No-ops per cycle.
    pub ipc: f64,
    /// In Hz.
    pub frequency: f64,
    /// How long other processes have had the CPU so far, in ns. 0 in a survey.
    pub others_time: u64,
    /// The same for the hypervisor.
    pub steal_time: u64,
}

/// A real-time thread on each CPU that may do the work, so that a reading needn't wait its turn.
pub struct SmtProbe {
    model: String,
    threads: BTreeMap<usize, ProbeThread>,
    stolen: Arc<StolenTime>,
    started_at: u64,
}

impl SmtProbe {
    pub fn on(cpus: &[usize]) -> Result<Self, Unread> {
        if !loops::IS_SUPPORTED {
            return Err(Unread::Architecture);
        }
        if machine::platform() == Platform::Emulated {
            return Err(Unread::Emulated);
        }
        let stolen = Arc::new(StolenTime::start().or(Err(Unread::NoTracing))?);
        let mut threads = BTreeMap::new();
        let mut models = Vec::new();
        for &cpu in cpus {
            let (thread, model) =
                ProbeThread::start(cpu, stolen.clone()).ok_or(Unread::NoPriority)?;
            threads.insert(cpu, thread);
            models.push(model);
        }
        let model = models.into_iter().all_equal_value();
        let model = model.map_err(|_| Unread::UnlikeCpus)?;
        Ok(Self {
            model,
            threads,
            stolen,
            started_at: sys::now_ns(),
        })
    }

    /// On all of `cpus` at once.
    pub fn read(&self, cpus: &[usize]) -> Result<Vec<SmtReading>> {
        let mut asked = Vec::new();
        for cpu in cpus {
            let thread = self.threads.get(cpu).context("that CPU isn't probed")?;
            thread.requests.send(())?;
            asked.push(thread);
        }
        let answer = |thread: &ProbeThread| thread.readings.recv_timeout(READ_TIMEOUT);
        let readings: Result<Vec<SmtReading>, _> = asked.into_iter().map(answer).collect();
        readings.context("reading the SMT probe")
    }

    /// Each probed CPU, with the share of the time in which it has run other processes.
    pub fn shares_of_others(&self) -> impl Iterator<Item = (usize, f64)> {
        let elapsed = (sys::now_ns() - self.started_at) as f64;
        let share = move |&cpu: &usize| (cpu, self.stolen.by_processes(cpu) as f64 / elapsed);
        self.threads.keys().map(share)
    }

    /// Readings from other CPUs of the same kind. They show the peak IPC even if our CPU's sibling is
    /// never idle.
    pub fn survey(&self) -> Result<Vec<SmtReading>> {
        let topology = Topology::of_this_machine();
        let own = self.threads.keys().find_map(|&cpu| topology.cpu(cpu));
        let is_alike = |cpu| Some(topology.cpu(cpu)?.is_like(own?));
        let mut cpus = Vec::from_iter(sys::allowed_cpus()?);
        cpus.retain(|&cpu| is_alike(cpu) == Some(true));
        fastrand::shuffle(&mut cpus);
        let mut readings = Vec::new();
        for cpu in cpus.into_iter().take(SURVEYED_CPUS) {
            let _visit = sys::Affinity::of_thread([cpu])?;
            if loops::core_model() == self.model {
                readings.extend((0..READINGS_PER_SURVEYED_CPU).map(|_| read_here()));
            }
        }
        Ok(readings)
    }

    /// What is known before the first reading.
    pub fn describe(&self) -> SmtProbing {
        SmtProbing::Read {
            model: self.model.clone(),
            peak_ipc: self.remembered_peak_ipc(),
            ipc_cutoff: 0.0,
            usual_frequency: 0.0,
            has_steal_clock: self.stolen.has_steal_clock(),
        }
    }

    /// The highest peak IPC that a run has seen on this kind of core since boot, or 0.
    fn remembered_peak_ipc(&self) -> f64 {
        let text = hookbench_base::files::read_setting(self.cache_file()).unwrap_or_default();
        let ipc = text.parse().ok().filter(|ipc: &f64| ipc.is_normal());
        ipc.unwrap_or(0.0).max(0.0)
    }

    /// Failure is ignored: each run then has only its own readings.
    pub fn remember(&self, peak_ipc: f64) {
        if peak_ipc > self.remembered_peak_ipc() {
            let _ = std::fs::write(self.cache_file(), format!("{peak_ipc}\n"));
        }
    }

    fn cache_file(&self) -> String {
        format!("/run/hookbench-peak-ipc-{}", self.model)
    }
}

/// Its thread ends when this is dropped.
struct ProbeThread {
    requests: mpsc::Sender<()>,
    readings: mpsc::Receiver<SmtReading>,
}

impl ProbeThread {
    /// Also returns the model of that CPU's core. `None` if the thread can't have real-time priority
    /// there.
    fn start(cpu: usize, stolen: Arc<StolenTime>) -> Option<(Self, String)> {
        let (requests, asked) = mpsc::channel();
        let (answer, readings) = mpsc::channel();
        let (introduce, introduced) = mpsc::channel();
        let serve = move || -> Result<()> {
            sys::pin_this_thread(cpu)?;
            sys::schedule_this_thread(sys::Policy::RealTime)?;
            introduce.send(loops::core_model())?;
            for () in asked {
                // This thread has just preempted whatever ran here, so all its time has been added.
                let (others_time, steal_time) =
                    (stolen.by_processes(cpu), stolen.by_hypervisor(cpu)?);
                answer.send(SmtReading {
                    others_time,
                    steal_time,
                    ..read_here()
                })?;
            }
            Ok(())
        };
        let thread = std::thread::Builder::new().name("smt-probe".into());
        thread.spawn(serve).ok()?;
        Some((Self { requests, readings }, introduced.recv().ok()?))
    }
}

/// The multiplies are timed twice, and the faster counts. An interrupt among them would otherwise look
/// like a low frequency, and so give an impossibly high IPC.
fn read_here() -> SmtReading {
    const MULTIPLY_LOOPS: u32 = 300;
    const NO_OP_LOOPS: u32 = 400;
    const WARM_UP_LOOPS: u32 = 20;

    let time = |work: fn(u32), iterations: u32| {
        let start = sys::now_ns();
        work(iterations);
        (sys::now_ns() - start) as f64
    };
    time(loops::no_ops, WARM_UP_LOOPS);
    time(loops::multiplies, WARM_UP_LOOPS);
    let clock_read = time(|_| {}, 0).min(time(|_| {}, 0));
    let before = time(loops::multiplies, MULTIPLY_LOOPS);
    let of_no_ops = time(loops::no_ops, NO_OP_LOOPS);
    let after = time(loops::multiplies, MULTIPLY_LOOPS);

    let net = |ns: f64| (ns - clock_read).max(1.0);
    let cycles_per_ns =
        f64::from(MULTIPLY_LOOPS * loops::CYCLES_PER_ITERATION) / net(before.min(after));
    let no_ops_per_ns = f64::from(NO_OP_LOOPS * loops::NOPS_PER_ITERATION) / net(of_no_ops);
    SmtReading {
        ipc: (no_ops_per_ns / cycles_per_ns * 1000.0).ceil() / 1000.0,
        frequency: (cycles_per_ns * 1e9).ceil(),
        others_time: 0,
        steal_time: 0,
    }
}
