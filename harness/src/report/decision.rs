//! The one rule for advice. Every sentence and table that names a hook takes it from here.
//!
//! A hook qualifies if the program's verdicts and outcomes there match those at the hook that it
//! was written for. Those that qualify are ranked by the whole cost of a packet, or by the span
//! where that wasn't measured. If another measure clearly favours another hook, none is chosen.

use super::behaviour::{self, Fault};
use super::ranking::Ranking;
use super::{Analysed, outcome};
use crate::model::{Condition, Hook, Key, Method, param};
use crate::stats::{Answer, Difference, Summary};

pub(super) struct Decision<'c> {
    pub choice: Choice<'c>,
    /// The names of the arms that don't qualify.
    pub ruled_out: Vec<(String, Fault)>,
}

pub(super) enum Choice<'c> {
    Withheld(Reason),
    /// Only one hook qualifies.
    Unopposed(Ranking<'c>),
    Contest(Contest<'c>),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reason {
    Under(Condition),
    NoneQualifies,
    OriginalStalled,
    NotFollowed,
    EmulatedNic,
}

pub(super) struct Contest<'c> {
    pub ranking: Ranking<'c>,
    /// The best hook of the other family, or else the runner-up.
    pub rival: &'c Summary<'c>,
    /// What the rival costs more than the best.
    pub saving: Difference,
    /// Those that no other hook clearly beats in cost or in throughput, in the case's order.
    pub winners: Vec<&'c Summary<'c>>,
    pub finding: Finding<'c>,
}

#[derive(Clone, Copy)]
pub(super) enum Finding<'c> {
    Cheaper,
    Same,
    CannotTell,
    TooFewRounds,
    /// This other hook is clearly better than the cheapest, by this other measure.
    Disputed(&'c Summary<'c>, Key),
}

impl<'c> Decision<'c> {
    pub fn of(case: &'c Analysed) -> Self {
        let mut ruled_out = Vec::new();
        let mut qualified = Vec::new();
        for summary in case.arms.iter().filter(|summary| is_a_choice(summary)) {
            match behaviour::objection(case, summary) {
                Some(objection) => ruled_out.push((summary.label().to_string(), objection.fault)),
                None => qualified.push(summary),
            }
        }
        for (arm, _) in case.case.stalled.iter() {
            ruled_out.push((arm.into(), Fault::Stalled));
        }
        let key = ranking_key(case, &qualified);
        let choice = match (Ranking::by(key, qualified), reason_to_withhold(case)) {
            (None, _) => Choice::Withheld(Reason::NoneQualifies),
            (_, Some(reason)) => Choice::Withheld(reason),
            (Some(ranking), None) => choose(case, ranking),
        };
        Self { choice, ruled_out }
    }
}

fn is_a_choice(summary: &Summary) -> bool {
    summary.label().arm != Hook::None.into()
        && !summary.label().is_null_control()
        && !summary.label().is_baseline()
        && summary.arm.method.is_none_or(Method::saves_the_copy)
}

fn ranking_key(case: &Analysed, qualified: &[&Summary]) -> Key {
    let all_have = |key: &Key| qualified.iter().all(|summary| summary.has(*key));
    let whole_costs = [Key::CPU_PER_WIRE_PACKET, Key::CPU_PER_PACKET];
    whole_costs.into_iter().find(all_have).unwrap_or(case.span)
}

fn reason_to_withhold(case: &Analysed) -> Option<Reason> {
    if let Some(condition) = case.condition {
        Some(Reason::Under(condition))
    } else if case.params().has(param::NIC) {
        Some(Reason::EmulatedNic)
    } else if behaviour::original_has_stalled(case) {
        Some(Reason::OriginalStalled)
    } else if outcome::sends_on_unwatched(case) {
        Some(Reason::NotFollowed)
    } else {
        None
    }
}

fn choose<'c>(case: &'c Analysed, ranking: Ranking<'c>) -> Choice<'c> {
    let best = ranking.best();
    let against_rival = ranking
        .rival()
        .and_then(|rival| Some((rival, rival.minus(best, ranking.key)?)));
    let Some((rival, saving)) = against_rival else {
        return Choice::Unopposed(ranking);
    };
    let beater = |of: &Summary, key| ranking.arms().find(|other| beats(other, of, key));
    let is_winner = |summary: &&Summary| {
        ranking
            .arms()
            .any(|ranked| ranked.label() == summary.label())
            && beater(summary, ranking.key).is_none()
            && beater(summary, Key::BPS).is_none()
    };
    let mut winners: Vec<&Summary> = case.arms.iter().filter(is_winner).collect();
    // A tie is claimed only for those whose own margin is narrow.
    if saving.answer() == Answer::Same {
        winners.retain(|winner| {
            winner
                .minus(best, ranking.key)
                .is_none_or(|gap| gap.answer() != Answer::CannotTell)
        });
    }
    // A span that is shorter at a hook of much the same whole cost contradicts nothing.
    let has_shorter_span =
        |other: &&Summary| beats(other, best, case.span) && beats(best, other, ranking.key);
    let finding = if saving.estimate.margin.is_none() {
        Finding::TooFewRounds
    } else if let Some(faster) = beater(best, Key::BPS) {
        Finding::Disputed(faster, Key::BPS)
    } else if let Some(shorter) = ranking.arms().find(has_shorter_span) {
        Finding::Disputed(shorter, case.span)
    } else {
        match saving.answer() {
            Answer::Differs => Finding::Cheaper,
            Answer::Same => Finding::Same,
            Answer::CannotTell => Finding::CannotTell,
        }
    };
    Choice::Contest(Contest {
        ranking,
        rival,
        saving,
        winners,
        finding,
    })
}

fn beats(one: &Summary, other: &Summary, key: Key) -> bool {
    one.minus(other, key).is_some_and(|difference| {
        difference.differs() && (difference.estimate.value > 0.0) == key.more_is_better()
    })
}

impl Contest<'_> {
    /// Of the differences between the best and the rival, or any other winner.
    pub fn widest_margin(&self) -> f64 {
        let others = self.winners.iter().chain([&self.rival]);
        let gaps = others.filter_map(|other| other.minus(self.ranking.best(), self.ranking.key));
        gaps.filter_map(|gap| gap.estimate.margin)
            .fold(0.0, f64::max)
    }

    pub fn winners(&self) -> Vec<String> {
        self.winners
            .iter()
            .map(|summary| summary.label().to_string())
            .collect()
    }
}

/// What a figure that hooks are ranked by is, after its unit.
pub(super) fn measure(key: Key) -> &'static str {
    match key {
        Key::CPU_PER_PACKET => "of CPU per packet in all",
        Key::CPU_PER_WIRE_PACKET => "of CPU per wire packet in all",
        Key::TOTAL => "per packet on the receiver (total p50)",
        _ => "per wire packet on the receiver (mean total)",
    }
}
