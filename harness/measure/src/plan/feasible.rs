//! Refuses a plan that can't fit its `--duration`, or whose result would be too large.

use std::time::Duration;

use anyhow::Result;

use super::schedule::{BATCHES_PER_WINDOW, MIN_ROUNDS, min_paced_window, pass_factor};
use super::{Job, Plan, Schedule, Workload};
use hookbench_base::error::ensure_usage;
use hookbench_record::file::MAX_PLANNED_BYTES;
use hookbench_record::model::Unit;

/// The size of one pass in the result of a default run, with its histograms and IPC bins.
const BYTES_PER_PASS: u64 = 2000;

impl Plan {
    pub(super) fn require_feasible(self, unit: Unit) -> Result<Self> {
        self.require_enough_time()?;
        require_room(self.expected_bytes(unit))?;
        Ok(self)
    }

    /// At most, in one round and without the profiler's.
    fn passes(&self, work: &Workload) -> usize {
        let of_arms = self.arms.iter().map(|label| work.max_passes(&label.arm));
        of_arms.sum::<usize>() * work.case_count()
    }

    /// Paced windows have a minimum length, so even the fewest rounds may outlast `--duration`.
    fn require_enough_time(&self) -> Result<()> {
        let Some(duration) = self.effort.duration else {
            return Ok(());
        };
        let rounds = self.effort.rounds.unwrap_or(MIN_ROUNDS);
        let mut needed = Duration::ZERO;
        for Job { work, .. } in &self.jobs {
            let windows = (rounds * self.passes(work)) as u32;
            needed += min_paced_window(work) * pass_factor(work) * windows;
        }
        ensure_usage!(
            needed <= duration,
            "--duration {duration:?} is too short for this --rate and --batch: a window must hold \
             {BATCHES_PER_WINDOW} batches, so {rounds} rounds take {:.0} s. Raise the rate, lower \
             the batch, or allow that long",
            needed.as_secs_f64().ceil()
        );
        Ok(())
    }

    pub fn expected_bytes(&self, unit: Unit) -> u64 {
        let profiled_arms = usize::from(self.profile.is_some()) * self.arms.len();
        let of_job = |Job { work, .. }: &Job| {
            let passes = self.passes(work) + profiled_arms * work.case_count();
            let schedule = Schedule::new(self, unit, work, passes);
            // `--per-cpu` saves each CPU's histograms beside their sum.
            let copies = 1 + u64::from(matches!(work, Workload::Run(run) if run.per_cpu));
            (schedule.max_rounds() * passes) as u64 * BYTES_PER_PASS * copies
        };
        self.jobs.iter().map(of_job).sum()
    }
}

pub fn require_room(expected_bytes: u64) -> Result<()> {
    ensure_usage!(
        expected_bytes <= MAX_PLANNED_BYTES,
        "the result would take about {} MiB, and the limit is {} MiB: ask for fewer cases, arms, \
         boots or --rounds. A longer --duration gives longer rounds, and not more",
        expected_bytes >> 20,
        MAX_PLANNED_BYTES >> 20
    );
    Ok(())
}
