//! Records in, [`Findings`] out. Every decision about a result is made here, once.
//!
//! A case is referred to by its index in [`Findings::cases`].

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
mod linearization;
mod matching;
pub(crate) mod profile;
mod regressions;
mod settings;
mod shares;
pub(crate) mod summary;
mod versions;
mod windows;
mod work;

pub use findings::Findings;
pub use gate::{Decision, Gate};
pub use windows::Used;

pub(crate) use advice::{Advice, ExportHint, Lead, NoAdvice, Ranking, Recommendation};
pub(crate) use arm::ArmFindings;
pub(crate) use behaviour::{Cause, Fault};
pub(crate) use case::{CaseFindings, Payload};
pub(crate) use change::{Comparison, ComparisonRow, Delta, RowSubject, StoppedArm, Tier};
pub(crate) use curves::{Curves, Points};
pub(crate) use diagnostics::{Diagnostic, Problem};
pub(crate) use linearization::{CopyCost, Copying};
pub(crate) use settings::{ASKED, Observation, RefutedSetting};
pub(crate) use windows::{ProbeSummary, WindowSource};
pub(crate) use work::{MissedWork, WorkKind};
