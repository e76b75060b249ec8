//! One job from start to end: its arms are admitted, and its rounds are measured in blocks.

mod extras;
mod looks;
mod order;
mod quiet;
mod saving;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::admit::{admit_arms, admit_profiler};
use super::driver::{Driver, Pass, Remedy, Tools, Trial};
use super::pass::PassRun;
use super::run::RunDriver;
use super::tx::TxDriver;
use super::{Hosts, Observer, Timer};
use crate::host::Request;
use crate::plan::{Job, LOOKS, Plan, Schedule, Work};
use hookbench_base::error::{ArmStalled, CommandEnded};
use hookbench_record::model::PassKind;
use hookbench_record::{CallTree, Case, Counts, Record, Retries, Round, Warning, file};
use hookbench_report::stats::Plateau;
use order::Turn;

/// A traffic command that ends sooner than this has left nothing to report.
const FEWEST_USEFUL_ROUNDS: usize = 2;

/// A turn with under this share of the highest rate seen had a flow that barely moved.
const CRAWLING: f64 = 0.005;

const NEARLY_DONE: f64 = 0.99;

/// What one case gave in one round.
#[derive(Clone, Default)]
struct RoundOfCase {
    /// One for each arm.
    rounds: Vec<Round>,
    distances: Option<[f64; 2]>,
}

pub struct JobRun<'a> {
    plan: &'a Plan,
    tools: Tools<'a>,
    driver: Box<dyn Driver + 'a>,
    schedule: Schedule,
    /// For each case, a trial for each of its arms.
    trials: Vec<Vec<Trial>>,
    cases: Vec<Case>,
    warnings: Vec<Warning>,
    /// The case whose traffic is running.
    running: Option<usize>,
    sparse_window: Duration,
    /// How many rounds each block has had.
    blocks: Vec<usize>,
    /// From 0 to 1.
    progress: f64,
    /// Up to the end of the last round, without the time aside.
    elapsed: Duration,
    looks_taken: usize,
    /// Of the rounds in the result, with those of earlier jobs.
    bytes: u64,
    /// The place of the arm whose pass was begun last.
    current_arm: usize,
    /// Packets a second, in any turn that was not lengthened.
    highest_rate: f64,
    /// What the first arm that was ruled out would have failed with.
    first_stall: Option<anyhow::Error>,
}

impl<'a> JobRun<'a> {
    /// Builds the first set-up, and tries each arm on it.
    pub fn admit(
        plan: &'a Plan,
        job: &'a Job,
        hosts: &'a mut Hosts,
        timer: &'a dyn Timer,
    ) -> Result<Self> {
        let mut tools = Tools {
            hosts,
            timer,
            time_aside: Duration::ZERO,
            plateau: Plateau::default(),
            profile_scale: None,
            time_per_packet: None,
            call_tree: CallTree::default(),
        };
        let mut driver: Box<dyn Driver> = match &job.work {
            Work::Run(work) => Box::new(RunDriver::new(work)),
            Work::Tx(work) => Box::new(TxDriver::new(work)),
        };
        let set_up = tools.hosts.set_up(job)?;
        driver.adopt(&mut tools, &set_up)?;
        let mut template = Case {
            caveats: set_up.parts[0].caveats.clone(),
            facts: set_up.facts,
            ..Case::default()
        };
        if plan.effort.is_sequential() {
            template.looks = LOOKS.into();
        }
        let mut warnings = set_up.warnings;
        let mut admitted = admit_arms(
            plan,
            driver.as_mut(),
            &mut tools,
            &mut template,
            &mut warnings,
        )?;
        if let Some(functions) = &plan.profile {
            admit_profiler(functions, &mut tools, &mut admitted, &mut template)?;
        }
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
        let mut schedule = Schedule::new(plan.effort, unit, &job.work, plan.case_count(), passes);
        if admitted.iter().any(|trial| trial.resets_link) {
            schedule = schedule.for_resets();
        }
        let mut run = Self {
            plan,
            tools,
            driver,
            schedule,
            blocks: Vec::new(),
            trials,
            cases,
            warnings,
            running: None,
            sparse_window: schedule.pass,
            progress: 0.0,
            looks_taken: 0,
            bytes: 0,
            current_arm: 0,
            elapsed: Duration::ZERO,
            highest_rate: 0.0,
            first_stall: None,
        };
        run.take_up_gauge(&job.work, &set_up.parts[0]);
        Ok(run)
    }

    /// Ends a job that was set up only to try its arms.
    pub fn abandon(self) -> Result<()> {
        self.tools.hosts.tear_down()?;
        Ok(())
    }

