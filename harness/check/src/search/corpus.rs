//! Runs candidate packets on both forms, and keeps those that do something new.

use std::collections::{HashSet, VecDeque};
use std::time::Instant;

use anyhow::Result;

use super::feedback::{Feedback, Novelty};
use crate::case::{self, CorpusPacket, TestCase};
use crate::executor::{Executor, ORIGINAL, OTHER};
use crate::findings::CheckFindings;
use crate::frames;
use crate::mismatch::{Aspect, FormMismatch};
use crate::program::Execution;

/// After this many given packets, only the novel ones are kept.
const MAX_KEPT_REGARDLESS: usize = 10_000;

/// For each form, the first site at which a packet took a new path. The comparisons after it may be
/// covered already and yet test other bytes now, such as an inner header's.
pub type NewPaths = [Option<u64>; 2];

pub struct Corpus<'b, 'a> {
    pub executor: &'b mut Executor<'a>,
    pub findings: &'b mut CheckFindings,
    pub feedback: [Feedback; 2],
    /// The given ones come first.
    pub packets: Vec<CorpusPacket>,
    /// The novel frames that haven't been analysed yet.
    pub queue: VecDeque<(Vec<u8>, NewPaths)>,
    /// The kinds of mismatch so far, each with the last site in the original's trace.
    mismatches: Vec<(Aspect, Option<u64>)>,
    hashes_tried: HashSet<u64>,
    max_tries: u64,
    pub deadline: Instant,
}

impl<'b, 'a> Corpus<'b, 'a> {
    pub fn new(
        executor: &'b mut Executor<'a>,
        findings: &'b mut CheckFindings,
        max_tries: u64,
    ) -> Self {
        let feedback = |form: usize| Feedback::new(&executor.programs[form].trace.sites);
        Self {
            feedback: [ORIGINAL, OTHER].map(feedback),
            executor,
            findings,
            packets: Vec::new(),
            queue: VecDeque::new(),
            mismatches: Vec::new(),
            hashes_tried: HashSet::new(),
            max_tries,
            deadline: Instant::now(),
        }
    }

    pub fn has_budget(&self) -> bool {
        self.findings.tried < self.max_tries && Instant::now() < self.deadline
    }

    /// Adds a given packet, and counts what the original does with it.
    pub fn add_seed(&mut self, name: String, frame: Vec<u8>) -> Result<()> {
        let runs = self.executor.run(&TestCase::plain(&frame))?;
        let is_novel = self.novelty(&runs) > Novelty::Nothing;
        if is_novel || self.packets.len() < MAX_KEPT_REGARDLESS {
            self.keep(name, frame, is_novel, &runs);
        }
        let (findings, effects) = (&mut *self.findings, &runs[ORIGINAL].effects);
        findings.given += 1;
        *findings.fates.entry(effects.fate().into()).or_default() += 1;
        for verdict in effects.verdicts.iter().map(<&str>::from) {
            *findings.verdicts.entry(verdict.into()).or_default() += 1;
        }
        Ok(())
    }

    fn novelty(&self, runs: &[Execution]) -> Novelty {
        if mismatch_in(runs).is_some_and(|mismatch| !self.mismatches.contains(&mismatch)) {
            return Novelty::Path;
        }
        let at = |form: usize| self.feedback[form].novelty(&runs[form].trace);
        at(ORIGINAL).max(at(OTHER))
    }

    fn keep(&mut self, name: String, frame: Vec<u8>, is_novel: bool, runs: &[Execution]) {
        if is_novel {
            let new_paths =
                [ORIGINAL, OTHER].map(|form| self.feedback[form].add(&runs[form].trace));
            self.queue.push_back((frame.clone(), new_paths));
            self.mismatches.extend(mismatch_in(runs));
        }
        self.findings.compared += 1;
        self.packets.push(CorpusPacket {
            name,
            frame,
            is_novel,
            is_representative: is_novel || self.executor.check.pcap.is_none(),
        });
    }

    /// Runs a frame as it is, and keeps it if `is_wanted` says so, given its novelty and the runs.
    pub fn run_and_keep_if(
        &mut self,
        frame: Vec<u8>,
        is_wanted: impl FnOnce(Novelty, &[Execution]) -> bool,
    ) -> Result<Vec<Execution>> {
        self.findings.tried += 1;
        let runs = self.executor.run(&TestCase::plain(&frame))?;
        if is_wanted(self.novelty(&runs), &runs) {
            self.findings.found += 1;
            let name = format!("found packet {}", self.findings.found);
            self.keep(name, frame, true, &runs);
        }
        Ok(runs)
    }

    /// Runs a frame as it is, and keeps it if it takes a new path.
    pub fn run(&mut self, frame: Vec<u8>) -> Result<Vec<Execution>> {
        self.run_and_keep_if(frame, |novelty, _| novelty == Novelty::Path)
    }

    /// Runs a mutant with its lengths and checksums repaired. If the mutation changed nothing else, it
    /// runs unrepaired, and is kept only for a path that no valid packet has taken.
    pub fn run_mutant(&mut self, parent: &[u8], mutant: Vec<u8>) -> Result<Vec<Execution>> {
        let repaired = frames::repaired(mutant.clone());
        if repaired != mutant && repaired == frames::repaired(parent.into()) {
            self.run(mutant)
        } else {
            self.run_and_keep_if(repaired, |novelty, _| novelty >= Novelty::Boundary)
        }
    }

    /// Runs each mutant that hasn't run before, within the budget.
    pub fn try_mutants(&mut self, parent: &[u8], mutants: Vec<Vec<u8>>) -> Result<()> {
        for mutant in mutants {
            if self.has_budget() && self.hashes_tried.insert(case::hash(&mutant)) {
                self.run_mutant(parent, mutant)?;
            }
        }
        Ok(())
    }
}

/// The control isn't loaded during the search, so the original stands in for it.
fn mismatch_in(runs: &[Execution]) -> Option<(Aspect, Option<u64>)> {
    let effects = [ORIGINAL, OTHER, ORIGINAL].map(|form| &runs[form].effects);
    let last_site = runs[ORIGINAL].trace.last().map(|entry| entry.site);
    Some((FormMismatch::in_effects(effects)?.aspect, last_site))
}
