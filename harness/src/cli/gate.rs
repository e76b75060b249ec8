//! `--fail-above`, for `--baseline`, `compare` and `vm` alike.

use anyhow::{Context, Result};

use super::status::Status;
use super::values::percentage;
use crate::analysis::{Comparison, Findings, Gate};
use crate::{report, terminal};

#[derive(clap::Args)]
pub struct FailAbove {
    /// Exit with 3 if the whole interval of a median, a mean, a rate or a cost is worse than this, such as 5%
    #[arg(long, value_parser = percentage, value_name = "PERCENT", help_heading = "Output")]
    pub fail_above: Option<f64>,
}

/// `comparison` is one of those of `findings`.
pub fn judge(
    findings: &Findings,
    comparison: Option<&Comparison>,
    percent: Option<f64>,
) -> Result<Status> {
    let Some(percent) = percent else {
        return Ok(Status::Done);
    };
    let gate = Gate::of(
        comparison.context("--fail-above has nothing to compare")?,
        percent,
    )?;
    if let Some(arms) = report::no_longer_working(findings, gate.stopped) {
        terminal::note(format_args!("worse than --fail-above allows. {arms}"));
    }
    for change in &gate.tripped {
        let change = report::at_the_gate(findings, change);
        terminal::note(format_args!("worse than --fail-above allows: {change}"));
    }
    if !gate.passes() {
        return Ok(Status::FoundADifference);
    }
    for change in &gate.undecided {
        let change = report::at_the_gate(findings, change);
        terminal::note(format_args!(
            "over the limit, but too noisy to trip --fail-above: {change}"
        ));
    }
    Ok(Status::Done)
}
