//! This machine as a host. Every change that a measurement makes to the kernel starts here.

mod audit;
mod counters;
mod deployed;
pub mod health;
mod interrupts;
mod link;
mod lockstep;
mod programs;
mod queues;
mod run;
mod sender;
mod sink;
#[cfg(test)]
mod tests;
mod tx;

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};

use super::{Host, Machine, Reply, Request, SetUpInfo, TearDownReport};
use crate::plan::{DeviceEnd, Job, Workload};
use crate::probe;
use crate::probe::profile::Profiler;
use crate::probe::smt::SmtProbe;
use hookbench_net::machine::{
    self, CpuLoad, HousekeepingGuard, Placement, PlacementRequest, Topology,
};
use hookbench_net::sys;
use hookbench_net::testbed::Device;
use hookbench_net::traffic::netperf;
use hookbench_record::model::{Facts, Scale, Side, Unit, Unread};
use hookbench_record::{SmtProbing, Warning};
use link::LinkEnds;
use run::RunSetUp;
use tx::TxSetUp;

/// Fields drop in order: the set-up restores the threads' affinity before `placement` does.
#[derive(Default)]
pub struct Local {
    set_up: Option<LocalSetUp>,
    /// Made when first needed.
    profiler: Option<Profiler>,
    smt_probe: Option<SmtProbe>,
    /// Chosen by `Request::Hello`. An ssh that is started afterwards inherits the affinity, and so
    /// stays off the working CPUs.
    placement: Option<(Placement, HousekeepingGuard)>,
}

enum LocalSetUp {
    Run(Box<RunSetUp>),
    Tx(Box<TxSetUp>),
}

impl LocalSetUp {
    fn link(&self) -> &LinkEnds {
        match self {
            Self::Run(set_up) => &set_up.link,
            Self::Tx(set_up) => set_up.link(),
        }
    }

    /// The CPUs that handle packets in the current pass. `None` if they aren't known.
    fn busy_cpus(&self) -> Option<Vec<usize>> {
        match self {
            Self::Run(set_up) => set_up.busy_cpus(),
            Self::Tx(set_up) => set_up.busy_cpus(),
        }
    }

    /// The CPUs that handle packets, including those seen so far on an existing device.
    fn working_cpus(&mut self) -> BTreeSet<usize> {
        match self {
            Self::Run(set_up) => set_up.working_cpus(),
            Self::Tx(set_up) => set_up.working_cpus(),
        }
    }

    /// The working CPUs, and any that only receive paced frames or time their latency.
    fn all_cpus(&mut self) -> BTreeSet<usize> {
        let mut cpus = self.working_cpus();
        match self {
            Self::Run(set_up) => cpus.extend(set_up.cpu_for_latency()),
            Self::Tx(set_up) => cpus.extend(&set_up.pinned_cpus),
        }
        cpus
    }

    fn profile_scale(&self) -> Scale {
        match self {
            Self::Run(set_up) => set_up.profile_scale(),
            Self::Tx(set_up) => set_up.profile_scale(),
        }
    }

    /// Probes the busy CPUs, and the one that a latency pass adds.
    fn start_smt_probe(&self) -> Result<SmtProbe, Unread> {
        let mut cpus = self.busy_cpus().ok_or(Unread::UnknownCpus)?;
        if let Self::Run(set_up) = self {
            cpus.extend(set_up.cpu_for_latency());
        }
        SmtProbe::on(&cpus)
    }
}

impl Host for Local {
    fn call(&mut self, request: Request) -> Result<Reply> {
        Ok(match (request, &mut self.set_up) {
            (Request::Hello { unit, cpus, device }, _) => self.greet(unit, &cpus, device)?.into(),
            (Request::ExpectPause(_), _) => ().into(),
            (Request::SetUp(job), _) => self.set_up(*job)?.into(),
            (Request::Renew, Some(LocalSetUp::Run(set_up))) => set_up.renew()?.into(),
            (Request::Renew, Some(LocalSetUp::Tx(set_up))) => set_up.renew()?.into(),
            (Request::FindEndsWithoutCarrier, Some(set_up)) => {
                set_up.link().ends_without_carrier()?.into()
            }
            (Request::ReadSmtProbe, Some(set_up)) => {
                let cpus = set_up.busy_cpus().unwrap_or_default();
                self.smt_probe()?.read(&cpus)?.into()
            }
            (Request::SurveyCpus, _) => self.smt_probe()?.survey()?.into(),
            (Request::RememberPeakIpc(ipc), _) => {
                self.smt_probe()?.remember(ipc);
                ().into()
            }
            (Request::TearDown, _) => self.tear_down()?.into(),
            (Request::DescribeProfile(functions), Some(set_up)) => {
                let scale = set_up.profile_scale();
                self.profiler()?.describe(&functions, scale).into()
            }
            (Request::PrepareProfiler, Some(set_up)) => {
                let cpus = set_up.working_cpus();
                self.profiler()?.prepare(cpus)?.into()
            }
            (Request::Sample(intervals), _) => self.profiler()?.sample(&intervals)?.into(),
            (Request::FindFunctions(duration), Some(LocalSetUp::Run(set_up))) => {
                let tasks = set_up.tasks();
                Vec::from_iter(self.profiler()?.functions_of(&tasks, duration)?).into()
            }
            (Request::Run(request), Some(LocalSetUp::Run(set_up))) => set_up.answer(request)?,
            (Request::Tx(request), Some(LocalSetUp::Tx(set_up))) => set_up.answer(request)?,
            (request, _) => bail!("there is no set-up for {request:?}"),
        })
    }
}

