//! Gets `run` and `tx` from their options to the engine.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::artifacts::Collector;
use super::run::{self, RunArgs};
use super::shared::{DeviceArgs, MeasuringArgs};
use super::tx::TxArgs;
use hookbench_analysis::Findings;
use hookbench_base::{files, terminal};
use hookbench_check::CheckOptions;
use hookbench_measure::engine::{self, Hosts, Observer, SystemTimer};
use hookbench_measure::host::local::Local;
use hookbench_measure::plan::{Plan, RunOptions};
use hookbench_measure::probe::profile;
use hookbench_net::machine::{self, Capability};
use hookbench_net::traffic::netperf;
use hookbench_peer::Remote;
use hookbench_record::Record;
use hookbench_record::model::{Kind, Unit};
use hookbench_rewrite::Selection;

pub fn run(
    args: &RunArgs,
    unit: Unit,
    record: &mut Record,
    observer: &mut dyn Observer,
) -> Result<()> {
    let start = Instant::now();
    let mut options = args.read(unit)?;
    let mut plan = run::plan(&options)?;
    if plan.uses_netperf() {
        netperf::is_installed()?;
    }
    let mut collector = Collector::new(&args.artifacts, observer)?;
    machine::require_btf()?;
    let mut hosts = reach_hosts(Kind::Run, &plan, unit, &args.measuring, &args.device)?;
    if plan.uses_netperf() && hosts.peer_lacks_netperf() {
        ensure!(
            options.generator.is_none(),
            "the peer has no netperf: {}",
            netperf::HOW_TO_GET
        );
        options.has_netperf = false;
        plan = run::plan(&options)?;
    }
    record.kind = Kind::Run;
    let outcome = engine::measure(&plan, &mut hosts, &SystemTimer, &mut collector, record);
    outcome.and(collector.save())?;
    drop(hosts);
    check_programs(&options, record)?;
    note_time_since(start, record);
    Ok(())
}

/// The engine knows only its own part of the command's time.
fn note_time_since(start: Instant, record: &mut Record) {
    if let Some(spent) = &mut record.time_spent {
        spent.in_all = start.elapsed().as_nanos() as u64;
    }
}

/// Runs a quick `check` on each program whose figures call for one.
fn check_programs(options: &RunOptions, record: &mut Record) -> Result<()> {
    let is_built_in = |program: &Selection| program.built_in.is_some();
    if options.programs.iter().all(is_built_in) {
        return Ok(());
    }
    let findings = Findings::of(record)?;
    let wanting = findings.cases.iter().filter(|case| case.calls_for_check());
    let wanted: Vec<_> = wanting.map(|case| case.params.program.clone()).collect();
    let is_wanted = |program: &&Selection| wanted.contains(&Some(program.label()));
    for program in options.programs.iter().filter(is_wanted) {
        terminal::working_on(format!("checking {}", program.label()));
        let check = CheckOptions {
            assumed: Vec::new(),
            program: program.clone(),
            tc_program: options.tc_program.clone(),
            config: options.config.clone(),
            pcap: None,
        };
        let checked = check.run_quickly()?;
        let path = program.path.as_deref().and_then(files::relative);
        for case in &mut record.cases {
            if case.params.program == Some(program.label()) && case.program_path == path {
                case.checked = Some(checked.clone());
            }
        }
    }
    Ok(())
}

pub fn tx(
    args: &TxArgs,
    unit: Unit,
    record: &mut Record,
    observer: &mut dyn Observer,
) -> Result<()> {
    let start = Instant::now();
    let plan = args.plan(unit)?;
    let mut hosts = reach_hosts(Kind::Tx, &plan, unit, &args.measuring, &args.device)?;
    record.kind = Kind::Tx;
    engine::measure(&plan, &mut hosts, &SystemTimer, observer, record)?;
    note_time_since(start, record);
    Ok(())
}

/// Checks that this machine can do what is asked, and connects to the peer if there is one.
fn reach_hosts(
    kind: Kind,
    plan: &Plan,
    unit: Unit,
    measuring: &MeasuringArgs,
    device: &DeviceArgs,
) -> Result<Hosts> {
    measuring.has_two_cpus()?;
    let makes_a_namespace = device.dev.is_none() || device.loop_dev.is_some();
    let mut needed = if makes_a_namespace {
        Capability::FOR_PRIVATE_LINK.to_vec()
    } else {
        Capability::TO_MEASURE.to_vec()
    };
    if kind == Kind::Tx {
        needed.push(Capability::NetRaw);
    }
    machine::require_capabilities(&needed)?;
    if measuring.profile {
        profile::best_event()?;
    }
    let end = plan.jobs[0].device.clone();
    let (local, cpus) = (Box::new(Local::default()), measuring.cpus.clone());
    let mut hosts = Hosts::new(local, unit, cpus, end.clone())?;
    if let Some((ssh, end)) = device.ssh().zip(end) {
        hosts.add_peer(Box::new(Remote::connect(&ssh)?), &end)?;
    }
    Ok(hosts)
}
