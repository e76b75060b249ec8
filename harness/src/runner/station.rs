//! What `run` asks of one host. The peer answers the same calls over SSH.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::site::{Description, Site};
use crate::arm::{Arm, Method};
use crate::peer::rpc::remote_trait;
use crate::plan::{PacketFilter, RunCase};
use crate::program::Selection;
use crate::program::setup::Setup;
use crate::record::{Facts, Profile, Round};
use crate::traffic::Spec;

/// All that a host needs to take part in one case.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Job {
    pub case: RunCase,
    pub program: Selection,
    pub tc_version: Option<Selection>,
    pub setup: Setup,
    pub per_cpu: bool,
    pub cpus: Vec<usize>,
    /// `None` for a private link, whose two ends are both on this host.
    pub site: Option<Site>,
    /// What is known about the case before it runs.
    pub facts: Facts,
}

/// One arm, with or without the marker.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Pass {
    pub arm: Arm,
    pub method: Option<Method>,
    pub timed: bool,
}

/// What the kernel confirmed, and what the rewrite has to say.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Attached {
    pub as_reported: Option<String>,
    pub loader: Option<String>,
    pub caveats: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Window {
    pub round: Round,
    /// Whether replies reached the sender's stack, where this host has the sender.
    pub replies_arrived: Option<bool>,
}

remote_trait! {
    pub trait Station {
        fn describe() -> Description;
        /// Whether the program does more when it sees more than headers, if that can be told.
        fn reads_past_headers() -> Option<bool>;
        /// Takes off the last pass's programs and puts on this one's.
        fn attach(pass: Pass) -> Attached;
        fn detach() -> ();
        /// Ends any earlier flow and starts this host's receiving end, if it has it.
        fn serve(spec: Spec) -> Spec;
        fn drive(spec: Spec, filter: PacketFilter) -> ();
        fn begin() -> ();
        fn end() -> Window;
        fn profile(duration: Duration, functions: Vec<String>) -> Profile;
        /// Puts everything back, and returns the warnings about the time since the start.
        fn finish() -> Vec<String>;
    }
}
