//! The one rule for advice: which hook to use in `run`, and which mode is the cheapest in `tx`.
//!
//! An arm qualifies if nothing speaks against it. Those that qualify are ranked by the whole cost of
//! a packet, or by the span where that wasn't measured. One is named, if it is shown to be cheaper
//! than its rival or as cheap, and no other measure clearly favours another.

use super::arm::Arm;
use super::measured::Measured;
use super::shares::NOTABLE;
use super::{behaviour, work};
use crate::stats::{Answer, Difference};
use hookbench_record::model::{Family, Hook, Key, Kind, Label, Link, Method, Offloads, Question};
use hookbench_record::{Checked, Condition};

#[derive(Debug)]
pub struct Advice {
    pub choice: Choice,
    /// Arms that qualify, and lack the cost by which the others are ranked.
    pub not_compared: Vec<Label>,
    pub export: Option<Export>,
    /// Where the arm that it names moves a user's program to the other hook.
    pub evidence: Option<Evidence>,
    /// What the leader costs more than the kernel's own forwarding, if it does that in its place
    /// and is shown to be dearer.
    pub over_forwarding: Option<Difference>,
}

#[derive(Debug)]
pub enum Choice {
    Withheld(Reason),
    /// Only this arm qualifies.
    Unopposed(Label),
    Contest(Contest),
}

