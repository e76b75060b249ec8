//! One arm's cost per packet, by function, by line and by helper.

use super::arm::{ArmId, ProfiledArm};
use super::attribution::Attribution;
use crate::stats::Estimate;
use hookbench_record::model::Key;
use hookbench_record::{Code, Profile};

/// The name of what is too cheap to be listed.
pub const OTHER: &str = "[other]";

#[derive(Debug)]
pub struct ArmCosts {
    pub id: ArmId,
    pub whole: Estimate,
    /// Otherwise its costs are for each skb.
    pub is_per_wire_packet: bool,
    /// What one of the arm's samples stands for.
    pub per_sample: f64,
    /// Each one's self cost, the costliest first. With `other` they add up to the whole.
    pub functions: Vec<(String, Estimate)>,
    pub other: Estimate,
    /// Those of `--functions` that have samples, each with its callees.
    pub inclusive: Vec<(String, Estimate)>,
    /// Only for a user's program that has samples.
    pub program: Option<ProgramCosts>,
}

/// Each list has the costliest first.
#[derive(Debug)]
pub struct ProgramCosts {
    /// With its helpers.
    pub whole: Estimate,
    pub lines: Vec<(Code, Estimate)>,
    /// The lines hold these costs too.
    pub helpers: Vec<(String, Estimate)>,
}

impl ArmCosts {
    pub(super) fn of(arm: &ProfiledArm) -> Option<Self> {
        let profile = arm.stats.result.profile.as_ref()?;
        let listed = arm.listed_functions();
        let names = profile.functions.iter().map(|(name, _)| name.as_str());
        let inclusive = names.chain([Profile::USER]).filter_map(|name| {
            let cost = arm.cost(|stack| stack.is_under(name))?;
            (cost.value() > 0.0).then(|| (name.into(), cost.estimate()))
        });
        Some(Self {
            id: arm.id.clone(),
            whole: arm.whole.estimate(),
            is_per_wire_packet: arm.samples.key == Key::CPU_PER_WIRE_PACKET,
            per_sample: arm.samples.cost_of_one(),
            functions: costs_by(arm, &listed, |stack| Some(stack.function)),
            other: arm.cost(|of| !listed.contains(&of.function))?.estimate(),
            inclusive: inclusive.collect(),
            program: ProgramCosts::of(arm),
        })
    }
}

impl ProgramCosts {
    fn of(arm: &ProfiledArm) -> Option<Self> {
        let whole = arm.cost(|stack| stack.code.is_some())?;
        (arm.case.has_users_program() && whole.value() > 0.0).then(|| Self {
            whole: whole.estimate(),
            lines: costs_by(arm, &arm.ranked(0.0, |of| of.code), |of| of.code),
            helpers: costs_by(arm, &arm.ranked(0.0, |of| of.helper), |of| of.helper),
        })
    }
}

fn costs_by<'a, K: PartialEq + ToOwned + ?Sized + 'a>(
    arm: &ProfiledArm<'a>,
    keys: &[&K],
    key_of: impl Fn(&Attribution<'a>) -> Option<&'a K>,
) -> Vec<(K::Owned, Estimate)> {
    let with_cost = |&key: &&K| {
        let cost = arm.cost(|stack| key_of(stack) == Some(key))?;
        Some((key.to_owned(), cost.estimate()))
    };
    keys.iter().filter_map(with_cost).collect()
}
