//! What one case shows.

use super::advice::{self, Advice, Measures};
use super::arm::Arm;
use super::behaviour::{self, Fault, Undelivered};
use super::copying::Copying;
use super::linearization::Linearization;
use super::measured::Measured;
use super::shares::are_clearly_merged;
use super::windows::{Chosen, Origin};
use super::work;
use crate::stats::{Basis, Estimate};
use hookbench_record::model::{
    Cache, Facts, Hook, HookDifference, Key, KeyValues, Kind, Label, Link, Mode, Offloads, Params,
    Question, Remedy, Side, Unit,
};
use hookbench_record::{Counts, Coverage};

#[derive(Debug)]
pub struct Case {
    /// Its place among the sources of the findings.
    pub source: usize,
    /// The settings that took effect.
    pub params: Params,
    pub shown_params: KeyValues,
    pub facts: Facts,
    pub has_frags: bool,
    pub has_users_program: bool,
    /// Whether it has GRO on, which the program's export would turn off.
    pub export_lacks_gro: bool,
    /// Whether the traffic reached the work of only one of two versions.
    pub(super) versions_differ_in_work: bool,
    /// The mean length in each arm whose skbs held several frames.
    pub merged_lengths: Vec<f64>,
    pub unit: Unit,
    /// `None` where that has no bearing.
    pub payload: Option<Payload>,
    pub distance: Option<Estimate>,
    /// How many rounds count, and how many there were.
    pub rounds: [usize; 2],
    pub basis: Basis,
    /// Of its times and rates. Counts come from all windows.
    pub origin: Origin,
    windows: Chosen,
    pub coverage: Option<Coverage>,
    /// Those that this traffic met.
    pub caveats: Vec<String>,
    /// The arms that didn't run, and why.
    pub skipped: KeyValues<Label>,
    pub arms: Vec<Arm>,
    pub undelivered: Option<Undelivered>,
    pub measures: Measures,
    pub linearization: Option<Linearization>,
    pub copying: Option<Copying>,
    pub advice: Option<Advice>,
}

/// Where the payload was when the hook met it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Payload {
    In(Cache),
    /// With a CPU this many ns away.
    Apart(f64),
    AsFound,
    Unknown,
}

impl Case {
    pub(super) fn of(case: &Measured, question: Question) -> Self {
        let arms = Arm::all(case);
        let measures = measures(case, &arms);
        let differences = case
            .case
            .differences
            .iter()
            .filter(|&&found| was_met(case, found));
        let unremedied = differences
            .map(|found| found.row())
            .filter(|row| row.remedy == Remedy::Remark);
        let caveats = unremedied.map(|row| format!("at tc {}", row.what));
        Self {
            source: case.source,
            params: case.params.clone(),
            facts: case.case.description(),
            has_frags: case.case.has_frags,
            shown_params: case.shown_params.clone(),
            has_users_program: case.users_program().is_some(),
            versions_differ_in_work: work::versions_differ(case),
            export_lacks_gro: case.case.broken_by_merging.is_some()
                && case.params.offloads == Some(Offloads::Gro)
                && case.params.tc_program.is_none(),
            merged_lengths: merged_lengths(&arms),
            unit: case.unit(),
            payload: payload(case),
            distance: case.distance,
            rounds: [case.batches.rounds().count(), case.case.rounds()],
            basis: case.batches.basis,
            origin: case.windows.origin,
            windows: case.windows,
            coverage: case.case.coverage,
            caveats: caveats.chain(case.case.caveats.clone()).collect(),
            skipped: case.case.skipped.clone(),
            undelivered: behaviour::undelivered(case),
            measures,
            linearization: Linearization::of(case),
            copying: Copying::of(case),
            advice: Advice::of(case, &arms, measures, question),
            arms,
        }
    }

    /// Whether `check` has a bearing: on advice to move the program, or on why its verdicts differed.
    pub fn calls_for_check(&self) -> bool {
        let is_unexplained = |arm: &Arm| matches!(&arm.fault, Some(Fault::Verdicts { causes, .. }) if causes.is_empty());
        let moves_program = self
            .advice
            .as_ref()
            .is_some_and(|advice| advice.evidence.is_some());
        moves_program || self.has_users_program && self.arms.iter().any(is_unexplained)
    }

