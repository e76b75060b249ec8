//! The command line: parse, validate, run, report.

mod args;
mod measure;
mod output;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};

use crate::bytecode::frame::Hook;
use crate::check::Check;
use crate::error::{Usage, ensure_usage};
use crate::machine::{self, Capability};
use crate::program::{self, Selection};
use crate::record::{self, Record, Unit};
use crate::report::compare::Comparison;
use crate::{doctor, files, kernel, peer, report, signals, terminal, vm};
use args::{CheckArgs, Cli, Command, CompareArgs};

const FAILED: u8 = 1;
const WRONG_USAGE: u8 = 2;
const FOUND_A_DIFFERENCE: u8 = 3;

pub fn main() -> ExitCode {
    program::capture_log();
    if vm::guest::is_init() {
        vm::guest::init(|arguments, unit| {
            measure::in_guest(Cli::try_parse_from(arguments)?.command, unit)
        });
    }
    match execute(Cli::parse().command) {
        Ok(status) => status.into(),
        Err(error) => {
            terminal::note(format_args!("error: {error:#}"));
            if error.is::<Usage>() { WRONG_USAGE } else { FAILED }.into()
        }
    }
}

fn execute(command: Command) -> Result<u8> {
    // The rest hold nothing that needs putting back, so a signal may simply end them.
    if !matches!(command, Command::Report { .. } | Command::Compare(_)) {
        signals::catch()?;
    }
    match command {
        Command::Run { options, output } => {
            output.deliver("run", |session| measure::run(&options, Unit::Ns, session)).map(drop)?
        }
        Command::Tx { options, output } => {
            output.deliver("tx", |session| measure::tx(&options, Unit::Ns, session)).map(drop)?
        }
        Command::Vm { options, output, fail_above } => {
            return measure::vm(&options, output, fail_above);
        }
        Command::Check(args) => return check(args),
        Command::Compare(args) => return compare(&args),
        Command::Report { result, format } => {
            output::print(report::of_record(&record::file::read(&result)?, format.format)?)?
        }
        Command::Kernel(options) => kernel::make(&options)?,
        Command::Doctor { repair } => {
            let diagnosis = doctor::examine(repair)?;
            terminal::print(&diagnosis.text)?;
            return Ok(if diagnosis.can_run || repair { 0 } else { FAILED });
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "hookbench", &mut script);
            terminal::print(&String::from_utf8(script)?)?;
        }
        Command::Man { folder: Some(folder) } => clap_mangen::generate_to(Cli::command(), folder)?,
        Command::Man { folder: None } => {
            let mut page = Vec::new();
            clap_mangen::Man::new(Cli::command()).render(&mut page)?;
            terminal::print(&String::from_utf8(page)?)?;
        }
        Command::Agent { identify: true } => {
            terminal::print(&peer::agent::identity(&std::fs::read(crate::sys::own_executable())?))?
        }
        Command::Agent { identify: false } => peer::agent::serve()?,
    }
    Ok(0)
}

fn check(CheckArgs { program, pcap, setup, format }: CheckArgs) -> Result<u8> {
    let program = Selection::open(&program, Hook::Xdp)?;
    let tc_version = setup.tc_version()?;
    ensure_usage!(
        tc_version.is_none() || program.written_for == Hook::Xdp,
        "--tc-program needs an XDP program to compare with"
    );
    let check = Check { program, tc_version, setup: setup.setup()?, pcap };
    machine::require_capabilities(&[
        Capability::Bpf,
        Capability::Perfmon,
        Capability::NetAdmin,
        Capability::SysAdmin,
    ])?;
    let findings = check.run()?;
    terminal::print(&findings.render(format.format)?)?;
    Ok(if findings.agree() { 0 } else { FOUND_A_DIFFERENCE })
}

fn compare(args: &CompareArgs) -> Result<u8> {
    let mut columns: Vec<(String, Record)> = Vec::new();
    for result in &args.results {
        let paths: Vec<&Path> = if Path::new(result).exists() {
            vec![result.as_ref()]
        } else {
            result.split(',').map(Path::new).collect()
        };
        let record = Record::joined(
            paths.iter().map(|path| record::file::read(path)).collect::<Result<_>>()?,
        )?;
        match record.by_kernel() {
            kernels if kernels.is_empty() => columns.push((files::name_of(paths[0]), record)),
            kernels => columns.extend(kernels),
        }
    }
    ensure_usage!(
        columns.len() > 1,
        "compare needs two results, or one from `vm` with two kernels"
    );
    let (names, records): (Vec<String>, Vec<Record>) = columns.into_iter().unzip();
    let columns: Vec<_> = crate::arm::numbered(names).into_iter().zip(records).collect();
    let comparison = Comparison::new(&columns)?;
    output::print(comparison.render(args.format.format)?)?;
    Ok(gate(&comparison, args.fail_above.fail_above))
}

fn gate(comparison: &Comparison, percent: Option<f64>) -> u8 {
    let regressions = percent.map(|percent| comparison.regressions(percent)).unwrap_or_default();
    regressions.iter().for_each(|regression| {
        terminal::note(format_args!("worse than --fail-above allows: {regression}"))
    });
    if regressions.is_empty() { 0 } else { FOUND_A_DIFFERENCE }
}
