//! `--fail-above`, for `--baseline`, `compare` and `vm` alike.

use anyhow::{Context, Result};

use super::status::Status;
use super::values::percentage;
use hookbench_analysis::{Decision, Findings, Gate};
use hookbench_base::error::ArmStalled;
use hookbench_base::terminal;
use hookbench_record::model::Unit;

#[derive(clap::Args)]
pub struct FailAbove {
    /// Exit with 0 if every median, mean, rate and cost is shown to be at most this much worse, such
    /// as 5%; with 3 if one is shown to be more, or packets fare differently; and otherwise with 4
    #[arg(long, value_parser = percentage, value_name = "PERCENT", help_heading = "Output")]
    pub fail_above: Option<f64>,
}

/// A limit in percent, and what it is on.
#[derive(Clone, Copy)]
pub enum Limit {
    Versions(f64),
    Results(f64),
    Kernels(f64),
}

impl Limit {
    fn decide(self, findings: &Findings) -> Result<Decision> {
        let (percent, comparison, how_to_narrow) = match self {
            Self::Versions(percent) if findings.unit() == Unit::Instructions => {
                (percent, &findings.versions, "Give a longer --duration")
            }
            Self::Versions(percent) => (
                percent,
                &findings.versions,
                "Give a longer --duration, or count instructions with `hookbench vm`",
            ),
            Self::Results(percent) => (
                percent,
                &findings.across,
                "Give each side more runs, joined by commas",
            ),
            Self::Kernels(percent) => (percent, &findings.across, "Give more --boots"),
        };
        let comparison = comparison
            .as_ref()
            .context("--fail-above has nothing to compare")?;
        let gate = Gate::of(findings, comparison, percent);
        for line in hookbench_report::at_the_gate(findings, &gate, how_to_narrow) {
            terminal::note(line);
        }
        Ok(gate.decision())
    }
}

/// The status of a command that has these findings, or that failed.
pub fn judge(
    findings: Result<Findings>,
    limits: impl IntoIterator<Item = Limit>,
) -> Result<Status> {
    let limits = Vec::from_iter(limits);
    let findings = match findings {
        Err(error) if error.is::<ArmStalled>() && !limits.is_empty() => {
            terminal::note(format_args!("worse than --fail-above allows: {error:#}"));
            return Ok(Status::FoundADifference);
        }
        findings => findings?,
    };
    let mut worst = Decision::Within;
    for limit in limits {
        worst = worst.max(limit.decide(&findings)?);
    }
    Ok(match worst {
        Decision::Within => Status::Done,
        Decision::CouldNotTell => Status::CouldNotTell,
        Decision::Over => Status::FoundADifference,
    })
}