    /// Adds the job's cases to `record`, with whatever rounds they finished, even on failure, and
    /// their size to `bytes`.
    pub fn measure(
        mut self,
        index: usize,
        observer: &mut dyn Observer,
        record: &mut Record,
        bytes: &mut u64,
    ) -> Result<()> {
        self.bytes = *bytes;
        let outcome = self.measure_blocks(index, observer, record);
        *bytes = self.bytes_with_trees();
        self.record_plateau();
        let cases = std::mem::take(&mut self.cases);
        self.add_to(record, index, cases);
        outcome
    }

    fn rounds(&self) -> usize {
        self.cases[0].rounds()
    }

    fn is_done(&self) -> bool {
        self.progress >= 1.0
    }

    fn block(&self) -> usize {
        self.schedule.block_at(self.rounds(), self.elapsed)
    }

    fn measure_blocks(
        &mut self,
        index: usize,
        observer: &mut dyn Observer,
        earlier: &Record,
    ) -> Result<()> {
        self.tools
            .hosts
            .tell_all(Request::ExpectPause(self.schedule.longest_pause()))?;
        let mut start = self.tools.timer.now();
        self.despite_stalls(Self::warm_up)?;
        self.observe_trials(observer)?;
        let mut block_began = self.tools.timer.now();
        if self.plan.effort.is_sequential() {
            start = block_began;
        }
        loop {
            self.blocks.push(0);
            self.survey_other_cpus()?;
            let block = self.block();
            let mut set_up = None;
            let mut has_ended = false;
            while !self.is_done() && !has_ended {
                self.report_progress(observer, earlier.cases.len());
                ensure!(
                    self.bytes_with_trees() < self.plan.room,
                    "the result has reached {} MiB, and a larger one might not open",
                    self.plan.room >> 20
                );
                self.add_round(start)?;
                self.look_at_figures(index, earlier)?;
                let lasted = self.tools.timer.since(block_began);
                has_ended = match self.schedule.block_length(*set_up.get_or_insert(lasted)) {
                    Some(length) => lasted >= length,
                    None => self.block() != block,
                };
            }
            if self.is_done() {
                break;
            }
            block_began = self.tools.timer.now();
            self.running = None;
            self.tools.hosts.tell_all(Request::Renew)?;
            self.checkpoint(index, observer, earlier)?;
        }
        self.remember_plateau()?;
        self.dump_maps(observer)?;
        let review = self.tools.hosts.tear_down()?;
        self.warnings.extend(review.warnings);
        for case in &mut self.cases {
            case.facts.merge(&review.facts);
        }
        Ok(())
    }

    fn report_progress(&self, observer: &mut dyn Observer, cases_done: usize) {
        let all_cases = self.plan.case_count();
        let done = cases_done as f64 + self.progress * self.cases.len() as f64;
        let round = self.rounds() + 1;
        let doing = format!("case {} of {all_cases}, round {round}", cases_done + 1);
        observer.progress(done / all_cases as f64, doing);
    }

    /// One short round that is thrown away. It meets any stall before time has been spent.
    fn warm_up(&mut self) -> Result<()> {
        if self.driver.warms_up() {
            self.measure_passes(0, None)?;
        }
        Ok(())
    }

    /// Does `work` again without each arm that the traffic doesn't get through.
    fn despite_stalls<T>(&mut self, work: impl Fn(&mut Self) -> Result<T>) -> Result<T> {
        loop {
            let start = self.tools.timer.now();
            let aside_before = self.tools.time_aside;
            let error = match work(self) {
                Ok(done) => return Ok(done),
                Err(error) => error,
            };
            let Some(ArmStalled { cause, .. }) = error.downcast_ref() else {
                return Err(error);
            };
            let cause = cause.clone();
            let first_stall = self.first_stall.take().unwrap_or(error);
            let has_program = |trial: &&Trial| trial.arm.family().is_some();
            if self.trials[0].iter().filter(has_program).count() == 1 {
                return Err(first_stall);
            }
            self.first_stall = Some(first_stall);
            for (case, trials) in self.cases.iter_mut().zip(&mut self.trials) {
                trials.remove(self.current_arm);
                let arm = case.arms.remove(self.current_arm);
                case.stalled.set(arm.label.clone(), &cause);
            }
            self.running = None;
            self.tools.time_aside = aside_before + self.tools.timer.since(start);
        }
    }

