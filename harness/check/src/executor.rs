//! Runs each test case on the original, on its other form and on the control.
//!
//! The control is a second, untraced copy of the original. Whatever differs between those two is
//! nondeterministic, and doesn't count against the other form.

use anyhow::{Context, Result};
use itertools::Itertools;

use crate::case::{self, TestCase};
use crate::large_maps::KeptMaps;
use crate::link::TestLink;
use crate::mismatch::MapDump;
use crate::monitor::Monitor;
use crate::options::CheckOptions;
use crate::program::{Execution, ProgramUnderTest};
use crate::progress::Progress;
use crate::scenario::Scenario;
use hookbench_base::error::{Interrupted, UsageError};
use hookbench_base::signals;
use hookbench_base::threads::in_parallel;
use hookbench_net::sys;
use hookbench_record::model::Family;
use hookbench_rewrite::bytecode::trace::TraceDetail;
use hookbench_rewrite::export::Manifest;

// Indexes into the programs, their links and their executions.
pub const ORIGINAL: usize = 0;
pub const OTHER: usize = 1;
pub const CONTROL: usize = 2;

// The programs' fake clock, in ns. Now and then it jumps, so that their state expires.
const CLOCK_START: u64 = 1_000_000_000_000;
const CLOCK_STEP: u64 = 10_000;
const CLOCK_JUMP: u64 = 100_000_000_000;
const CASES_PER_JUMP: u64 = 64;

/// Fields drop in order.
pub struct Executor<'a> {
    pub programs: Vec<ProgramUnderTest>,
    links: Vec<TestLink>,
    monitor: Monitor,
    pub check: &'a CheckOptions,
    /// How much to trace of each program.
    details: [Option<TraceDetail>; 3],
    /// Why either form has less tracing than was asked for.
    pub trace_error: Option<String>,
    /// While it has these, a load leaves the large maps as they are.
    pub kept: Option<KeptMaps>,
    time: u64,
    cpu: usize,
}

impl<'a> Executor<'a> {
    /// Creates the links. No program is loaded yet.
    pub fn new(check: &'a CheckOptions) -> Result<Self> {
        let manifest = check.manifest()?;
        let monitor = Monitor::new()?;
        let [original, other] = check.hooks();
        let routes_at = |hook| check.selection_at(hook).object.looks_up_routes();
        let (is_router, filters) = (routes_at(original) || routes_at(other), &monitor.filters);
        // Creating, changing or deleting a link mostly waits for RCU grace periods, which can overlap.
        let links = in_parallel([original, other, original], |hook| {
            let manifest = manifest.clone().filter(|_| hook == Family::Tc);
            TestLink::new(
                hook,
                manifest,
                check.config.receiver_ifindex(),
                is_router,
                filters,
            )
        });
        let cpu = sys::allowed_cpus()?.pop_first();
        Ok(Self {
            programs: Vec::new(),
            links: links.into_iter().try_collect()?,
            monitor,
            check,
            details: [
                Some(TraceDetail::Operands),
                Some(TraceDetail::Operands),
                None,
            ],
            trace_error: None,
            kept: KeptMaps::for_search(&check.config),
            time: 0,
            cpu: cpu.context("this thread has no CPU")?,
        })
    }

    /// Loads the two forms, with the operands of their comparisons traced.
    pub fn load_for_search(&mut self, progress: &mut Progress) -> Result<()> {
        self.load(&[ORIGINAL, OTHER], Some(progress))?;
        self.links[OTHER].manifest = self.check.manifest()?;
        Ok(())
    }

    /// Loads all three with fresh maps, filled as the user asked. From now on only paths are traced,
    /// unless the kept maps need the keys.
    pub fn reload(&mut self) -> Result<()> {
        if self.kept.is_none() {
            self.details = self
                .details
                .map(|detail| detail.and(Some(TraceDetail::Path)));
        }
        self.load(&[ORIGINAL, OTHER, CONTROL], None)
    }

