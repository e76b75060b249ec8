//! One job from start to end: its arms are admitted, and its rounds are measured in blocks.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::driver::{Admission, Driver, Pass, Tools, Trial};
use super::hosts::SetUp;
use super::pass::PassRun;
use super::run::RunDriver;
use super::tx::TxDriver;
use super::{Hosts, Observer, Timer};
use crate::error::{CommandEnded, Interrupted, Usage};
use crate::host::{PassKind, Request};
use crate::model::{Hook, Label};
use crate::plan::{Job, Plan, Schedule, Work};
use crate::record::{ArmResult, Case, Counts, Record, Round};

/// A traffic command that ends sooner than this has left nothing to report.
const FEWEST_USEFUL_ROUNDS: usize = 2;

pub struct JobRun<'a> {
    plan: &'a Plan,
    job: &'a Job,
    tools: Tools<'a>,
    driver: Box<dyn Driver + 'a>,
    schedule: Schedule,
    /// For each case, a trial for each of its arms.
    trials: Vec<Vec<Trial>>,
    cases: Vec<Case>,
    warnings: Vec<String>,
    /// The case whose traffic is running.
    running: Option<usize>,
    sparse_window: Duration,
    /// For each trial, the figure of each round by which its interval is judged tight.
    headlines: Vec<Vec<Option<f64>>>,
    /// From 0 to 1.
    progress: f64,
}

impl<'a> JobRun<'a> {
    /// Builds the first set-up, and tries each arm on it.
    pub fn admit(
        plan: &'a Plan,
        job: &'a Job,
        hosts: &'a mut Hosts,
        timer: &'a dyn Timer,
    ) -> Result<Self> {
        let mut tools = Tools { hosts, timer };
        let mut driver: Box<dyn Driver> = match &job.work {
            Work::Run(work) => Box::new(RunDriver::new(work)),
            Work::Tx(work) => Box::new(TxDriver::new(work)),
        };
        let SetUp {
            facts, warnings, ..
        } = set_up(job, driver.as_mut(), &mut tools)?;
        let mut template = Case {
            facts,
            ..Case::default()
        };
        let admitted = admit_arms(plan, driver.as_mut(), &mut tools, &mut template)?;
        driver.describe(&mut tools, &mut template)?;

        let mut cases = Vec::new();
        let mut trials: Vec<Vec<Trial>> = Vec::new();
        for (case, params) in job.work.params().into_iter().enumerate() {
            cases.push(Case {
                params,
                ..template.clone()
            });
            trials.push(
                admitted
                    .iter()
                    .map(|trial| Trial {
                        case,
                        ..trial.clone()
                    })
                    .collect(),
            );
        }
        let passes = trials
            .iter()
            .flatten()
            .map(|trial| trial.passes.len())
            .sum();
        let unit = tools.hosts.local_machine().clock.unit;
        let schedule = Schedule::new(plan.effort, unit, &job.work, plan.case_count(), passes);
        Ok(Self {
            plan,
            job,
            tools,
            driver,
            schedule,
            headlines: vec![Vec::new(); cases.len() * admitted.len()],
            trials,
            cases,
            warnings,
            running: None,
            sparse_window: schedule.window,
            progress: 0.0,
        })
    }

    /// Ends a job that was set up only to try its arms.
    pub fn abandon(self) -> Result<()> {
        self.tools.hosts.tear_down()?;
        Ok(())
    }

    /// Adds the job's cases to `record`, with whatever rounds they finished, even on failure.
    pub fn measure(mut self, observer: &mut dyn Observer, record: &mut Record) -> Result<()> {
        let outcome = self.measure_blocks(observer, record.cases.len());
        if self.rounds() > 0 {
            record.cases.append(&mut self.cases);
        }
        record.add_warnings(self.warnings);
        outcome
    }

    fn rounds(&self) -> usize {
        self.cases[0].rounds()
    }

    fn is_done(&self) -> bool {
        self.progress >= 1.0
    }

