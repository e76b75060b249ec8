//! What a job does with the gauge, apart from reading it: it decides whether to, and waits for
//! enough quiet windows.

use std::time::Duration;

use anyhow::Result;

use super::JobRun;
use crate::engine::driver::Trial;
use crate::engine::gauge;
use crate::host::{Description, Request};
use crate::plan::{Circumstances, Work};
use hookbench_record::model::{PassKind, Question, Unit};
use hookbench_record::{Round, SmtProbing};
use hookbench_report::stats::{Bar, Plateau};

impl JobRun<'_> {
    /// `own_part` is this host's part of the set-up. No sibling changes a count of instructions.
    pub(super) fn take_up_gauge(&mut self, work: &Work, own_part: &Description) {
        if self.tools.hosts.local_machine().clock.unit == Unit::Instructions {
            return;
        }
        let mut gauging = own_part.smt_probe.clone();
        if let Some(SmtProbing::Read {
            peak_ipc: plateau, ..
        }) = gauging
        {
            let circumstances = Circumstances {
                has_arm_slow_to_leave: self.trials[0].iter().any(Trial::is_slow_to_leave),
                unmarked_passes_feel_windows: own_part.shares_a_working_cpu
                    || self.driver.times_latency_when_unmarked(),
                asks_only_for_the_copy: self.plan.case_count() == 1
                    && self.trials[0].iter().any(|trial| trial.method.is_some())
                    && !Question::offers_a_choice(&self.plan.arms),
            };
            self.tools.plateau = Plateau::at_least(plateau);
            match self
                .schedule
                .with_gauge(self.plan.effort, work, circumstances)
            {
                Ok(schedule) => self.schedule = schedule,
                Err(reason) => gauging = Some(SmtProbing::Unread(reason)),
            }
        }
        for case in &mut self.cases {
            case.smt_probe.clone_from(&gauging);
        }
    }

    fn reads_gauge(&self) -> bool {
        matches!(self.cases[0].smt_probe, Some(SmtProbing::Read { .. }))
    }

    pub(super) fn survey_other_cpus(&mut self) -> Result<()> {
        if self.reads_gauge() {
            gauge::survey(&mut self.tools)?;
        }
        Ok(())
    }

    pub(super) fn remember_plateau(&mut self) -> Result<()> {
        if self.reads_gauge() {
            let request = Request::RememberPeakIpc(self.tools.plateau.width());
            self.tools.hosts.local().tell(request)?;
        }
        Ok(())
    }

    pub(super) fn record_plateau(&mut self) {
        for case in &mut self.cases {
            if let Some(SmtProbing::Read {
                peak_ipc,
                ipc_cutoff,
                usual_frequency,
                ..
            }) = &mut case.smt_probe
            {
                *peak_ipc = self.tools.plateau.width();
                *ipc_cutoff = self.tools.plateau.edge();
                *usual_frequency = self.tools.plateau.bar().usual_frequency;
            }
        }
    }

    /// The least share that any pass has of the quiet windows that are wanted.
    pub(super) fn share_of_quiet(&self) -> f64 {
        let bar = self.tools.plateau.bar();
        let mut least = f64::MAX;
        for (case, trials) in self.cases.iter().zip(&self.trials) {
            for (arm, trial) in case.arms.iter().zip(trials) {
                for &kind in &trial.passes {
                    let by_block = self.quiet_time_by_block(&arm.rounds, kind, bar);
                    least = least.min(self.schedule.share_of_quiet(kind, &by_block));
                }
            }
        }
        least
    }

    fn quiet_time_by_block(&self, rounds: &[Round], kind: PassKind, bar: Bar) -> Vec<Duration> {
        let mut rounds = rounds.iter();
        let of_block = |&length: &usize| {
            let pools = rounds.by_ref().take(length).flat_map(|round| &round.by_ipc);
            let quiet = pools.filter(|pool| pool.pass == kind && bar.is_cleared_by(pool));
            Duration::from_nanos(quiet.map(|pool| pool.time).sum())
        };
        self.blocks.iter().map(of_block).collect()
    }
}