impl Choice {
    /// The best arm, or the only one that qualifies.
    fn named_arm(&self) -> Option<&Label> {
        match self {
            Self::Contest(contest) => contest.advises_leader().then_some(&contest.leader),
            Self::Unopposed(label) => Some(label),
            Self::Withheld(_) => None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Reason {
    Under(Condition),
    NoneQualifies,
    OriginalStalled,
    NotFollowed,
    EmulatedNic,
    MissedWork,
    UnlikePackets,
    UnlikeEvents,
}

#[derive(Debug)]
pub struct Contest {
    pub leader: Label,
    /// The cheapest hook of the other family, or else the runner-up.
    pub rival: Label,
    /// What the rival costs more than the leader.
    pub saving: Difference,
    /// The share of the skbs that the rival copied, if it copies and the leader doesn't.
    pub copies_spared: Option<f64>,
    /// Those whose cost is shown to be the leader's, and whose throughput no other's beats.
    pub as_good: Vec<Label>,
    pub finding: Finding,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Finding {
    Cheaper,
    Same,
    CannotTell,
    TooFewRounds,
    /// This other arm is clearly better than the leader, by this other measure.
    Disputed(Label, Key),
}

impl Contest {
    pub fn advises_leader(&self) -> bool {
        matches!(self.finding, Finding::Cheaper | Finding::Same)
    }
}

/// That the program does the same at the hook that is advised.
#[derive(Debug, Clone, PartialEq)]
pub struct Evidence {
    /// `None` if it wasn't compared.
    pub checked: Option<Checked>,
    /// Whether the advice holds only so. It can't if the figures are with GRO.
    pub needs_gro_off: bool,
}

/// How to get a user's XDP program to the tc hook that is advised.
#[derive(Debug, Clone, PartialEq)]
pub struct Export {
    pub file: String,
    /// Otherwise `file` is only a name.
    pub is_path_known: bool,
    pub function: String,
    pub hook: Hook,
}

/// The two figures by which a case's arms are set against each other.
#[derive(Debug, Clone, Copy)]
pub struct Measures {
    pub cost: Key,
    pub throughput: Key,
}

/// Whether it could be deployed, were nothing wrong with it.
pub fn is_a_choice(label: &Label, method: Option<Method>) -> bool {
    label.arm != Hook::None.into()
        && !label.is_null_control()
        && !label.is_baseline()
        && method.is_none_or(Method::saves_the_copy)
}

pub fn qualifies(arm: &Arm) -> bool {
    let frame_was_wrong = !arm.observed.wrong_parts().is_empty();
    is_a_choice(&arm.label, arm.method) && arm.fault.is_none() && !frame_was_wrong
}

impl Advice {
    /// `None` where no choice was asked for.
    pub(super) fn of(
        case: &Measured,
        arms: &[Arm],
        measures: Measures,
        question: Question,
    ) -> Option<Self> {
        let is_asked_for = match question {
            Question::WhichHook => true,
            Question::CostOfCopy => Question::offers_a_choice(&case.case.arms_asked_for()),
            Question::WhichMode => arms.iter().any(|arm| arm.has(measures.cost)),
            Question::DidItChange => false,
        };
        if !is_asked_for {
            return None;
        }
        let qualified = arms.iter().filter(|arm| qualifies(arm));
        let (mut ranked, unranked): (Vec<&Arm>, Vec<&Arm>) =
            qualified.partition(|arm| arm.has(measures.cost));
        let cost = |arm: &Arm| arm.value(measures.cost).unwrap_or_default();
        ranked.sort_by(|a, b| cost(a).total_cmp(&cost(b)));
        let choice = match (&ranked[..], reason_to_withhold(case)) {
            ([], _) => Choice::Withheld(Reason::NoneQualifies),
            (_, Some(reason)) => Choice::Withheld(reason),
            ([cheapest, ..], None) => match contest(&ranked, measures, case.span) {
                Some(contest) => Choice::Contest(contest),
                None => Choice::Unopposed(cheapest.label.clone()),
            },
        };
        Some(Self {
            export: export(case, &choice),
            evidence: evidence(case, &choice),
            over_forwarding: over_forwarding(arms, &choice, measures.cost),
            not_compared: unranked.iter().map(|arm| arm.label.clone()).collect(),
            choice,
        })
    }

    pub fn is_given(&self) -> bool {
        self.choice.named_arm().is_some()
    }

    /// Whether it names the best of several arms.
    pub fn advises_leader(&self) -> bool {
        self.contest().is_some_and(Contest::advises_leader)
    }

    pub fn contest(&self) -> Option<&Contest> {
        match &self.choice {
            Choice::Contest(contest) => Some(contest),
            _ => None,
        }
    }
}

fn reason_to_withhold(case: &Measured) -> Option<Reason> {
    // The other conditions favour a hook, and no way of sending.
    if case.record.kind == Kind::Tx {
        return case
            .conditions()
            .find(|&found| found == Condition::Emulated)
            .map(Reason::Under);
    }
    if let Some(condition) = case.conditions().next() {
        Some(Reason::Under(condition))
    } else if case.params.nic.is_some() {
        Some(Reason::EmulatedNic)
    } else if behaviour::original_has_stalled(case) {
        Some(Reason::OriginalStalled)
    } else if case.sends_on_unwatched() {
        Some(Reason::NotFollowed)
    } else if work::missed(case).is_some() {
        Some(Reason::MissedWork)
    } else if case.unlike_lengths.is_some() {
        Some(Reason::UnlikePackets)
    } else if work::lost_unlike_shares_of_events(case) {
        Some(Reason::UnlikeEvents)
    } else {
        None
    }
}

/// `ranked` has the cheapest first. `None` if that has no rival.
fn contest(ranked: &[&Arm], measures: Measures, span: Key) -> Option<Contest> {
    let Measures { cost, throughput } = measures;
    let family = ranked[0].label.arm.family();
    let of_other_family = ranked.iter().find(|arm| arm.label.arm.family() != family);
    let rival = *of_other_family.or(ranked.get(1))?;
    let leader = without_needless_pull(ranked, rival, cost).unwrap_or(ranked[0]);
    let saving = rival.minus(leader, cost)?;

    // Where latency is ranked, the pace sets the throughput.
    let faster_than = |arm: &Arm| {
        let is_faster = |other: &&&Arm| cost != Key::ONEWAY && beats(other, arm, throughput);
        ranked.iter().find(is_faster)
    };
    // A span that is shorter at a hook of much the same whole cost contradicts nothing.
    let has_shorter_span = |other: &&&Arm| beats(other, leader, span) && beats(leader, other, cost);
    let finding = if saving.estimate.margin.is_none() {
        Finding::TooFewRounds
    } else if let Some(faster) = faster_than(leader) {
        Finding::Disputed(faster.label.clone(), throughput)
    } else if let Some(shorter) = ranked.iter().find(has_shorter_span) {
        Finding::Disputed(shorter.label.clone(), span)
    } else {
        match saving.answer() {
            Answer::Differs => Finding::Cheaper,
            Answer::Same => Finding::Same,
            Answer::CannotTell => Finding::CannotTell,
        }
    };
    let is_as_good = |arm: &&&Arm| {
        let gap = arm.minus(leader, cost).map(Difference::answer);
        gap == Some(Answer::Same) && faster_than(arm).is_none()
    };
    let [by_leader, by_rival] = [leader, rival].map(|arm| {
        let share = arm.receiver.map(|counts| counts.share(counts.copied));
        share.filter(|&share| share > NOTABLE)
    });
    Some(Contest {
        leader: leader.label.clone(),
        rival: rival.label.clone(),
        saving,
        copies_spared: by_rival.filter(|_| leader.receiver.is_some() && by_leader.is_none()),
        as_good: ranked
            .iter()
            .filter(is_as_good)
            .map(|arm| arm.label.clone())
            .collect(),
        finding,
    })
}

/// `cls_bpf-pull` is `cls_bpf` and more work. Where it is ahead by no more than chance, a tc hook
/// without the pull leads, if that beats the rival too.
fn without_needless_pull<'a>(ranked: &[&'a Arm], rival: &Arm, cost: Key) -> Option<&'a Arm> {
    let (cheapest, others) = ranked.split_first()?;
    if cheapest.label.arm != Hook::ClsBpfPull.into() {
        return None;
    }
    others.iter().copied().find(|arm| {
        arm.label.arm.family() == Some(Family::Tc)
            && !beats(cheapest, arm, cost)
            && beats(arm, rival, cost)
    })
}

fn beats(one: &Arm, other: &Arm, key: Key) -> bool {
    one.minus(other, key).is_some_and(|difference| {
        difference.differs() && (difference.estimate.value > 0.0) == key.more_is_better()
    })
}

fn over_forwarding(arms: &[Arm], choice: &Choice, cost: Key) -> Option<Difference> {
    let leader = choice.named_arm()?;
    let labelled = |label: &Label| arms.iter().find(|arm| arm.label == *label);
    let (leader, none) = (labelled(leader)?, labelled(&Label::of(Hook::None))?);
    let does_the_same =
        none.outcome.as_ref()?.forwarded > 0 && leader.outcome.as_ref()?.sent_on > 0;
    leader
        .minus(none, cost)
        .filter(|_| does_the_same && beats(none, leader, cost))
}

fn evidence(case: &Measured, choice: &Choice) -> Option<Evidence> {
    let Choice::Contest(contest) = choice else {
        return None;
    };
    let checked = case.case.checked.clone();
    let can_have_gro = case.params.link != Some(Link::Lo);
    let has_gro = case.params.offloads == Some(Offloads::Gro);
    let needs_gro_off = matches!(
        checked,
        Some(Checked::Alike {
            needs_gro_off: true,
            ..
        })
    );
    (contest.advises_leader() && behaviour::is_moved(case, &contest.leader)).then_some(Evidence {
        checked,
        needs_gro_off: needs_gro_off && can_have_gro && !has_gro,
    })
}

fn export(case: &Measured, choice: &Choice) -> Option<Export> {
    let Choice::Contest(contest) = choice else {
        return None;
    };
    let hook = contest.leader.arm.hook()?;
    let is_rewritten =
        behaviour::written_for(case) == Family::Xdp && case.params.tc_program.is_none();
    if !contest.advises_leader() || !is_rewritten || hook.family() != Some(Family::Tc) {
        return None;
    }
    let (name, function) = case.users_program()?;
    let path = case.case.program_path.clone();
    Some(Export {
        is_path_known: path.is_some(),
        file: path.unwrap_or(name),
        function,
        hook,
    })
}
