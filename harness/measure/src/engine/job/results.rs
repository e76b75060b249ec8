//! What a job does with its rounds so far: it adds them to a record, and tests them for `--fail-above`.

use anyhow::Result;

use super::JobRun;
use crate::engine::{Artifact, Observer};
use hookbench_analysis::{Decision, Findings, Gate};
use hookbench_record::model::KeyValues;
use hookbench_record::{Case, Record};

impl JobRun<'_> {
    /// `cases` are the job's own, or a copy of them.
    pub(super) fn add_to(&self, record: &mut Record, cases: Vec<Case>) {
        let mut blocks = self.state.blocks.clone();
        blocks.retain(|&rounds| rounds > 0);
        for case in cases.into_iter().filter(|case| case.rounds() > 0) {
            record.cases.push(Case {
                job: Some(self.index),
                blocks: blocks.clone(),
                call_tree: self.env.call_tree.clone(),
                ..case
            });
        }
        if let Some((spent, began)) = record.time_spent.as_mut().zip(self.state.command_began) {
            spent.in_windows += self.state.in_windows.as_nanos() as u64;
            spent.in_all = self.env.timer.since(began).as_nanos() as u64;
        }
        record.warnings.add(self.warnings.iter().cloned());
    }

    /// `earlier` holds the jobs before this one.
    fn record_so_far(&self, earlier: &Record) -> Record {
        let mut record = earlier.clone();
        self.add_to(&mut record, self.cases.clone());
        record
    }

    pub(super) fn checkpoint(
        &mut self,
        observer: &mut dyn Observer,
        earlier: &Record,
    ) -> Result<()> {
        let start = self.env.timer.now();
        self.record_peak_ipc();
        observer.checkpoint(&|| self.record_so_far(earlier))?;
        self.env.overhead += self.env.timer.since(start);
        Ok(())
    }

    /// The size of the result so far. Each case has its own copy of the call tree.
    pub(super) fn result_bytes(&self) -> u64 {
        const BYTES_PER_CALL: usize = 64;
        let calls = self.cases.len() * self.env.call_tree.calls.len();
        self.state.bytes + (calls * BYTES_PER_CALL) as u64
    }

    /// If a look of the sequential test is due, and the gate can decide, this ends the job.
    pub(super) fn test_gate(&mut self, earlier: &Record) -> Result<()> {
        let (rounds, state) = (self.rounds(), &mut self.state);
        let due = self
            .schedule
            .looks_due(state.progress, rounds, state.blocks.len());
        let Some(limit) = self.plan.effort.limit.filter(|_| due > state.looks_taken) else {
            return Ok(());
        };
        state.looks_taken = due;
        let mut record = self.record_so_far(earlier);
        record.complete = true;
        let findings = Findings::of(&record)?;
        let Some(versions) = &findings.versions else {
            return Ok(());
        };
        let gate = Gate::of(&findings, versions, limit);
        let is_final = match gate.decision() {
            Decision::Within => true,
            // Each later job adds figures, and so widens the interval by which one is over the limit.
            Decision::Over => gate.has_failure() || self.index + 1 == self.plan.jobs.len(),
            Decision::CouldNotTell => gate.has_nothing_to_judge,
        };
        if is_final {
            self.state.progress = 1.0;
        }
        Ok(())
    }

    /// The cases of a job share their maps, so a dump is labelled with the settings that they share.
    pub(super) fn dump_maps(&mut self, observer: &mut dyn Observer) -> Result<()> {
        let params = KeyValues::shared_by(self.cases.iter().map(|case| case.params.as_text()));
        for (config, arm) in self.configs.iter().zip(&self.cases[0].arms) {
            if let Some(dump) = self.driver.dump_maps(&mut self.env, config)? {
                observer.artifact(&params, &arm.label, Artifact::Maps(dump));
            }
        }
        Ok(())
    }
}
