//! The `hookbench` command: it parses the options, reads the files that they name, calls one of the
//! other crates, and saves and prints what comes back. docs/architecture.md maps the crates.
//!
//! `commands::Cli` is the whole command line, and each command has a file with its options.
//! `run` and `tx` go through `measure.rs`, and `output` saves their `Record` as it grows.
//! `print` turns `Findings` into a format, and `gate` turns them into the exit `Status`.
//!
//! The interface is the command line and the result file. No crate promises a Rust one.

mod artifacts;
mod attach;
mod check;
mod commands;
mod compare;
mod doctor;
mod export;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
mod gate;
mod kernel;
mod measure;
mod output;
mod print;
mod program_config;
mod redact;
mod run;
mod saved;
mod shared;
mod status;
mod tx;
mod values;
mod vm;
mod vm_args;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};

use commands::{Cli, Command};
use hookbench_analysis::Findings;
use hookbench_base::error::UsageError;
use hookbench_base::{signals, terminal};
use hookbench_lab::vm::guest;
use hookbench_net::{machine, program, sys};
use hookbench_peer::agent;
use hookbench_record::model::Unit;
use status::Status;

pub fn main() -> ExitCode {
    program::capture_log();
    if guest::is_init() {
        guest::init(vm::in_guest);
    }
    let status = execute(Cli::parse().command).unwrap_or_else(|error| {
        terminal::note(format_args!("error: {error:#}"));
        if machine::is_out_of_files(&error) {
            terminal::note(machine::advice_on_open_files());
        }
        if error.is::<UsageError>() {
            Status::WrongUsage
        } else {
            Status::Failed
        }
    });
    ExitCode::from(status as u8)
}

fn execute(command: Command) -> Result<Status> {
    // These two hold nothing that needs putting back, so a signal may simply end them.
    if !matches!(command, Command::Report { .. } | Command::Compare(_)) {
        signals::catch()?;
    }
    match command {
        Command::Run { args, output } => {
            let artifacts = [&args.artifacts.capture, &args.artifacts.dump_maps];
            let artifacts: Vec<_> = artifacts.into_iter().filter_map(Option::as_deref).collect();
            let mut inputs = args.files()?;
            inputs.extend(args.device.ssh_config.clone());
            output.require_apart(&artifacts, &inputs)?;
            let findings = output.deliver("run", |record, observer| {
                measure::run(&args, Unit::Ns, record, observer)
            });
            return gate::judge(findings, args.fail_above.map(gate::Limit::Versions));
        }
        Command::Tx { args, output } => {
            output.require_apart(&[], args.device.ssh_config.as_slice())?;
            output.deliver("tx", |record, observer| {
                measure::tx(&args, Unit::Ns, record, observer)
            })?;
        }
        Command::Vm {
            args,
            output,
            fail_above,
        } => {
            return vm::vm(args, output, fail_above.fail_above);
        }
        Command::Check(args) => return check::check(&args),
        Command::Export(args) => export::export(&args)?,
        Command::Attach(args) => attach::attach(&args)?,
        Command::Detach(args) => attach::detach(&args)?,
        Command::Compare(args) => return compare::compare(&args),
        Command::Doctor { repair } => return examine(repair),
        Command::Report {
            result,
            reading,
            format,
        } => {
            let record = reading.read(&result)?;
            format.print(&Findings::of(&record)?, Some(&record), None)?;
        }
        Command::Kernel(args) => kernel::kernel(args)?,
        Command::Completions { shell } => print_completions(shell)?,
        Command::Man { folder } => write_manual(folder)?,
        Command::Agent { identify: true } => {
            let executable = std::fs::read(sys::own_executable())?;
            terminal::print(&agent::identity(&executable))?;
        }
        Command::Agent { identify: false } => agent::serve()?,
    }
    Ok(Status::Done)
}

fn examine(repair: bool) -> Result<Status> {
    let diagnosis = doctor::examine(repair)?;
    terminal::print(&diagnosis.text)?;
    Ok(if diagnosis.can_run || repair {
        Status::Done
    } else {
        Status::Failed
    })
}

fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "hookbench", &mut script);
    terminal::print(&String::from_utf8(script)?)
}

fn write_manual(folder: Option<PathBuf>) -> Result<()> {
    if let Some(folder) = folder {
        return Ok(clap_mangen::generate_to(Cli::command(), folder)?);
    }
    let mut page = Vec::new();
    clap_mangen::Man::new(Cli::command()).render(&mut page)?;
    terminal::print(&String::from_utf8(page)?)
}
