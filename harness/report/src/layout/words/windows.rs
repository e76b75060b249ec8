//! The notice that a core was shared, and what to try where quiet windows are too few to tell.

use itertools::Itertools;

use crate::analysis::{Case, Findings, Used};
use crate::layout::names::Names;
use crate::layout::windows::quiet_share;

/// What comes ahead of any answer that rests on a shared core.
pub fn shared_core(findings: &Findings) -> Option<String> {
    let places = findings.on_shared_core();
    let gauged = places
        .iter()
        .filter_map(|&place| findings.cases[place].origin.gauged());
    let gauged = gauged.collect_vec();
    if gauged.is_empty() {
        return None;
    }
    let share = quiet_share(&gauged);
    let why = if gauged.iter().all(|gauged| gauged.was_mostly_quiet()) {
        format!("{share} of the windows were quiet, but too few of some arm's")
    } else {
        format!("too few windows were quiet ({share})")
    };
    Some(format!(
        "Shared core{}: {why}, so the figures include the host's load and may not repeat. Run \
         again, or for longer.",
        Names::of_cases(findings).only_for(&places)
    ))
}

/// For a case whose margins are too wide. Its other windows may hold far more packets.
pub fn or_all_windows(case: &Case) -> &'static str {
    match case.origin.gauged() {
        Some(gauged) if gauged.used == Used::Quiet && !gauged.was_mostly_quiet() => {
            ", or give --windows all"
        }
        _ => "",
    }
}
