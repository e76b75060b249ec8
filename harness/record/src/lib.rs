//! The result file, and the types in which every other crate speaks. It needs no kernel.
//!
//! ```text
//! Record              one command's result: the machine, the warnings, the cases
//!   Case              one combination of settings (`model::Params`)
//!     ArmResult       one hook or mode under those settings, named by a `model::ArmName`
//!       Round         what was counted in one round: `Sample`s of `Histogram`s, and a `Delivery`
//!         IpcBin      the same windows again, binned by what the SMT probe read around them
//! ```
//!
//! A record holds what was counted and nothing derived from it, so a better statistic reaches old
//! results. [`file`](mod@file) reads and writes one, and refuses numbers that no run could have saved.
//! It migrates format 1 on the way in, and nothing else knows of that format.
//! [`Record::joined`] makes one record of repeated runs, and [`Record::of_kernels`] one of several kernels.
//!
//! [`model`] has the hooks, links, traffic and figures as types, and [`packets`] builds the test
//! frames. docs/results.md describes the file for users.

mod case;
mod checked;
mod combine;
pub mod file;
mod format1;
mod histogram;
mod join;
mod json;
pub mod model;
mod outcome;
pub mod packets;
mod profile;
mod result;
mod round;
mod sample;
#[cfg(test)]
mod tests;
mod validate;
mod warning;

pub use case::{ArmResult, Case, Clock, Retries, SmtProbing};
pub use checked::Checked;
pub use histogram::Histogram;
pub use join::Run;
pub use outcome::{Calls, Coverage, HeaderCounts, Outcome, TableState};
pub use profile::{CallTree, Code, Profile, Sampled, Site, StackFrame, TreeBuilder};
pub use result::{FORMAT, Record, TimeSpent};
pub use round::{Delivery, Events, IpcBin, Round};
pub use sample::{Counts, Sample};
pub use warning::{Condition, Warning, Warnings};
