//! Builds a job's first set-up, and finds out which arms can run by trying each on the idle link.

use std::mem::take;
use std::time::Duration;

use anyhow::Result;

use super::{JobRun, JobState};
use crate::engine::driver::{ArmConfig, Driver, JobEnv, TriedArm};
use crate::engine::run::RunDriver;
use crate::engine::tx::TxDriver;
use crate::engine::{Hosts, Timer};
use crate::host::Request;
use crate::plan::{LOOKS, Plan, Schedule, Workload};
use hookbench_base::error::{Interrupted, UsageError};
use hookbench_net::machine;
use hookbench_record::model::{ArmName, Hook, PassKind};
use hookbench_record::{ArmResult, Case, Profile, Warning};

impl<'a> JobRun<'a> {
    pub fn prepare(
        plan: &'a Plan,
        index: usize,
        hosts: &'a mut Hosts,
        timer: &'a dyn Timer,
    ) -> Result<Self> {
        let work = &plan.jobs[index].work;
        let (mut parts, addresses) = hosts.set_up(&plan.jobs[index])?;
        let mut env = JobEnv {
            hosts,
            timer,
            overhead: Duration::ZERO,
            in_windows: Duration::ZERO,
            peak_ipc: Default::default(),
            profile_scale: None,
            time_per_packet: None,
            call_tree: Default::default(),
        };
        let mut driver: Box<dyn Driver> = match work {
            Workload::Run(work) => {
                let has_short_turns =
                    Schedule::new(plan, env.unit(), &plan.jobs[index].work, 1).has_short_turns();
                Box::new(RunDriver::new(work, &parts, addresses, has_short_turns))
            }
            Workload::Tx(work) => Box::new(TxDriver::new(work, &parts, addresses, &mut env)?),
        };
        let mut arms = UsableArms::default();
        arms.warnings.append(&mut parts[0].warnings);
        arms.case.caveats = take(&mut parts[0].caveats);
        arms.case.facts = take(&mut parts[0].facts);
        if plan.effort.is_sequential() {
            arms.case.looks = LOOKS.into();
        }
        arms.find(plan, work, driver.as_mut(), &mut env)?;
        if let Some(functions) = &plan.profile {
            arms.add_profiled_passes(functions, &mut env)?;
        }
        driver.describe(&env, &mut arms.case);

        let case_with = |params| Case {
            params,
            ..arms.case.clone()
        };
        let cases: Vec<Case> = work.params().into_iter().map(case_with).collect();
        let passes = arms.configs.iter().flat_map(|of| &of.passes).count() * cases.len();
        let mut schedule = Schedule::new(plan, env.unit(), work, passes);
        if parts[0].shares_a_working_cpu || driver.times_latency_when_unmarked() {
            schedule = schedule.with_long_windows();
        }
        if schedule.has_short_turns() && arms.configs.iter().any(|of| of.is_slow_to_detach) {
            schedule = schedule.for_slow_arms();
        }
        if arms.configs.iter().any(|config| config.resets_link) {
            schedule = schedule.for_resets();
        }
        let mut run = Self {
            plan,
            index,
            env,
            driver,
            schedule,
            configs: arms.configs,
            cases,
            warnings: arms.warnings,
            sparse_window: schedule.pass,
            state: JobState::default(),
        };
        run.enable_smt_probe(&parts[0]);
        Ok(run)
    }
}

#[derive(Default)]
struct UsableArms {
    configs: Vec<ArmConfig>,
    /// The template of the job's cases. Its arms are in the order of `configs`.
    case: Case,
    warnings: Vec<Warning>,
}

impl UsableArms {
    /// Adds each of the plan's arms, as one to measure or as one that is skipped.
    fn find(
        &mut self,
        plan: &Plan,
        work: &Workload,
        driver: &mut dyn Driver,
        env: &mut JobEnv,
    ) -> Result<()> {
        let mut first_reason = None;
        for label in &plan.arms {
            // For the gate, a version that no longer loads is a result and not an error.
            let is_gated = plan.effort.limit.is_some()
                && !label.is_baseline()
                && plan.arms.contains(&label.for_baseline());
            let must_run = plan.arms_were_named && !is_gated;
            match driver.try_arm(env, label) {
                Ok(tried) => self.add(label, tried),
                Err(error) if error.is::<UsageError>() || error.is::<Interrupted>() => {
                    return Err(error);
                }
                // Running out of descriptors says nothing about the arm, so it is never just skipped.
                Err(error) if must_run || machine::is_out_of_files(&error) => {
                    return Err(error.context(format!("{label} can't run")));
                }
                Err(error) => {
                    self.case.skipped.set(label.clone(), format!("{error:#}"));
                    first_reason.get_or_insert(error);
                }
            }
        }
        if let Some(newer) = &plan.only_loaded
            && let Err(error) = driver.try_arm(env, newer)
        {
            env.timer.check_for_signal()?;
            // With rounds for the baseline and none for it, the result shows that it no longer works.
            let older = newer.for_baseline();
            if let Ok(tried) = driver.try_arm(env, &older) {
                self.add(&older, tried);
                self.case.skipped.set(newer.clone(), format!("{error:#}"));
            }
        }
        let is_useless = self.configs.iter().all(|of| of.arm == Hook::None.into());
        match (first_reason.filter(|_| is_useless), work) {
            (None, _) => Ok(()),
            (Some(reason), Workload::Tx(_)) => Err(reason.context("no mode can run")),
            (Some(reason), Workload::Run(run)) => {
                Err(reason.context(format!("no arm can run {}", run.program.label())))
            }
        }
    }

    fn add(&mut self, label: &ArmName, (mut config, mut observed, replies): TriedArm) {
        let case = &mut self.case;
        for attached in replies {
            observed.attached = attached.as_reported.or(observed.attached);
            observed.offloads = attached.offloads.or(observed.offloads);
            config.resets_link |= attached.resets_link;
            case.facts.set_if_some("loader", attached.loader);
            case.differences.extend(attached.differences);
            case.caveats.extend(attached.caveats);
            self.warnings.extend(attached.warnings);
        }
        case.caveats.sort();
        case.caveats.dedup();
        case.differences.sort();
        case.differences.dedup();
        case.arms.push(ArmResult {
            method: config.method,
            observed,
            ..ArmResult::new(label.clone())
        });
        self.configs.push(config);
    }

    /// Gives a profiled pass to each arm that has an unmarked one.
    fn add_profiled_passes(&mut self, functions: &[String], env: &mut JobEnv) -> Result<()> {
        let profile: Profile = env.ask(Request::DescribeProfile(functions.to_vec()))?;
        env.profile_scale = profile.scale;
        for (config, arm) in self.configs.iter_mut().zip(&mut self.case.arms) {
            if config.passes.contains(&PassKind::Unmarked) {
                config.passes.push(PassKind::Profiled);
                arm.profile = Some(profile.clone());
            }
        }
        Ok(())
    }
}