    pub fn origin_of(&self, key: Key) -> Origin {
        self.windows.origin_of(key)
    }

    pub fn labelled(&self, label: &Label) -> Option<&Arm> {
        self.arms.iter().find(|arm| arm.label == *label)
    }

    /// The arm that the others' costs and rates are set against: AF_XDP's plain copy mode, the hook
    /// that leads the contest, no hook at all, or else the first.
    pub fn reference(&self) -> Option<&Arm> {
        let contest = self.advice.as_ref().and_then(Advice::contest);
        let leader = contest.map(|contest| contest.leader.clone());
        let preferred = [
            Some(Label::of(Mode::XskCopy)),
            leader.filter(|label| label.arm.hook().is_some()),
            Some(Label::of(Hook::None)),
        ];
        let preferred = preferred
            .iter()
            .flatten()
            .filter_map(|label| self.labelled(label));
        let Measures { cost, throughput } = self.measures;
        let candidates = preferred.chain(&self.arms);
        let with = |key| candidates.clone().find(|arm| arm.has(key));
        with(cost).or_else(|| with(throughput))
    }
}

fn measures(case: &Measured, arms: &[Arm]) -> Measures {
    let mut ranked: Vec<&Arm> = arms.iter().filter(|arm| advice::qualifies(arm)).collect();
    if ranked.is_empty() {
        ranked.extend(arms.iter().filter(|arm| arm.has(Key::PER_PACKET)).take(1));
    }
    let all_have = |key: &Key| !ranked.is_empty() && ranked.iter().all(|arm| arm.has(*key));
    let whole_costs = [Key::CPU_PER_WIRE_PACKET, Key::CPU_PER_PACKET];
    let cost = match case.record.kind {
        Kind::Run => whole_costs.into_iter().find(all_have).unwrap_or(case.span),
        // Paced senders all take the same time for a packet, and differ in how soon it arrives.
        Kind::Tx if case.params.rate.is_some() => Key::ONEWAY,
        Kind::Tx => Key::PER_PACKET,
    };
    let throughput = case.throughput();
    Measures { cost, throughput }
}

fn merged_lengths(arms: &[Arm]) -> Vec<f64> {
    // Generic XDP meets a few skbs that GRO was holding when it was attached.
    let is_merged = |arm: &&Arm| arm.receiver.is_some_and(are_clearly_merged);
    arms.iter()
        .filter(is_merged)
        .map(|arm| arm.mean_length)
        .collect()
}

fn payload(case: &Measured) -> Option<Payload> {
    if case.unit() == Unit::Instructions || case.params.traffic.is_none() {
        return None;
    }
    Some(match (case.params.cache, case.distance) {
        (Some(Cache::Remote), Some(distance)) => Payload::Apart(distance.value),
        (Some(cache), _) => Payload::In(cache),
        _ if case.params.link == Some(Link::Dev) => Payload::AsFound,
        _ => Payload::Unknown,
    })
}

/// Whether the traffic met this difference. One that can't be judged applies.
fn was_met(case: &Measured, difference: HookDifference) -> bool {
    let any = |test: fn(&Counts) -> bool| {
        let mut arms = case.arms.iter();
        arms.any(|summary| {
            Side::BOTH
                .iter()
                .any(|&side| test(&summary.all_counts(side)))
        })
    };
    let may_resize =
        case.outcomes().next().is_none() || case.outcomes().any(|outcome| outcome.resized > 0);
    match difference {
        HookDifference::Egress => any(|counts| counts.redirect > 0 || counts.tx > 0),
        HookDifference::RedirectTarget => any(|counts| counts.redirect > 0),
        HookDifference::Room | HookDifference::ResizeLimits => may_resize,
        HookDifference::Gro => may_resize && any(|counts| counts.wire_packets > counts.seen),
        HookDifference::Clones => any(|counts| counts.cloned > 0),
        // A run warns of a sniffer by itself.
        HookDifference::Sniffers => false,
        _ => true,
    }
}
