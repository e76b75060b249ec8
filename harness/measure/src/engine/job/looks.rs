//! Ends a run with `--fail-above` once the gate can decide.

use anyhow::Result;

use super::JobRun;
use hookbench_record::Record;
use hookbench_report::analysis::{Decision, Findings, Gate};

impl JobRun<'_> {
    /// Does nothing unless a look is due. `earlier` holds the jobs ahead of this one, which has `index`.
    pub(super) fn look_at_figures(&mut self, index: usize, earlier: &Record) -> Result<()> {
        let due = self
            .schedule
            .looks_due(self.progress, self.rounds(), self.blocks.len());
        let Some(limit) = self.plan.effort.limit.filter(|_| due > self.looks_taken) else {
            return Ok(());
        };
        self.looks_taken = due;
        let findings = Findings::of(&Record {
            complete: true,
            ..self.record_so_far(index, earlier)
        })?;
        let Some(versions) = &findings.versions else {
            return Ok(());
        };
        let gate = Gate::of(&findings, versions, limit);
        let is_final = match gate.decision() {
            Decision::Within => true,
            // Each later job adds figures, and so widens the interval by which one is over the limit.
            Decision::Over => gate.has_failure() || index + 1 == self.plan.jobs.len(),
            Decision::CouldNotTell => gate.has_nothing_to_judge,
        };
        if is_final {
            self.progress = 1.0;
        }
        Ok(())
    }
}
