//! The original, its other form and a control, each on a link of its own, given the same trials.
//!
//! The control is a second copy of the original, and isn't traced. What differs between those two
//! comes from chance, and is not held against the other form.

use anyhow::{Context, Result};

use super::link::Link;
use super::observer::Observer;
use super::outcome::Maps;
use super::subject::{Run, Subject, Version};
use super::trial::Trial;
use crate::handover::Handover;
use hookbench_base::error::{Interrupted, Usage};
use hookbench_base::signals;
use hookbench_net::sys;
use hookbench_record::model::Family;
use hookbench_rewrite::bytecode::trace::Detail;
use hookbench_rewrite::export::Manifest;

pub const ORIGINAL: usize = 0;
pub const OTHER: usize = 1;
pub const CONTROL: usize = 2;

// The programs' clock, in ns. Now and then it leaps, so that what they have recorded expires.
const UPTIME: u64 = 1_000_000_000_000;
const STEP: u64 = 10_000;
const LEAP: u64 = 100_000_000_000;
const ONE_LEAP_IN: u64 = 64;

/// Fields drop in order.
pub struct Bench<'a> {
    pub subjects: Vec<Subject>,
    links: Vec<Link>,
    observer: Observer,
    versions: [Version<'a>; 3],
    /// How many of the details, the richest first, each form has failed to load with.
    setbacks: [usize; 3],
    /// Why the original can't be traced, if it can't.
    pub untraced: Option<String>,
    time: u64,
    cpu: usize,
}

impl<'a> Bench<'a> {
    /// It has no subjects yet. `manifest` is the other form's, if that is an export.
    pub fn new(
        original: Version<'a>,
        other: Version<'a>,
        manifest: Option<&Manifest>,
    ) -> Result<Self> {
        let observer = Observer::new()?;
        let versions = [original, other, original];
        let is_router = versions
            .iter()
            .any(|version| version.selection.object.looks_up_routes());
        let filters = &observer.filters;
        let hooks = versions.map(|version| version.form.family());
        let links = side_by_side(hooks, |hook| {
            let manifest = manifest.filter(|_| hook == Family::Tc).cloned();
            Link::new(hook, manifest, is_router, filters)
        });
        Ok(Self {
            subjects: Vec::new(),
            links: links.into_iter().collect::<Result<_>>()?,
            observer,
            versions,
            setbacks: [0; 3],
            untraced: None,
            time: UPTIME,
            cpu: sys::allowed_cpus()?
                .pop_first()
                .context("this thread has no CPU")?,
        })
    }

    /// Loads the two forms with all their operands traced.
    pub fn load_for_search(&mut self) -> Result<()> {
        self.load([Some(Detail::Operands); 2])
    }

    /// Loads all three, with their maps as the user has set them.
    pub fn load_afresh(&mut self) -> Result<()> {
        self.load([Some(Detail::Path), Some(Detail::Path), None])
    }

    fn load(&mut self, details: impl IntoIterator<Item = Option<Detail>>) -> Result<()> {
        self.subjects.clear();
        self.time = UPTIME;
        for (index, detail) in details.into_iter().enumerate() {
            let subject = self.subject(index, detail);
            let label = self.versions[ORIGINAL].selection.label();
            self.subjects.push(match index {
                OTHER => subject
                    .with_context(|| format!("{label} can't run at {}", self.links[OTHER].hook))?,
                _ => subject?,
            });
        }
        Ok(())
    }

    /// Tracing takes stack and the verifier's patience, so a program may load only with less of it.
    fn subject(&mut self, index: usize, wanted: Option<Detail>) -> Result<Subject> {
        const DETAILS: [Option<Detail>; 3] = [Some(Detail::Operands), Some(Detail::Path), None];
        let first = DETAILS.iter().position(|detail| *detail == wanted);
        let mut level = first.unwrap_or_default().max(self.setbacks[index]);
        loop {
            let (version, link) = (self.versions[index], &self.links[index]);
            let error = match Subject::new(version, DETAILS[level], link, &self.observer) {
                Ok(subject) => return Ok(subject),
                Err(error) => error,
            };
            if DETAILS[level].is_none() || error.is::<Usage>() || error.is::<Interrupted>() {
                return Err(error);
            }
            level += 1;
            self.setbacks[index] = level;
            if index == ORIGINAL && DETAILS[level].is_none() {
                self.untraced = Some(format!("{error:#}"));
            }
        }
    }

    pub fn reads_a_clock(&self) -> bool {
        self.versions
            .iter()
            .any(|version| version.selection.object.reads_a_clock())
    }

    pub fn has_an_export(&self) -> bool {
        self.links[OTHER].manifest.is_some()
    }

    pub fn index_at(&self, hook: Family) -> usize {
        if self.links[ORIGINAL].hook == hook {
            ORIGINAL
        } else {
            OTHER
        }
    }

    pub fn prepare(&mut self, handover: Handover) -> Result<()> {
        let filters = &self.observer.filters;
        let prepared = side_by_side(&mut self.links, |link| link.prepare(handover, filters));
        prepared.into_iter().collect()
    }

    /// Trials run while this is held. On one CPU, per-CPU maps fill alike.
    pub fn stay_on_cpu(&self) -> Result<sys::Affinity> {
        sys::Affinity::of_thread([self.cpu])
    }

    /// A run of each subject.
    pub fn run(&mut self, trial: &Trial) -> Result<Vec<Run>> {
        signals::check()?;
        let leaps = (trial.hash() >> 32).is_multiple_of(ONE_LEAP_IN);
        self.time += trial.pause.unwrap_or(if leaps { LEAP } else { STEP });
        let pairs = self.subjects.iter_mut().zip(&self.links);
        let runs = pairs.map(|(subject, link)| subject.run(trial, self.time, link, &self.observer));
        let mut runs = runs.collect::<Result<Vec<_>>>()?;
        // Like a map, a buffer is compared only if both forms have it.
        let is_shared = |name: &String| {
            self.subjects
                .iter()
                .all(|subject| subject.event_maps.contains(name))
        };
        for run in &mut runs {
            run.outcome.events.retain(|(name, _)| is_shared(name));
        }
        Ok(runs)
    }

    pub fn maps(&self) -> Result<[Maps; 3]> {
        let of = |index: usize| self.subjects[index].maps();
        Ok([of(ORIGINAL)?, of(OTHER)?, of(CONTROL)?])
    }
}

impl Drop for Bench<'_> {
    fn drop(&mut self) {
        self.subjects.clear();
        side_by_side(std::mem::take(&mut self.links), drop);
    }
}

/// Making or changing a link is mostly waiting for RCU.
fn side_by_side<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items
            .into_iter()
            .map(|item| scope.spawn(|| work(item)))
            .collect();
        let joined = threads.into_iter().map(|thread| thread.join());
        joined
            .map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}
