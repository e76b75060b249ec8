//! `vm`: the host's side, and the entry point of the command that runs in the guest.

use anyhow::{Result, bail};
use clap::Parser;

use super::check::{CheckArgs, CheckOutput};
use super::commands::{Cli, Command};
use super::gate::{self, Limit};
use super::measure;
use super::output::Output;
use super::run::{self, RunArgs};
use super::status::Status;
use super::tx::TxArgs;
use super::vm_args::VmArgs;
use hookbench_base::error::{ensure_usage, usage};
use hookbench_check::CheckResults;
use hookbench_lab::vm::guest::GuestReply;
use hookbench_lab::vm::{self, BootResult, GuestJob, NIC_PORTS, VmOptions};
use hookbench_measure::plan::{MAX_GATE_DURATION, RunOptions};
use hookbench_net::traffic::netperf;
use hookbench_record::Record;
use hookbench_record::model::{Cache, Unit};

const NOTHING_RUNS_THERE: &str = "none of your programs runs in a guest, so give their maps with --map-file in place of --maps-from";
const WRONG_COMMAND: &str = "after --, give `run`, `tx` or `check`, and its options";

pub fn vm(args: VmArgs, mut output: Output, fail_above: Option<f64>) -> Result<Status> {
    let has_nic = !args.nic.is_empty();
    let mut arguments = [vec!["hookbench".to_string()], args.command].concat();
    let inner = Cli::try_parse_from(&arguments)
        .map_err(|error| usage(error.to_string().trim_start_matches("error: ").trim_end()))?;
    let options = VmOptions {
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
        ensure_usage!(inner.config.maps_from.is_none(), "{NOTHING_RUNS_THERE}");
        return check(&options, arguments, inner, output);
    }
    // With --baseline, a single --fail-above compares the program's two versions, on either side of `--`.
    let (mut limit_on_versions, mut limit_on_kernels) = (None, fail_above);
    let (mut job, inner_output) = match inner.command {
        Command::Run { mut args, output } => {
            if args.baseline.is_some() {
                limit_on_versions = args.fail_above.or_else(|| limit_on_kernels.take());
            }
            if let (None, Some(limit)) = (args.fail_above, limit_on_versions) {
                // The guest needs the limit, to decide how long to measure.
                arguments.push(format!("--fail-above={limit}%"));
            }
            args.device.has_emulated_cable = has_nic;
            (job_for_run(&args, &options)?, output)
        }
        Command::Tx { mut args, output } => {
            args.device.has_emulated_cable = has_nic;
            (job_for_tx(&args, &options)?, output)
        }
        _ => return Err(usage(WRONG_COMMAND)),
    };
    if has_nic {
        let [near, far] = NIC_PORTS;
        arguments.extend(["--dev", near, "--loop", far].map(String::from));
        Cli::try_parse_from(&arguments).map_err(|_| usage("--nic takes the place of --link"))?;
    }
    let gate_duration = limit_on_versions.map(|_| MAX_GATE_DURATION * job.cases as u32);
    job.duration = job.duration.or(gate_duration);
    job.arguments = arguments;
    // The output options are accepted on either side of `--`.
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

/// Reports the results of the kernels that finished, even if another fails.
fn check(
    options: &VmOptions,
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
    let delivery = CheckOutput::new(packets_to, args.format.chosen(), &inputs)?;
    // Report bad input files before booting.
    args.read()?;
    let mut kernels = Vec::new();
    let outcome = vm::boot_each_once(options, &job, |name, reply: GuestReply<CheckResults>| {
        let mut results = reply.content;
        let warning = reply.kernel_warning.map(|warning| warning.to_string());
        results.findings.warnings.extend(warning);
        kernels.push((name, results));
    });
    if kernels.is_empty() {
        return outcome.and(Ok(Status::Failed));
    }
    outcome.and(Ok(delivery.write_guest_results(kernels)?))
}

fn job_for_run(args: &RunArgs, options: &VmOptions) -> Result<GuestJob> {
    ensure_usage!(args.device.dev.is_none(), "a guest has no devices of yours");
    ensure_usage!(args.config.maps_from.is_none(), "{NOTHING_RUNS_THERE}");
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

fn job_for_tx(args: &TxArgs, options: &VmOptions) -> Result<GuestJob> {
    ensure_usage!(
        args.device.dev.is_none() && args.traffic_cmd.is_none(),
        "a guest has no devices or commands of yours"
    );
    let plan = args.plan(options.unit()?)?;
    Ok(GuestJob {
        cases: plan.case_count(),
        expected_bytes: plan.expected_bytes(options.unit()?),
        duration: args.measuring.duration,
        ..GuestJob::default()
    })
}

/// Untagged, as the host knows which command it gave.
#[derive(serde::Serialize)]
#[serde(untagged)]
pub enum FromGuest {
    Measured(Box<BootResult>),
    Checked(Box<CheckResults>),
}

pub fn in_guest(arguments: Vec<String>, unit: Unit) -> Result<FromGuest> {
    let mut record = Record::new(String::new());
    let observer = &mut super::output::Saver::nowhere();
    let outcome = match Cli::try_parse_from(arguments)?.command {
        Command::Run { args, .. } => measure::run(&args, unit, &mut record, observer),
        Command::Tx { args, .. } => measure::tx(&args, unit, &mut record, observer),
        Command::Check(args) => {
            let results = args.read()?.run(vm::progress::report)?;
            return Ok(FromGuest::Checked(results.into()));
        }
        _ => bail!(WRONG_COMMAND),
    };
    Ok(FromGuest::Measured(BootResult::new(record, outcome).into()))
}
