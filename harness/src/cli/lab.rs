//! `kernel` and `vm`, and what a guest does with the command that `vm` gives it.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Parser;

use super::commands::{Cli, Command};
use super::output::Output;
use super::run::{self, RunArgs};
use super::tx::TxArgs;
use super::values::{duration, named};
use super::{Status, compare, measure};
use crate::error::{ensure_usage, usage};
use crate::lab::build;
use crate::lab::vm::{self, Accel, Clock, Errand, NIC_PORTS, Nic};
use crate::model::Unit;
use crate::record::Record;
use crate::report::Format;
use crate::report::compare::Comparison;
use crate::traffic::netperf;

#[derive(clap::Args)]
pub struct KernelArgs {
    /// A Linux source tree, or a tarball of one
    #[arg(long, value_name = "DIR|TARBALL")]
    source: PathBuf,
    /// A diff, a mail, an mbox, a saved archive page, a quilt series or a folder of patches;
    /// several are applied in order
    #[arg(long, value_name = "FILE")]
    patch: Vec<PathBuf>,
    /// Let a hunk apply without up to N lines of its context at each end, and report each that does
    #[arg(long, default_value_t = 0, value_name = "N", value_parser = clap::value_parser!(u8).range(..=3))]
    fuzz: u8,
    /// More CONFIG_ lines, on top of the guest configuration
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Stop once the patches have applied
    #[arg(long)]
    dry_run: bool,
    /// Where to put the bzImage
    #[arg(long, short, required_unless_present = "dry_run", value_name = "IMAGE")]
    output: Option<PathBuf>,
    /// Where to keep the copy of the source and the objects [default: ~/.cache/hookbench]
    #[arg(long, value_name = "DIR")]
    cache: Option<PathBuf>,
}

pub fn kernel(args: KernelArgs) -> Result<()> {
    build::make(&build::Options {
        source: args.source,
        patches: args.patch,
        fuzz: args.fuzz,
        config: args.config,
        output: if args.dry_run { None } else { args.output },
        cache: args.cache,
    })
}

#[derive(clap::Args)]
pub struct VmArgs {
    /// A bzImage, a kernel build tree or an unpacked distribution kernel; the first is the baseline
    #[arg(long, required = true, value_name = "IMAGE")]
    pub kernel: Vec<PathBuf>,
    /// Measure on two such emulated ports and a cable, in place of veth; a list is a sweep
    #[arg(long, value_delimiter = ',', value_name = "MODEL", value_parser = named::<Nic>())]
    nic: Vec<Nic>,
    /// What the figures count [default: time under KVM, else instructions]
    #[arg(long, value_parser = named::<Clock>())]
    clock: Option<Clock>,
    /// How QEMU runs the guest
    #[arg(long, default_value = "auto", value_parser = named::<Accel>())]
    accel: Accel,
    /// Boots of each kernel [default: 3 when comparing, else 1]
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..=100))]
    boots: Option<u8>,
    /// Give up on a boot after this long [default: 60s to start, then 2m a case]
    #[arg(long, value_parser = duration)]
    timeout: Option<Duration>,
    /// Also load this module in the guest
    #[arg(long, value_name = "NAME")]
    module: Vec<String>,
    /// Add to the guest's kernel command line
    #[arg(long, value_name = "WORDS")]
    append: Option<String>,
    /// `run` or `tx`, and its options
    #[arg(last = true, required = true)]
    pub command: Vec<String>,
}

pub fn vm(args: VmArgs, mut output: Output, fail_above: Option<f64>) -> Result<Status> {
    let has_nic = !args.nic.is_empty();
    let mut arguments = [vec!["hookbench".to_string()], args.command].concat();
    let inner = Cli::try_parse_from(&arguments)
        .map_err(|error| usage(error.to_string().trim_start_matches("error: ").trim_end()))?;
    // With a baseline, the limit is on the program's two versions, wherever it was given.
    let limit_on_versions = match &inner.command {
        Command::Run { args, .. } if args.baseline.is_some() => args.fail_above.or(fail_above),
        _ => None,
    };
    let (errand, inner_output) = match inner.command {
        Command::Run { mut args, output } => {
            args.device.has_emulated_cable = has_nic;
            (errand_for_run(&args)?, output)
        }
        Command::Tx { mut args, output } => {
            args.device.has_emulated_cable = has_nic;
            (errand_for_tx(&args)?, output)
        }
        _ => return Err(usage("after --, give `run` or `tx` and its options")),
    };
    if has_nic {
        let [near, far] = NIC_PORTS;
        arguments.extend(["--dev", near, "--loop", far].map(String::from));
        Cli::try_parse_from(&arguments).map_err(|_| usage("--nic takes the place of --link"))?;
    }
    let errand = Errand {
        arguments,
        ..errand
    };
    // People put these after the inner command as readily as before it.
    output.output = output.output.or(inner_output.output);
    if inner_output.format.format != Format::Text {
        output.format = inner_output.format;
    }
    ensure_usage!(
        fail_above.is_none() || args.kernel.len() > 1 || limit_on_versions.is_some(),
        "--fail-above needs two kernels, or a --baseline"
    );
    output.require_apart(&[], &[&args.kernel[..], &errand.files].concat())?;
    let options = vm::Options {
        kernels: args.kernel,
        nics: args.nic,
        clock: args.clock,
        accel: args.accel,
        boots: args.boots.map(usize::from),
        timeout: args.timeout,
        modules: args.module,
        append: args.append.unwrap_or_default(),
    };
    let record = output.deliver("vm", |record, _| vm::measure(&options, &errand, record))?;
    match record.by_kernel() {
        _ if limit_on_versions.is_some() => compare::gate_versions(&record, limit_on_versions),
        Some(kernels) => Ok(compare::gate(&Comparison::new(&kernels)?, fail_above)),
        None => Ok(Status::Done),
    }
}

fn errand_for_run(args: &RunArgs) -> Result<Errand> {
    ensure_usage!(args.device.dev.is_none(), "a guest has no devices of yours");
    ensure_usage!(
        args.exhibits.capture.is_none() && args.exhibits.dump_maps.is_none(),
        "only the result comes out of a guest, so --capture and --dump-maps don't work there"
    );
    // The guest plans again, and refuses what its own clock or kernel rules out.
    let plan = run::plan(&args.read(Unit::Ns)?)?;
    let mut executables = Vec::new();
    if plan.uses_netperf() {
        executables = vec![netperf::locate("netperf")?, netperf::locate("netserver")?];
    }
    Ok(Errand {
        files: args.files()?,
        executables,
        cases: plan.case_count(),
        duration: args.measuring.duration,
        ..Errand::default()
    })
}

fn errand_for_tx(args: &TxArgs) -> Result<Errand> {
    ensure_usage!(
        args.device.dev.is_none() && args.traffic_cmd.is_none(),
        "a guest has no devices or commands of yours"
    );
    let cases = args.plan()?.case_count();
    Ok(Errand {
        cases,
        duration: args.measuring.duration,
        ..Errand::default()
    })
}

pub fn in_guest(arguments: Vec<String>, unit: Unit) -> Result<Record> {
    let mut record = Record::new(String::new());
    let observer = &mut super::output::Saver::nowhere();
    match Cli::try_parse_from(arguments)?.command {
        Command::Run { args, .. } => measure::run(&args, unit, &mut record, observer)?,
        Command::Tx { args, .. } => measure::tx(&args, unit, &mut record, observer)?,
        _ => bail!("a guest runs `run` or `tx`"),
    }
    record.complete = true;
    Ok(record)
}
