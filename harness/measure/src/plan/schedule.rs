//! How long a pass lasts, how rounds make blocks, and when a job has had enough of them.
//!
//! Nothing here depends on a figure. A run that stopped once its intervals were tight would tend to end
//! in calm periods, and its intervals would be too narrow. Only `--fail-above` stops on the figures, at
//! [`LOOKS`] that are fixed in advance, and its intervals allow for those.

use std::time::Duration;

use anyhow::Result;

use super::gate::{self, LOOKS, MAX_GATE_DURATION};
use super::windows::{LONG_WINDOW, SHORT_WINDOW, WindowLayout, Windowing};
use super::{Effort, Plan, Workload};
use hookbench_record::model::{PassKind, TxCase, Unit, Unread};

/// The duration of a command, for each kind of traffic that it has.
const DEFAULT_BUDGET: Duration = Duration::from_millis(4950);
const MIN_BUDGET_PER_CASE: Duration = Duration::from_millis(2400);
/// The profiled passes lengthen a round by about as much, so the others lose little.
const PROFILED_BUDGET_FACTOR: f64 = 1.5;
/// A slow machine may take this many times the budget, to time enough of the sender's skbs.
const MAX_EXTENSION: f64 = 2.0;
/// Attaching the marker waits for RCU unless it has been off for some 50 ms. So with few arms, a
/// case's passes are lengthened until its share of a round has windows of this long.
const MIN_ROUND: Duration = Duration::from_millis(160);
/// A machine drifts within a second, so passes are short and many.
const USUAL_PASS: Duration = Duration::from_millis(12);
/// `tx` has only one kind of pass, and may wait for RCU to open and close its sockets.
const TX_PASS_FACTOR: u32 = 2;
const MIN_SETTLING: Duration = Duration::from_millis(1);
/// Between short turns. With the timer's slack and the reading of the SMT probe, that is time for a
/// hundred packets: twice what a TCP socket's buffer holds.
const SHORT_SETTLING: Duration = Duration::from_micros(150);
/// An audit of this long has over a thousand frames, or else is repeated.
const SHORT_AUDIT: Duration = Duration::from_millis(6);
/// A paced window must hold this many batches, or its rate would come in coarse steps.
pub(super) const BATCHES_PER_WINDOW: f64 = 10.0;
/// Windows take about this share of a run. The rest goes on set-ups, changing arms and settling.
const WINDOW_SHARE: f64 = 0.7;
/// Longer runs get longer passes instead, which bounds the result's size.
const MAX_ROUNDS: usize = 200;
/// Shorter runs get shorter passes, so as to have about this many rounds.
const USUAL_ROUNDS: usize = 20;
pub(super) const MIN_ROUNDS: usize = 3;
/// A job aims at this many blocks, or at as many as keep them between [`MIN_BLOCK`] and [`MAX_BLOCK`].
const USUAL_BLOCKS: usize = 12;
/// An interval comes from four batch means, and each batch needs a block of its own.
const MIN_BLOCKS: usize = 4;
/// A set-up takes about 110 ms, most of it waiting for RCU and the verifier.
const MIN_BLOCK: Duration = Duration::from_millis(900);
const MAX_BLOCK: Duration = Duration::from_secs(2);
/// Emulation runs about this many times slower than one instruction a nanosecond.
const EMULATION_SLOWDOWN: u32 = 20;
const EMULATED_PASS: Duration = Duration::from_millis(5);
/// A NIC delivers in bursts of up to a ring, of which a window must hold many.
const EMULATED_NIC_PASS: Duration = Duration::from_millis(20);
/// Windows of a fixed length would cut a burst at the same point in every round, and so repeat one
/// error.
const EMULATED_NIC_SPREAD: f64 = 0.25;
const EMULATED_ROUNDS: usize = 10;
/// Changing arms takes most of an emulated round of `run`, which leaves room for more samples.
const EMULATED_PROFILED_FACTOR: f64 = 3.0;
/// `tx` has no other pass, so one of the same length would double its wait for quiet windows.
const TX_PROFILED_FACTOR: f64 = 0.5;

/// If an arm resets the link, each round waits seconds for it. This many give four batches of two.
const ROUNDS_WITH_RESETS: usize = 8;
/// The time in a round for the link to come back, after an arm is attached and again after it is
/// detached.
const TIME_FOR_RESETS: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy)]
pub struct Schedule {
    effort: Effort,
    /// How long an arm is measured without the marker, in each round.
    pub pass: Duration,
    /// A median needs fewer packets than a rate does, so a marked pass is shorter, unless the sender's
    /// tail is wanted.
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
    min_rounds: usize,
    blocks: usize,
    passes: u32,
    /// How long `--count` frames may take in one arm.
    counted_sending: Duration,
    resets_link: bool,
    windowing: Windowing,
    may_be_extended: bool,
}

