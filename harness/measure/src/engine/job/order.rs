//! The order of one case's turns within a round.

use std::time::Duration;

use itertools::Itertools;

use crate::engine::driver::ArmConfig;
use crate::plan::Schedule;
use hookbench_record::model::PassKind;

const KINDS: [PassKind; 3] = [PassKind::Unmarked, PassKind::Latency, PassKind::Marked];

/// Returns each turn as an arm's index, its kind of pass and a length. `shuffle` is called again each
/// time that every arm has had a turn.
///
/// Attaching the marker and moving the receiver take time, so passes of one kind go together, and
/// every other round `is_reversed`, to begin with the kind with which the last one ended. Resetting
/// a link takes far longer, so the arms that do it at one attach point are a group of their own.
pub fn turns(
    configs: &[ArmConfig],
    schedule: &Schedule,
    is_reversed: bool,
    shuffle: fn(&mut [usize]),
) -> Vec<(usize, PassKind, Duration)> {
    let group_of = |&arm: &usize| configs[arm].resets_link.then(|| configs[arm].point());
    let mut all = Vec::from_iter(0..configs.len());
    shuffle(&mut all);
    let mut kinds = KINDS;
    if is_reversed {
        kinds.reverse();
    }
    let mut turns = Vec::new();
    for (group, kind) in all.iter().map(group_of).unique().cartesian_product(kinds) {
        let mut arms = all.clone();
        arms.retain(|arm| group_of(arm) == group && configs[*arm].passes.contains(&kind));
        let (whole, laps) = (schedule.length_of(kind), schedule.turns(kind));
        // An arm that is slow to detach takes its whole pass in one turn, at a random point.
        let lap_of_slow_arms = fastrand::u32(..laps);
        for lap in 0..laps {
            shuffle(&mut arms);
            for &arm in &arms {
                let length = schedule.varied(match configs[arm].is_slow_to_detach {
                    false => whole / laps,
                    true if lap == lap_of_slow_arms => whole,
                    true => continue,
                });
                turns.push((arm, kind, length));
                // A profiled turn follows each unmarked one, whose cost it is to explain.
                if kind == PassKind::Unmarked && configs[arm].passes.contains(&PassKind::Profiled) {
                    let share = length.div_duration_f64(whole);
                    let length = schedule.length_of(PassKind::Profiled).mul_f64(share);
                    turns.push((arm, PassKind::Profiled, length));
                }
            }
        }
    }
    turns
}
