//! A `Record` in, [`Findings`] out. Every decision about a result is made here, once. It needs no kernel.
//!
//! ```text
//! Record --stats--> ArmStats --> Findings --> the report crate
//!                                   +-------> Gate, the exit status of --fail-above
//! ```
//!
//! - [`stats`] turns rounds into figures: an [`stats::Estimate`] is a value with its confidence
//!   interval. It also learns a core's peak IPC, which decides which windows were quiet.
//! - [`Findings`] has the figures, the [`Advice`], each [`Comparison`] and each [`Diagnostic`]. It
//!   holds no rounds, so a report can't compute anything else. A case is referred to by its index there.
//! - `behaviour` says what rules an arm out, and `advice` chooses among the other arms.
//! - [`thresholds`] has every number that a decision rests on, each with its reason.
//!
//! docs/statistics.md, docs/quiet.md and docs/advice.md explain the methods to users.

mod across;
mod advice;
mod arm;
mod behaviour;
mod case;
mod case_stats;
mod change;
mod curves;
mod diagnostics;
mod findings;
mod gate;
mod gro_states;
mod headline;
mod linearization;
mod matching;
pub mod profile;
mod regressions;
mod settings;
mod shares;
pub mod stats;
pub mod summary;
pub mod thresholds;
mod versions;
mod windows;
mod work;

pub use advice::{
    Advice, ExportHint, Handicap, Lead, NoAdvice, Ranking, Recommendation, RivalState,
};
pub use arm::ArmFindings;
pub use behaviour::{Cause, Fault};
pub use case::{CaseFindings, Payload};
pub use change::{Comparison, ComparisonRow, Delta, RowSubject, StoppedArm, Tier};
pub use curves::{Curves, Points};
pub use diagnostics::{Diagnostic, Problem};
pub use findings::Findings;
pub use gate::{Decision, Gate};
pub use headline::Headline;
pub use linearization::{CopyCost, Copying};
pub use settings::{ASKED, Observation, RefutedSetting};
pub use windows::WindowSet;
pub use windows::{ProbeSummary, Stolen, WindowSource};
pub use work::{FilterLoad, MissedWork, WorkKind};