    fn load(&mut self, forms: &[usize], mut progress: Option<&mut Progress>) -> Result<()> {
        self.programs.clear();
        // Live entries may hold time stamps.
        self.time = self
            .check
            .config
            .live
            .as_ref()
            .map_or(CLOCK_START, |live| live.taken_at);
        for &form in forms {
            let mut program = self.load_one(form, progress.as_deref_mut());
            if form == OTHER {
                let (label, hook) = (self.check.program.label(), self.links[OTHER].hook);
                program = program.with_context(|| format!("{label} can't run at {hook}"));
            }
            self.programs.push(program?);
        }
        Ok(())
    }

    /// Tracing can take a program past the verifier's stack or complexity limit. It then gets less,
    /// which may still show a difference, but can't show that there is none.
    fn load_one(
        &mut self,
        form: usize,
        mut progress: Option<&mut Progress>,
    ) -> Result<ProgramUnderTest> {
        loop {
            let detail = self.details[form];
            if let Some(progress) = &mut progress {
                progress.begin_load(form, self.links[form].hook, detail);
            }
            let large_maps = self.kept.as_ref().map(|kept| kept.of_form[form].clone());
            let (link, monitor) = (&self.links[form], &self.monitor);
            let loaded = ProgramUnderTest::new(self.check, detail, link, monitor, large_maps);
            let error = match loaded {
                Err(error) if !error.is::<UsageError>() && !error.is::<Interrupted>() => error,
                done => return done,
            };
            self.details[form] = match detail {
                Some(TraceDetail::Operands) => Some(TraceDetail::Path),
                Some(TraceDetail::Path) => None,
                None => return Err(error),
            };
            self.trace_error = Some(format!("{error:#}"));
        }
    }

    /// The other form's, if that is an export.
    pub fn manifest(&self) -> Option<&Manifest> {
        self.links[OTHER].manifest.as_ref()
    }

    pub fn form_at(&self, hook: Family) -> usize {
        if self.links[ORIGINAL].hook == hook {
            ORIGINAL
        } else {
            OTHER
        }
    }

    pub fn set_scenario(&mut self, scenario: Scenario) -> Result<()> {
        let filters = &self.monitor.filters;
        let results = in_parallel(&mut self.links, |link| link.set_scenario(scenario, filters));
        results.into_iter().collect()
    }

    /// Hold this while test cases run, so that every program uses the same slot of a per-CPU map.
    pub fn pin_to_cpu(&self) -> Result<sys::Affinity> {
        sys::Affinity::of_thread([self.cpu])
    }

    /// Returns one execution for each loaded program.
    pub fn run(&mut self, case: &TestCase) -> Result<Vec<Execution>> {
        signals::check()?;
        let jumps = (case::hash(&case.frames[0]) >> 32).is_multiple_of(CASES_PER_JUMP);
        let step = if jumps { CLOCK_JUMP } else { CLOCK_STEP };
        self.time += case.pause.unwrap_or(step);
        let pairs = self.programs.iter_mut().zip(&self.links);
        let runs = pairs.map(|(program, link)| program.run(case, self.time, link, &self.monitor));
        let mut runs: Vec<Execution> = runs.try_collect()?;
        // The control is loaded only for the comparison.
        if let Some(kept) = self.kept.as_mut().filter(|_| runs.len() > CONTROL) {
            for form in [ORIGINAL, OTHER] {
                kept.has_unwatched_keys |= self.details[form] != Some(TraceDetail::Operands);
                kept.watch_keys_in(&self.programs[form], &runs[form].trace);
            }
        }
        // Like a map, an event buffer is compared only if both forms have it.
        let is_shared = |name: &str| {
            self.programs
                .iter()
                .all(|one| one.buffers.contains_key(name))
        };
        for run in &mut runs {
            run.effects.events.retain(|(name, _)| is_shared(name));
        }
        Ok(runs)
    }

    pub fn dump_of(&self, form: usize) -> Result<MapDump> {
        let only = self.kept.as_ref().map(|kept| &kept.watched);
        self.programs[form].dump_maps(only.unwrap_or(&Default::default()))
    }

    pub fn dump_maps(&self) -> Result<[MapDump; 3]> {
        let dump = |form: usize| self.dump_of(form);
        Ok([dump(ORIGINAL)?, dump(OTHER)?, dump(CONTROL)?])
    }
}

impl Drop for Executor<'_> {
    fn drop(&mut self) {
        self.programs.clear();
        in_parallel(std::mem::take(&mut self.links), drop);
    }
}
