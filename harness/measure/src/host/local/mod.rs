//! This machine as a host. Every change that a measurement makes to the kernel starts here.

#[cfg(test)]
mod as_root;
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
mod tx;

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};

use super::{Description, Host, Machine, Reply, Request, Review, Samples};
use crate::plan::{DeviceEnd, Job, Work};
use crate::probe;
use crate::probe::gauge::Gauge;
use crate::probe::profile::Profiler;
use hookbench_net::machine::{self, Load, MadeWay, Placement, Topology, Wish};
use hookbench_net::sys;
use hookbench_net::testbed::Device;
use hookbench_net::traffic::netperf;
use hookbench_record::model::{Facts, Scale, Side, Unit, Unread};
use hookbench_record::{Profile, SmtProbing, Warning};
use link::LinkEnds;
use run::RunSetUp;
use tx::TxSetUp;

/// Fields drop in order: a set-up's threads go back before the greeting's do.
#[derive(Default)]
pub struct Local {
    set_up: Option<SetUp>,
    /// Made when first needed.
    profiler: Option<Profiler>,
    gauge: Option<Gauge>,
    /// Chosen at the greeting. The ssh that is started after it keeps out of the way too.
    placement: Option<(Placement, MadeWay)>,
}

enum SetUp {
    Run(Box<RunSetUp>),
    Tx(Box<TxSetUp>),
}

impl SetUp {
    fn link(&self) -> &LinkEnds {
        match self {
            Self::Run(set_up) => &set_up.link,
            Self::Tx(set_up) => &set_up.link,
        }
    }

    /// Those that do the work in the pass that is in force. `None` where they aren't known.
    fn busy_cpus(&self) -> Option<Vec<usize>> {
        match self {
            Self::Run(set_up) => set_up.busy_cpus(),
            Self::Tx(set_up) => set_up.busy_cpus(),
        }
    }

    /// With those that an existing device's packets have shown so far.
    fn working_cpus(&mut self) -> BTreeSet<usize> {
        match self {
            Self::Run(set_up) => set_up.working_cpus(),
            Self::Tx(set_up) => set_up.working_cpus(),
        }
    }

    /// Those, and any that only receive paced frames or time their latency.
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

    /// On the busy CPUs, and on the one that a latency pass adds.
    fn start_gauge(&self) -> Result<Gauge, Unread> {
        let mut cpus = self.busy_cpus().ok_or(Unread::UnknownCpus)?;
        if let Self::Run(set_up) = self {
            cpus.extend(set_up.cpu_for_latency());
        }
        Gauge::on(&cpus)
    }
}

impl Host for Local {
    fn call(&mut self, request: Request) -> Result<Reply> {
        match (request, &mut self.set_up) {
            (Request::Hello { unit, cpus, device }, _) => {
                self.greet(unit, &cpus, device).map(Reply::from)
            }
            (Request::ExpectPause(_), _) => Ok(().into()),
            (Request::SetUp(job), _) => self.set_up(*job).map(Reply::from),
            (Request::Renew, Some(SetUp::Run(set_up))) => set_up.renew().map(Reply::from),
            (Request::Renew, Some(SetUp::Tx(set_up))) => set_up.renew().map(Reply::from),
            (Request::FindEndsWithoutCarrier, Some(set_up)) => {
                set_up.link().ends_without_carrier().map(Reply::from)
            }
            (Request::ReadGauge, Some(set_up)) => {
                let cpus = set_up.busy_cpus().unwrap_or_default();
                self.gauge()?.read(&cpus).map(Reply::from)
            }
            (Request::SurveyCpus, _) => self.gauge()?.survey().map(Reply::from),
            (Request::RememberPlateau(width), _) => {
                self.gauge()?.remember(width);
                Ok(().into())
            }
            (Request::TearDown, _) => self.tear_down().map(Reply::from),
            (Request::DescribeProfile(functions), Some(set_up)) => Ok(Profile {
                scale: Some(set_up.profile_scale()),
                ..self.profiler()?.describe(&functions)
            }
            .into()),
            (Request::AimProfiler, Some(set_up)) => {
                let cpus = set_up.working_cpus();
                self.profiler()?.aim(cpus).map(Reply::from)
            }
            (Request::Sample(stretches), _) => {
                let stretches = stretches.iter().map(|of| (of.length, of.period));
                let (sampled, new_calls) = self.profiler()?.sample(stretches)?;
                Ok(Samples { sampled, new_calls }.into())
            }
            (Request::FindFunctions(duration), Some(SetUp::Run(set_up))) => {
                let tasks = set_up.tasks();
                let functions = self.profiler()?.functions_of(&tasks, duration)?;
                Ok(Vec::from_iter(functions).into())
            }
            (Request::Run(request), Some(SetUp::Run(set_up))) => set_up.answer(request),
            (Request::Tx(request), Some(SetUp::Tx(set_up))) => set_up.answer(request),
            (request, _) => bail!("there is no set-up for {request:?}"),
        }
    }
}