    /// A round is kept whole or not at all, so that the arms' rounds always pair up.
    fn add_round(&mut self, start: Instant) -> Result<()> {
        let measured = match self.despite_stalls(Self::shuffled_round) {
            Ok(measured) => measured,
            Err(error)
                if error.is::<CommandEnded>()
                    && self.plan.effort.is_sequential()
                    && self.looks_taken == 0 =>
            {
                return Err(error.context(format!("--fail-above needs {} s of traffic", LOOKS[0])));
            }
            Err(error) if error.is::<CommandEnded>() && self.rounds() >= FEWEST_USEFUL_ROUNDS => {
                let rounds = self.rounds();
                self.warnings.push(Warning::CommandEnded { rounds });
                self.progress = 1.0;
                return Ok(());
            }
            Err(error) => return Err(error),
        };
        for (case, of_case) in self.cases.iter_mut().zip(measured) {
            case.distances.extend(of_case.distances);
            for (arm, round) in case.arms.iter_mut().zip(of_case.rounds) {
                self.bytes += file::size_of(&round);
                arm.rounds.push(round);
            }
        }
        if let Some(rounds_in_block) = self.blocks.last_mut() {
            *rounds_in_block += 1;
        }
        let since_start = self.tools.timer.since(start);
        // The gate promises an answer in time, however long maps take to fill.
        self.elapsed = match self.plan.effort.is_sequential() {
            true => since_start,
            false => since_start.saturating_sub(self.tools.time_aside),
        };
        let quiet = self.share_of_quiet();
        self.progress = self.schedule.progress(self.rounds(), self.elapsed, quiet);
        if self.schedule.lacks_set_ups(self.blocks.len()) {
            self.progress = self.progress.min(NEARLY_DONE);
        }
        Ok(())
    }

    /// Changing the traffic takes time, so the cases are shuffled and then the arms within each.
    /// Returns what each case gave, in the cases' own order.
    fn shuffled_round(&mut self) -> Result<Vec<RoundOfCase>> {
        self.tools.timer.check_for_signal()?;
        let mut all = vec![RoundOfCase::default(); self.cases.len()];
        let mut order = Vec::from_iter(0..self.cases.len());
        fastrand::shuffle(&mut order);
        for case in order {
            self.run_traffic_of(case)?;
            let before = self.driver.cpu_distance(&mut self.tools)?;
            let rounds = self.measure_passes(case, Some(self.rounds()))?;
            let after = self.driver.cpu_distance(&mut self.tools)?;
            all[case] = RoundOfCase {
                rounds,
                distances: before.zip(after).map(<[f64; 2]>::from),
            };
        }
        Ok(all)
    }

    /// `round` is `None` in a warm-up, which takes the arms in their own order.
    fn measure_passes(&mut self, case: usize, round: Option<usize>) -> Result<Vec<Round>> {
        let (schedule, arrange): (_, fn(&mut [usize])) = match round {
            Some(_) => (self.schedule, fastrand::shuffle),
            None => (self.schedule.for_warm_up(), |_| {}),
        };
        let mut rounds = vec![Round::default(); self.trials[case].len()];
        for Turn { arm, kind, length } in order::turns(&self.trials[case], &schedule, arrange) {
            self.run_traffic_of(case)?;
            let trial = &self.trials[case][arm];
            self.current_arm = arm;
            let mut retries = Retries::default();
            let run = PassRun {
                driver: self.driver.as_mut(),
                tools: &mut self.tools,
                schedule: &schedule,
                pass: Pass { trial, kind, round },
                length,
                seen: Counts::default(),
                retries: &mut retries,
            };
            let mut measured = run.measure(&mut self.sparse_window)?;
            // TCP that one arm has brought to a crawl would still be backing off in the next.
            let rate = measured.packets() as f64 / length.as_secs_f64();
            let has_crawled = kind != PassKind::Latency && rate < CRAWLING * self.highest_rate;
            if has_crawled && round.is_some() && self.driver.remedy(trial) == Remedy::Restart {
                self.running = None;
                retries.restarts += 1;
            } else if retries.is_none() {
                self.highest_rate = self.highest_rate.max(rate);
            }
            if kind == PassKind::Profiled {
                measured = measured.only_samples();
            } else if kind == PassKind::Unmarked {
                let delivery = measured.delivery.as_ref();
                let ns = delivery.and_then(|of| of.elapsed.checked_div(of.packets));
                self.tools.time_per_packet = ns.map(Duration::from_nanos);
            }
            self.tools.add_turn(&mut rounds[arm], measured);
            // A warm-up's windows are too short to expect a packet in each.
            if round.is_none() {
                retries.discarded_windows = 0;
            }
            self.cases[case].arms[arm].retries.add(retries);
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
}
