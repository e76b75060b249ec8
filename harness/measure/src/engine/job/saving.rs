//! Puts what a job has measured so far into a record.

use anyhow::Result;

use super::JobRun;
use crate::engine::Observer;
use hookbench_record::{Case, Record};

impl JobRun<'_> {
    /// `cases` are its own, or a copy of them.
    pub(super) fn add_to(&self, record: &mut Record, index: usize, cases: Vec<Case>) {
        let mut blocks = self.blocks.clone();
        blocks.retain(|&rounds| rounds > 0);
        for case in cases.into_iter().filter(|case| case.rounds() > 0) {
            record.cases.push(Case {
                job: Some(index),
                blocks: blocks.clone(),
                call_tree: self.tools.call_tree.clone(),
                ..case
            });
        }
        record.warnings.add(self.warnings.iter().cloned());
    }

    pub(super) fn record_so_far(&self, index: usize, earlier: &Record) -> Record {
        let mut record = earlier.clone();
        self.add_to(&mut record, index, self.cases.clone());
        record
    }

    /// Offers the finished blocks, behind the jobs that `earlier` holds.
    pub(super) fn checkpoint(
        &mut self,
        index: usize,
        observer: &mut dyn Observer,
        earlier: &Record,
    ) -> Result<()> {
        let start = self.tools.timer.now();
        self.record_plateau();
        observer.checkpoint(&|| self.record_so_far(index, earlier))?;
        self.tools.time_aside += self.tools.timer.since(start);
        Ok(())
    }

    /// Each case has a copy of the tree of calls.
    pub(super) fn bytes_with_trees(&self) -> u64 {
        const BYTES_PER_CALL: usize = 64;
        self.bytes + (self.cases.len() * self.tools.call_tree.calls.len() * BYTES_PER_CALL) as u64
    }
}
