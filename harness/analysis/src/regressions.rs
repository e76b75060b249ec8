//! Whether an arm does the same with packets as it did in the baseline, or in the first result.

use itertools::Itertools;

use super::behaviour::{self, Fate, Fault};
use super::case_stats::CaseStats;
use super::change::{ComparisonProblems, StoppedArm};
use super::diagnostics::{self, Diagnostic, Problem};
use super::shares::{CountOf, any_are_merged, proportions_differ, shares_differ};
use crate::stats::{ArmStats, Pairing};
use crate::thresholds::{MIN_ONE_SIDED_ROUNDS, STRAY_SHARE};
use hookbench_record::model::{ArmName, Key, Side, Traffic};
use hookbench_record::{Counts, Outcome};

/// One arm, on one side of a comparison.
#[derive(Clone, Copy)]
pub struct ComparedArm<'c> {
    case: &'c CaseStats<'c>,
    label: &'c ArmName,
    /// `None` if it has no rounds.
    stats: Option<&'c ArmStats<'c>>,
}

impl<'c> ComparedArm<'c> {
    pub fn among(arms: &'c [ArmStats], case: &'c CaseStats, label: &'c ArmName) -> Self {
        let stats = arms.iter().find(|arm| arm.label == label);
        Self { case, label, stats }
    }

    fn has(self, problem: Problem) -> Diagnostic {
        problem.at(self.case, Some(self.label))
    }

    fn stall(self) -> Option<Diagnostic> {
        let cause = self.case.result.stalled.get(self.label.clone())?;
        Some(self.has(Problem::Faulty(Fault::Stalled(cause.into()), false)))
    }
}

impl ComparisonProblems {
    /// The two are paired if they are a program's versions, which share their rounds.
    pub(super) fn compare(&mut self, before: ComparedArm, after: ComparedArm, pairing: Pairing) {
        self.compare_presence(before, after, pairing);
        if let Some(newer) = after.stats {
            let wrong_frames = diagnostics::wrong_frames(newer);
            self.failures.extend(wrong_frames.map(|of| after.has(of)));
        }
        if let (Some(older), Some(newer)) = (before.stats, after.stats) {
            self.compare_packets([before, after], [older, newer], pairing);
        }
    }

    /// Whether it ran and got the traffic through on both sides.
    fn compare_presence(&mut self, before: ComparedArm, after: ComparedArm, pairing: Pairing) {
        let has_worked = before.stats.is_some() && before.stall().is_none();
        // A kernel may simply lack an arm, where a program that loaded has to go on loading.
        let is_refused = after.stats.is_none() && pairing == Pairing::Paired;
        let case = after.case.index;
        let arm = after.label.clone();
        if has_worked && (is_refused || after.stall().is_some()) {
            self.stopped.push(StoppedArm { case, arm });
        } else if let Some(stall) = after.stall() {
            self.failures.push(stall);
        } else if has_worked && (after.stats.is_none() || after.case.result.skipped.has(arm)) {
            self.gaps.push(after.has(Problem::Missing(None)));
        } else {
            self.gaps.extend(before.stall());
        }
    }

    fn compare_packets(&mut self, sides: [ComparedArm; 2], pair: [&ArmStats; 2], pairing: Pairing) {
        let ([before, after], [older, newer]) = (sides, pair);
        let old_fault = behaviour::fault_of_its_own(before.case, older);
        if let Some(fault) = behaviour::fault_of_its_own(after.case, newer)
            && !old_fault.is_some_and(|old| old.is_like(&fault))
        {
            self.failures.push(after.has(Problem::Faulty(fault, false)));
        }
        let lost = loses_more_frames(pair);
        self.failures.extend(lost.map(|problem| after.has(problem)));
        for (side, arm) in sides.into_iter().zip(pair) {
            let lacks_one = !older.result.outcomes.is_empty() && arm.result.outcomes.is_empty();
            let reason = arm.result.observed.not_audited.clone();
            if let reason @ Some(_) = reason.or(lacks_one.then(|| "it has no audit".into())) {
                self.gaps.push(side.has(Problem::NotAudited(reason)));
            }
        }
        let changed = changed_verdict(pair, pairing)
            .or_else(|| one_sided_verdict(pair, MIN_ONE_SIDED_ROUNDS))
            .or_else(|| changed_outcome([before.case, after.case], pair));
        // Two runs under someone else's traffic may simply have had different packets.
        let is_ours = after
            .case
            .params
            .traffic
            .as_ref()
            .is_none_or(Traffic::is_ours);
        match changed {
            Some(problem) if is_ours || pairing == Pairing::Paired => {
                self.failures.push(after.has(problem))
            }
            changed => {
                let problem = changed.or_else(|| one_sided_verdict(pair, 1));
                self.gaps.extend(problem.map(|problem| after.has(problem)));
            }
        }
    }
}

