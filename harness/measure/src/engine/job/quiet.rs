//! Decides whether a job reads the SMT probe, and keeps what it learns of the core.

use anyhow::Result;

use super::JobRun;
use crate::host::{Request, SetUpInfo};
use crate::probe::smt::SmtReading;
use hookbench_analysis::stats::PeakIpc;
use hookbench_record::SmtProbing;
use hookbench_record::model::{PassKind, Unit};

impl JobRun<'_> {
    /// `own_part` is this host's part of the set-up.
    pub(super) fn enable_smt_probe(&mut self, own_part: &SetUpInfo) {
        // A sibling thread can't change a count of instructions.
        if self.env.unit() == Unit::Instructions {
            return;
        }
        let mut probing = own_part.smt_probe.clone();
        if let Some(SmtProbing::Read { peak_ipc, .. }) = probing {
            self.env.peak_ipc = PeakIpc::at_least(peak_ipc);
            match self.schedule.with_smt_probe() {
                Ok(schedule) => self.schedule = schedule,
                Err(reason) => probing = Some(SmtProbing::Unread(reason)),
            }
        }
        if let Some(SmtProbing::Read {
            has_steal_clock, ..
        }) = &mut probing
        {
            let layout = self.schedule.layout(PassKind::Unmarked);
            *has_steal_clock &= layout.is_some_and(|layout| !layout.may_idle);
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
}
