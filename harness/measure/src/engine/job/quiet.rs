//! Decides whether a job reads the SMT probe, and tracks how much quiet time its arms have had.

use std::time::Duration;

use anyhow::Result;

use super::JobRun;
use crate::engine::driver::ArmConfig;
use crate::host::{Request, SetUpInfo};
use crate::plan::{WindowConstraints, Workload};
use crate::probe::smt::SmtReading;
use hookbench_analysis::stats::{PeakIpc, QuietThreshold};
use hookbench_record::model::{PassKind, Question, Unit};
use hookbench_record::{Round, SmtProbing};

impl JobRun<'_> {
    /// `own_part` is this host's part of the set-up.
    pub(super) fn enable_smt_probe(&mut self, work: &Workload, own_part: &SetUpInfo) {
        // A sibling thread can't change a count of instructions.
        if self.env.unit() == Unit::Instructions {
            return;
        }
        let mut probing = own_part.smt_probe.clone();
        if let Some(SmtProbing::Read { peak_ipc, .. }) = probing {
            let constraints = WindowConstraints {
                has_arm_slow_to_detach: self.configs.iter().any(ArmConfig::is_slow_to_detach),
                windows_disturb_unmarked_passes: own_part.shares_a_working_cpu
                    || self.driver.times_latency_when_unmarked(),
                asks_only_for_the_copy: self.plan.case_count() == 1
                    && self.configs.iter().any(|config| config.method.is_some())
                    && !Question::offers_a_choice(&self.plan.arms),
            };
            self.env.peak_ipc = PeakIpc::at_least(peak_ipc);
            match self.schedule.with_smt_probe(work, constraints) {
                Ok(schedule) => self.schedule = schedule,
                Err(reason) => probing = Some(SmtProbing::Unread(reason)),
            }
        }
        for case in &mut self.cases {
            case.smt_probe.clone_from(&probing);
        }
    }

    fn reads_smt_probe(&self) -> bool {
        matches!(self.cases[0].smt_probe, Some(SmtProbing::Read { .. }))
    }

    /// Learns the peak IPC from other CPUs too, in case our CPU's sibling is never idle.
    pub(super) fn survey_other_cpus(&mut self) -> Result<()> {
        if self.reads_smt_probe() {
            for reading in self.env.ask::<Vec<SmtReading>>(Request::SurveyCpus)? {
                self.env.peak_ipc.learn(reading.ipc);
            }
        }
        Ok(())
    }

    pub(super) fn remember_peak_ipc(&mut self) -> Result<()> {
        if self.reads_smt_probe() {
            let request = Request::RememberPeakIpc(self.env.peak_ipc.peak());
            self.env.tell(request)?;
        }
        Ok(())
    }

    pub(super) fn record_peak_ipc(&mut self) {
        for case in &mut self.cases {
            if let Some(SmtProbing::Read {
                peak_ipc,
                ipc_cutoff,
                usual_frequency,
                ..
            }) = &mut case.smt_probe
            {
                *peak_ipc = self.env.peak_ipc.peak();
                *ipc_cutoff = self.env.peak_ipc.ipc_cutoff();
                *usual_frequency = self.env.peak_ipc.quiet_threshold().usual_frequency;
            }
        }
    }

    /// The smallest share of its wanted quiet time that any pass has had.
    pub(super) fn share_of_quiet(&self) -> f64 {
        let threshold = self.env.peak_ipc.quiet_threshold();
        let mut min = f64::MAX;
        for case in &self.cases {
            for (arm, config) in case.arms.iter().zip(&self.configs) {
                for &kind in &config.passes {
                    let by_block = self.quiet_time_by_block(&arm.rounds, kind, threshold);
                    min = min.min(self.schedule.share_of_quiet(kind, &by_block));
                }
            }
        }
        min
    }

    fn quiet_time_by_block(
        &self,
        rounds: &[Round],
        kind: PassKind,
        threshold: QuietThreshold,
    ) -> Vec<Duration> {
        let mut rounds = rounds.iter();
        let of_block = |&length: &usize| {
            let bins = rounds.by_ref().take(length).flat_map(|round| &round.by_ipc);
            let quiet = bins.filter(|bin| bin.pass == kind && threshold.is_met_by(bin));
            Duration::from_nanos(quiet.map(|bin| bin.time).sum())
        };
        self.state.blocks.iter().map(of_block).collect()
    }
}
