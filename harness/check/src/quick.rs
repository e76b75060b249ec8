//! Summarizes the short check that `run` makes before it advises moving a program to another hook.

use anyhow::Result;
use itertools::Itertools;

use crate::assumption::Assumption;
use crate::findings::{CaseDifference, CheckFindings};
use crate::scenario::Scenario;
use hookbench_base::error::Interrupted;
use hookbench_record::{Checked, Coverage};

/// The differences that these excuse are named in the advice as exceptions, and rule no hook out.
pub const ASSUMED: [Assumption; 2] = [Assumption::ResizesFit, Assumption::OwnAddress];

/// Only a signal makes it fail. Any other error becomes part of the result.
pub fn summary(findings: Result<CheckFindings>) -> Result<Checked> {
    let findings = match findings {
        Ok(findings) => findings,
        Err(error) if error.is::<Interrupted>() => return Err(error),
        Err(error) => {
            let message = format!("{error:#}");
            let reason = message.lines().next().unwrap_or_default().into();
            return Ok(Checked::Failed { reason });
        }
    };
    // A port that fails in some scenarios is usable where those don't occur. An export must never fail.
    let is_fatal =
        |one: &&CaseDifference| one.scenario == Scenario::Linear || findings.is_an_export;
    if let Some(failure) = findings.failures().find(is_fatal) {
        let (mismatch, [own, theirs]) = (&failure.mismatch, &findings.hooks);
        let sides = format!("{own}: {}; {theirs}: {}", mismatch.original, mismatch.other);
        let (scenario, what) = (failure.scenario.phrase(), &mismatch.differs_in);
        let how = format!("a packet {scenario} differs in {what} ({sides})");
        return Ok(Checked::Unlike { how });
    }
    if let Some(reason) = findings.trace_error {
        return Ok(Checked::Failed { reason });
    }
    let all = || findings.differences.iter();
    let fails_with_gro = (findings.failures()).any(|one| one.scenario == Scenario::Merged);
    let at_a_limit = all().find(|one| one.explained_by.contains(&Assumption::ResizesFit));
    Ok(Checked::Alike {
        packets: findings.compared,
        coverage: Some(Coverage {
            reached: findings.blocks_reached,
            blocks: findings.blocks,
            skipped_edits: false,
        }),
        needs_gro_off: findings.turns_gro_off || fails_with_gro,
        exceptions: all().map(exception).unique().map_into().collect(),
        helper: at_a_limit.and_then(|difference| difference.divergence.clone()),
    })
}

fn exception(difference: &CaseDifference) -> &'static str {
    match difference.explained_by.last() {
        Some(Assumption::ResizesFit) => "past either hook's limits for resizing",
        Some(Assumption::OwnAddress) => "on frames for another host's address",
        _ => difference.scenario.phrase(),
    }
}
