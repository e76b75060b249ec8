//! How long a window lasts, and when a case has had enough rounds.

use std::time::Duration;

use super::Measuring;
use crate::record::Unit;
use crate::stats::interval;

/// With start-up, this keeps the default command under 20 s.
const DEFAULT_CAP: Duration = Duration::from_secs(14);
const LEAST_CAP_PER_CASE: Duration = Duration::from_secs(4);
/// A machine drifts within a second, so windows are short and many.
const WINDOW: Duration = Duration::from_millis(15);
/// Longer runs get longer windows instead, which bounds the result's size.
const MOST_ROUNDS: u32 = 200;
const FEWEST_ROUNDS: usize = 3;
/// Fewer rounds than this can look tight by luck.
const FEWEST_ROUNDS_IF_TIGHT: usize = 30;
const TIGHT: f64 = 0.01;
/// Emulation runs about this many times slower than one instruction a nanosecond.
const EMULATION_SLOWDOWN: u32 = 20;
const ROUNDS_IN_INSTRUCTIONS: usize = 10;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Schedule {
    pub window: Duration,
    /// Discarded after each change of arm.
    pub settle: Duration,
    pub profile: Duration,
    budget: Duration,
    rounds: Option<usize>,
    stops_when_tight: bool,
}

impl Schedule {
    /// For one of `cases` cases, each of whose rounds has `passes` windows of `batch`-frame sends.
    pub fn new(options: &Measuring, unit: Unit, cases: usize, passes: usize, batch: usize) -> Self {
        let slowdown = if unit == Unit::Ns { 1 } else { EMULATION_SLOWDOWN };
        let (cases, passes) = (cases as u32, passes.max(1) as u32);
        let mut rounds = options.rounds.map(usize::from);
        let (budget, window) = match options.duration {
            Some(duration) => {
                let budget = duration / cases / slowdown;
                let share = |rounds: u32| budget / passes / rounds * 3 / 4;
                let usual = share(30).min(WINDOW / slowdown).max(share(MOST_ROUNDS));
                (budget, options.rounds.map_or(usual, |rounds| share(rounds.into())))
            }
            None if unit == Unit::Instructions => {
                rounds = rounds.or(Some(ROUNDS_IN_INSTRUCTIONS));
                (DEFAULT_CAP, Duration::from_millis(5))
            }
            None => ((DEFAULT_CAP / cases).max(LEAST_CAP_PER_CASE), WINDOW),
        };
        let ten_batches =
            Duration::from_secs_f64(options.rate.map_or(0.0, |rate| 10.0 * batch as f64 / rate));
        let window = window.max(Duration::from_millis(2)).max(ten_batches);
        Self {
            window,
            settle: (window / 5).clamp(Duration::from_millis(1), Duration::from_millis(20)),
            profile: (budget / 4).min(Duration::from_secs(2)).max(Duration::from_millis(200))
                / slowdown.min(4),
            budget,
            rounds,
            stops_when_tight: options.duration.is_none(),
        }
    }

    pub fn with_rounds(self, rounds: usize) -> Self {
        Self { rounds: Some(rounds), ..self }
    }

    /// From 0 to 1. `headlines` holds, per round, the figures whose intervals are to be tight.
    pub fn progress(&self, rounds: usize, elapsed: Duration, headlines: &[Vec<f64>]) -> f64 {
        if let Some(wanted) = self.rounds {
            return rounds as f64 / wanted as f64;
        }
        let is_tight = |values: &Vec<f64>| {
            interval::estimate(values)
                .is_none_or(|e| e.margin.is_some_and(|margin| margin <= TIGHT * e.value))
        };
        if self.stops_when_tight
            && rounds >= FEWEST_ROUNDS_IF_TIGHT
            && headlines.iter().all(is_tight)
        {
            return 1.0;
        }
        elapsed.div_duration_f64(self.budget).min(rounds as f64 / FEWEST_ROUNDS as f64).min(1.0)
    }

    /// A generous bound on the whole case, for the traffic's own deadline.
    pub fn lifetime(&self, passes: usize) -> Duration {
        let pass = self.window + self.settle + Duration::from_millis(200);
        let rounds = self.rounds.unwrap_or(FEWEST_ROUNDS) as u32;
        self.budget * 2
            + (pass * rounds + self.profile) * 2 * passes as u32
            + Duration::from_secs(60)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn schedule(duration: Option<u64>, cases: usize) -> Schedule {
        let duration = duration.map(Duration::from_secs);
        let options = Measuring {
            duration,
            rounds: None,
            cpus: vec![],
            rate: None,
            profile: false,
            functions: vec![],
        };
        Schedule::new(&options, Unit::Ns, cases, 8, 1)
    }

    #[test]
    fn a_default_run_ends_when_tight_or_at_the_cap() {
        let (schedule, second) = (schedule(None, 1), Duration::from_secs(1));
        let steady = [(0..30).map(|n| 100.0 + f64::from(n % 2)).collect()];
        let noisy = [(0..30).map(|n| 100.0 + f64::from(n % 2) * 50.0).collect()];
        assert_eq!(schedule.progress(30, second, &steady), 1.0);
        assert!(schedule.progress(29, second, &steady) < 1.0);
        assert!(schedule.progress(30, second, &noisy) < 1.0);
        assert_eq!(schedule.progress(30, DEFAULT_CAP, &noisy), 1.0);
    }

    #[test]
    fn a_duration_is_shared_by_the_cases_and_always_spent() {
        let schedule = schedule(Some(10), 2);
        assert!(schedule.progress(50, Duration::from_secs(4), &[]) < 1.0);
        assert_eq!(schedule.progress(50, Duration::from_secs(5), &[]), 1.0);
        assert!(schedule.progress(2, Duration::from_secs(9), &[]) < 1.0);
    }

    #[test]
    fn a_long_run_has_longer_windows_and_not_more_of_them() {
        for seconds in [600, 86_400] {
            let rounds = Duration::from_secs(seconds)
                .div_duration_f64(schedule(Some(seconds), 1).window * 8);
            assert!((200.0..300.0).contains(&rounds), "{rounds}");
        }
    }
}
