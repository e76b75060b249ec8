//! One piece of advice for a case that was measured with GRO off and on.
//!
//! Each hook is taken in its best allowed state. For generic XDP that is usually GRO off, and for tc
//! it is GRO on if the program permits.

use super::advice::{self, Lead, Recommendation, RivalState};
use super::arm::ArmFindings;
use super::case::CaseFindings;
use super::case_stats::CaseStats;
use super::matching::are_comparable;
use super::windows::WindowSet;
use crate::stats::{Difference, Estimate, Uncertainty};
use crate::thresholds::{DRIFT_BETWEEN_CORE_STATES, DRIFT_ON_SHARED_CORE};
use hookbench_record::Checked;
use hookbench_record::model::{ArmName, Family, Key, Offloads, Unit};

pub fn reconcile(stats: &[CaseStats], cases: &mut [CaseFindings]) {
    let with = |offloads| {
        stats
            .iter()
            .filter(move |case| case.params.offloads == Some(offloads))
    };
    let rest = |case: &CaseStats| (case.source, case.settings_without(|of| of.offloads = None));
    for on in with(Offloads::Gro) {
        let mut alike = with(Offloads::Wire).filter(|off| rest(off) == rest(on));
        if let (Some(off), None) = (alike.next(), alike.next())
            && let Ok([found_off, found_on]) = cases.get_disjoint_mut([off.index, on.index])
        {
            reconcile_pair([off, on], found_off, found_on);
        }
    }
}

fn reconcile_pair(
    stats: [&CaseStats; 2],
    off: &mut CaseFindings,
    on: &mut CaseFindings,
) -> Option<()> {
    let is_whole = |key| [Key::CPU_PER_PACKET, Key::CPU_PER_WIRE_PACKET].contains(&key);
    let have_one_measure = off.cost == on.cost || is_whole(off.cost) && is_whole(on.cost);
    let without = off.ranking().filter(|_| have_one_measure)?;
    let tc_leads_without = without.leader.arm.family() == Some(Family::Tc);
    let cost = |case: &CaseFindings, arm: &ArmName| case.labelled(arm)?.get(case.cost);
    let mut decides = false;
    let mut cost_with_gro = None;

    if let Some(with) = on.ranking()
        && let Some(xdp) = cheapest(off, Family::Xdp)
    {
        if with.leader.arm.family() != Some(Family::Tc) {
            // Native XDP keeps GRO, so each setting has its own answer.
            if cost(on, &with.leader)?.value < cost(off, &without.leader)?.value {
                return None;
            }
        } else {
            let tc = with.leader.clone();
            let is_slowed = with.rival.arm.family() == Some(Family::Xdp)
                && cost(off, &xdp)?.value < cost(on, &with.rival)?.value;
            let saving = match is_slowed {
                true => across(stats, [(&xdp, off.cost), (&tc, on.cost)])?,
                false => with.saving,
            };
            let is_allowed = allows_gro(on);
            let is_cheaper = cost(on, &tc)?.value < cost(off, &without.leader)?.value;
            let gap = with.excess.filter(|_| !is_slowed).unwrap_or(saving);
            let is_clear = gap.differs() && gap.estimate.value > 0.0;
            let is_lost = gap.differs() && !is_clear;
            // Where tc leads without GRO, that paired result stands in for an unclear one.
            decides = is_allowed
                && if tc_leads_without {
                    is_cheaper && is_clear && with.lead == Lead::Advised
                } else {
                    !is_lost
                };
            cost_with_gro = cost(on, &without.leader).filter(|_| is_allowed && tc_leads_without);

            let Recommendation::Ranked(with) = &mut on.advice.as_mut()?.recommendation else {
                return None;
            };
            with.rival_state = if is_slowed {
                RivalState::GroOff
            } else {
                RivalState::Alike
            };
            if is_slowed {
                (with.rival, with.saving, with.excess) = (xdp, saving, None);
                if !is_clear {
                    with.lead = Lead::Inconclusive;
                }
            }
        }
    }
    on.advice.as_mut()?.superseded_by = (!decides).then_some(off.index);
    let advice = off.advice.as_mut()?;
    (advice.superseded_by, advice.cost_with_gro) = (decides.then_some(on.index), cost_with_gro);
    Some(())
}

fn cheapest(case: &CaseFindings, family: Family) -> Option<ArmName> {
    let is_eligible =
        |arm: &&ArmFindings| arm.label.arm.family() == Some(family) && advice::qualifies(arm);
    let costs = case
        .arms
        .iter()
        .filter(is_eligible)
        .filter_map(|arm| Some((arm.value(case.cost)?, arm)));
    costs
        .min_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, arm)| arm.label.clone())
}

/// A user's port may differ from its original on merged skbs. An export that would is ruled out.
fn allows_gro(case: &CaseFindings) -> bool {
    let needs_gro_off = |of: &Checked| {
        matches!(
            of,
            Checked::Alike {
                needs_gro_off: true,
                ..
            }
        )
    };
    let advice = case.advice.iter();
    !advice
        .filter(|of| of.moves_program)
        .any(|of| of.checked.as_ref().is_some_and(needs_gro_off))
}

/// The first figure minus the second. They were measured one after the other, so the margin also
/// allows for a change in the machine's speed.
fn across(stats: [&CaseStats; 2], figures: [(&ArmName, Key); 2]) -> Option<Difference> {
    let series = |index: usize| {
        stats[index]
            .labelled(figures[index].0)?
            .series(figures[index].1)
    };
    let (first, second) = (series(0)?, series(1)?);
    let is_steady = |case: &CaseStats| {
        let probe = case.windows.origin_of(figures[0].1).probe();
        case.unit() == Unit::Instructions || probe.is_some_and(|of| of.used == WindowSet::Quiet)
    };
    let drift = match stats.map(is_steady) {
        _ if !are_comparable(stats[0], stats[1], figures[0].1) => DRIFT_BETWEEN_CORE_STATES,
        [true, true] => 0.0,
        _ => DRIFT_ON_SHARED_CORE,
    };
    let sampling = Uncertainty::welch(first.uncertainty(), second.uncertainty());
    let estimate = Estimate {
        value: first.value - second.value,
        margin: sampling.map(|of| of.margin_among(1) + drift * first.value.min(second.value)),
    };
    Some(Difference {
        estimate,
        base: second.value,
    })
}