    fn measure_blocks(&mut self, observer: &mut dyn Observer, cases_done: usize) -> Result<()> {
        self.tools
            .hosts
            .tell_all(Request::ExpectPause(self.schedule.longest_pause()))?;
        self.warm_up()?;
        self.observe_trials()?;
        let start = self.tools.timer.now();
        loop {
            let mut rounds_in_block = 0;
            while !self.is_done() && !self.schedule.block_is_full(rounds_in_block) {
                self.report_progress(observer, cases_done);
                self.add_round(start)?;
                rounds_in_block += 1;
            }
            if self.is_done() {
                break;
            }
            self.tear_down()?;
            let fresh = set_up(self.job, self.driver.as_mut(), &mut self.tools)?;
            self.warnings.extend(fresh.warnings);
            self.warm_up()?;
        }
        if let Some(functions) = &self.plan.profile {
            self.profile(functions)?;
        }
        self.tear_down()
    }

    fn tear_down(&mut self) -> Result<()> {
        self.running = None;
        self.warnings.extend(self.tools.hosts.tear_down()?);
        Ok(())
    }

    fn report_progress(&self, observer: &mut dyn Observer, cases_done: usize) {
        let all_cases = self.plan.case_count();
        let done = cases_done as f64 + self.progress * self.cases.len() as f64;
        let round = self.rounds() + 1;
        let doing = format!("case {} of {all_cases}, round {round}", cases_done + 1);
        observer.progress(done / all_cases as f64, doing);
    }

    /// One round to warm caches and open TCP's window. It also meets any stall at once.
    fn warm_up(&mut self) -> Result<()> {
        if self.driver.warms_up() {
            let in_order: Vec<usize> = (0..self.trials[0].len()).collect();
            self.measure_case(0, &in_order, None)?;
        }
        Ok(())
    }

    fn observe_trials(&mut self) -> Result<()> {
        for case in 0..self.cases.len() {
            self.run_traffic_of(case)?;
            for (trial, arm) in self.trials[case].iter().zip(&mut self.cases[case].arms) {
                arm.observed.merge(
                    &self
                        .driver
                        .observe(&mut self.tools, trial, &self.schedule)?,
                );
            }
        }
        Ok(())
    }

    /// A round is kept whole or not at all, so that the arms' rounds always pair up.
    fn add_round(&mut self, start: Instant) -> Result<()> {
        let rounds = match self.shuffled_round() {
            Ok(rounds) => rounds,
            Err(error) if error.is::<CommandEnded>() && self.rounds() >= FEWEST_USEFUL_ROUNDS => {
                let rounds = self.rounds();
                self.warnings.push(format!(
                    "{error}, after {rounds} rounds: let it run longer for tighter intervals"
                ));
                self.progress = 1.0;
                return Ok(());
            }
            Err(error) => return Err(error),
        };
        let tick = self.tools.hosts.local_machine().clock.resolution;
        let arms = self.cases.iter_mut().flat_map(|case| &mut case.arms);
        for ((arm, headline), round) in arms.zip(&mut self.headlines).zip(rounds) {
            headline.push(headline_of(&round, tick));
            arm.rounds.push(round);
        }
        let elapsed = self.tools.timer.since(start);
        self.progress = self
            .schedule
            .progress(self.rounds(), elapsed, &self.headlines);
        Ok(())
    }

    /// Tries every trial once. Changing the traffic takes time, so the cases are shuffled and
    /// then the arms within each. Returns what each trial gave, in the trials' own order.
    fn shuffled_round(&mut self) -> Result<Vec<Round>> {
        self.tools.timer.check_for_signal()?;
        let mut by_case = vec![Vec::new(); self.cases.len()];
        for case in shuffled(self.cases.len()) {
            let order = shuffled(self.trials[case].len());
            by_case[case] = self.measure_case(case, &order, Some(self.rounds()))?;
        }
        Ok(by_case.concat())
    }