impl Schedule {
    /// For one job of a plan. Each of its rounds has `passes` passes.
    pub fn new(plan: &Plan, unit: Unit, work: &Workload, passes: usize) -> Self {
        let effort = plan.effort;
        let slowdown = match unit {
            Unit::Ns => 1,
            Unit::Instructions => EMULATION_SLOWDOWN,
        };
        let passes = passes.max(1) as u32;
        let own_cases = work.case_count() as u32;
        let all_cases = plan.case_count() as u32;
        let (is_run, is_private, is_ours) = match work {
            Workload::Run(run) => (
                true,
                run.common.link.is_private(),
                run.common.traffic.is_ours(),
            ),
            Workload::Tx(tx) => (false, tx.case.link.is_private(), true),
        };

        let mut rounds = effort.rounds;
        let per_case = DEFAULT_BUDGET * plan.traffic_kinds() as u32 / all_cases;
        let mut budget = per_case.max(MIN_BUDGET_PER_CASE) * own_cases;
        if effort.is_profiled {
            budget = budget.mul_f64(PROFILED_BUDGET_FACTOR);
        }
        let mut pass = USUAL_PASS;
        let has_marked_and_unmarked = is_run && effort.limit.is_none();
        if has_marked_and_unmarked && rounds.is_none() {
            pass = pass.max(MIN_ROUND * own_cases / passes);
        }
        let usual_pass = pass;
        if let Some(duration) = effort.duration {
            budget = duration / all_cases * own_cases / slowdown;
            let per_pass = budget.mul_f64(WINDOW_SHARE) / passes / pass_factor(work);
            pass = pass_within(per_pass, rounds, usual_pass / slowdown);
        } else if unit == Unit::Instructions {
            rounds = rounds.or(Some(EMULATED_ROUNDS));
            pass = if is_private {
                EMULATED_PASS
            } else {
                EMULATED_NIC_PASS
            };
        }
        let mut min_rounds = MIN_ROUNDS;
        if effort.is_sequential() {
            budget = MAX_GATE_DURATION * own_cases / slowdown.min(gate::EMULATION_SLOWDOWN);
            min_rounds = rounds.take().unwrap_or(min_rounds);
        }
        let min_window = SHORT_WINDOW.max(min_paced_window(work));
        let pass = pass.max(min_window);
        let wants_senders_tail = plan.wants_senders_tail() && rounds.is_none();
        let marked_pass = if pass == usual_pass && has_marked_and_unmarked && !wants_senders_tail {
            (pass / 2).max(min_window)
        } else {
            pass
        };

        let mut counted_sending = Duration::ZERO;
        if let Workload::Tx(tx) = work
            && let Some(frames) = &tx.frames_by_round
        {
            rounds = Some(frames.len());
            counted_sending = time_to_send(frames.iter().sum(), &tx.case);
        }
        // An instruction count has no per-set-up bias. A new set-up restarts the traffic, which the
        // user's own command may not survive.
        let blocks = match work {
            _ if unit == Unit::Instructions || !is_ours => 1,
            Workload::Run(run) if run.is_slow_to_set_up() => MIN_BLOCKS,
            _ if rounds.is_some() && effort.duration.is_none() => USUAL_BLOCKS,
            _ => {
                let blocks_of = |length| budget.div_duration_f64(length * own_cases) as usize;
                let usual = blocks_of(MIN_BLOCK).clamp(MIN_BLOCKS, USUAL_BLOCKS);
                usual.max(blocks_of(MAX_BLOCK))
            }
        };
        let has_short_turns =
            unit == Unit::Ns && work.can_take_short_turns() && min_window <= LONG_WINDOW;
        let has_bursts = unit == Unit::Instructions && is_run && !is_private;
        Self {
            effort,
            pass: pass * pass_factor(work),
            marked_pass,
            profiled_factor: match (unit, work) {
                (Unit::Instructions, Workload::Run(_)) => EMULATED_PROFILED_FACTOR,
                (Unit::Ns, Workload::Tx(_)) => TX_PROFILED_FACTOR,
                _ => 1.0,
            },
            spread: if has_bursts { EMULATED_NIC_SPREAD } else { 0.0 },
            audit: match (effort.limit, unit) {
                (Some(_), Unit::Ns) => pass.max(gate::MIN_AUDIT),
                _ if has_short_turns => SHORT_AUDIT.max(min_window),
                _ => pass,
            },
            settle: match has_short_turns {
                true => SHORT_SETTLING,
                false => settling_time(pass),
            },
            budget,
            rounds,
            min_rounds,
            blocks,
            passes,
            counted_sending,
            resets_link: false,
            windowing: Windowing {
                min_window: min_paced_window(work),
                has_short_turns,
                has_remote_receiver: matches!(work, Workload::Run(run) if !run.common.uses_one_cpu),
                disturbs_unmarked_passes: false,
                reads_smt_probe: false,
            },
            may_be_extended: wants_senders_tail && is_ours && effort.duration.is_none(),
        }
    }

