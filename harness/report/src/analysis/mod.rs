//! Records in, [`Findings`] out. Every decision about a result is made here, once.
//!
//! Findings own their figures and hold no rounds, so a report can only lay them out.

mod across;
mod advice;
mod arm;
mod behaviour;
mod case;
mod change;
mod copying;
mod curves;
mod doubts;
mod findings;
mod gate;
mod labels;
mod linearization;
mod measured;
mod profile;
mod regressions;
mod shares;
mod upshot;
mod versions;
mod windows;
mod work;

pub use advice::{Advice, Choice, Contest, Evidence, Export, Finding, Reason};
pub use arm::Arm;
pub use behaviour::{Cause, Fate, Fault, Loss};
pub use case::{Case, Payload};
pub use change::{Change, Comparison, RESOLUTION, Role, Row, Stopped, Subject};
pub use copying::{CopyReason, Copying};
pub use curves::Points;
pub use doubts::{Concern, Doubt};
pub use findings::{Findings, Source};
pub use gate::{Decision, Gate};
pub use labels::{ASKED, Seen, Trait, Untrue};
pub use linearization::{CopyCost, Linearization};
pub use profile::{
    Breakdown, Contrast, CopyPart, CopySplit, Costs, Item, OTHER, Part, ProgramCosts, Rank, Stacks,
};
pub use upshot::{Surprises, Upshot, in_doubt, worse_over_all_windows};
pub use windows::{Gauged, Origin, Used};
pub use work::{Missed, Work};

// The plain values that findings are made of.
pub use crate::stats::{Answer, Basis, Difference, Estimate, FEWEST_BEYOND};
pub use hookbench_record::{Checked, Condition, Events, Outcome, Profile, Retries};
