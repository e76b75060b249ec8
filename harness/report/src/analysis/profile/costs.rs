//! One arm's cost per packet, by function, by line and by helper.

use super::owners::{Owner, Part};
use super::{ArmOfCase, Profiled};
use crate::stats::Estimate;
use hookbench_record::Profile;
use hookbench_record::model::Key;

/// The name of what is too slight to be listed.
pub const OTHER: &str = "[other]";

#[derive(Debug)]
pub struct Costs {
    pub of: ArmOfCase,
    pub whole: Estimate,
    /// Otherwise its costs are for each skb.
    pub is_per_wire_packet: bool,
    /// What one of the arm's samples stands for.
    pub per_sample: f64,
    /// Each one's own cost, the dearest first and [`OTHER`] last. They add up to the whole.
    pub functions: Vec<(String, Estimate)>,
    /// Those of the profile's functions that have samples, each with its callees.
    pub chosen: Vec<(String, Estimate)>,
    /// Only for a user's program that has samples.
    pub program: Option<ProgramCosts>,
}

#[derive(Debug)]
pub struct ProgramCosts {
    /// With its helpers.
    pub whole: Estimate,
    /// The dearest first.
    pub parts: Vec<(Part, Estimate)>,
    /// The dearest first. The parts hold these costs too.
    pub helpers: Vec<(String, Estimate)>,
}

impl Costs {
    pub(super) fn of(arm: &Profiled) -> Option<Self> {
        let profile = arm.summary.arm.profile.as_ref()?;
        let listed = arm.notable_functions();
        let mut functions = costs_by(arm, &listed, |owner| Some(owner.function));
        let other = arm.cost(|owner| !listed.contains(&owner.function))?;
        functions.push((OTHER, other.estimate()));

        let names = profile.functions.iter().map(|(name, _)| name.as_str());
        let with_callees = |name: &str| {
            let cost = arm.cost(|owner| owner.is_under(name))?;
            (cost.value() > 0.0).then(|| (name.to_string(), cost.estimate()))
        };
        Some(Self {
            of: arm.of.clone(),
            whole: arm.whole.estimate(),
            is_per_wire_packet: arm.samples.key == Key::CPU_PER_WIRE_PACKET,
            per_sample: arm.samples.cost_of_one(),
            functions: owned(functions),
            chosen: names
                .chain([Profile::USER])
                .filter_map(with_callees)
                .collect(),
            program: ProgramCosts::of(arm),
        })
    }
}

impl ProgramCosts {
    fn of(arm: &Profiled) -> Option<Self> {
        arm.case.users_program()?;
        let whole = arm.cost(|owner| owner.part.is_some())?;
        let parts = arm.by_cost(|owner| owner.part);
        let parts = costs_by(arm, &parts, |owner| owner.part).into_iter();
        let helpers = arm.by_cost(|owner| owner.helper);
        (whole.value() > 0.0).then(|| Self {
            whole: whole.estimate(),
            parts: parts.map(|(part, cost)| (part.clone(), cost)).collect(),
            helpers: owned(costs_by(arm, &helpers, |owner| owner.helper)),
        })
    }
}

fn costs_by<'a, K: PartialEq + Copy>(
    arm: &Profiled<'a>,
    keys: &[K],
    key_of: impl Fn(&Owner<'a>) -> Option<K>,
) -> Vec<(K, Estimate)> {
    let with_cost = |&key: &K| {
        let cost = arm.cost(|owner| key_of(owner) == Some(key))?;
        Some((key, cost.estimate()))
    };
    keys.iter().filter_map(with_cost).collect()
}

fn owned(costs: Vec<(&str, Estimate)>) -> Vec<(String, Estimate)> {
    let all = costs.into_iter();
    all.map(|(name, cost)| (name.into(), cost)).collect()
}
