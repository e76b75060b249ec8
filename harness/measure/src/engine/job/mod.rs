//! The loop that measures one job's rounds, block by block.

mod order;
mod prepare;
mod quiet;
mod results;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::Observer;
use super::driver::{ArmConfig, Driver, JobEnv, OnStall, Turn};
use super::retry::measure_turn;
use crate::host::Request;
use crate::plan::{LOOKS, Plan, Schedule, Workload};
use hookbench_analysis::thresholds::MIN_PACKETS_FOR_P99;
use hookbench_base::error::{ArmStalled, CommandEnded};
use hookbench_record::model::PassKind;
use hookbench_record::{Case, Record, Round, Warning, file};

/// A traffic command that ends sooner than this has left nothing to report.
const MIN_USEFUL_ROUNDS: usize = 2;

/// A turn below this share of the highest rate so far counts as a flow that has nearly stalled.
const NEAR_STALL_SHARE: f64 = 0.005;

/// The progress of a job whose time is up, but whose gate needs more set-ups.
const NEARLY_DONE: f64 = 0.99;

/// What one case gave in one round: a `Round` for each arm, and the CPUs' distance before and after.
type RoundOfCase = (Vec<Round>, Option<[f64; 2]>);

pub struct JobRun<'a> {
    plan: &'a Plan,
    /// The job's index in the plan.
    index: usize,
    env: JobEnv<'a>,
    driver: Box<dyn Driver + 'a>,
    schedule: Schedule,
    /// In the order of each case's arms.
    configs: Vec<ArmConfig>,
    cases: Vec<Case>,
    warnings: Vec<Warning>,
    /// The length of window that someone else's sparse traffic has needed so far.
    sparse_window: Duration,
    state: JobState,
}

#[derive(Default)]
struct JobState {
    /// The case whose traffic is running.
    running: Option<usize>,
    /// How many rounds each block has had.
    blocks: Vec<usize>,
    /// From 0 to 1.
    progress: f64,
    /// Up to the end of the last round, without the overhead.
    elapsed: Duration,
    /// For how long the windows of the finished rounds were open, and those of the current one.
    in_windows: Duration,
    in_windows_of_round: Duration,
    command_began: Option<Instant>,
    looks_taken: usize,
    /// The size of the rounds in the result, including those of earlier jobs.
    bytes: u64,
    /// The index of the arm whose turn began last.
    current_arm: usize,
    /// Packets a second, in any turn that needed no retry.
    highest_rate: f64,
    /// The error of the first arm that was dropped for stalling.
    first_stall: Option<anyhow::Error>,
}

