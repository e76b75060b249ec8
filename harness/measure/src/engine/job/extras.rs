//! What a job finds out before and after its rounds.

use anyhow::Result;

use super::JobRun;
use crate::engine::driver::Trial;
use crate::engine::{Artifact, Observer};
use crate::plan::Version;
use hookbench_net::machine;
use hookbench_record::model::KeyValues;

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
            case.baseline_calls = driver.calls(tools, &older, schedule)?;
            for (trial, arm) in trials.iter().zip(&mut case.arms) {
                arm.observed.tap_path = driver.tap_path(tools, trial, schedule)?;
                match driver.audit(tools, trial, schedule) {
                    Ok(Some(audited)) => {
                        arm.outcomes = vec![audited.outcome];
                        if trial.arm.family().is_some() {
                            observer.artifact(
                                &case.params.as_text(),
                                &arm.label,
                                Artifact::Frames(audited.frames),
                            );
                        }
                    }
                    Ok(None) => {}
                    // The times are worth having without it, and the report says that it is missing.
                    Err(error) => {
                        tools.timer.check_for_signal()?;
                        let error = machine::with_likely_cause(error);
                        arm.observed.not_audited = Some(format!("{error:#}"));
                    }
                }
            }
        }
        Ok(())
    }

    /// The cases of a job share their maps, which so go under the settings that they share.
    pub(super) fn dump_maps(&mut self, observer: &mut dyn Observer) -> Result<()> {
        let params = KeyValues::shared_by(self.cases.iter().map(|case| case.params.as_text()));
        for (trial, arm) in self.trials[0].iter().zip(&self.cases[0].arms) {
            if let Some(dump) = self.driver.dump_maps(&mut self.tools, trial)? {
                observer.artifact(&params, &arm.label, Artifact::Maps(dump));
            }
        }
        Ok(())
    }
}
