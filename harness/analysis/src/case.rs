//! What one case shows.

use super::advice::{self, Advice};
use super::arm::ArmFindings;
use super::behaviour::{self, Fault, Undelivered};
use super::case_stats::CaseStats;
use super::headline::Headline;
use super::linearization::{Copying, Linearization};
use super::windows::{WindowSelection, WindowSource};
use super::work;
use crate::stats::{BatchUnit, Estimate};
use hookbench_record::model::{
    ArmName, Cache, Facts, Hook, HookDifference, Key, KeyValues, Kind, Link, Mode, Offloads,
    Params, Question, Remedy, Side, Unit,
};
use hookbench_record::{Counts, Coverage};

#[derive(Debug)]
pub struct CaseFindings {
    pub index: usize,
    /// The index of its result among the sources of the findings.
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
    pub unit: Unit,
    /// `None` where it doesn't matter.
    pub payload: Option<Payload>,
    pub distance: Option<Estimate>,
    /// How many rounds count, and how many there were.
    pub rounds: [usize; 2],
    pub batch_unit: BatchUnit,
    /// Of its times and rates. Counts come from all windows.
    pub origin: WindowSource,
    pub windows: WindowSelection,
    pub coverage: Option<Coverage>,
    /// Where `check` is to save packets that may run much more of the program.
    pub packets_file: Option<String>,
    pub is_program_path_known: bool,
    /// Those that this traffic met.
    pub caveats: Vec<String>,
    /// The arms that didn't run, and why.
    pub skipped: KeyValues<ArmName>,
    pub arms: Vec<ArmFindings>,
    pub undelivered: Option<Undelivered>,
    /// The two figures by which its arms are compared.
    pub cost: Key,
    pub throughput: Key,
    pub linearization: Option<Linearization>,
    pub copying: Option<Copying>,
    pub advice: Option<Advice>,
    pub headline: Option<Headline>,
}

/// Where the payload was when the hook met it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Payload {
    In(Cache),
    /// With a CPU this many ns away.
    Remote(f64),
    AsFound,
    Unknown,
}

impl CaseFindings {
    pub(super) fn of(case: &CaseStats, question: Question) -> Self {
        let arms = ArmFindings::all(case);
        let result = case.result;
        let cost = cost_key(case, &arms);
        let advice = Advice::of(case, &arms, cost, question);
        let met = result.differences.iter().filter(|&&of| was_met(case, of));
        let unremedied = met
            .map(|of| of.row())
            .filter(|row| row.remedy == Remedy::Remark);
        let caveats = unremedied.map(|row| format!("at tc {}", row.what));
        Self {
            index: case.index,
            source: case.source,
            params: case.params.clone(),
            shown_params: case.shown_params.clone(),
            facts: result.description(),
            has_frags: result.has_frags,
            has_users_program: case.has_users_program(),
            versions_differ_in_work: work::versions_differ(case),
            export_lacks_gro: result.broken_by_merging.is_some()
                && case.params.offloads == Some(Offloads::Gro)
                && case.params.tc_program.is_none(),
            unit: case.unit(),
            payload: payload(case),
            distance: case.distance,
            rounds: [case.batches.rounds().count(), result.rounds()],
            batch_unit: case.batches.unit,
            origin: case.windows.origin,
            windows: case.windows,
            coverage: result.coverage,
            packets_file: work::packets_file(case),
            is_program_path_known: result.program_path.is_some(),
            caveats: caveats.chain(result.caveats.clone()).collect(),
            skipped: result.skipped.clone(),
            undelivered: behaviour::undelivered(case),
            cost,
            throughput: case.throughput(),
            linearization: Linearization::of(case),
            copying: Copying::of(case),
            headline: advice
                .as_ref()
                .and_then(|of| Headline::of(case, &arms, of, cost, question)),
            advice,
            arms,
        }
    }

    /// Whether `check` could back advice to move the program, or explain why its verdicts differed.
    pub fn calls_for_check(&self) -> bool {
        let mut faults = self.arms.iter().flat_map(|arm| &arm.fault);
        self.advice
            .as_ref()
            .is_some_and(|advice| advice.moves_program)
            || self.has_users_program && faults.any(Fault::is_unexplained_verdict)
    }

    /// Its settings as text, without those that `clear` removes.
    pub fn shown_without(&self, clear: fn(&mut Params)) -> KeyValues {
        let mut rest = self.params.clone();
        clear(&mut rest);
        let cleared = self.params.as_text().not_in(&rest.as_text());
        self.shown_params.not_in(&cleared)
    }

    pub fn labelled(&self, label: &ArmName) -> Option<&ArmFindings> {
        self.arms.iter().find(|arm| arm.label == *label)
    }

    pub fn ranking(&self) -> Option<&advice::Ranking> {
        self.advice.as_ref()?.ranking()
    }

    /// A time from its selected windows, where the core's frequency is known.
    pub fn in_cycles(&self, time: Estimate) -> Option<Estimate> {
        Some(time.times(self.origin.probe()?.frequency / 1e9))
    }

    /// The arm that the others' costs and rates are compared with: AF_XDP's plain copy mode, the hook
    /// that leads the ranking, no hook at all, or else the first.
    pub fn reference(&self) -> Option<&ArmFindings> {
        let leader = self.ranking().map(|ranking| ranking.leader.clone());
        let preferred = [
            Some(ArmName::of(Mode::XskCopy)),
            leader.filter(|label| label.arm.hook().is_some()),
            Some(ArmName::of(Hook::None)),
        ];
        let preferred = preferred
            .iter()
            .flatten()
            .filter_map(|of| self.labelled(of));
        let candidates = preferred.chain(&self.arms);
        let with = |key| candidates.clone().find(|arm| arm.has(key));
        with(self.cost).or_else(|| with(self.throughput))
    }
}

fn cost_key(case: &CaseStats, arms: &[ArmFindings]) -> Key {
    let mut ranked = Vec::from_iter(arms.iter().filter(|arm| advice::qualifies(arm)));
    if ranked.is_empty() {
        ranked.extend(arms.iter().find(|arm| arm.has(Key::PER_PACKET)));
    }
    let all_have = |key: &Key| !ranked.is_empty() && ranked.iter().all(|arm| arm.has(*key));
    let whole_costs = [Key::CPU_PER_WIRE_PACKET, Key::CPU_PER_PACKET];
    match case.record.kind {
        Kind::Run => whole_costs.into_iter().find(all_have).unwrap_or(case.span),
        // Paced senders all take the same time for a packet, and differ in how soon it arrives.
        Kind::Tx if case.params.rate.is_some() => Key::ONEWAY,
        Kind::Tx => Key::PER_PACKET,
    }
}

fn payload(case: &CaseStats) -> Option<Payload> {
    if case.unit() == Unit::Instructions || case.params.traffic.is_none() {
        return None;
    }
    Some(match (case.params.cache, case.distance) {
        (Some(Cache::Remote), Some(distance)) => Payload::Remote(distance.value),
        (Some(cache), _) => Payload::In(cache),
        _ if case.params.link == Some(Link::Dev) => Payload::AsFound,
        _ => Payload::Unknown,
    })
}

/// Whether the traffic met this difference. One that can't be judged applies.
fn was_met(case: &CaseStats, difference: HookDifference) -> bool {
    let any = |test: fn(Counts) -> bool| {
        let sides = case
            .arms
            .iter()
            .map(|arm| Side::BOTH.map(|side| arm.all_counts(side)));
        sides.flatten().any(test)
    };
    let may_resize = case.outcomes().next().is_none() || case.outcomes().any(|of| of.resized > 0);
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
