//! Takes the chosen windows out of rounds. The choice rests on the gauge, and never on a figure.

use std::borrow::Cow;

use crate::model::PassKind;
use crate::record::{Pool, Round};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Choice {
    /// For rounds that have no pools.
    WholeRounds,
    /// Each is the least width that a window must have had, or `None` for every window.
    Pools {
        of_latency: Option<f64>,
        of_others: Option<f64>,
    },
}

impl Choice {
    pub fn takes(self, pool: &Pool) -> bool {
        let least = match self {
            Self::WholeRounds => None,
            Self::Pools { of_latency, .. } if pool.pass == PassKind::Latency => of_latency,
            Self::Pools { of_others, .. } => of_others,
        };
        least.is_none_or(|least| pool.width >= least)
    }

    pub(super) fn apply(self, rounds: &[Round]) -> Cow<'_, [Round]> {
        let chosen = |round: &Round| round.of_pools(|pool| self.takes(pool));
        match self {
            Self::WholeRounds => rounds.into(),
            Self::Pools { .. } => rounds.iter().map(chosen).collect(),
        }
    }
}