impl JobRun<'_> {
    /// Adds the job's cases to `record`, with whatever rounds they finished, even on failure, and
    /// their size to `bytes`. The command `began` at that time.
    pub fn measure(
        mut self,
        observer: &mut dyn Observer,
        record: &mut Record,
        bytes: &mut u64,
        began: Instant,
    ) -> Result<()> {
        self.state.bytes = *bytes;
        self.state.command_began = Some(began);
        let outcome = self.measure_blocks(observer, record);
        *bytes = self.result_bytes();
        self.record_peak_ipc();
        let cases = std::mem::take(&mut self.cases);
        self.add_to(record, cases);
        outcome
    }

    fn rounds(&self) -> usize {
        self.cases[0].rounds()
    }

    fn is_done(&self) -> bool {
        self.state.progress >= 1.0
    }

    fn block(&self) -> usize {
        self.schedule.block_at(self.rounds(), self.state.elapsed)
    }

    fn measure_blocks(&mut self, observer: &mut dyn Observer, earlier: &Record) -> Result<()> {
        let pause = self.schedule.max_pause();
        self.env.hosts.tell_all(Request::ExpectPause(pause))?;
        let mut start = self.env.timer.now();
        // The warm-up is one short round that is thrown away. It finds any stall before time is spent.
        if let Workload::Run(_) = self.plan.jobs[self.index].work {
            self.despite_stalls(|job| job.measure_passes(0, None))?;
        }
        for index in 0..self.cases.len() {
            self.run_traffic_of(index)?;
            let (env, case) = (&mut self.env, &mut self.cases[index]);
            self.driver
                .inspect(env, &self.configs, index, case, &self.schedule, observer)?;
        }
        let mut block_began = self.env.timer.now();
        if self.plan.effort.is_sequential() {
            start = block_began;
        }
        loop {
            self.state.blocks.push(0);
            self.survey_other_cpus()?;
            let block = self.block();
            let mut set_up = None;
            let mut has_ended = false;
            while !self.is_done() && !has_ended {
                self.report_progress(observer, earlier.cases.len());
                ensure!(
                    self.result_bytes() < self.plan.max_bytes,
                    "the result has reached {} MiB, and a larger one might not open",
                    self.plan.max_bytes >> 20
                );
                self.add_round(start)?;
                self.test_gate(earlier)?;
                let lasted = self.env.timer.since(block_began);
                has_ended = match self.schedule.block_length(*set_up.get_or_insert(lasted)) {
                    Some(length) => lasted >= length,
                    None => self.block() != block,
                };
            }
            if self.is_done() {
                break;
            }
            block_began = self.env.timer.now();
            self.state.running = None;
            self.env.hosts.tell_all(Request::Renew)?;
            self.checkpoint(observer, earlier)?;
        }
        self.remember_peak_ipc()?;
        self.dump_maps(observer)?;
        let report = self.env.hosts.tear_down()?;
        self.warnings.extend(report.warnings);
        for case in &mut self.cases {
            case.facts.merge(&report.facts);
        }
        Ok(())
    }

    fn report_progress(&self, observer: &mut dyn Observer, cases_done: usize) {
        let all_cases = self.plan.case_count();
        let done = cases_done as f64 + self.state.progress * self.cases.len() as f64;
        let round = self.rounds() + 1;
        let doing = format!("case {} of {all_cases}, round {round}", cases_done + 1);
        observer.progress(done / all_cases as f64, doing);
    }

    /// Does `work`. Whenever an arm stalls the traffic, drops that arm and does `work` again.
    fn despite_stalls<T>(&mut self, work: impl Fn(&mut Self) -> Result<T>) -> Result<T> {
        loop {
            let start = self.env.timer.now();
            let overhead_before = self.env.overhead;
            let error = match work(self) {
                Ok(done) => return Ok(done),
                Err(error) => error,
            };
            let Some(ArmStalled { cause, .. }) = error.downcast_ref() else {
                return Err(error);
            };
            let cause = cause.clone();
            let first_stall = self.state.first_stall.take().unwrap_or(error);
            if self.configs.iter().filter(|of| of.has_program()).count() == 1 {
                return Err(first_stall);
            }
            self.state.first_stall = Some(first_stall);
            self.configs.remove(self.state.current_arm);
            for case in &mut self.cases {
                let arm = case.arms.remove(self.state.current_arm);
                case.stalled.set(arm.label.clone(), &cause);
            }
            self.state.running = None;
            self.env.overhead = overhead_before + self.env.timer.since(start);
        }
    }

    /// A round is kept whole or not at all, so that the arms' rounds always pair up.
    fn add_round(&mut self, start: Instant) -> Result<()> {
        let (rounds, is_sequential) = (self.rounds(), self.plan.effort.is_sequential());
        let measured = match self.despite_stalls(Self::shuffled_round) {
            Ok(measured) => measured,
            Err(error) if !error.is::<CommandEnded>() => return Err(error),
            Err(error) if is_sequential && self.state.looks_taken == 0 => {
                return Err(error.context(format!("--fail-above needs {} s of traffic", LOOKS[0])));
            }
            Err(error) if rounds < MIN_USEFUL_ROUNDS => return Err(error),
            Err(_) => {
                self.warnings.push(Warning::CommandEnded { rounds });
                self.state.progress = 1.0;
                return Ok(());
            }
        };
        for (case, (rounds, distances)) in self.cases.iter_mut().zip(measured) {
            case.distances.extend(distances);
            for (arm, round) in case.arms.iter_mut().zip(rounds) {
                self.state.bytes += file::size_of(&round);
                arm.rounds.push(round);
            }
        }
        if let Some(rounds_in_block) = self.state.blocks.last_mut() {
            *rounds_in_block += 1;
        }
        let since_start = self.env.timer.since(start);
        // The gate has a deadline in wall time, however long the maps take to fill.
        self.state.elapsed = match is_sequential {
            true => since_start,
            false => since_start.saturating_sub(self.env.overhead),
        };
        self.state.in_windows += self.state.in_windows_of_round;
        let tail = self.share_of_senders_tail();
        self.state.progress = self
            .schedule
            .progress(self.rounds(), self.state.elapsed, tail);
        if self.schedule.lacks_set_ups(self.state.blocks.len()) {
            self.state.progress = self.state.progress.min(NEARLY_DONE);
        }
        Ok(())
    }

    /// The least share that any arm has of the skbs that the sender's p99 needs. One-way traffic needs none.
    fn share_of_senders_tail(&self) -> f64 {
        let timed = |round: &Round| Some(round.sender.as_ref()?.counts.seen);
        let arms = self.cases.iter().flat_map(|case| &case.arms);
        let counts =
            arms.filter_map(|arm| arm.rounds.iter().filter_map(timed).reduce(|a, b| a + b));
        counts
            .min()
            .map_or(1.0, |count| count as f64 / MIN_PACKETS_FOR_P99)
    }

    /// Changing the traffic takes time, so the cases are shuffled and then the arms within each.
    /// Returns what each case gave, in the cases' own order.
    fn shuffled_round(&mut self) -> Result<Vec<RoundOfCase>> {
        self.env.timer.check_for_signal()?;
        self.state.in_windows_of_round = Duration::ZERO;
        let mut all = vec![RoundOfCase::default(); self.cases.len()];
        let mut order = Vec::from_iter(0..self.cases.len());
        fastrand::shuffle(&mut order);
        for case in order {
            self.run_traffic_of(case)?;
            let before = self.driver.cpu_distance(&mut self.env)?;
            let rounds = self.measure_passes(case, Some(self.rounds()))?;
            let after = self.driver.cpu_distance(&mut self.env)?;
            all[case] = (rounds, before.zip(after).map(Into::into));
        }
        Ok(all)
    }

    /// `round` is `None` in the warm-up, which doesn't shuffle the arms.
    fn measure_passes(&mut self, case: usize, round: Option<usize>) -> Result<Vec<Round>> {
        let (schedule, shuffle): (_, fn(&mut [usize])) = match round {
            Some(_) => (self.schedule, fastrand::shuffle),
            None => (self.schedule.for_warm_up(), |_| {}),
        };
        let schedule = &schedule;
        let mut rounds = vec![Round::default(); self.configs.len()];
        let is_reversed = round.is_none_or(|round| round % 2 == 1);
        for (arm, kind, length) in order::turns(&self.configs, schedule, is_reversed, shuffle) {
            self.run_traffic_of(case)?;
            self.state.current_arm = arm;
            let (config, driver) = (&self.configs[arm], self.driver.as_mut());
            let turn = Turn {
                config,
                kind,
                case,
                round,
                schedule,
            };
            let (env, sparse_window) = (&mut self.env, &mut self.sparse_window);
            let (mut measured, mut retries) =
                measure_turn(driver, env, turn, length, sparse_window)?;
            self.state.in_windows_of_round += env.in_windows;
            // A TCP flow that one arm has nearly stalled would still be backing off under the next.
            let rate = measured.packets() as f64 / length.as_secs_f64();
            let is_slow =
                kind != PassKind::Latency && rate < NEAR_STALL_SHARE * self.state.highest_rate;
            if is_slow && round.is_some() && driver.on_stall(&config.arm) == OnStall::Restart {
                self.state.running = None;
                retries.restarts += 1;
            } else if retries.is_none() {
                self.state.highest_rate = self.state.highest_rate.max(rate);
            }
            if kind == PassKind::Profiled {
                measured = measured.only_samples();
            } else if kind == PassKind::Unmarked {
                let delivery = measured.delivery.as_ref();
                let ns = delivery.and_then(|of| of.elapsed.checked_div(of.packets));
                self.env.time_per_packet = ns.map(Duration::from_nanos);
            }
            self.env.add_turn(&mut rounds[arm], measured);
            // A warm-up's windows are too short to expect a packet in each.
            if round.is_none() {
                retries.discarded_windows = 0;
            }
            self.cases[case].arms[arm].retries.add(retries);
        }
        Ok(rounds)
    }

    fn run_traffic_of(&mut self, case: usize) -> Result<()> {
        if self.state.running != Some(case) {
            self.driver
                .start_traffic(&mut self.env, case, &self.schedule)?;
            self.state.running = Some(case);
        }
        Ok(())
    }
}