    /// For a job whose unmarked passes need long windows, since each opening and closing would show.
    pub fn with_long_windows(mut self) -> Self {
        self.windowing.disturbs_unmarked_passes = true;
        self
    }

    /// For a job with an arm that waits for RCU in each of its turns.
    pub fn for_slow_arms(mut self) -> Self {
        if self.effort.duration.is_none() && self.rounds.is_none() && self.effort.limit.is_none() {
            self.pass *= 2;
            self.marked_pass *= 2;
        }
        self
    }

    /// For a job on whose CPUs the SMT probe can be read.
    pub fn with_smt_probe(mut self) -> Result<Self, Unread> {
        if self.effort.limit.is_some() {
            return Err(Unread::Gated);
        }
        if self.windowing.min_window > LONG_WINDOW {
            return Err(Unread::SlowPace);
        }
        if !self.counted_sending.is_zero() {
            return Err(Unread::ExactFrames);
        }
        self.windowing.reads_smt_probe = true;
        Ok(self)
    }

    pub fn has_short_turns(&self) -> bool {
        self.windowing.has_short_turns
    }

    pub fn length_of(&self, kind: PassKind) -> Duration {
        match kind {
            PassKind::Marked => self.marked_pass,
            PassKind::Profiled => self.pass.mul_f64(self.profiled_factor),
            _ => self.pass,
        }
    }

    /// `length`, shortened by a random share where turns must vary.
    pub fn varied(&self, length: Duration) -> Duration {
        length - length.mul_f64(self.spread * fastrand::f64())
    }

    /// `None` if the SMT probe isn't read.
    pub fn layout(&self, kind: PassKind) -> Option<WindowLayout> {
        self.windowing.layout(kind)
    }

    /// The number of turns in a pass, for an arm that is quick to detach.
    pub fn turns(&self, kind: PassKind) -> u32 {
        let Some(turn) = self.windowing.turn(kind) else {
            return 1;
        };
        (self.length_of(kind).div_duration_f64(turn).round() as u32).max(1)
    }

    /// The same time in a few long rounds, for a job with an arm that resets the link.
    pub fn for_resets(mut self) -> Self {
        self.resets_link = true;
        self.profiled_factor = 1.0;
        if self.blocks > 1 {
            self.blocks = self.blocks.max(ROUNDS_WITH_RESETS);
        }
        if self.rounds.is_none() {
            let pass = self.budget.mul_f64(WINDOW_SHARE) / self.passes / ROUNDS_WITH_RESETS as u32;
            self.rounds = Some(ROUNDS_WITH_RESETS);
            self.pass = pass.max(self.pass);
            self.marked_pass = self.pass;
            self.settle = settling_time(self.pass);
        }
        self
    }

    /// The same with passes that are just long enough to load every program and to find a stall.
    pub fn for_warm_up(self) -> Self {
        let pass = self.settle.max(MIN_SETTLING);
        Self {
            pass,
            marked_pass: pass,
            ..self
        }
    }

    /// From 0 to 1. `senders_tail` is the share that the job has of the skbs that the sender's p99 needs.
    pub fn progress(&self, rounds: usize, elapsed: Duration, senders_tail: f64) -> f64 {
        if let Some(wanted) = self.rounds {
            return rounds as f64 / wanted as f64;
        }
        let of_budget = elapsed.div_duration_f64(self.budget);
        let of_longest = elapsed.div_duration_f64(self.max_duration());
        let of_time = of_budget.min(senders_tail).max(of_longest);
        let of_min_rounds = rounds as f64 / self.min_rounds as f64;
        of_time.min(of_min_rounds).min(1.0)
    }

    /// Whether the gate needs more blocks than this, for its intervals to include the per-set-up bias.
    pub fn lacks_set_ups(&self, blocks: usize) -> bool {
        self.is_gated_by_time() && blocks < MIN_BLOCKS.min(self.blocks)
    }

    /// How many of [`LOOKS`] are due, given the job's progress, and its rounds and blocks so far.
    pub fn looks_due(&self, progress: f64, rounds: usize, blocks: usize) -> usize {
        if !self.effort.is_sequential() || rounds < self.min_rounds || self.lacks_set_ups(blocks) {
            return 0;
        }
        let seconds = progress * MAX_GATE_DURATION.as_secs_f64();
        LOOKS.iter().filter(|&&look| look <= seconds).count()
    }

