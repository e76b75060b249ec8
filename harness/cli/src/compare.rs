//! `compare`: saved results side by side.

use std::path::Path;

use anyhow::{Context, Result, bail};

use super::gate::{self, FailAbove, Limit};
use super::print::FormatArg;
use super::saved::ReadArgs;
use super::status::Status;
use hookbench_analysis::Findings;
use hookbench_base::error::ensure_usage;
use hookbench_base::{files, terminal};
use hookbench_record::{Record, Run, model};

#[derive(clap::Args)]
pub struct CompareArgs {
    /// Result files. Repeats of one measurement are joined by commas
    #[arg(required = true, value_name = "RESULT.json")]
    results: Vec<String>,
    #[command(flatten)]
    reading: ReadArgs,
    #[command(flatten)]
    fail_above: FailAbove,
    #[command(flatten)]
    format: FormatArg,
}

pub fn compare(args: &CompareArgs) -> Result<Status> {
    let mut columns = Vec::new();
    for argument in &args.results {
        columns.extend(read_columns(argument, &args.reading)?);
    }
    ensure_usage!(
        columns.len() > 1,
        "compare needs two results, or one from `vm` with two kernels"
    );
    let (names, records): (Vec<String>, Vec<Record>) = columns.into_iter().unzip();
    let columns: Vec<_> = model::numbered(&names).into_iter().zip(records).collect();
    let findings = Findings::comparing(&columns)?;
    // The gate has its own exit status for results that can't be compared, and may find a regression
    // in what became of the packets.
    if args.fail_above.fail_above.is_none()
        && let Some(why) = findings
            .across
            .as_ref()
            .and_then(|across| across.problems.incomparable.as_ref())
    {
        bail!("{why}");
    }
    args.format.print(&findings, None, None)?;
    gate::judge(Ok(findings), args.fail_above.fail_above.map(Limit::Results))
}

/// One result with its name, or one for each kernel that it holds.
fn read_columns(argument: &str, reading: &ReadArgs) -> Result<Vec<(String, Record)>> {
    // A comma may be part of a file's name, so an existing file wins.
    let paths: Vec<&Path> = if Path::new(argument).exists() {
        vec![Path::new(argument)]
    } else {
        argument.split(',').map(Path::new).collect()
    };
    let mut repeats: Vec<Run<Record>> = Vec::new();
    for path in &paths {
        let record = reading.read(path)?;
        // Counted again, it would make the runs seem to agree exactly.
        if repeats.iter().any(|run| run.part == record) {
            terminal::warn(format_args!(
                "{} is the same run as an earlier one in its list, and counts once",
                path.display()
            ));
        } else {
            repeats.push(Run {
                name: path.display().to_string(),
                part: record,
            });
        }
    }
    Record::require_repeats(&repeats)?;
    let record = Record::joined(repeats).context("no result is named")?;
    match record.by_kernel() {
        Some(kernels) => Ok(kernels),
        None => Ok(vec![(files::name_of(paths[0]), record)]),
    }
}
