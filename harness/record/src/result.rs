//! The top of a result file.

use serde::{Deserialize, Serialize};

use crate::model::{Facts, Kind, Question, Windows};
use crate::{Case, Clock, Warnings};

/// A file that a release has saved must open in every later one. So a change to any saved type is
/// a new variant, a new field with a default, or else a new format with a migration.
pub const FORMAT: u32 = 2;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    pub tool: String,
    pub command: String,
    pub kind: Kind,
    pub question: Question,
    /// Those that its figures are to come from.
    pub windows: Windows,
    /// False if a signal or an error ended the run early.
    pub complete: bool,
    pub clock: Clock,
    /// A result that has this also says which of its windows were stolen.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_spent: Option<TimeSpent>,
    pub environment: Facts,
    pub warnings: Warnings,
    pub cases: Vec<Case>,
}

/// The wall time of the command, in ns.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct TimeSpent {
    pub in_all: u64,
    /// The part in which a window that the result holds was open.
    pub in_windows: u64,
}

impl TimeSpent {
    /// `None` unless both are known.
    pub(crate) fn sum(one: Option<Self>, other: Option<Self>) -> Option<Self> {
        Some(Self {
            in_all: one?.in_all.saturating_add(other?.in_all),
            in_windows: one?.in_windows.saturating_add(other?.in_windows),
        })
    }
}

impl Record {
    /// An empty one, made by this release.
    pub fn new(command: String) -> Self {
        Self {
            format: FORMAT,
            tool: format!("hookbench {}", env!("CARGO_PKG_VERSION")),
            command,
            ..Self::default()
        }
    }

    /// The question that a command with its cases and arms asks.
    pub fn implied_question(&self) -> Question {
        let arms = Vec::from_iter(self.cases.iter().flat_map(Case::arms_asked_for));
        let cases = Vec::from_iter(self.cases.iter().map(|case| case.params.clone()));
        Question::asked_by(self.kind, &arms, &cases)
    }
}