    /// The length of a block whose first round ended after `set_up`. `None` if [`Self::block_at`]
    /// decides.
    pub fn block_length(&self, set_up: Duration) -> Option<Duration> {
        (self.is_gated_by_time() && self.blocks > 1).then(|| gate::block_length(set_up))
    }

    fn is_gated_by_time(&self) -> bool {
        self.effort.limit.is_some() && self.rounds.is_none()
    }

    /// An estimate of the most rounds that the job will have.
    pub fn max_rounds(&self) -> usize {
        let round = (self.marked_pass + self.pass) / 2 * self.passes;
        let in_windows = self.max_duration().mul_f64(WINDOW_SHARE);
        let in_time = in_windows.div_duration_f64(round) as usize;
        self.rounds.unwrap_or(in_time)
    }

    /// The index of the current block. A job that outlasts its budget goes on with more blocks of the
    /// usual length.
    pub fn block_at(&self, rounds: usize, elapsed: Duration) -> usize {
        let progress = if self.may_be_extended && self.blocks > 1 {
            elapsed.div_duration_f64(self.budget)
        } else {
            self.progress(rounds, elapsed, 1.0)
        };
        (progress * self.blocks as f64) as usize
    }

    fn max_duration(&self) -> Duration {
        if self.may_be_extended {
            self.budget.mul_f64(MAX_EXTENSION)
        } else {
            self.budget
        }
    }

    /// A generous bound on the whole job, for the traffic's own deadline.
    pub fn lifetime(&self) -> Duration {
        const SLOWEST_CHANGE_OF_ARM: Duration = Duration::from_millis(200);
        const SPARE: Duration = Duration::from_secs(60);
        let rounds = self.rounds.unwrap_or(self.min_rounds) as u32;
        let turns = self.turns(PassKind::Unmarked);
        let longest_pass = self.pass.max(self.length_of(PassKind::Profiled));
        let pass = longest_pass + (self.settle + SLOWEST_CHANGE_OF_ARM) * turns;
        let per_arm = pass * rounds + self.counted_sending;
        let resets = TIME_FOR_RESETS * rounds * u32::from(self.resets_link);
        (self.max_duration() + per_arm * self.passes + resets) * 2 + SPARE
    }

    /// The longest that a peer may go without a request.
    pub fn max_pause(&self) -> Duration {
        self.pass + self.counted_sending
    }
}

pub(super) fn pass_factor(work: &Workload) -> u32 {
    match work {
        Workload::Run(_) => 1,
        Workload::Tx(_) => TX_PASS_FACTOR,
    }
}

/// The length of a pass, given `per_pass`: the time that each pass has over all rounds together.
fn pass_within(per_pass: Duration, rounds: Option<usize>, usual: Duration) -> Duration {
    let for_rounds = |rounds: usize| per_pass / rounds as u32;
    match rounds {
        Some(rounds) => for_rounds(rounds),
        None => usual.clamp(for_rounds(MAX_ROUNDS), for_rounds(USUAL_ROUNDS)),
    }
}

pub(super) fn min_paced_window(work: &Workload) -> Duration {
    let for_pace = |batch: usize, rate: Option<f64>| match rate {
        Some(rate) => Duration::from_secs_f64(BATCHES_PER_WINDOW * batch as f64 / rate),
        None => Duration::ZERO,
    };
    match work {
        Workload::Run(run) => {
            let windows = run.cases.iter().map(|case| for_pace(case.batch, case.rate));
            windows.max().unwrap_or_default()
        }
        Workload::Tx(tx) => for_pace(tx.case.batch, tx.case.rate),
    }
}

fn settling_time(pass: Duration) -> Duration {
    const MAX: Duration = Duration::from_millis(20);
    (pass / 8).clamp(MIN_SETTLING, MAX)
}

/// A timeout: far longer than any working sender needs for `frames`.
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
        let mut options = RunOptions::defaults();
        options.shared.effort.duration = seconds.map(Duration::from_secs);
        options.shared.mtus = (1500..).take(cases).collect();
        let plan = plan_run(&options).unwrap();
        Schedule::new(&plan, Unit::Ns, &plan.jobs[0].work, 8)
    }

    #[test]
    fn a_default_run_takes_its_budget_and_at_most_twice_that_for_the_senders_tail() {
        let schedule = schedule(None, 1);
        assert!(schedule.progress(1000, DEFAULT_BUDGET / 2, 1.0) < 1.0);
        assert_eq!(schedule.progress(MIN_ROUNDS, DEFAULT_BUDGET, 1.0), 1.0);
        assert!(schedule.progress(1000, DEFAULT_BUDGET, 0.9) < 1.0);
        assert_eq!(schedule.progress(1000, DEFAULT_BUDGET * 2, 0.0), 1.0);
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