    /// Attaching the marker waits for RCU, so all the marked passes come first.
    fn measure_case(
        &mut self,
        case: usize,
        order: &[usize],
        round: Option<usize>,
    ) -> Result<Vec<Round>> {
        self.run_traffic_of(case)?;
        let mut rounds = vec![Round::default(); order.len()];
        for kind in [PassKind::Marked, PassKind::Unmarked] {
            for &arm in order {
                let trial = &self.trials[case][arm];
                if !trial.passes.contains(&kind) {
                    continue;
                }
                let run = PassRun {
                    driver: self.driver.as_mut(),
                    tools: &mut self.tools,
                    schedule: &self.schedule,
                    pass: Pass { trial, kind, round },
                    seen: Counts::default(),
                };
                rounds[arm].fill_from(run.measure(&mut self.sparse_window)?);
            }
        }
        Ok(rounds)
    }

    fn run_traffic_of(&mut self, case: usize) -> Result<()> {
        if self.running != Some(case) {
            self.driver
                .start_traffic(&mut self.tools, case, &self.schedule)?;
            self.running = Some(case);
        }
        Ok(())
    }

    /// Profiles each trial that has a pass without the marker.
    fn profile(&mut self, functions: &[String]) -> Result<()> {
        let request = Request::Profile {
            duration: self.schedule.profile,
            functions: functions.to_vec(),
        };
        for case in 0..self.cases.len() {
            self.run_traffic_of(case)?;
            for (trial, arm) in self.trials[case].iter().zip(&mut self.cases[case].arms) {
                if trial.passes.contains(&PassKind::Unmarked) {
                    let pass = Pass {
                        trial,
                        kind: PassKind::Unmarked,
                        round: None,
                    };
                    self.driver
                        .begin_pass(&mut self.tools, pass, &self.schedule)?;
                    arm.profile = Some(self.tools.hosts.local().ask(request.clone())?);
                    self.driver.end_pass(&mut self.tools, pass)?;
                }
            }
        }
        Ok(())
    }
}

fn set_up(job: &Job, driver: &mut dyn Driver, tools: &mut Tools) -> Result<SetUp> {
    let set_up = tools.hosts.set_up(job)?;
    driver.adopt(tools, &set_up)?;
    Ok(set_up)
}

/// Adds each arm to `case`, as one to measure or as one that is skipped. Returns their trials.
fn admit_arms(
    plan: &Plan,
    driver: &mut dyn Driver,
    tools: &mut Tools,
    case: &mut Case,
) -> Result<Vec<Trial>> {
    let mut trials = Vec::new();
    let mut first_reason = None;
    for label in &plan.arms {
        match driver.admit(tools, &label.arm) {
            Ok(admission) => trials.push(add_arm(case, label, admission)),
            Err(error) if error.is::<Usage>() || error.is::<Interrupted>() => return Err(error),
            Err(error) if plan.arms_were_named => {
                return Err(error.context(format!("{label} can't run")));
            }
            Err(error) => {
                case.skipped.note(label.to_string(), format!("{error:#}"));
                first_reason.get_or_insert(error);
            }
        }
    }
    let is_only_a_baseline = trials.iter().all(|trial| trial.arm == Hook::None.into());
    match first_reason {
        Some(reason) if is_only_a_baseline => Err(driver.nothing_admitted(reason)),
        _ => Ok(trials),
    }
}

fn add_arm(case: &mut Case, label: &Label, admission: Admission) -> Trial {
    let Admission {
        method,
        version,
        passes,
        observed,
        facts,
        caveats,
    } = admission;
    case.arms.push(ArmResult {
        method,
        observed,
        ..ArmResult::new(label.clone())
    });
    case.facts.merge(&facts);
    case.caveats.extend(caveats);
    case.caveats.sort();
    case.caveats.dedup();
    Trial {
        arm: label.arm.clone(),
        method,
        version,
        case: 0,
        passes,
    }
}

fn shuffled(count: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..count).collect();
    fastrand::shuffle(&mut order);
    order
}

/// The receiver's median `entry`, or else the rate.
fn headline_of(round: &Round, tick: f64) -> Option<f64> {
    if let Some(sample) = &round.receiver {
        return sample.entry.distribution(tick).quantile(0.5);
    }
    let delivery = round.delivery.as_ref()?;
    Some(delivery.per_second(delivery.packets))
}
