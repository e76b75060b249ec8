//! The gauge: two short loops that show a core's frequency, and whether its other thread is in use.
//!
//! A chain of multiplies takes three cycles for each, whatever the sibling does. A run of no-ops
//! goes as fast as the core can issue them, which is less while it issues for a sibling too.

use std::collections::BTreeMap;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::others::OthersWatch;
use hookbench_net::machine::{self, Platform, Topology};
use hookbench_net::sys::{self, loops};
use hookbench_record::model::Unread;

/// A hypervisor may stop a CPU, but not for longer than this.
const PATIENCE: Duration = Duration::from_secs(10);
const SURVEYED_CPUS: usize = 3;
const READINGS_PER_SURVEYED_CPU: usize = 16;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Reading {
    /// No-ops a cycle.
    pub width: f64,
    /// Cycles a second.
    pub frequency: f64,
    /// How long the CPU has run other people's processes so far, in ns. 0 in a survey.
    pub others_time: u64,
}

/// A real-time thread on each CPU that may do the work, so that a reading needn't wait its turn.
pub struct Gauge {
    pub model: String,
    readers: BTreeMap<usize, Reader>,
    others: OthersWatch,
}

impl Gauge {
    pub fn on(cpus: &[usize]) -> Result<Self, Unread> {
        if !loops::EXIST {
            return Err(Unread::Architecture);
        }
        if machine::platform() == Platform::Emulated {
            return Err(Unread::Emulated);
        }
        let mut readers = BTreeMap::new();
        let mut models = Vec::new();
        for &cpu in cpus {
            let (reader, model) = Reader::start(cpu).ok_or(Unread::NoPriority)?;
            readers.insert(cpu, reader);
            models.push(model);
        }
        let model = models.into_iter().all_equal_value();
        Ok(Self {
            model: model.map_err(|_| Unread::UnlikeCpus)?,
            readers,
            others: OthersWatch::start().map_err(|_| Unread::NoTracing)?,
        })
    }

    /// On all of `cpus` at once.
    pub fn read(&self, cpus: &[usize]) -> Result<Vec<Reading>> {
        let mut asked = Vec::new();
        for cpu in cpus {
            let reader = self.readers.get(cpu).context("no gauge is on that CPU")?;
            reader.questions.send(())?;
            asked.push(reader);
        }
        let answer = |reader: &Reader| reader.answers.recv_timeout(PATIENCE);
        let answers: Result<Vec<Reading>, _> = asked.into_iter().map(answer).collect();
        let mut readings = answers.context("reading the gauge")?;
        // The readers have just displaced whatever ran there, so all its time has been added.
        for (reading, &cpu) in readings.iter_mut().zip(cpus) {
            reading.others_time = self.others.time(cpu);
        }
        Ok(readings)
    }

    /// Each of its CPUs, with the share of the time for which that has run other people's processes.
    pub fn shares_of_others(&self) -> Vec<(usize, f64)> {
        self.readers
            .keys()
            .map(|&cpu| (cpu, self.others.share(cpu)))
            .collect()
    }

    /// Readings from other CPUs of the same kind. They show the plateau while a sibling stays on ours.
    pub fn survey(&self) -> Result<Vec<Reading>> {
        let topology = Topology::of_this_machine();
        let own = self.readers.keys().find_map(|&cpu| topology.cpu(cpu));
        let is_alike = |&cpu: &usize| {
            topology
                .cpu(cpu)
                .zip(own)
                .is_some_and(|(a, b)| a.is_like(b))
        };
        let mut cpus = sys::allowed_cpus()?
            .into_iter()
            .filter(is_alike)
            .collect_vec();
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

    /// The highest plateau that a run has seen on this kind of core since the boot, or 0.
    pub fn remembered_plateau(&self) -> f64 {
        let text = hookbench_base::files::read_setting(self.memory()).unwrap_or_default();
        let width = text.parse().ok().filter(|width: &f64| width.is_normal());
        width.unwrap_or(0.0).max(0.0)
    }

    /// Without the right to write there, each run has only its own readings.
    pub fn remember(&self, plateau: f64) {
        if plateau > self.remembered_plateau() {
            let _ = std::fs::write(self.memory(), format!("{plateau}\n"));
        }
    }

    fn memory(&self) -> String {
        format!("/run/hookbench-plateau-{}", self.model)
    }
}

/// Its thread ends when this is dropped.
struct Reader {
    questions: mpsc::Sender<()>,
    answers: mpsc::Receiver<Reading>,
}

impl Reader {
    /// With the model of that CPU's core. `None` if the thread can't have real-time priority there.
    fn start(cpu: usize) -> Option<(Self, String)> {
        let (questions, asked) = mpsc::channel();
        let (answer, answers) = mpsc::channel();
        let (introduce, introduced) = mpsc::channel();
        let serve = move || -> Result<()> {
            sys::pin_this_thread(cpu)?;
            sys::schedule_this_thread(sys::Policy::RealTime)?;
            introduce.send(loops::core_model())?;
            for () in asked {
                answer.send(read_here())?;
            }
            Ok(())
        };
        let thread = std::thread::Builder::new().name("gauge".into());
        thread.spawn(serve).ok()?;
        Some((Self { questions, answers }, introduced.recv().ok()?))
    }
}

/// The multiplies are timed twice, and the faster counts. An interrupt among them would otherwise
/// pass for a low frequency, and so for a width that no core has.
fn read_here() -> Reading {
    const MULTIPLY_TURNS: u32 = 300;
    const NO_OP_TURNS: u32 = 400;
    const WARM_UP_TURNS: u32 = 20;

    let time = |work: fn(u32), turns: u32| {
        let start = sys::now_ns();
        work(turns);
        (sys::now_ns() - start) as f64
    };
    time(loops::no_ops, WARM_UP_TURNS);
    time(loops::multiplies, WARM_UP_TURNS);
    let clock_read = time(|_| {}, 0).min(time(|_| {}, 0));
    let before = time(loops::multiplies, MULTIPLY_TURNS);
    let of_no_ops = time(loops::no_ops, NO_OP_TURNS);
    let after = time(loops::multiplies, MULTIPLY_TURNS);

    let net = |ns: f64| (ns - clock_read).max(1.0);
    let cycles_per_ns = f64::from(MULTIPLY_TURNS * loops::CYCLES_PER_TURN) / net(before.min(after));
    let no_ops_per_ns = f64::from(NO_OP_TURNS * loops::NO_OPS_PER_TURN) / net(of_no_ops);
    Reading {
        width: (no_ops_per_ns / cycles_per_ns * 1000.0).ceil() / 1000.0,
        frequency: (cycles_per_ns * 1e9).ceil(),
        others_time: 0,
    }
}
