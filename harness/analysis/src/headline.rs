//! The figure with which a report begins: the paired ratio of two arms' costs, which repeats where
//! their times don't.

use super::advice::{self, Advice, RivalState};
use super::arm::ArmFindings;
use super::case_stats::CaseStats;
use crate::stats::Difference;
use hookbench_record::model::{ArmName, Hook, Key, Question};

#[derive(Debug, Clone)]
pub struct Headline {
    pub arm: ArmName,
    pub versus: ArmName,
    /// The share by which `arm` costs more.
    pub excess: Difference,
}

impl Headline {
    /// `None` unless the case ranks its arms on equal terms.
    pub(super) fn of(
        case: &CaseStats,
        arms: &[ArmFindings],
        advice: &Advice,
        cost: Key,
        question: Question,
    ) -> Option<Self> {
        let ranking = advice
            .ranking()
            .filter(|of| of.rival_state == RivalState::Alike)?;
        let between = |[arm, versus]: [ArmName; 2]| {
            let named = |label| {
                arms.iter()
                    .find(|of| of.label == label && advice::qualifies(of))
            };
            let excess = named(arm.clone())?.excess_over(named(versus.clone())?, cost)?;
            excess.estimate.margin.map(|_| Self {
                arm,
                versus,
                excess,
            })
        };
        // Which tc hook leads may change from run to run, so the usual table always has the same pair.
        let usual = [Hook::Xdpgeneric, Hook::ClsBpf].map(ArmName::of);
        let usual = between(usual)
            .filter(|_| question == Question::CostOfCopy && !case.slows_generic_xdp());
        usual.or_else(|| between([ranking.rival.clone(), ranking.leader.clone()]))
    }
}
