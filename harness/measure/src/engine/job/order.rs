//! The order of one case's turns within a round.

use std::time::Duration;

use itertools::Itertools;

use crate::engine::driver::Trial;
use crate::plan::Schedule;
use hookbench_record::model::{Hook, PassKind};

const KINDS: [PassKind; 3] = [PassKind::Marked, PassKind::Unmarked, PassKind::Latency];

/// A pass, or a part of one.
#[derive(Clone, Copy)]
pub struct Turn {
    /// The trial's place.
    pub arm: usize,
    pub kind: PassKind,
    pub length: Duration,
}

/// `arrange` puts a list of the trials' places in order, and is asked anew each time that all of
/// them have had a turn.
///
/// Attaching the marker and moving the receiver take time, so like passes go together. Resetting
/// a link takes far longer, so the trials that do it at one point are a group of their own.
pub fn turns(trials: &[Trial], schedule: &Schedule, arrange: fn(&mut [usize])) -> Vec<Turn> {
    let group_of = |&place: &usize| {
        let trial = &trials[place];
        trial
            .resets_link
            .then(|| trial.arm.hook().and_then(Hook::point))
    };
    let mut places = Vec::from_iter(0..trials.len());
    arrange(&mut places);
    let mut turns = Vec::new();
    for group in places.iter().map(group_of).unique() {
        for kind in KINDS {
            let belongs =
                |place: &usize| group_of(place) == group && trials[*place].passes.contains(&kind);
            let places = places.iter().copied().filter(belongs).collect();
            turns.extend(of_one_kind(trials, places, kind, schedule, arrange));
        }
    }
    turns
}

/// An arm that is slow to leave takes its whole pass in one turn, at a random point. A profiled turn
/// follows each unmarked one, whose cost it is to explain.
fn of_one_kind(
    trials: &[Trial],
    mut places: Vec<usize>,
    kind: PassKind,
    schedule: &Schedule,
    arrange: fn(&mut [usize]),
) -> Vec<Turn> {
    let (whole, laps) = (schedule.length_of(kind), schedule.turns(kind));
    let lap_of_slow_arms = fastrand::u32(..laps);
    let mut turns = Vec::new();
    for lap in 0..laps {
        arrange(&mut places);
        for &arm in &places {
            let length = match trials[arm].is_slow_to_leave() {
                false => whole / laps,
                true if lap == lap_of_slow_arms => whole,
                true => continue,
            };
            let length = schedule.varied(length);
            turns.push(Turn { arm, kind, length });
            if kind == PassKind::Unmarked && trials[arm].passes.contains(&PassKind::Profiled) {
                let share = length.div_duration_f64(whole);
                let kind = PassKind::Profiled;
                let length = schedule.length_of(kind).mul_f64(share);
                turns.push(Turn { arm, kind, length });
            }
        }
    }
    turns
}
