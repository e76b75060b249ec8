//! How the engine reports to its caller while it runs.

use anyhow::Result;

use hookbench_net::pcap::OutputFrame;
use hookbench_net::program::maps::Dump;
use hookbench_record::Record;
use hookbench_record::model::{ArmName, KeyValues};

pub trait Observer {
    /// `fraction` runs from 0 to 1 over the whole plan.
    fn progress(&mut self, fraction: f64, doing: String);

    /// Called between blocks and between jobs. `record` makes a copy of the result so far.
    fn checkpoint(&mut self, record: &dyn Fn() -> Record) -> Result<()>;

    /// Hands over an output of one arm in one case that isn't part of the record.
    fn artifact(&mut self, _params: &KeyValues, _arm: &ArmName, _artifact: Artifact) {}
}

pub enum Artifact {
    Frames(Vec<OutputFrame>),
    Maps(Dump),
}
