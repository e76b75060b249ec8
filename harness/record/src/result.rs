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
    pub environment: Facts,
    pub warnings: Warnings,
    pub cases: Vec<Case>,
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
