//! Whether an arm does the same with packets as it did in the baseline, or in the first result.

use itertools::Itertools;

use super::behaviour::{self, Fate, Fault};
use super::change::{Problems, Stopped};
use super::doubts::{self, Concern, Doubt};
use super::measured::Measured;
use super::shares::{Count, NOTABLE, are_merged, proportions_differ, shares_differ};
use crate::stats::{Pairing, Summary};
use hookbench_record::model::{Key, Label, Side};
use hookbench_record::{Counts, Outcome};

/// One arm, on one side of a comparison.
#[derive(Clone, Copy)]
pub struct Counterpart<'c> {
    /// That of `case`, among the cases of the findings.
    pub place: usize,
    pub case: &'c Measured<'c>,
    pub label: &'c Label,
    /// `None` if it has no rounds.
    pub summary: Option<&'c Summary<'c>>,
}

impl Counterpart<'_> {
    fn concern(self, doubt: Doubt) -> Concern {
        Concern {
            arm: Some(self.label.clone()),
            ..Concern::about_case(self.place, doubt)
        }
    }

    fn faulty(self, fault: Fault) -> Concern {
        self.concern(Doubt::Faulty {
            fault,
            is_ruled_out: false,
        })
    }

    fn ran_in_every_run(self) -> bool {
        self.summary.is_some() && !self.case.case.skipped.has(self.label.clone())
    }

    fn stall(self) -> Option<Concern> {
        let cause = self.case.case.stalled.get(self.label.clone())?.into();
        Some(self.faulty(Fault::Stalled { cause }))
    }
}

impl Problems {
    /// `matched` has each case of the first result and its counterparts, as places among `cases`.
    pub(super) fn compare_results(&mut self, cases: &[Measured], matched: &[Vec<Option<usize>>]) {
        for (place, case) in cases.iter().enumerate() {
            let places = matched.iter().find(|places| places.contains(&Some(place)));
            if case.source == 0 {
                if places.is_none_or(|places| places.contains(&None)) {
                    self.gaps
                        .push(Concern::about_case(place, Doubt::NoCounterpart));
                }
                continue;
            }
            // A case or an arm that is new has nothing to have got worse from, but can still go wrong.
            let both = [places.and_then(|places| places[0]).unwrap_or(place), place];
            let labels = both.map(|place| cases[place].case.arms_asked_for());
            for label in labels.iter().flatten().unique() {
                let [before, after] = both.map(|place| Counterpart {
                    place,
                    case: &cases[place],
                    label,
                    summary: cases[place].labelled(label),
                });
                self.compare(before, after, Pairing::Unpaired);
            }
            // If the first kernel warned too, it may be the same trouble.
            let list = match cases[0].kernel_warnings().next() {
                Some(_) => &mut self.gaps,
                None => &mut self.failures,
            };
            list.extend(
                case.kernel_warnings()
                    .map(|warning| Concern::recorded(place, warning)),
            );
        }
    }

    /// The two are paired if they are a program's versions, which share their rounds.
    pub(super) fn compare(&mut self, before: Counterpart, after: Counterpart, pairing: Pairing) {
        self.compare_presence(before, after, pairing);
        self.compare_packets(before, after, pairing);
    }

    /// Whether it ran and got the traffic through on both sides.
    fn compare_presence(&mut self, before: Counterpart, after: Counterpart, pairing: Pairing) {
        let has_worked = before.summary.is_some() && before.stall().is_none();
        // A kernel may simply lack an arm, where a program that loaded has to go on loading.
        let is_refused = after.summary.is_none() && pairing == Pairing::Paired;
        if has_worked && (is_refused || after.stall().is_some()) {
            self.stopped.push(Stopped {
                case: after.place,
                arm: after.label.clone(),
            });
        } else if let Some(stall) = after.stall() {
            self.failures.push(stall);
        } else if has_worked && !after.ran_in_every_run() {
            self.gaps.push(after.concern(Doubt::NotMeasured));
        } else {
            self.gaps.extend(before.stall());
        }
    }

    fn compare_packets(&mut self, before: Counterpart, after: Counterpart, pairing: Pairing) {
        let Some(newer) = after.summary else {
            return;
        };
        let wrong_frames = doubts::wrong_frames(newer);
        self.failures
            .extend(wrong_frames.map(|doubt| after.concern(doubt)));
        let Some(older) = before.summary else {
            return;
        };
        if let Some(fault) = behaviour::fault_of_its_own(after.case, newer)
            && !behaviour::fault_of_its_own(before.case, older)
                .is_some_and(|was| was.is_like(&fault))
        {
            self.failures.push(after.faulty(fault));
        }
        let lost = loses_more_frames([older, newer]);
        self.failures.extend(lost.map(|doubt| after.concern(doubt)));
        for (side, summary) in [(before, older), (after, newer)] {
            let reason = summary.arm.observed.not_audited.clone();
            let lacks_one = older.arm.outcome().is_some() && summary.arm.outcome().is_none();
            let reason = reason.or(lacks_one.then(|| "it has no audit".into()));
            self.gaps
                .extend(reason.map(|reason| side.concern(Doubt::NotAudited(reason))));
        }
        let cases = [before.case, after.case];
        let changed = changed_verdicts([older, newer], pairing)
            .or_else(|| changed_outcomes(cases, [older, newer]));
        // Two runs under someone else's traffic may simply have had different packets.
        let params = &after.case.params;
        let is_ours = params
            .traffic
            .clone()
            .is_some_and(|traffic| traffic.is_ours());
        let is_evidence = pairing == Pairing::Paired || is_ours || params.traffic.is_none();
        match changed {
            Some(doubt) if is_evidence => self.failures.push(after.concern(doubt)),
            changed => {
                let doubt = changed.or_else(|| verdict_of_one_side([older, newer], 1));
                self.gaps.extend(doubt.map(|doubt| after.concern(doubt)));
            }
        }
    }

