//! How long a pass lasts, how rounds make blocks, and when a job has had enough of them.
//!
//! Nothing here looks at a figure. A run that stopped once its intervals were tight would end in
//! the machine's calm spells, and its intervals would be too narrow. Only `--fail-above` ends a run on
//! its figures, at [`LOOKS`] that are fixed in advance, and its intervals allow for those.

use std::time::Duration;

use anyhow::Result;

use super::gated::{self, LONGEST_GATE, LOOKS};
use super::gauged::{Circumstances, Cut, Gauged, LONG_WINDOW, QUIET_SET_UPS, SHORT_WINDOW};
use super::{Plan, Work};
use hookbench_base::error::ensure_usage;
use hookbench_record::model::{PassKind, TxCase, Unit, Unread, Windows};

/// For a command of one case that doesn't wait for quiet windows.
const DEFAULT_BUDGET: Duration = Duration::from_millis(6500);
const LEAST_BUDGET_PER_CASE: Duration = Duration::from_secs(4);
/// The profiled passes lengthen a round by about as much, so the others lose little.
const PROFILED_BUDGET_FACTOR: f64 = 1.5;
/// One that does wait gives up after this many times its budget, which makes the default command 20 s.
const LONGEST_WAIT: f64 = 2.9;
/// A machine drifts within a second, so passes are short and many.
const USUAL_PASS: Duration = Duration::from_millis(12);
/// Opening and closing a sender's socket waits for RCU, so `tx` takes fewer, longer passes.
const TX_PASS_FACTOR: u32 = 2;
const SHORTEST_SETTLING: Duration = Duration::from_millis(1);
/// A paced window must hold this many batches, or its rate would come in coarse steps.
const BATCHES_PER_WINDOW: f64 = 10.0;
/// Windows take about this share of a run. The rest goes on set-ups, changing arms and settling.
const WINDOW_SHARE: f64 = 0.6;
/// Longer runs get longer passes instead, which bounds the result's size.
const MOST_ROUNDS: usize = 200;
/// Shorter runs get shorter passes, so as to have about this many rounds.
const USUAL_ROUNDS: usize = 20;
const FEWEST_ROUNDS: usize = 3;
/// A job aims at this many blocks, and at more if they would outlast the longest.
const USUAL_BLOCKS: usize = 12;
/// One for each batch of an interval.
const FEWEST_BLOCKS: usize = 4;
const LONGEST_BLOCK: Duration = Duration::from_secs(2);
/// Emulation runs about this many times slower than one instruction a nanosecond.
const EMULATION_SLOWDOWN: u32 = 20;
const EMULATED_PASS: Duration = Duration::from_millis(5);
/// A NIC delivers in bursts of up to a ring, of which a window must hold many.
const EMULATED_NIC_PASS: Duration = Duration::from_millis(20);
/// With windows of one length, every round would cut a burst at the same place, and repeat one error.
const EMULATED_NIC_SPREAD: f64 = 0.25;
const EMULATED_ROUNDS: usize = 10;
/// Changing arms takes most of an emulated round of `run`, which leaves room for more samples.
const EMULATED_PROFILED_FACTOR: f64 = 3.0;
/// `tx` has no other pass, so one of the same length would double its wait for quiet windows.
const TX_PROFILED_FACTOR: f64 = 0.5;

/// Where an arm resets the link, each round waits seconds for it. This gives four batches of two.
const ROUNDS_WITH_RESETS: usize = 8;
/// For the link to come back after an arm has gone on, and again after it has come off.
const TIME_FOR_RESETS: Duration = Duration::from_secs(30);

/// How much measuring the user asked for.
#[derive(Debug, Clone, Copy, Default)]
pub struct Effort {
    /// Of the whole command.
    pub duration: Option<Duration>,
    /// Of each case.
    pub rounds: Option<usize>,
    pub windows: Windows,
    pub is_profiled: bool,
    /// That of `--fail-above`, in percent.
    pub limit: Option<f64>,
}

impl Effort {
    /// Whether the run goes on until the gate can decide.
    pub fn is_sequential(self) -> bool {
        self.limit.is_some() && self.duration.is_none() && self.rounds.is_none()
    }

