//! `compare`, and the exit status behind `--fail-above`.

use std::path::Path;

use anyhow::Result;

use super::commands::CompareArgs;
use super::{Status, output};
use crate::error::ensure_usage;
use crate::record::{self, Record};
use crate::report::baseline;
use crate::report::compare::Comparison;
use crate::{files, model, terminal};

pub fn compare(args: &CompareArgs) -> Result<Status> {
    let mut columns = Vec::new();
    for argument in &args.results {
        columns.extend(read_columns(argument)?);
    }
    ensure_usage!(
        columns.len() > 1,
        "compare needs two results, or one from `vm` with two kernels"
    );
    let (names, records): (Vec<String>, Vec<Record>) = columns.into_iter().unzip();
    let columns: Vec<_> = model::numbered(&names).into_iter().zip(records).collect();
    let comparison = Comparison::new(&columns)?;
    let format = args.format.format;
    output::print(comparison.render(format)?, format)?;
    Ok(gate(&comparison, args.fail_above.fail_above))
}

/// One result with its name, or one for each kernel that it holds.
fn read_columns(argument: &str) -> Result<Vec<(String, Record)>> {
    // A comma may be part of a file's name, so an existing file wins.
    let paths: Vec<&Path> = if Path::new(argument).exists() {
        vec![Path::new(argument)]
    } else {
        argument.split(',').map(Path::new).collect()
    };
    let mut repeats = Vec::new();
    for path in &paths {
        repeats.push(record::file::read(path)?);
    }
    let record = Record::joined(repeats)?;
    match record.by_kernel() {
        Some(kernels) => Ok(kernels),
        None => Ok(vec![(files::name_of(paths[0]), record)]),
    }
}

pub fn gate(comparison: &Comparison, percent: Option<f64>) -> Status {
    let Some(percent) = percent else {
        return Status::Done;
    };
    judge(&comparison.regressions(percent))
}

/// The same for a program against its baseline.
pub fn gate_versions(record: &Record, percent: Option<f64>) -> Result<Status> {
    match percent {
        Some(percent) => Ok(judge(&baseline::regressions(record, percent)?)),
        None => Ok(Status::Done),
    }
}

fn judge(regressions: &[String]) -> Status {
    for regression in regressions {
        terminal::note(format_args!("worse than --fail-above allows: {regression}"));
    }
    if regressions.is_empty() {
        Status::Done
    } else {
        Status::FoundADifference
    }
}
