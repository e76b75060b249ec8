//! The one loop behind `run` and `tx`: admit the arms, then measure blocks of shuffled rounds.
//! It touches nothing itself: it works through hosts, a timer and an observer.

mod admit;
mod audit;
mod driver;
mod gauge;
mod hosts;
mod job;
mod method;
mod pass;
mod run;
mod stall;
#[cfg(test)]
mod tests;
mod timer;
mod tx;
mod windows;

pub use hosts::Hosts;
pub use method::nolinear_method;
pub use timer::{RealTime, Timer};

use anyhow::Result;

use crate::plan::Plan;
use hookbench_net::pcap::LeftFrame;
use hookbench_net::program::maps::Dump;
use hookbench_record::Record;
use hookbench_record::model::{KeyValues, Label};
use job::JobRun;

/// Hears how a measurement is getting on.
pub trait Observer {
    /// `fraction` runs from 0 to 1 over the whole plan.
    fn progress(&mut self, fraction: f64, doing: String);

    /// A block or a job has ended, and more are to come. `record` makes a copy of all so far.
    fn checkpoint(&mut self, record: &dyn Fn() -> Record) -> Result<()>;

    /// Something that the plan asks for beside the record, of one arm in one case.
    fn artifact(&mut self, _params: &KeyValues, _arm: &Label, _artifact: Artifact) {}
}

pub enum Artifact {
    Frames(Vec<LeftFrame>),
    Maps(Dump),
}

/// Adds the plan's cases to `record`, with whatever rounds they finished, even on failure.
pub fn measure(
    plan: &Plan,
    hosts: &mut Hosts,
    timer: &dyn Timer,
    observer: &mut dyn Observer,
    record: &mut Record,
) -> Result<()> {
    record.clock = hosts.local_machine().clock;
    record.environment = hosts.local_machine().facts.clone();
    record.question = plan.question(record.kind);
    record.windows = plan.effort.windows;
    record.warnings.add(hosts.local_machine().warnings.clone());
    record.warnings.add(plan.left_out.clone());

    // An arm that the user named must fail before any measuring, in whichever job.
    if plan.arms_were_named {
        for job in plan.jobs.iter().skip(1) {
            JobRun::admit(plan, job, hosts, timer)?.abandon()?;
        }
    }
    let mut bytes = 0;
    for (index, job) in plan.jobs.iter().enumerate() {
        if index > 0 {
            observer.checkpoint(&|| record.clone())?;
        }
        JobRun::admit(plan, job, hosts, timer)?.measure(index, observer, record, &mut bytes)?;
    }
    Ok(())
}