    /// The gate judges the program's own time, and a profile needs the whole cost too.
    pub fn wants_only_marked_passes(self) -> bool {
        self.limit.is_some() && !self.is_profiled
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Schedule {
    /// How long an arm is measured without the marker, in each round.
    pub pass: Duration,
    /// A median needs fewer packets than a rate does, so a marked pass is shorter.
    pub marked_pass: Duration,
    /// How many times as long as the unmarked pass a profiled one is.
    profiled_factor: f64,
    /// The share by which a turn may be shorter than its length.
    spread: f64,
    pub audit: Duration,
    /// Discarded after each change of arm.
    pub settle: Duration,
    budget: Duration,
    rounds: Option<usize>,
    fewest_rounds: usize,
    blocks: usize,
    passes: u32,
    /// How long `--count` frames may take in one arm.
    counted_sending: Duration,
    resets_link: bool,
    /// `None` where the gauge isn't read. A pass is then one window.
    gauged: Option<Gauged>,
    waits_for_quiet: bool,
    is_gated: bool,
    is_sequential: bool,
}

impl Schedule {
    /// For one job of a plan that has `all_cases` cases. Each of its rounds has `passes` passes.
    pub fn new(effort: Effort, unit: Unit, work: &Work, all_cases: usize, passes: usize) -> Self {
        let slowdown = match unit {
            Unit::Ns => 1,
            Unit::Instructions => EMULATION_SLOWDOWN,
        };
        let passes = passes.max(1) as u32;
        let own_cases = work.case_count() as u32;
        let all_cases = all_cases as u32;

        let mut rounds = effort.rounds;
        let mut budget = (DEFAULT_BUDGET / all_cases).max(LEAST_BUDGET_PER_CASE) * own_cases;
        if effort.is_profiled {
            budget = budget.mul_f64(PROFILED_BUDGET_FACTOR);
        }
        let mut pass = USUAL_PASS;
        if let Some(duration) = effort.duration {
            budget = duration / all_cases * own_cases / slowdown;
            let per_pass = budget.mul_f64(WINDOW_SHARE) / passes / pass_factor(work);
            pass = pass_within(per_pass, rounds, USUAL_PASS / slowdown);
        } else if unit == Unit::Instructions {
            rounds = rounds.or(Some(EMULATED_ROUNDS));
            pass = if work.link().is_private() {
                EMULATED_PASS
            } else {
                EMULATED_NIC_PASS
            };
        }
        let mut fewest_rounds = FEWEST_ROUNDS;
        if effort.is_sequential() {
            budget = LONGEST_GATE * own_cases / slowdown.min(gated::EMULATION_SLOWDOWN);
            fewest_rounds = rounds.take().unwrap_or(fewest_rounds);
        }
        let shortest = SHORT_WINDOW.max(shortest_paced_window(work));
        let pass = pass.max(shortest);
        let marked_pass = if pass == USUAL_PASS && effort.limit.is_none() {
            (pass / 2).max(shortest)
        } else {
            pass
        };

        let mut counted_sending = Duration::ZERO;
        if let Work::Tx(tx) = work
            && let Some(frames) = &tx.frames_by_round
        {
            rounds = Some(frames.len());
            counted_sending = time_to_send(frames.iter().sum(), &tx.case);
        }
        // A count of instructions doesn't depend on a set-up's luck.
        let blocks = match work {
            _ if unit == Unit::Instructions || !work.can_be_renewed() => 1,
            Work::Run(run) if run.is_slow_to_set_up() => FEWEST_BLOCKS,
            _ => USUAL_BLOCKS.max(budget.div_duration_f64(LONGEST_BLOCK * own_cases) as usize),
        };
        Self {
            pass: pass * pass_factor(work),
            marked_pass,
            profiled_factor: match (unit, work) {
                (Unit::Instructions, Work::Run(_)) => EMULATED_PROFILED_FACTOR,
                (Unit::Ns, Work::Tx(_)) => TX_PROFILED_FACTOR,
                _ => 1.0,
            },
            spread: match (unit, work) {
                (Unit::Instructions, Work::Run(_)) if !work.link().is_private() => {
                    EMULATED_NIC_SPREAD
                }
                _ => 0.0,
            },
            audit: match (effort.limit, unit) {
                (Some(_), Unit::Ns) => pass.max(gated::SHORTEST_AUDIT),
                _ => pass,
            },
            settle: settling_time(pass),
            budget,
            rounds,
            fewest_rounds,
            blocks,
            passes,
            counted_sending,
            resets_link: false,
            gauged: None,
            waits_for_quiet: false,
            is_gated: effort.limit.is_some(),
            is_sequential: effort.is_sequential(),
        }
    }

    /// The same in short windows, for a job on whose CPUs the gauge can be read.
    pub fn with_gauge(
        mut self,
        effort: Effort,
        work: &Work,
        circumstances: Circumstances,
    ) -> Result<Self, Unread> {
        if self.is_gated {
            return Err(Unread::Gated);
        }
        let shortest = shortest_paced_window(work);
        if shortest > LONG_WINDOW {
            return Err(Unread::SlowPace);
        }
        if !self.counted_sending.is_zero() {
            return Err(Unread::ExactFrames);
        }
        let gauged = Gauged::new(work, shortest, circumstances);
        if gauged.cut(PassKind::Marked).turn.is_some() {
            self.settle = SHORTEST_SETTLING;
        }
        self.gauged = Some(gauged);
        if effort.duration.is_none() && effort.rounds.is_none() {
            self.waits_for_quiet = effort.windows == Windows::Quiet;
            if circumstances.has_arm_slow_to_leave {
                self.pass *= 2;
                self.marked_pass *= 2;
            }
            // It waits for marked windows, which the profile's passes would leave too little of a round.
            if circumstances.asks_only_for_the_copy && effort.is_profiled {
                self.marked_pass = self.pass;
            }
        }
        Ok(self)
    }

    pub fn length_of(&self, kind: PassKind) -> Duration {
        match kind {
            PassKind::Marked => self.marked_pass,
            PassKind::Profiled => self.pass.mul_f64(self.profiled_factor),
            _ => self.pass,
        }
    }

    /// How long one turn of about this length is to last.
    pub fn varied(&self, length: Duration) -> Duration {
        length - length.mul_f64(self.spread * fastrand::f64())
    }

    /// `None` where the gauge isn't read.
    pub fn cut(&self, kind: PassKind) -> Option<Cut> {
        Some(self.gauged?.cut(kind))
    }

    /// Into how many turns a pass is split, for an arm that is quick to change.
    pub fn turns(&self, kind: PassKind) -> u32 {
        let turn = self.cut(kind).and_then(|cut| cut.turn);
        turn.map_or(1, |turn| {
            (self.length_of(kind).div_duration_f64(turn).round() as u32).max(1)
        })
    }

    /// The share that a pass has of the quiet windows which the job waits for. `by_block` is their
    /// length on each set-up.
    pub fn share_of_quiet(&self, kind: PassKind, by_block: &[Duration]) -> f64 {
        let Some(wanted) = self
            .gauged
            .and_then(|gauged| gauged.quiet_time_wanted(kind))
        else {
            return 1.0;
        };
        let time: Duration = by_block.iter().sum();
        let set_ups = by_block.iter().filter(|time| !time.is_zero()).count();
        let of_set_ups = set_ups as f64 / QUIET_SET_UPS.min(self.blocks) as f64;
        time.div_duration_f64(wanted).min(of_set_ups)
    }

    /// The same time in a few long rounds, for a job with an arm that resets the link.
    pub fn for_resets(self) -> Self {
        let mut schedule = Self {
            resets_link: true,
            profiled_factor: 1.0,
            ..self
        };
        if self.rounds.is_none() {
            let pass = self.budget.mul_f64(WINDOW_SHARE) / self.passes / ROUNDS_WITH_RESETS as u32;
            schedule.rounds = Some(ROUNDS_WITH_RESETS);
            schedule.pass = pass.max(self.pass);
            schedule.marked_pass = schedule.pass;
            schedule.settle = settling_time(schedule.pass);
        }
        schedule
    }

    /// The same with passes that are just long enough to load every program and meet a stall.
    pub fn for_warm_up(self) -> Self {
        Self {
            pass: self.settle,
            marked_pass: self.settle,
            ..self
        }
    }

    /// From 0 to 1. `quiet` is the least [`Self::share_of_quiet`] of any pass.
    pub fn progress(&self, rounds: usize, elapsed: Duration, quiet: f64) -> f64 {
        if let Some(wanted) = self.rounds {
            return rounds as f64 / wanted as f64;
        }
        let mut of_time = elapsed.div_duration_f64(self.longest());
        if self.waits_for_quiet {
            of_time = of_time.max(quiet);
        }
        let of_fewest_rounds = rounds as f64 / self.fewest_rounds as f64;
        of_time.min(of_fewest_rounds).min(1.0)
    }

    /// Whether the gate must wait for more blocks than these. Its intervals would lack their bias.
    pub fn lacks_set_ups(&self, blocks: usize) -> bool {
        self.is_gated && self.rounds.is_none() && blocks < FEWEST_BLOCKS.min(self.blocks)
    }

    /// How many of [`LOOKS`] are due, given the job's progress, and its rounds and blocks so far.
    pub fn looks_due(&self, progress: f64, rounds: usize, blocks: usize) -> usize {
        if !self.is_sequential || rounds < self.fewest_rounds || self.lacks_set_ups(blocks) {
            return 0;
        }
        let seconds = progress * LONGEST_GATE.as_secs_f64();
        LOOKS.iter().filter(|&&look| look <= seconds).count()
    }

    /// How long a block lasts whose first round ended after `set_up`. `None` where
    /// [`Self::block_at`] says.
    pub fn block_length(&self, set_up: Duration) -> Option<Duration> {
        (self.is_gated && self.rounds.is_none() && self.blocks > 1)
            .then(|| gated::block_length(set_up))
    }

    /// About as many as it may come to.
    pub fn most_rounds(&self, effort: Effort) -> usize {
        let round = (self.marked_pass + self.pass) / 2 * self.passes;
        let may_wait = !self.is_gated && effort.duration.is_none();
        let longest = self
            .budget
            .mul_f64(if may_wait { LONGEST_WAIT } else { 1.0 });
        self.rounds
            .unwrap_or(longest.mul_f64(WINDOW_SHARE).div_duration_f64(round) as usize)
    }

    /// A block ends where this changes. A job that waits for quiet windows goes on with more blocks
    /// of the usual length.
    pub fn block_at(&self, rounds: usize, elapsed: Duration) -> usize {
        let progress = if self.waits_for_quiet && self.blocks > 1 {
            elapsed.div_duration_f64(self.budget)
        } else {
            self.progress(rounds, elapsed, 0.0)
        };
        (progress * self.blocks as f64) as usize
    }

    fn longest(&self) -> Duration {
        if self.waits_for_quiet {
            self.budget.mul_f64(LONGEST_WAIT)
        } else {
            self.budget
        }
    }

    /// A generous bound on the whole job, for the traffic's own deadline.
    pub fn lifetime(&self) -> Duration {
        const SLOWEST_CHANGE_OF_ARM: Duration = Duration::from_millis(200);
        const SPARE: Duration = Duration::from_secs(60);
        let rounds = self.rounds.unwrap_or(self.fewest_rounds) as u32;
        let turns = self.turns(PassKind::Unmarked);
        let longest_pass = self.pass.max(self.length_of(PassKind::Profiled));
        let pass = longest_pass + (self.settle + SLOWEST_CHANGE_OF_ARM) * turns;
        let per_arm = pass * rounds + self.counted_sending;
        let resets = TIME_FOR_RESETS * rounds * u32::from(self.resets_link);
        (self.longest() + per_arm * self.passes + resets) * 2 + SPARE
    }

    /// The longest that a peer may go without a request.
    pub fn longest_pause(&self) -> Duration {
        self.pass + self.counted_sending
    }
}

impl Plan {
    /// Refuses a `--duration` that paced windows would outlast in even the fewest rounds.
    pub(super) fn require_enough_time(&self) -> Result<()> {
        let Some(duration) = self.effort.duration else {
            return Ok(());
        };
        let rounds = self.effort.rounds.unwrap_or(FEWEST_ROUNDS);
        let mut needed = Duration::ZERO;
        for job in &self.jobs {
            let passes: usize = self
                .arms
                .iter()
                .map(|label| job.work.most_passes(&label.arm))
                .sum();
            let windows = rounds * passes * job.work.case_count();
            needed += shortest_paced_window(&job.work) * pass_factor(&job.work) * windows as u32;
        }
        ensure_usage!(
            needed <= duration,
            "--duration {duration:?} is too short for this --rate and --batch: a window must hold \
             {BATCHES_PER_WINDOW} batches, so {rounds} rounds take {:.0} s. Raise the rate, lower \
             the batch, or allow that long",
            needed.as_secs_f64().ceil()
        );
        Ok(())
    }
}

fn pass_factor(work: &Work) -> u32 {
    match work {
        Work::Run(_) => 1,
        Work::Tx(_) => TX_PASS_FACTOR,
    }
}

/// The length of a pass that lets the rounds fill `per_pass`, the time that each pass has in all of them.
fn pass_within(per_pass: Duration, rounds: Option<usize>, usual: Duration) -> Duration {
    let for_rounds = |rounds: usize| per_pass / rounds as u32;
    match rounds {
        Some(rounds) => for_rounds(rounds),
        None => usual.clamp(for_rounds(MOST_ROUNDS), for_rounds(USUAL_ROUNDS)),
    }
}

fn shortest_paced_window(work: &Work) -> Duration {
    let for_pace = |batch: usize, rate: Option<f64>| match rate {
        Some(rate) => Duration::from_secs_f64(BATCHES_PER_WINDOW * batch as f64 / rate),
        None => Duration::ZERO,
    };
    match work {
        Work::Run(run) => {
            let windows = run.cases.iter().map(|case| for_pace(case.batch, case.rate));
            windows.max().unwrap_or_default()
        }
        Work::Tx(tx) => for_pace(tx.case.batch, tx.case.rate),
    }
}

fn settling_time(pass: Duration) -> Duration {
    const LONGEST: Duration = Duration::from_millis(20);
    (pass / 8).clamp(SHORTEST_SETTLING, LONGEST)
}

/// Far more than any working sender needs for `frames`.
pub fn time_to_send(frames: u64, case: &TxCase) -> Duration {
    const START_UP: Duration = Duration::from_secs(10);
    const SECONDS_PER_FRAME: f64 = 20e-6;
    const SECONDS_PER_BYTE: f64 = 10e-9;
    let per_frame = match case.rate {
        Some(rate) => SECONDS_PER_FRAME + 2.0 / rate,
        None => SECONDS_PER_FRAME + SECONDS_PER_BYTE * case.size as f64,
    };
    START_UP + Duration::from_secs_f64(frames as f64 * per_frame)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::{RunOptions, plan_run};

    fn schedule(seconds: Option<u64>, cases: usize) -> Schedule {
        let effort = Effort {
            duration: seconds.map(Duration::from_secs),
            ..Effort::default()
        };
        let plan = plan_run(&RunOptions::defaults()).unwrap();
        Schedule::new(effort, Unit::Ns, &plan.jobs[0].work, cases, 8)
    }

    #[test]
    fn a_run_without_the_gauge_takes_its_budget_whatever_it_finds() {
        let schedule = schedule(None, 1);
        assert!(schedule.progress(1000, DEFAULT_BUDGET / 2, 1.0) < 1.0);
        assert_eq!(schedule.progress(FEWEST_ROUNDS, DEFAULT_BUDGET, 0.0), 1.0);
    }

    #[test]
    fn a_duration_is_shared_by_the_cases_and_always_spent() {
        let schedule = schedule(Some(10), 2);
        assert!(schedule.progress(50, Duration::from_secs(4), 1.0) < 1.0);
        assert_eq!(schedule.progress(50, Duration::from_secs(5), 0.0), 1.0);
        assert!(schedule.progress(2, Duration::from_secs(9), 1.0) < 1.0);
    }

    #[test]
    fn a_long_run_has_longer_passes_and_not_more_of_them() {
        for seconds in [600, 86_400] {
            let round = schedule(Some(seconds), 1).pass * 8;
            let rounds = Duration::from_secs(seconds).div_duration_f64(round);
            assert!((200.0..350.0).contains(&rounds), "{rounds}");
        }
    }
}