    /// Those that say what became of packets before and after.
    pub fn changes_in_fate(&self) -> impl Iterator<Item = &Concern> {
        let all = self.failures.iter().chain(&self.gaps);
        all.filter(|concern| concern.is_change_in_fate())
    }
}

/// Of those that `tx --count` submitted. A real NIC may lose one now and then.
fn loses_more_frames(pair: [&Summary; 2]) -> Option<Doubt> {
    let [Some(before), Some(after)] = pair.map(|summary| {
        let submitted = summary.value(Key::SUBMITTED)? as u64;
        Some([
            submitted.abs_diff(summary.value(Key::RECEIVED)? as u64),
            submitted,
        ])
    }) else {
        return None;
    };
    let share = |[lost, all]: [u64; 2]| lost as f64 / all as f64;
    let is_worse = share(after) > share(before) && proportions_differ([before, after], 0.0);
    doubts::missing_frames(pair[1]).filter(|_| is_worse)
}

/// At one hook every verdict can be told from every other.
const VERDICTS: [(Fate, Count<Counts>); 5] = [
    (Fate::Passed, |of| of.pass),
    (Fate::Dropped, |of| of.drop),
    (Fate::Aborted, |of| of.aborted),
    (Fate::Bounced, |of| of.tx),
    (Fate::Redirected, |of| of.redirect),
];

fn changed_verdicts(pair: [&Summary; 2], pairing: Pairing) -> Option<Doubt> {
    /// Chance gives so many to one side, and none to the other, once in 500 (the sign test).
    const CONVINCING_ROUNDS: usize = 10;
    let has_other_share = |&(side, (_, count)): &(Side, (Fate, Count<Counts>))| {
        shares_differ(count, side, pair, pairing) == Some(true)
    };
    let found = Side::BOTH
        .into_iter()
        .cartesian_product(VERDICTS)
        .find(has_other_share);
    let changed = found.map(|(side, verdict)| change_in(pair, side, verdict));
    changed.or_else(|| verdict_of_one_side(pair, CONVINCING_ROUNDS))
}

/// One that a side gave in at least so many rounds, and the other never. It counts rounds and not
/// packets, since a program may drop hundreds in one burst.
fn verdict_of_one_side(pair: [&Summary; 2], fewest_rounds: usize) -> Option<Doubt> {
    let is_one_sided = |&(side, (_, count)): &(Side, (Fate, Count<Counts>))| {
        let [before, after] = pair.map(|summary| {
            let samples = summary
                .arm
                .rounds
                .iter()
                .filter_map(|round| round.sample(side));
            samples.filter(|sample| count(&sample.counts) > 0).count()
        });
        let have_both_seen = pair.iter().all(|summary| summary.counts(side).is_some());
        have_both_seen && before.min(after) == 0 && before.max(after) >= fewest_rounds
    };
    let (side, verdict) = Side::BOTH
        .into_iter()
        .cartesian_product(VERDICTS)
        .find(is_one_sided)?;
    Some(change_in(pair, side, verdict))
}

fn change_in(pair: [&Summary; 2], side: Side, (fate, count): (Fate, Count<Counts>)) -> Doubt {
    Doubt::Changed {
        fate,
        side: Some(side),
        counts: pair.map(|summary| {
            let all = summary.all_counts(side);
            [count(&all), all.seen]
        }),
    }
}

/// The rounds have shown the verdicts, over far more packets and time than an audit has. So each
/// outcome is a share of the frames that had its verdict: a rate limiter passes a different share
/// in every audit. Only of a capture does the audit meet frames that the rounds may not.
fn changed_outcomes(cases: [&Measured; 2], pair: [&Summary; 2]) -> Option<Doubt> {
    let before = &pair[0].arm.outcome()?;
    let (offered, passed, sent_on): (Count<Outcome>, Count<Outcome>, Count<Outcome>) =
        (|of| of.offered, |of| of.passed, |of| of.sent_on);
    let fates: [(Fate, Count<Outcome>, Count<Outcome>); 7] = [
        (Fate::Delivered, |of| of.delivered, passed),
        (Fate::Forwarded, |of| of.forwarded, passed),
        (Fate::Rejected, Outcome::rejected, passed),
        (Fate::Returned, |of| of.returned, sent_on),
        (Fate::Redirected, |of| of.redirected, sent_on),
        (
            Fate::Resized,
            |of| of.resized,
            |of| of.passed.saturating_add(of.sent_on),
        ),
        (Fate::Dropped, |of| of.dropped, offered),
    ];
    let is_uniform = cases.into_iter().all(behaviour::is_uniform);
    // An audit is exact, unless it has to work frames out from merged skbs.
    let is_merging = cases
        .iter()
        .flat_map(|case| case.receiver_counts())
        .any(are_merged);
    let tolerance = if is_merging { NOTABLE } else { 0.0 };
    let mut all = fates.into_iter().cartesian_product(&pair[1].arm.outcomes);
    let ((fate, count, _), after) = all.find(|&((fate, count, among), after)| {
        let parts = [before, after].map(|outcome| [count(outcome), among(outcome)]);
        !(fate == Fate::Dropped && is_uniform) && proportions_differ(parts, tolerance)
    })?;
    Some(Doubt::Changed {
        fate,
        side: None,
        counts: [before, after].map(|outcome| [count(outcome), outcome.offered]),
    })
}
