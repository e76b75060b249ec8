//! Gets a measuring command from its options to the runner.

use std::collections::HashMap;

use anyhow::{Result, bail};
use clap::Parser;

use super::args::{Cli, Command, FailAbove};
use super::output::Output;
use crate::bytecode::frame::Hook;
use crate::error::{ensure_usage, usage};
use crate::machine::{self, Capability, Cpus};
use crate::pcap::Capture;
use crate::peer::Peer;
use crate::plan::{DeviceOptions, Generator, Measuring, ProgramOptions, RunOptions, TxOptions};
use crate::probe;
use crate::program::Selection;
use crate::record::{Facts, Kind, Record, Side, Unit};
use crate::report::compare::Comparison;
use crate::runner::site::{Locator, Site};
use crate::runner::station::Job;
use crate::runner::{self, Session, health};
use crate::testbed::{Device, Netns};
use crate::traffic::{Traffic, netperf};
use crate::vm::{self, VmOptions};

pub fn run(options: &RunOptions, unit: Unit, session: &mut Session) -> Result<()> {
    let mtu = device_mtu(&options.device)?;
    let mut jobs = jobs(options, mtu)?;
    if options.generator == Generator::Netperf && jobs.iter().any(|job| job.case.netperf) {
        netperf::is_installed()?;
    }
    machine::require_btf()?;
    let mut peer = begin(session, Kind::Run, unit, &options.measuring, &options.device)?;
    if peer.as_ref().is_some_and(|peer| !peer.hello.has_netperf)
        && jobs.iter().any(|job| job.case.netperf)
    {
        if options.generator == Generator::Netperf {
            bail!("the peer has no netperf: {}", netperf::HOW_TO_GET);
        }
        jobs.iter_mut().for_each(|job| job.case.netperf = false);
    }
    for job in &mut jobs {
        let mtu = (!options.mtu.is_empty()).then_some(job.case.mtu as u32);
        job.site =
            site(&options.device, Side::Receiver, peer.as_ref()).map(|site| Site { mtu, ..site });
    }
    runner::run::measure(session, options, &jobs, peer.as_mut())
}

/// Reads every file that the options name, so that a bad one fails before anything is set up.
fn jobs(options: &RunOptions, device_mtu: Option<usize>) -> Result<Vec<Job>> {
    let cases = options.cases(netperf::is_installed().is_ok(), device_mtu)?;
    let (setup, tc_version) = (options.setup.setup()?, options.setup.tc_version()?);
    let programs = options
        .programs()
        .into_iter()
        .map(|spec| Selection::open(&spec, Hook::Xdp).map(|selection| (spec, selection)));
    let programs: HashMap<String, Selection> = programs.collect::<Result<_>>()?;
    let (mut jobs, mut captures) = (Vec::new(), HashMap::new());
    for case in cases {
        let program = programs[&case.program].clone();
        let mut facts = Facts::from([("written for".into(), program.written_for.to_string())]);
        if let Traffic::Pcap(path) = &case.traffic {
            let key = (path.clone(), case.mtu);
            let survey =
                captures.get(&key).cloned().map_or_else(|| Capture::survey(path, case.mtu), Ok)?;
            facts.insert("capture".into(), captures.entry(key).or_insert(survey).to_string());
        }
        let cpus = options.measuring.cpus.clone();
        jobs.push(Job {
            case,
            program,
            tc_version: tc_version.clone(),
            setup: setup.clone(),
            per_cpu: options.per_cpu,
            cpus,
            site: None,
            facts,
        });
    }
    Ok(jobs)
}

pub fn tx(options: &TxOptions, unit: Unit, session: &mut Session) -> Result<()> {
    let cases = options.cases(device_mtu(&options.device)?)?;
    let mut peer = begin(session, Kind::Tx, unit, &options.measuring, &options.device)?;
    let site = site(&options.device, Side::Sender, peer.as_ref());
    runner::tx::measure(session, options, &cases, site.zip(peer.as_mut()))
}

fn device_mtu(options: &DeviceOptions) -> Result<Option<usize>> {
    // The loopback's is one more than any frame of ours can use.
    let mtu = |name: &String| {
        Ok(Device::find(&Netns::current()?, name)?.mtu()?.min(u16::MAX.into()) as usize)
    };
    options.dev.as_ref().map(mtu).transpose()
}

fn site(options: &DeviceOptions, side: Side, peer: Option<&Peer>) -> Option<Site> {
    let ssh_server = peer.and_then(|peer| peer.hello.ssh_server);
    Some(Site {
        device: Locator::Named(options.dev.clone()?),
        side,
        mtu: None,
        force: options.force,
        ssh_server,
    })
}

