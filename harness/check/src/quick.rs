//! The quick form of `check`, on which `run` rests its advice to move a program.

use anyhow::Result;
use itertools::Itertools;

use super::findings::{Difference, Findings};
use crate::assumption::Assumption;
use crate::handover::Handover;
use hookbench_base::error::Interrupted;
use hookbench_record::{Checked, Coverage};

/// What the advice names as exceptions, where other differences would rule a hook out.
pub(super) const ASSUMED: [Assumption; 2] = [Assumption::ResizesFit, Assumption::OwnAddress];

/// Only a signal makes it fail. Any other error becomes part of the result.
pub(super) fn summary(findings: Result<Findings>) -> Result<Checked> {
    let findings = match findings {
        Ok(findings) => findings,
        Err(error) if error.is::<Interrupted>() => return Err(error),
        Err(error) => {
            let reason = format!("{error:#}")
                .lines()
                .next()
                .unwrap_or_default()
                .into();
            return Ok(Checked::Failed { reason });
        }
    };
    let all = || findings.differences.iter();
    // A port that is wrong only for some skbs can be used where there are none such. An export has promised better.
    let rules_it_out = |difference: &&Difference| {
        difference.is_failure && (difference.handover == Handover::Linear || findings.is_an_export)
    };
    if let Some(difference) = all().find(rules_it_out) {
        return Ok(Checked::Unlike {
            how: how(difference, &findings),
        });
    }
    let spoiled_by_gro =
        all().any(|difference| difference.handover == Handover::Merged && difference.is_failure);
    let of_helper =
        |difference: &&Difference| difference.explained_by.contains(&Assumption::ResizesFit);
    Ok(Checked::Alike {
        packets: findings.compared,
        coverage: findings
            .coverage
            .blocks
            .as_ref()
            .ok()
            .map(|&[reached, blocks]| Coverage { reached, blocks }),
        needs_gro_off: findings.turns_gro_off || spoiled_by_gro,
        exceptions: all()
            .map(|difference| exception(difference).into())
            .unique()
            .collect(),
        helper: all()
            .find(of_helper)
            .and_then(|difference| difference.parting.clone()),
    })
}

fn exception(difference: &Difference) -> &'static str {
    match difference.explained_by.last() {
        Some(Assumption::ResizesFit) => "past either hook's limits for resizing",
        Some(Assumption::OwnAddress) => "on frames for another host's address",
        _ => difference.handover.in_words(),
    }
}

fn how(difference: &Difference, findings: &Findings) -> String {
    let Difference {
        handover,
        differs_in,
        original,
        other,
        ..
    } = difference;
    let [own, theirs] = &findings.hooks;
    format!(
        "a packet {} differs in {differs_in} ({own}: {original}; {theirs}: {other})",
        handover.in_words()
    )
}