/// Of those that `tx --count` submitted. A real NIC may lose one now and then.
fn loses_more_frames([older, newer]: [&ArmStats; 2]) -> Option<Problem> {
    let lost_of_all = |arm: &ArmStats| {
        let submitted = arm.value(Key::SUBMITTED)? as u64;
        Some([
            submitted.abs_diff(arm.value(Key::RECEIVED)? as u64),
            submitted,
        ])
    };
    let (before, after) = (lost_of_all(older)?, lost_of_all(newer)?);
    let share = |[lost, all]: [u64; 2]| lost as f64 / all as f64;
    let is_worse = share(after) > share(before) && proportions_differ([before, after], 0.0);
    diagnostics::missing_frames(newer).filter(|_| is_worse)
}

/// The first verdict, on either side, that has changed by this test.
fn find_verdict(
    pair: [&ArmStats; 2],
    test: impl Fn(Side, CountOf<Counts>) -> bool,
) -> Option<Problem> {
    // At one hook every verdict can be told from every other.
    let verdicts: [(Fate, CountOf<Counts>); 5] = [
        (Fate::Passed, |of| of.pass),
        (Fate::Dropped, |of| of.drop),
        (Fate::Aborted, |of| of.aborted),
        (Fate::Bounced, |of| of.tx),
        (Fate::Redirected, |of| of.redirect),
    ];
    let mut all = Side::BOTH.into_iter().cartesian_product(verdicts);
    let (side, (fate, count)) = all.find(|&(side, (_, count))| test(side, count))?;
    let counts = pair.map(|arm| arm.all_counts(side));
    let counts = counts.map(|of| [count(&of), of.seen]);
    Some(Problem::Changed(fate, Some(side), counts))
}

fn changed_verdict(pair: [&ArmStats; 2], pairing: Pairing) -> Option<Problem> {
    find_verdict(pair, |side, of| shares_differ(of, side, pair, pairing))
}

/// One that an arm gave in at least so many rounds, and the other never. It counts rounds and not
/// packets, since a program may drop hundreds in one burst.
fn one_sided_verdict(pair: [&ArmStats; 2], min_rounds: usize) -> Option<Problem> {
    find_verdict(pair, |side, count| {
        let [before, after] = pair.map(|arm| {
            let samples = arm.result.rounds.iter().filter_map(|of| of.sample(side));
            samples.filter(|sample| count(&sample.counts) > 0).count()
        });
        let have_both_seen = pair.iter().all(|arm| arm.counts(side).is_some());
        have_both_seen && before.min(after) == 0 && before.max(after) >= min_rounds
    })
}

/// The rounds have shown the verdicts, over far more packets and time than an audit has. So each
/// outcome is a share of the frames that had its verdict: a rate limiter passes a different share
/// in every audit. Only of a capture does the audit meet frames that the rounds may not.
fn changed_outcome(cases: [&CaseStats; 2], [older, newer]: [&ArmStats; 2]) -> Option<Problem> {
    let before = &older.result.outcome()?;
    let not_dropped = |of: &Outcome| of.passed.saturating_add(of.sent_on);
    let fates: [(Fate, CountOf<Outcome>, CountOf<Outcome>); 7] = [
        (Fate::Delivered, |of| of.delivered, |of| of.passed),
        (Fate::Forwarded, |of| of.forwarded, |of| of.passed),
        (Fate::Rejected, Outcome::rejected, |of| of.passed),
        (Fate::Returned, |of| of.returned, |of| of.sent_on),
        (Fate::Redirected, |of| of.redirected, |of| of.sent_on),
        (Fate::Resized, |of| of.resized, not_dropped),
        (Fate::Dropped, |of| of.dropped, |of| of.offered),
    ];
    let is_generated = cases.iter().all(|of| of.traffic_is(Traffic::is_generated));
    // An audit is exact, unless it has to work frames out from merged skbs.
    let is_merging = cases.iter().any(|of| of.receivers().any(any_are_merged));
    let tolerance = if is_merging { STRAY_SHARE } else { 0.0 };
    let mut all = fates.into_iter().cartesian_product(&newer.result.outcomes);
    let ((fate, count, _), after) = all.find(|&((fate, count, total), after)| {
        let parts = [before, after].map(|outcome| [count(outcome), total(outcome)]);
        !(fate == Fate::Dropped && is_generated) && proportions_differ(parts, tolerance)
    })?;
    let counts = [before, after].map(|outcome| [count(outcome), outcome.offered]);
    Some(Problem::Changed(fate, None, counts))
}
