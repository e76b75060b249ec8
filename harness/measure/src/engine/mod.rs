//! The one loop behind `run` and `tx`. For each job it finds out which arms can run, and then measures
//! blocks of shuffled rounds. It acts only through the hosts, a timer and an observer.

mod driver;
mod hosts;
mod job;
mod observer;
mod retry;
mod run;
#[cfg(test)]
mod tests;
mod timer;
mod tx;
mod windows;

pub use hosts::Hosts;
pub use observer::{Artifact, Observer};
pub use run::nolinear_method;
pub use timer::{SystemTimer, Timer};

use anyhow::Result;

use crate::plan::Plan;
use hookbench_record::{Record, TimeSpent};
use job::JobRun;

/// Adds the plan's cases to `record`, with whatever rounds they finished, even on failure.
pub fn measure(
    plan: &Plan,
    hosts: &mut Hosts,
    timer: &dyn Timer,
    observer: &mut dyn Observer,
    record: &mut Record,
) -> Result<()> {
    let began = timer.now();
    record.time_spent = Some(TimeSpent::default());
    record.clock = hosts.local_machine().clock;
    record.environment = hosts.local_machine().facts.clone();
    record.question = plan.question(record.kind);
    record.windows = plan.effort.windows;
    record.warnings.add(hosts.local_machine().warnings.clone());
    record.warnings.add(plan.left_out.clone());

    // If an arm that the user named can't run in some job, fail before measuring anything.
    if plan.arms_were_named {
        for index in 1..plan.jobs.len() {
            JobRun::prepare(plan, index, hosts, timer)?;
            hosts.tear_down()?;
        }
    }
    let mut bytes = 0;
    for index in 0..plan.jobs.len() {
        if index > 0 {
            observer.checkpoint(&|| record.clone())?;
        }
        JobRun::prepare(plan, index, hosts, timer)?.measure(observer, record, &mut bytes, began)?;
    }
    Ok(())
}