/// Checks the machine, describes it in the record, and reaches the peer if there is one.
fn begin(
    session: &mut Session,
    kind: Kind,
    unit: Unit,
    measuring: &Measuring,
    device: &DeviceOptions,
) -> Result<Option<Peer>> {
    let cpus = Cpus::choose(&measuring.cpus)?;
    let mut needed = vec![Capability::Bpf, Capability::Perfmon, Capability::NetAdmin];
    needed.extend(device.dev.is_none().then_some(Capability::SysAdmin));
    needed.extend((kind == Kind::Tx).then_some(Capability::NetRaw));
    machine::require_capabilities(&needed)?;
    if measuring.profile {
        probe::profile::Profiler::new()?;
        probe::profile::best_event()?;
    }
    let record = &mut session.record;
    (record.kind, record.clock, record.environment) =
        (kind, probe::clock::measure(unit)?, machine::facts());
    record.add_warnings(health::of_machine(&record.clock, cpus)?.iter().map(ToString::to_string));
    device.peer.as_ref().map(|host| Peer::connect(host, device)).transpose()
}

pub fn in_guest(command: Command, unit: Unit) -> Result<Record> {
    let mut session = Session::new(String::new(), None);
    match command {
        Command::Run { options, .. } => run(&options, unit, &mut session)?,
        Command::Tx { options, .. } => tx(&options, unit, &mut session)?,
        _ => bail!("a guest runs `run` or `tx`"),
    }
    Ok(Record { complete: true, ..session.record })
}

pub fn vm(
    options: &VmOptions,
    mut output: Output,
    FailAbove { fail_above }: FailAbove,
) -> Result<u8> {
    let arguments: Vec<String> =
        ["hookbench".to_string()].into_iter().chain(options.command.clone()).collect();
    let inner = Cli::try_parse_from(&arguments)
        .map_err(|error| usage(error.to_string().trim_start_matches("error: ").trim_end()))?;
    let (work, own) = match inner.command {
        Command::Run { options, output } => (run_in_guest(&options, arguments)?, output),
        Command::Tx { options, output } => {
            ensure_usage!(
                options.device.dev.is_none() && options.traffic_cmd.is_none(),
                "a guest has no devices or commands of yours"
            );
            let cases = options.cases(None)?.len();
            (
                vm::Work {
                    arguments,
                    cases,
                    duration: options.measuring.duration,
                    ..vm::Work::default()
                },
                output,
            )
        }
        _ => return Err(usage("after --, give `run` or `tx` and its options")),
    };
    // People put these after the inner command as readily as before it.
    output.output = output.output.or(own.output);
    if own.format.format != crate::report::Format::Text {
        output.format = own.format;
    }
    ensure_usage!(
        fail_above.is_none() || options.kernel.len() > 1,
        "--fail-above needs two kernels"
    );
    let record =
        output.deliver("vm", |session| vm::measure(options, &work, &mut session.record))?;
    match record.map(|record| record.by_kernel()).filter(|kernels| !kernels.is_empty()) {
        Some(kernels) => Ok(super::gate(&Comparison::new(&kernels)?, fail_above)),
        None => Ok(0),
    }
}

fn run_in_guest(options: &RunOptions, arguments: Vec<String>) -> Result<vm::Work> {
    ensure_usage!(options.device.dev.is_none(), "a guest has no devices of yours");
    let jobs = jobs(options, None)?;
    let (programs, setup) = (options.programs(), &options.setup);
    let programs =
        programs.iter().chain(&setup.tc_program).map(|spec| Selection::split(spec).0.to_path_buf());
    let maps =
        setup.map_file.iter().map(|text| ProgramOptions::split_map_file(text).1.to_path_buf());
    let captures = jobs.iter().filter_map(|job| {
        if let Traffic::Pcap(path) = &job.case.traffic { Some(path.clone()) } else { None }
    });
    let files = programs.chain(maps).chain(captures).filter(|path| path.is_file()).collect();
    let uses_netperf = jobs.iter().any(|job| job.case.netperf);
    let executables = ["netperf", "netserver"]
        .into_iter()
        .filter(|_| uses_netperf)
        .map(netperf::locate)
        .collect::<Result<_>>()?;
    Ok(vm::Work {
        arguments,
        files,
        executables,
        cases: jobs.len(),
        duration: options.measuring.duration,
    })
}
