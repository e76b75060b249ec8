//! The notice that a core was shared.

use itertools::Itertools;

use crate::analysis::Findings;
use crate::report::names::Names;
use crate::report::windows::quiet_share;

/// What comes ahead of any answer that rests on a shared core.
pub fn shared_core(findings: &Findings) -> Option<String> {
    let places = findings.on_shared_core();
    let gauged = places
        .iter()
        .filter_map(|&place| findings.cases[place].origin.gauged());
    let gauged = gauged.collect_vec();
    (!gauged.is_empty()).then(|| {
        format!(
            "Shared core{}: too few windows were quiet ({}), so the figures include a neighbour's \
             load and may not repeat. Run again, or for longer.",
            Names::of_cases(findings).only_for(&places),
            quiet_share(&gauged)
        )
    })
}
