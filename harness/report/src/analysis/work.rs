//! Whether the traffic reached the program's work, judged by what its calls did.

use itertools::Itertools;

use super::measured::Measured;
use crate::stats::Summary;
use hookbench_record::model::Side;

/// A reader that is held up for a moment loses a few. Shares further apart than this change the cost.
const UNLIKE_SHARES_LOST: f64 = 0.05;
/// A smaller part of a capture hardly moves its figures.
const NOTABLE_PART: f64 = 0.05;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Missed {
    pub is_baseline: bool,
    pub work: Work,
    /// The program looks up routes, and the link has none.
    pub lacks_routes: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Work {
    /// It made this many in so many packets, and none found anything.
    Lookups { lookups: u64, packets: u64 },
    /// It looked up so many routes, and found none, though it found other things.
    Routes { lookups: u64 },
    /// Every one was lost.
    Events,
    /// It can, and sent nothing on.
    Redirects,
    /// An arm timed none of those frames of a capture that have a certain verdict, which are this share.
    PartOfCapture { share: f64 },
}

pub fn missed(case: &Measured) -> Option<Missed> {
    of_version(case, false)
}

pub fn missed_by_baseline(case: &Measured) -> Option<Missed> {
    of_version(case, true)
}

/// Whether some arm was spared the cost of events that another paid.
pub fn lost_unlike_shares_of_events(case: &Measured) -> bool {
    let shares = case
        .arms
        .iter()
        .filter_map(|arm| Some(arm.events()?.share_lost()));
    shares
        .minmax()
        .into_option()
        .is_some_and(|(least, most)| most - least > UNLIKE_SHARES_LOST)
}

/// Whether the traffic reached the work of one version, and not that of the other.
pub fn versions_differ(case: &Measured) -> bool {
    case.params.baseline.is_some()
        && (missed(case).is_some() != missed_by_baseline(case).is_some()
            || lost_unlike_shares_of_events(case))
}

/// Whether the program's time lacks work that its baseline's has, so that it can't be shown to be no slower.
pub fn did_less_than_baseline(case: &Measured) -> bool {
    let older = case.case.baseline_calls.as_ref();
    let older_had_work = older.is_some_and(|calls| calls.found > 0 || calls.inserted > 0);
    let is_missed_by_program_alone = missed(case).is_some_and(|missed| match missed.work {
        Work::Lookups { .. } => older_had_work,
        Work::Routes { .. } => older.is_some_and(|calls| calls.routes_found > 0),
        Work::Redirects => false,
        Work::Events | Work::PartOfCapture { .. } => missed_by_baseline(case).is_none(),
    });
    is_missed_by_program_alone || lost_unlike_shares_of_events(case)
}

fn of_version(case: &Measured, is_baseline: bool) -> Option<Missed> {
    let calls = if is_baseline {
        &case.case.baseline_calls
    } else {
        &case.case.calls
    };
    let calls = calls.clone().unwrap_or_default();
    let arms = || {
        case.arms
            .iter()
            .filter(|arm| arm.label().is_baseline() == is_baseline)
    };
    let events = || arms().filter_map(Summary::events);
    let counts = || arms().filter_map(|arm| arm.counts(Side::Receiver));
    let sent_on = counts().any(|counts| counts.tx > 0 || counts.redirect > 0)
        || arms()
            .filter_map(|arm| arm.arm.outcome())
            .any(|outcome| outcome.sent_on > 0);
    let work = if calls.found_nothing() {
        Work::Lookups {
            lookups: calls.lookups,
            packets: calls.runs,
        }
    } else if calls.found_no_route() {
        Work::Routes {
            lookups: calls.route_lookups,
        }
    } else if events().any(|of| of.lost > 0) && events().all(|of| of.read == 0) {
        Work::Events
    } else if calls.can_redirect && counts().next().is_some() && !sent_on {
        Work::Redirects
    } else {
        let share = arms().find_map(|arm| untimed_share(case, arm))?;
        Work::PartOfCapture { share }
    };
    Some(Missed {
        is_baseline,
        work,
        lacks_routes: calls.can_route && case.params.forward.is_none(),
    })
}

/// The windows meet only some stretches of a long capture, where the audit has samples of all.
fn untimed_share(case: &Measured, arm: &Summary) -> Option<f64> {
    case.params
        .traffic
        .clone()
        .filter(|traffic| traffic.is_capture())?;
    let (audited, timed) = (arm.arm.outcome()?, arm.counts(Side::Receiver)?);
    let verdicts = [
        (audited.passed, timed.pass),
        (audited.dropped, timed.drop.max(timed.aborted)),
        (audited.sent_on, timed.tx.max(timed.redirect)),
    ];
    let untimed = verdicts.into_iter().filter(|&(_, timed)| timed == 0);
    untimed
        .map(|(audited_frames, _)| audited.share(audited_frames))
        .find(|&share| share > NOTABLE_PART)
}

/// The maps in which the program looked in vain, though it found other work.
pub fn maps_without_hits(case: &Measured) -> Option<Vec<String>> {
    let maps = case.case.calls.as_ref()?.maps_without_hits.clone();
    (!maps.is_empty() && missed(case).is_none()).then_some(maps)
}
