//! The one rule for advice: which hook to use in `run`, and which mode is the cheapest in `tx`.
//!
//! An arm qualifies if it has no fault. Those that qualify are ranked by the whole cost of a packet, or
//! by the span where that wasn't measured. The leader is advised if it is significantly cheaper than its
//! rival or equivalent to it, and no other measure clearly favours another arm. The ranking
//! is by paired ratios over all windows.

use super::arm::ArmFindings;
use super::behaviour;
use super::case_stats::CaseStats;
use super::shares::beyond_strays;
use super::work::{self, FilterLoad};
use crate::stats::{Difference, Estimate, Significance};
use hookbench_record::model::{
    ArmName, Family, Hook, Key, Kind, Link, Method, Offloads, Point, ProgramName, Question,
    Receiver,
};
use hookbench_record::{Checked, Condition};

#[derive(Debug)]
pub struct Advice {
    pub recommendation: Recommendation,
    /// Arms that qualify, and lack the cost by which the others are ranked.
    pub not_compared: Vec<ArmName>,
    /// The advice for a filter holds for this kind of traffic.
    pub filter_load: Option<FilterLoad>,
    pub export: Option<ExportHint>,
    /// Whether the advised arm runs a user's program at the hook that it wasn't written for.
    pub moves_program: bool,
    /// What `check` found out about the program there.
    pub checked: Option<Checked>,
    /// Whether the move needs GRO off. It can't if the figures are with GRO.
    pub needs_gro_off: bool,
    /// Why, if that is the export's need.
    pub gro_off_cause: Option<String>,
    /// The advised arm's extra cost over the kernel's own forwarding, if it replaces that and is costlier.
    pub over_forwarding: Option<Difference>,
    /// The same case with the other setting of GRO, if that has the advice for both.
    pub superseded_by: Option<usize>,
    /// The advised arm's cost with GRO on, where that is allowed and this case has it off.
    pub cost_with_gro: Option<Estimate>,
    /// What the program does that slows its export, where that is not clearly the best.
    pub export_handicaps: Vec<Handicap>,
}

/// Each has a predicate of "the program". A port by hand may avoid it.
#[derive(Debug, Clone, PartialEq)]
pub enum Handicap {
    ExcessPull(String),
    GroOff(String),
}

#[derive(Debug)]
pub enum Recommendation {
    Withheld(NoAdvice),
    /// Only this arm qualifies.
    Unopposed(ArmName),
    Ranked(Ranking),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum NoAdvice {
    Under(Condition),
    NoneQualifies,
    OriginalStalled,
    NotAudited,
    AuditFailed,
    EmulatedNic,
    MissedWork,
    WrongChecksums,
    UnlikePackets,
    UnlikeEvents,
}

#[derive(Debug)]
pub struct Ranking {
    pub leader: ArmName,
    /// The cheapest hook of the other family, or else the runner-up.
    pub rival: ArmName,
    /// The rival's cost minus the leader's.
    pub saving: Difference,
    /// The share by which the rival costs more, paired and over all windows. `None` if the two are
    /// from different cases.
    pub excess: Option<Difference>,
    pub rival_state: RivalState,
    /// The share of the skbs that the rival copied, if it copies and the leader doesn't.
    pub copies_spared: Option<f64>,
    /// Those whose cost is equivalent to the leader's, and whose throughput no other's beats.
    pub as_good: Vec<ArmName>,
    /// The largest difference that their intervals allow, as a share of the leader's cost.
    pub as_good_within: Option<f64>,
    pub lead: Lead,
}

/// A veth with GRO on costs generic XDP more, which a NIC doesn't.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum RivalState {
    Alike,
    /// It is generic XDP on such a veth, so the saving is overstated.
    Slowed,
    /// Its cost is from the same case with GRO off.
    GroOff,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Lead {
    /// The leader is cheaper than its rival, or equivalent.
    Advised,
    Inconclusive,
    /// This other arm is clearly better than the leader, by this other measure.
    Disputed(ArmName, Key),
}

/// How to get a user's XDP program to the tc hook that is advised.
#[derive(Debug, Clone, PartialEq)]
pub struct ExportHint {
    pub file: String,
    /// Otherwise `file` is only a name.
    pub is_path_known: bool,
    pub function: String,
    pub hook: Hook,
}

/// Whether it could be deployed, if it had no fault.
pub fn is_candidate(label: &ArmName, method: Option<Method>) -> bool {
    label.arm != Hook::None.into()
        && !label.is_null_control()
        && !label.is_baseline()
        && method.is_none_or(Method::saves_the_copy)
}

pub fn qualifies(arm: &ArmFindings) -> bool {
    let frame_was_wrong = !arm.observed.wrong_parts().is_empty();
    is_candidate(&arm.label, arm.method) && arm.fault.is_none() && !frame_was_wrong
}

impl Ranking {
    /// Whether the leader is shown to cost less than its rival.
    pub fn is_ahead(&self) -> bool {
        self.excess.unwrap_or(self.saving).differs()
    }
}

impl Recommendation {
    /// The best of several arms.
    pub fn leader(&self) -> Option<&ArmName> {
        match self {
            Self::Ranked(ranking) if ranking.lead == Lead::Advised => Some(&ranking.leader),
            _ => None,
        }
    }

