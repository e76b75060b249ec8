//! How large a plan's result will be.

use anyhow::Result;

use super::{Plan, Schedule, Work};
use hookbench_base::error::ensure_usage;
use hookbench_record::file::MOST_BYTES_PLANNED;
use hookbench_record::model::Unit;

/// What a pass of a default run comes to, with its histograms and the gauge's pools.
const BYTES_PER_PASS: u64 = 2000;

impl Plan {
    pub fn expected_bytes(&self, unit: Unit) -> u64 {
        let of_job = |work: &Work| {
            let profiled = usize::from(self.profile.is_some());
            let of_arms = self
                .arms
                .iter()
                .map(|label| work.most_passes(&label.arm) + profiled);
            let passes = of_arms.sum::<usize>() * work.case_count();
            let schedule = Schedule::new(self.effort, unit, work, self.case_count(), passes);
            // Each CPU's figures stand beside those of all.
            let copies = 1 + u64::from(matches!(work, Work::Run(run) if run.per_cpu));
            (schedule.most_rounds(self.effort) * passes) as u64 * BYTES_PER_PASS * copies
        };
        self.jobs.iter().map(|job| of_job(&job.work)).sum()
    }
}

pub fn require_room(expected_bytes: u64) -> Result<()> {
    ensure_usage!(
        expected_bytes <= MOST_BYTES_PLANNED,
        "the result would take about {} MiB, and the limit is {} MiB: ask for fewer cases, arms, \
         boots or --rounds. A longer --duration gives longer rounds, and not more",
        expected_bytes >> 20,
        MOST_BYTES_PLANNED >> 20
    );
    Ok(())
}
