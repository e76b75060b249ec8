//! The order of one case's passes within a round.

use crate::engine::driver::Trial;
use crate::host::PassKind;

const KINDS: [PassKind; 3] = [PassKind::Marked, PassKind::Unmarked, PassKind::Latency];

/// Each pass, as its trial's place and its kind. `order` holds the trials' places, shuffled.
///
/// Attaching the marker and moving the receiver take time, so like passes go together. Resetting
/// a link takes far longer, so the trials that do it at one point are a group of their own.
pub fn passes(trials: &[Trial], order: &[usize]) -> Vec<(usize, PassKind)> {
    let group_of = |place: usize| {
        let trial = &trials[place];
        trial
            .resets_link
            .then(|| trial.arm.hook().and_then(|hook| hook.point()))
    };
    let mut groups = Vec::new();
    for &place in order {
        if !groups.contains(&group_of(place)) {
            groups.push(group_of(place));
        }
    }

    let mut passes = Vec::new();
    for group in groups {
        for kind in KINDS {
            for &place in order {
                if group_of(place) == group && trials[place].passes.contains(&kind) {
                    passes.push((place, kind));
                }
            }
        }
    }
    passes
}

pub fn shuffled(count: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..count).collect();
    fastrand::shuffle(&mut order);
    order
}
