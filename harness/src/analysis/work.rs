//! Whether the traffic reached the program's work, judged by what its calls did.

use super::measured::Measured;
use crate::model::param;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Missed {
    pub work: Work,
    /// The program looks up routes, and the link has none.
    pub lacks_routes: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Work {
    /// It made this many in so many packets, and none found anything.
    Lookups { lookups: u64, packets: u64 },
    /// Every one was lost.
    Events,
    /// It can, and sent nothing on.
    Redirects,
}

pub fn missed(case: &Measured) -> Option<Missed> {
    let calls = case.case.calls.unwrap_or_default();
    let events = || case.arms.iter().filter_map(|arm| arm.events());
    let sent_on = case
        .receiver_counts()
        .any(|counts| counts.tx + counts.redirect > 0)
        || case.outcomes().any(|outcome| outcome.sent_on > 0);
    let has_verdicts = case.receiver_counts().next().is_some();
    let work = if calls.found_nothing() {
        Work::Lookups {
            lookups: calls.lookups,
            packets: calls.runs,
        }
    } else if events().any(|of| of.lost > 0) && events().all(|of| of.read == 0) {
        Work::Events
    } else if calls.can_redirect && has_verdicts && !sent_on {
        Work::Redirects
    } else {
        return None;
    };
    Some(Missed {
        work,
        lacks_routes: calls.can_route && !case.params.has(param::FORWARD),
    })
}