impl Local {
    /// With the default CPUs for a private link, and no look at their load.
    pub fn ungreeted() -> Result<Self> {
        let mut local = Self::default();
        local.place(&Wish::default(), Load::default())?;
        Ok(local)
    }

    /// Of those that the greeting chose.
    pub fn warnings_of_cpus(&self) -> Vec<Warning> {
        let of = |placement: &Placement| {
            health::of_cpus(
                &placement.cpus.distinct().into_iter().collect(),
                &placement.load,
            )
        };
        self.placement
            .iter()
            .flat_map(|(placement, _)| of(placement))
            .collect()
    }

    fn place(&mut self, wish: &Wish, load: Load) -> Result<machine::Cpus> {
        *self = Self::default();
        let placement = Placement::on_this_machine(wish, load)?;
        let (cpus, side) = (placement.cpus, wish.side.unwrap_or(Side::Sender));
        let made_way = placement.make_way(&[cpus.of(side)], &[cpus.of(side.other())])?;
        self.placement = Some((placement, made_way));
        Ok(cpus)
    }

    fn greet(&mut self, unit: Unit, cpus: &[usize], end: Option<DeviceEnd>) -> Result<Machine> {
        // The set-up says what is wrong with one that can't be found.
        let device = end.as_ref().and_then(|end| link::find_device(end).ok());
        let wish = Wish {
            cpus,
            side: end.as_ref().map(|end| end.side),
            node: device.as_ref().and_then(Device::numa_node),
        };
        let load = match unit {
            Unit::Ns => Load::measure()?,
            Unit::Instructions => Load::default(),
        };
        let chosen = self.place(&wish, load)?;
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

    fn set_up(&mut self, job: Job) -> Result<Description> {
        // The last set-up's device is restored before the next one claims it.
        (self.set_up, self.profiler, self.gauge) = (None, None, None);
        let (placement, _) = self
            .placement
            .as_ref()
            .context("no CPUs have been chosen")?;
        let mut description;
        let mut set_up = match job.work {
            Work::Run(work) => {
                let set_up = RunSetUp::new(*work, job.device, placement)?;
                description = set_up.describe()?;
                SetUp::Run(set_up.into())
            }
            Work::Tx(work) => {
                let set_up = TxSetUp::new(work, job.device, placement)?;
                description = set_up.describe()?;
                SetUp::Tx(set_up.into())
            }
        };
        let cpus = set_up.all_cpus();
        description
            .warnings
            .extend(health::of_cpus(&cpus, &placement.load));
        // On an existing device, only the packets will show the rest of them.
        if set_up.busy_cpus().is_some() {
            description.facts.merge(&facts_of(&cpus));
        }
        if placement.has_remote_memory(&cpus) {
            description
                .facts
                .set("memory", "on another NUMA node than a working CPU");
        }
        let busy_cpus = set_up.busy_cpus().unwrap_or_default();
        let own_cpus = sys::allowed_cpus()?;
        description.shares_a_working_cpu = own_cpus.iter().any(|cpu| busy_cpus.contains(cpu));
        description.gauge = Some(match set_up.start_gauge() {
            Ok(gauge) => {
                let gauge = self.gauge.insert(gauge);
                SmtProbing::Read {
                    model: gauge.model.clone(),
                    peak_ipc: gauge.remembered_plateau(),
                    ipc_cutoff: 0.0,
                    usual_frequency: 0.0,
                }
            }
            Err(reason) => SmtProbing::Unread(reason),
        });
        self.set_up = Some(set_up);
        Ok(description)
    }

    fn gauge(&self) -> Result<&Gauge> {
        self.gauge.as_ref().context("the gauge can't be read")
    }

    fn tear_down(&mut self) -> Result<Review> {
        let Some(mut set_up) = self.set_up.take() else {
            return Ok(Review::default());
        };
        let cpus = set_up.all_cpus();
        let mut warnings = match set_up {
            SetUp::Run(set_up) => set_up.tear_down(&cpus)?,
            SetUp::Tx(set_up) => set_up.tear_down(&cpus)?,
        };
        if let Some(gauge) = self.gauge.take() {
            warnings.extend(health::of_other_processes(&gauge));
        }
        Ok(Review {
            warnings,
            facts: facts_of(&cpus),
        })
    }

    fn profiler(&mut self) -> Result<&mut Profiler> {
        let set_up = self
            .set_up
            .as_ref()
            .context("there is nothing to profile")?;
        Ok(match &mut self.profiler {
            Some(profiler) => profiler,
            none => none.insert(Profiler::new(set_up.profile_scale() == Scale::BusyTime)?),
        })
    }
}

/// Without what the greeting has said of all CPUs.
fn facts_of(cpus: &BTreeSet<usize>) -> Facts {
    let topology = Topology::of_this_machine();
    topology.facts_of(cpus).not_in(&topology.common_facts())
}
