//! A saved result in, a report out. It needs no kernel and no privileges.
//!
//! ```text
//! Record --stats--> ArmStats --analysis--> Findings --layout--> Document --> text, Markdown, HTML
//!                                             |                 CSV, JSON
//!                                             +--> Gate, the exit status of --fail-above
//! ```
//!
//! - [`stats`] turns rounds into figures: an [`stats::Estimate`] is a value with its confidence
//!   interval. It also learns a core's peak IPC, which decides which windows were quiet.
//! - [`analysis`] makes every decision: which hook to advise, what changed, which diagnostics apply.
//!   [`analysis::Findings`] holds figures and no rounds, so a report can't compute anything else.
//! - [`layout`] has all the wording, tables and plots, and decides nothing.
//! - `thresholds.rs` has every number that a decision rests on, each with its reason.
//!
//! To add a warning about the counts, give it a variant and a check in `analysis/diagnostics.rs`, and
//! a sentence in `layout/words/diagnostics.rs`. Its threshold, if it has one, goes with the others.
//!
//! docs/statistics.md, docs/quiet.md and docs/advice.md explain the methods to users.

pub mod analysis;
pub mod layout;
pub mod stats;
mod thresholds;
