//! Whether the traffic reached the program's work, judged by what its helper calls did.

use itertools::Itertools;

use super::case_stats::CaseStats;
use crate::stats::ArmStats;
use crate::thresholds::MIN_SHARE_GAP_WITHOUT_INTERVAL;
use hookbench_record::model::Traffic;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct MissedWork {
    pub is_baseline: bool,
    pub kind: WorkKind,
    /// The program looks up routes, and the link has none.
    pub lacks_routes: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum WorkKind {
    /// It made this many in so many packets, and none found anything.
    Lookups { lookups: u64, packets: u64 },
    /// It looked up so many routes, and found none, though it found other things.
    Routes(u64),
    /// Every one was lost.
    Events,
    /// It can redirect, and sent nothing on.
    Redirects,
    /// It can bounce, and sent nothing on.
    Bounces,
    /// This share of a capture's frames get a verdict that none of an arm's timed frames got.
    PartOfCapture(f64),
}

/// By the program itself.
pub fn missed(case: &CaseStats) -> Option<MissedWork> {
    missed_by(case, false)
}

pub fn missed_by_baseline(case: &CaseStats) -> Option<MissedWork> {
    missed_by(case, true)
}

/// Whether some arm was spared the cost of events that another paid.
pub fn lost_unlike_shares_of_events(case: &CaseStats) -> bool {
    let events = case.arms.iter().filter_map(ArmStats::events);
    let ends = events.map(|of| of.share_lost()).minmax().into_option();
    ends.is_some_and(|(min, max)| max - min > MIN_SHARE_GAP_WITHOUT_INTERVAL)
}

/// Whether the traffic reached the work of one version, and not that of the other.
pub fn versions_differ(case: &CaseStats) -> bool {
    case.params.baseline.is_some()
        && (missed(case).is_some() != missed_by_baseline(case).is_some()
            || lost_unlike_shares_of_events(case))
}

/// Whether the program's time lacks work that its baseline's has, so that it can't be shown to be no slower.
pub fn did_less_than_baseline(case: &CaseStats) -> bool {
    let older = case.result.baseline_calls.as_ref();
    let is_missed_by_program_alone = missed(case).is_some_and(|missed| match missed.kind {
        WorkKind::Lookups { .. } => older.is_some_and(|of| of.found > 0 || of.inserted > 0),
        WorkKind::Routes(_) => older.is_some_and(|of| of.routes_found > 0),
        WorkKind::Redirects | WorkKind::Bounces => false,
        WorkKind::Events | WorkKind::PartOfCapture(_) => missed_by_baseline(case).is_none(),
    });
    is_missed_by_program_alone || lost_unlike_shares_of_events(case)
}

fn missed_by(case: &CaseStats, is_baseline: bool) -> Option<MissedWork> {
    let calls = match is_baseline {
        true => case.result.baseline_calls.clone().unwrap_or_default(),
        false => case.result.calls.clone().unwrap_or_default(),
    };
    let is_of_version = |arm: &&ArmStats| arm.label.is_baseline() == is_baseline;
    let arms = || case.arms.iter().filter(is_of_version);
    let events = || arms().filter_map(ArmStats::events);
    let counts = || arms().filter_map(ArmStats::receiver);
    let sent_on = counts().any(|counts| counts.tx > 0 || counts.redirect > 0)
        || arms().any(|arm| arm.result.outcomes.iter().any(|of| of.sent_on > 0));
    let sent_nothing_on = counts().next().is_some() && !sent_on;
    let kind = if calls.found_nothing() {
        let (lookups, packets) = (calls.lookups, calls.runs);
        WorkKind::Lookups { lookups, packets }
    } else if calls.found_no_route() {
        WorkKind::Routes(calls.route_lookups)
    } else if events().any(|of| of.lost > 0) && events().all(|of| of.read == 0) {
        WorkKind::Events
    } else if calls.can_redirect && sent_nothing_on {
        WorkKind::Redirects
    } else if calls.can_bounce && sent_nothing_on {
        WorkKind::Bounces
    } else if case.traffic_is(Traffic::is_capture) {
        WorkKind::PartOfCapture(arms().find_map(untimed_share)?)
    } else {
        return None;
    };
    Some(MissedWork {
        is_baseline,
        kind,
        lacks_routes: calls.can_route && case.params.forward.is_none(),
    })
}

/// The windows meet only some stretches of a long capture, where the audit samples all of it.
fn untimed_share(arm: &ArmStats) -> Option<f64> {
    let audited = arm.result.outcome()?;
    let timed = arm.receiver()?;
    let verdicts = [
        (audited.passed, timed.pass),
        (audited.dropped, timed.drop.max(timed.aborted)),
        (audited.sent_on, timed.tx.max(timed.redirect)),
    ];
    let untimed = verdicts.into_iter().filter(|&(_, timed)| timed == 0);
    let mut shares = untimed.map(|(frames, _)| audited.share(frames));
    shares.find(|&share| share > MIN_SHARE_GAP_WITHOUT_INTERVAL)
}

/// The maps in which no lookup hit, though the program found other work.
pub fn maps_without_hits(case: &CaseStats) -> Option<Vec<String>> {
    let maps = &case.result.calls.as_ref()?.maps_without_hits;
    (!maps.is_empty() && missed(case).is_none()).then(|| maps.clone())
}
