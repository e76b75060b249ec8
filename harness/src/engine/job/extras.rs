//! What a job finds out before and after its rounds.

use anyhow::Result;

use super::JobRun;
use crate::engine::driver::{Pass, Trial};
use crate::engine::{Exhibit, Observer};
use crate::host::Request;
use crate::model::{Facts, PassKind, fact};
use crate::plan::Version;

impl JobRun<'_> {
    pub(super) fn observe_trials(&mut self, observer: &mut dyn Observer) -> Result<()> {
        for index in 0..self.cases.len() {
            self.run_traffic_of(index)?;
            let Self {
                driver,
                tools,
                schedule,
                ..
            } = self;
            let case = &mut self.cases[index];
            let trials = &self.trials[index];
            let (older, newer): (Vec<Trial>, Vec<Trial>) = trials
                .iter()
                .cloned()
                .partition(|trial| trial.version == Some(Version::Baseline));
            case.coverage = driver.coverage(tools, &newer, schedule)?;
            case.calls = driver.calls(tools, &newer, schedule)?;
            case.baselines_calls = driver.calls(tools, &older, schedule)?;
            for (trial, arm) in trials.iter().zip(&mut case.arms) {
                arm.observed.merge(&driver.observe(tools, trial, schedule)?);
                match driver.audit(tools, trial, schedule) {
                    Ok(Some(audited)) => {
                        arm.outcome = Some(audited.outcome);
                        if trial.arm.family().is_some() {
                            observer.exhibit(
                                &case.params,
                                &arm.label,
                                Exhibit::Frames(audited.frames),
                            );
                        }
                    }
                    Ok(None) => {}
                    // The times are worth having without it, and the report says that it is missing.
                    Err(error) => {
                        tools.timer.check_for_signal()?;
                        arm.observed.set(fact::NOT_AUDITED, format!("{error:#}"));
                    }
                }
            }
        }
        Ok(())
    }

    /// The cases of a job share their maps, which so go under the settings that they share.
    pub(super) fn dump_maps(&mut self, observer: &mut dyn Observer) -> Result<()> {
        let params = Facts::shared_by(self.cases.iter().map(|case| case.params.clone()));
        for (trial, arm) in self.trials[0].iter().zip(&self.cases[0].arms) {
            if let Some(dump) = self.driver.dump_maps(&mut self.tools, trial)? {
                observer.exhibit(&params, &arm.label, Exhibit::Maps(dump));
            }
        }
        Ok(())
    }

    /// Profiles each trial that has a pass without the marker.
    pub(super) fn profile(&mut self, functions: &[String]) -> Result<()> {
        let request = Request::Profile {
            duration: self.schedule.profile,
            functions: functions.to_vec(),
        };
        for case in 0..self.cases.len() {
            self.run_traffic_of(case)?;
            for (trial, arm) in self.trials[case].iter().zip(&mut self.cases[case].arms) {
                if trial.passes.contains(&PassKind::Unmarked) {
                    let pass = Pass {
                        trial,
                        kind: PassKind::Unmarked,
                        round: None,
                    };
                    self.driver
                        .begin_pass(&mut self.tools, pass, &self.schedule)?;
                    arm.profile = Some(self.tools.hosts.local().ask(request.clone())?);
                    self.driver.end_pass(&mut self.tools, pass)?;
                }
            }
        }
        Ok(())
    }
}