    /// The same, or the only arm that qualifies.
    pub fn arm(&self) -> Option<&ArmName> {
        match self {
            Self::Unopposed(label) => Some(label),
            _ => self.leader(),
        }
    }
}

impl Advice {
    /// `None` where no choice was asked for.
    pub(super) fn of(
        case: &CaseStats,
        arms: &[ArmFindings],
        cost: Key,
        question: Question,
    ) -> Option<Self> {
        let is_asked_for = match question {
            Question::WhichHook => true,
            Question::CostOfCopy => Question::offers_a_choice(&case.result.arms_asked_for()),
            Question::WhichMode => case.has(cost),
            Question::DidItChange => false,
        };
        if !is_asked_for {
            return None;
        }
        let qualified = arms.iter().filter(|arm| qualifies(arm));
        let (mut ranked, unranked): (Vec<_>, Vec<_>) = qualified.partition(|arm| arm.has(cost));
        let first = ranked.first().copied();
        let cost_of = |arm: &ArmFindings| {
            first
                .and_then(|first| arm.over(first, cost))
                .map_or(1.0, |of| of.value)
        };
        ranked.sort_by(|a, b| cost_of(a).total_cmp(&cost_of(b)));
        let recommendation = match (&ranked[..], reason_to_withhold(case)) {
            ([], _) => Recommendation::Withheld(NoAdvice::NoneQualifies),
            (_, Some(reason)) => Recommendation::Withheld(reason),
            ([cheapest, ..], None) => match rank(case, &ranked, cost) {
                Some(ranking) => Recommendation::Ranked(ranking),
                None => Recommendation::Unopposed(cheapest.label.clone()),
            },
        };
        let leader = recommendation.leader();
        let checked = case.result.checked.clone();
        let moves_program = leader.is_some_and(|leader| behaviour::is_moved(case, leader));
        Some(Self {
            filter_load: recommendation.arm().and(work::filter_load(case)),
            export: leader.and_then(|leader| export(case, leader)),
            moves_program,
            needs_gro_off: moves_program
                && matches!(checked, Some(Checked::Alike { needs_gro_off, .. }) if needs_gro_off)
                && case.params.link != Some(Link::Lo)
                && case.params.offloads != Some(Offloads::Gro),
            gro_off_cause: case
                .result
                .broken_by_merging
                .clone()
                .filter(|_| case.params.tc_program.is_none()),
            checked,
            superseded_by: None,
            cost_with_gro: None,
            export_handicaps: export_handicaps(case, &recommendation),
            over_forwarding: over_forwarding(arms, &recommendation, cost),
            not_compared: unranked.iter().map(|arm| arm.label.clone()).collect(),
            recommendation,
        })
    }