impl Local {
    /// A host that needs no `Request::Hello`: it takes the default CPUs for a private link, whatever
    /// their load.
    pub fn with_default_cpus() -> Result<Self> {
        let mut local = Self::default();
        local.choose_cpus(&PlacementRequest::default(), CpuLoad::default())?;
        Ok(local)
    }

    /// Warnings about the CPUs that `Request::Hello` chose.
    pub fn warnings_of_cpus(&self) -> Vec<Warning> {
        let Some((Placement { cpus, load, .. }, _)) = &self.placement else {
            return Vec::new();
        };
        health::of_cpus(&cpus.distinct().into_iter().collect(), load)
    }

    fn choose_cpus(&mut self, wish: &PlacementRequest, load: CpuLoad) -> Result<machine::Cpus> {
        *self = Self::default();
        let placement = Placement::on_this_machine(wish, load)?;
        let (cpus, side) = (placement.cpus, wish.side.unwrap_or(Side::Sender));
        let housekeeping =
            placement.confine_other_threads(&[cpus.of(side)], &[cpus.of(side.other())])?;
        self.placement = Some((placement, housekeeping));
        Ok(cpus)
    }

    fn greet(&mut self, unit: Unit, cpus: &[usize], end: Option<DeviceEnd>) -> Result<Machine> {
        // If the device can't be found, `Request::SetUp` reports why.
        let device = end.as_ref().and_then(|end| link::find_device(end).ok());
        let wish = PlacementRequest {
            cpus,
            side: end.as_ref().map(|end| end.side),
            node: device.as_ref().and_then(Device::numa_node),
        };
        let load = match unit {
            Unit::Ns => CpuLoad::measure()?,
            Unit::Instructions => CpuLoad::default(),
        };
        let chosen = self.choose_cpus(&wish, load)?;
        let mut facts = machine::facts();
        facts.merge(&Topology::of_this_machine().common_facts());
        let clock = {
            let _there = sys::Affinity::of_thread([chosen.of(wish.side.unwrap_or(Side::Sender))])?;
            probe::clock::measure(unit)?
        };
        Ok(Machine {
            facts,
            warnings: health::of_clock(&clock),
            clock,
            has_netperf: netperf::is_installed().is_ok(),
            ssh_server: machine::ssh_session().map(|session| session.server),
            address: device.and_then(|device| Some(device.address().ok()?.ip)),
        })
    }

    fn set_up(&mut self, job: Job) -> Result<SetUpInfo> {
        // The last set-up's device is restored before the next one claims it.
        (self.set_up, self.profiler, self.smt_probe) = (None, None, None);
        let placement = self.placement.as_ref();
        let (placement, _) = placement.context("no CPUs have been chosen")?;
        let (mut description, mut set_up) = match job.work {
            Workload::Run(work) => {
                let set_up = RunSetUp::new(*work, job.device, placement)?;
                (set_up.describe()?, LocalSetUp::Run(set_up.into()))
            }
            Workload::Tx(work) => {
                let set_up = TxSetUp::new(work, job.device, placement)?;
                (set_up.describe()?, LocalSetUp::Tx(set_up.into()))
            }
        };
        let cpus = set_up.all_cpus();
        let warnings = health::of_cpus(&cpus, &placement.load);
        description.warnings.extend(warnings);
        // On an existing device, the other working CPUs are known only once packets have arrived.
        if let Some(busy_cpus) = set_up.busy_cpus() {
            description.facts.merge(&facts_of(&cpus));
            let own_cpus = sys::allowed_cpus()?;
            description.shares_a_working_cpu = own_cpus.iter().any(|cpu| busy_cpus.contains(cpu));
        }
        if placement.has_remote_memory(&cpus) {
            let fact = "on another NUMA node than a working CPU";
            description.facts.set("memory", fact);
        }
        description.smt_probe = Some(match set_up.start_smt_probe() {
            Ok(probe) => self.smt_probe.insert(probe).describe(),
            Err(reason) => SmtProbing::Unread(reason),
        });
        self.set_up = Some(set_up);
        Ok(description)
    }

    fn smt_probe(&self) -> Result<&SmtProbe> {
        self.smt_probe.as_ref().context("there is no SMT probe")
    }

    fn tear_down(&mut self) -> Result<TearDownReport> {
        let (Some(mut set_up), Some((placement, _))) = (self.set_up.take(), &self.placement) else {
            return Ok(TearDownReport::default());
        };
        let cpus = set_up.all_cpus();
        let mut warnings = match set_up {
            LocalSetUp::Run(set_up) => set_up.tear_down(&cpus, &placement.load)?,
            LocalSetUp::Tx(set_up) => set_up.tear_down(&cpus, &placement.load)?,
        };
        if let Some(probe) = self.smt_probe.take() {
            warnings.extend(health::of_other_processes(&probe));
        }
        Ok(TearDownReport {
            warnings,
            facts: facts_of(&cpus),
        })
    }

    fn profiler(&mut self) -> Result<&mut Profiler> {
        let set_up = self.set_up.as_ref().context("there is no set-up")?;
        Ok(match &mut self.profiler {
            Some(profiler) => profiler,
            none => none.insert(Profiler::new(set_up.profile_scale() == Scale::BusyTime)?),
        })
    }
}

/// Facts about these CPUs, without those that `Request::Hello` gave for all CPUs.
fn facts_of(cpus: &BTreeSet<usize>) -> Facts {
    let topology = Topology::of_this_machine();
    topology.facts_of(cpus).not_in(&topology.common_facts())
}
