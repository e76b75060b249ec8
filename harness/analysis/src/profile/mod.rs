//! Where an arm's cost per packet goes, and where two arms' costs differ.

mod arm;
mod attribution;
mod copy;
mod costs;
mod diff;
mod lines;
mod pairs;
mod stacks;

pub use arm::ArmId;
pub use copy::{CopyPart, CopySplit};
pub use costs::{ArmCosts, OTHER, ProgramCosts};
pub use diff::{Breakdown, DiffItem, ProfileDiff};
pub use stacks::Stacks;

use super::case::CaseFindings;
use super::case_stats::CaseStats;
use super::change::Tier;
use super::matching::Counterparts;
use arm::ProfiledArm;
use hookbench_record::model::{ArmName, Question};

#[derive(Debug)]
pub struct Profiles {
    /// For each profiled arm of each case.
    pub costs: Vec<ArmCosts>,
    pub diffs: Vec<ProfileDiff>,
    pub copies: Vec<CopySplit>,
}

impl Profiles {
    /// `matched` is empty unless results are compared.
    pub(super) fn of(
        stats: &[CaseStats],
        cases: &[CaseFindings],
        question: Question,
        matched: &[Counterparts],
    ) -> Self {
        let arms = Vec::from_iter(stats.iter().flat_map(ProfiledArm::all));
        Self {
            costs: arms.iter().filter_map(ArmCosts::of).collect(),
            diffs: pairs::diffs(&arms, cases, question, matched),
            copies: Vec::from_iter(arms.iter().filter_map(|arm| CopySplit::of(arm, &arms))),
        }
    }

    pub fn costs_of(&self, case: usize, label: &ArmName) -> Option<&ArmCosts> {
        let mut all = self.costs.iter();
        all.find(|costs| costs.id.case == case && costs.id.label == *label)
    }

    pub fn diffs_in(&self, tier: Tier) -> impl Iterator<Item = &ProfileDiff> {
        self.diffs.iter().filter(move |diff| diff.tier == tier)
    }
}