    pub fn ranking(&self) -> Option<&Ranking> {
        match &self.recommendation {
            Recommendation::Ranked(ranking) => Some(ranking),
            _ => None,
        }
    }
}

fn reason_to_withhold(case: &CaseStats) -> Option<NoAdvice> {
    // The other conditions favour a hook, and no way of sending.
    if case.record.kind == Kind::Tx {
        let emulated = case.conditions().find(|&of| of == Condition::Emulated);
        return emulated.map(NoAdvice::Under);
    }
    let reasons = [
        case.conditions().next().map(NoAdvice::Under),
        case.params.nic.is_some().then_some(NoAdvice::EmulatedNic),
        behaviour::original_has_stalled(case).then_some(NoAdvice::OriginalStalled),
        case.sends_on_unaudited().then_some(NoAdvice::NotAudited),
        case.has_failed_audit().then_some(NoAdvice::AuditFailed),
        work::missed(case).map(|_| NoAdvice::MissedWork),
        behaviour::spoils_checksums(case).then_some(NoAdvice::WrongChecksums),
        case.unlike_lengths.map(|_| NoAdvice::UnlikePackets),
        work::lost_unlike_shares_of_events(case).then_some(NoAdvice::UnlikeEvents),
    ];
    reasons.into_iter().flatten().next()
}

/// `ranked` has the cheapest first. `None` if that has no rival.
fn rank(case: &CaseStats, ranked: &[&ArmFindings], cost: Key) -> Option<Ranking> {
    let throughput = case.throughput();
    let span = case.span;
    let arms = || ranked.iter().copied();
    let of_other_family = arms().find(|arm| arm.label.arm.family() != ranked[0].label.arm.family());
    let rival = of_other_family.or(arms().nth(1))?;
    // `cls_bpf-pull` is `cls_bpf` and more work. Where it is ahead only by chance, a tc hook without
    // the pull leads, if that beats the rival too.
    let without_pull = arms().skip(1).find(|arm| {
        ranked[0].label.arm == Hook::ClsBpfPull.into()
            && arm.label.arm.family() == Some(Family::Tc)
            && !beats(ranked[0], arm, cost)
            && beats(arm, rival, cost)
    });
    let leader = without_pull.unwrap_or(ranked[0]);
    let saving = rival.minus(leader, cost)?;
    let excess = rival.excess_over(leader, cost)?;

    // Where latency is ranked, the pace sets the throughput.
    let faster_than =
        |arm| arms().find(|other| cost != Key::ONEWAY && beats(other, arm, throughput));
    // A span that is shorter at a hook of much the same whole cost contradicts nothing.
    let shorter = arms().find(|other| beats(other, leader, span) && beats(leader, other, cost));
    // Nor does one that ends before the delivery, where only XDP delivers to an AF_XDP socket.
    let shorter = shorter.filter(|_| case.params.receiver != Some(Receiver::Xsk));
    let lead = match (faster_than(leader), shorter) {
        _ if excess.estimate.margin.is_none() => Lead::Inconclusive,
        (Some(faster), _) => Lead::Disputed(faster.label.clone(), throughput),
        // The times in the table may be from quiet windows, and those may favour the rival.
        _ if saving.differs() && saving.estimate.value < 0.0 && excess.differs() => {
            Lead::Disputed(rival.label.clone(), cost)
        }
        (_, Some(shorter)) => Lead::Disputed(shorter.label.clone(), span),
        _ if excess.significance() == Significance::Inconclusive => Lead::Inconclusive,
        _ => Lead::Advised,
    };
    let equivalent = |arm: &ArmFindings| {
        arm.excess_over(leader, cost)
            .filter(|gap| gap.is_equivalent())
    };
    let as_good = || arms().filter(|arm| equivalent(arm).is_some() && faster_than(arm).is_none());
    let bounds = as_good().filter_map(|arm| equivalent(arm)?.estimate.bound());
    let copied = |arm: &ArmFindings| {
        arm.receiver
            .and_then(|of| beyond_strays(of.share(of.copied)))
    };
    let leader_spares = leader.receiver.is_some() && copied(leader).is_none();
    Some(Ranking {
        leader: leader.label.clone(),
        rival: rival.label.clone(),
        saving,
        excess: Some(excess),
        rival_state: match rival.label.arm.hook().and_then(Hook::point) {
            Some(Point::GenericXdp) if case.slows_generic_xdp() => RivalState::Slowed,
            _ => RivalState::Alike,
        },
        copies_spared: copied(rival).filter(|_| leader_spares),
        as_good: as_good().map(|arm| arm.label.clone()).collect(),
        as_good_within: bounds.reduce(f64::max),
        lead,
    })
}

/// By their ratio or by their difference, since an erratic figure can blur either one.
fn beats(one: &ArmFindings, other: &ArmFindings, key: Key) -> bool {
    let gaps = [one.excess_over(other, key), one.minus(other, key)];
    let gap = gaps.into_iter().flatten().find(|gap| gap.differs());
    gap.is_some_and(|gap| (gap.estimate.value > 0.0) == key.more_is_better())
}

fn over_forwarding(
    arms: &[ArmFindings],
    advised: &Recommendation,
    cost: Key,
) -> Option<Difference> {
    let labelled = |label: &ArmName| arms.iter().find(|arm| arm.label == *label);
    let advised = labelled(advised.arm()?)?;
    let none = labelled(&ArmName::of(Hook::None))?;
    let replaces_it = none.outcome.as_ref()?.forwarded > 0 && advised.outcome.as_ref()?.sent_on > 0;
    let is_costlier = replaces_it && beats(none, advised, cost);
    advised.minus(none, cost).filter(|_| is_costlier)
}

fn export_handicaps(case: &CaseStats, recommendation: &Recommendation) -> Vec<Handicap> {
    let Recommendation::Ranked(ranking) = recommendation else {
        return Vec::new();
    };
    let [leader, rival] = [&ranking.leader, &ranking.rival].map(|of| of.arm.family());
    let has_won = leader == Some(Family::Tc) && ranking.is_ahead();
    let is_in_question =
        case.has_users_program() && case.params.tc_program.is_none() && leader != rival && !has_won;
    let all = [
        case.result.excess_pull.clone().map(Handicap::ExcessPull),
        case.result.broken_by_merging.clone().map(Handicap::GroOff),
    ];
    all.into_iter()
        .flatten()
        .filter(|_| is_in_question)
        .collect()
}

fn export(case: &CaseStats, leader: &ArmName) -> Option<ExportHint> {
    let ProgramName::Users { file, function } = case.params.program.clone()? else {
        return None;
    };
    let hook = leader.arm.hook()?;
    let path = case.result.program_path.clone();
    let is_rewritten = case.written_for() == Family::Xdp && case.params.tc_program.is_none();
    (is_rewritten && hook.family()? == Family::Tc).then(|| ExportHint {
        is_path_known: path.is_some(),
        file: path.unwrap_or(file),
        function,
        hook,
    })
}
