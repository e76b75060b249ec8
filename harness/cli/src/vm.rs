//! `vm`, and what a guest does with the command that `vm` gives it.

use anyhow::{Result, bail};
use clap::Parser;

use super::check::{CheckArgs, Delivery};
use super::commands::{Cli, Command};
use super::gate::{self, Limit};
use super::measure;
use super::output::Output;
use super::run::{self, RunArgs};
use super::status::Status;
use super::tx::TxArgs;
use super::vm_args::VmArgs;
use hookbench_base::error::{ensure_usage, usage};
use hookbench_check::Results;
use hookbench_lab::vm::guest::Answer;
use hookbench_lab::vm::{self, GuestJob, NIC_PORTS};
use hookbench_measure::plan::{LONGEST_GATE, RunOptions};
use hookbench_net::traffic::netperf;
use hookbench_record::Record;
use hookbench_record::model::{Cache, Unit};

pub fn vm(args: VmArgs, mut output: Output, fail_above: Option<f64>) -> Result<Status> {
    let has_nic = !args.nic.is_empty();
    let mut arguments = [vec!["hookbench".to_string()], args.command].concat();
    let inner = Cli::try_parse_from(&arguments)
        .map_err(|error| usage(error.to_string().trim_start_matches("error: ").trim_end()))?;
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
    if let Command::Check(inner) = inner.command {
        ensure_usage!(
            !has_nic && options.boots.is_none() && fail_above.is_none(),
            "`check` boots each kernel once and makes its own links, so it takes no --nic, --boots or --fail-above"
        );
        return check(&options, arguments, inner, output);
    }
    // With a baseline, a single limit is on the program's two versions, wherever it was given.
    let (limit_on_versions, limit_on_kernels) = match &inner.command {
        Command::Run { args: run, .. } if run.baseline.is_some() => match run.fail_above {
            Some(inner) => (Some(inner), fail_above),
            None => {
                // It is the guest that decides how long to measure.
                arguments.extend(fail_above.map(|limit| format!("--fail-above={limit}%")));
                (fail_above, None)
            }
        },
        _ => (None, fail_above),
    };
    let (job, inner_output) = match inner.command {
        Command::Run { mut args, output } => {
            args.device.has_emulated_cable = has_nic;
            (job_for_run(&args, &options)?, output)
        }
        Command::Tx { mut args, output } => {
            args.device.has_emulated_cable = has_nic;
            (job_for_tx(&args, &options)?, output)
        }
        _ => {
            return Err(usage(
                "after --, give `run`, `tx` or `check`, and its options",
            ));
        }
    };
    if has_nic {
        let [near, far] = NIC_PORTS;
        arguments.extend(["--dev", near, "--loop", far].map(String::from));
        Cli::try_parse_from(&arguments).map_err(|_| usage("--nic takes the place of --link"))?;
    }
    let of_gate = limit_on_versions.map(|_| LONGEST_GATE * job.cases as u32);
    let job = GuestJob {
        arguments,
        duration: job.duration.or(of_gate),
        ..job
    };
    // People put these after the inner command as readily as before it.
    output.output = output.output.or(inner_output.output);
    output.format.format = inner_output.format.format.or(output.format.format);
    ensure_usage!(
        limit_on_kernels.is_none() || options.kernels.len() > 1,
        "--fail-above needs two kernels, or a --baseline that has no limit of its own"
    );
    output.require_apart(&[], &[&options.kernels[..], &job.files].concat())?;
    let findings = output.deliver("vm", |record, _| vm::measure(&options, &job, record));
    let limits = [
        limit_on_versions.map(Limit::Versions),
        limit_on_kernels.map(Limit::Kernels),
    ];
    gate::judge(findings, limits.into_iter().flatten())
}

/// Shows what the kernels so far have found, even if a later one fails.
fn check(
    options: &vm::Options,
    arguments: Vec<String>,
    mut args: CheckArgs,
    output: Output,
) -> Result<Status> {
    args.format.format = args.format.format.or(output.format.format);
    let job = GuestJob {
        arguments,
        files: args.files(),
        cases: 1,
        ..GuestJob::default()
    };
    let inputs = [&options.kernels[..], &job.files].concat();
    let packets_to = output.output.as_deref().or(args.output.as_deref());
    let delivery = Delivery::new(packets_to, args.format.chosen(), &inputs)?;
    // What is wrong with the files needs no boot to be found.
    args.read()?;
    let mut kernels = Vec::new();
    let outcome = vm::ask_each(options, &job, |name, answer: Answer<Results>| {
        let mut results = answer.content;
        let complaint = answer.kernels_complaint.map(|warning| warning.to_string());
        results.findings.warnings.extend(complaint);
        kernels.push((name, results));
    });
    let status = if kernels.is_empty() {
        Status::Failed
    } else {
        delivery.of_kernels(kernels)?
    };
    outcome.and(Ok(status))
}

fn job_for_run(args: &RunArgs, options: &vm::Options) -> Result<GuestJob> {
    ensure_usage!(args.device.dev.is_none(), "a guest has no devices of yours");
    ensure_usage!(
        args.artifacts.capture.is_none() && args.artifacts.dump_maps.is_none(),
        "only the result comes out of a guest, so --capture and --dump-maps don't work there"
    );
    // The guest plans again, and refuses what its own clock or kernel rules out.
    let plan = run::plan(&RunOptions {
        reads_spliced_datagrams: false,
        ..args.read(Unit::Ns)?
    })?;
    let mut executables = Vec::new();
    if plan.uses_netperf() {
        executables = vec![netperf::locate("netperf")?, netperf::locate("netserver")?];
    }
    Ok(GuestJob {
        files: args.files()?,
        executables,
        needs_cold_pool: args.cache.contains(&Cache::Cold),
        cases: plan.case_count(),
        expected_bytes: plan.expected_bytes(options.unit()?),
        duration: args.measuring.duration,
        ..GuestJob::default()
    })
}

fn job_for_tx(args: &TxArgs, options: &vm::Options) -> Result<GuestJob> {
    ensure_usage!(
        args.device.dev.is_none() && args.traffic_cmd.is_none(),
        "a guest has no devices or commands of yours"
    );
    let plan = args.plan()?;
    Ok(GuestJob {
        cases: plan.case_count(),
        expected_bytes: plan.expected_bytes(options.unit()?),
        duration: args.measuring.duration,
        ..GuestJob::default()
    })
}

/// The host knows which it has asked for.
#[derive(serde::Serialize)]
#[serde(untagged)]
pub enum FromGuest {
    Measured(Box<vm::Measured>),
    Checked(Box<Results>),
}

pub fn in_guest(arguments: Vec<String>, unit: Unit) -> Result<FromGuest> {
    let mut record = Record::new(String::new());
    let observer = &mut super::output::Saver::nowhere();
    let outcome = match Cli::try_parse_from(arguments)?.command {
        Command::Run { args, .. } => measure::run(&args, unit, &mut record, observer),
        Command::Tx { args, .. } => measure::tx(&args, unit, &mut record, observer),
        Command::Check(args) => return Ok(FromGuest::Checked(args.read()?.run()?.into())),
        _ => bail!("a guest runs `run`, `tx` or `check`"),
    };
    Ok(FromGuest::Measured(
        vm::Measured::new(record, outcome).into(),
    ))
}
