//! The loop of rounds that `run` and `tx` share, and the record that it fills and saves.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::error::Interrupted;
use crate::files::Destination;
use crate::plan::Schedule;
use crate::record::{self, Case, Clock, Record, Round};
use crate::traffic::CommandEnded;
use crate::{signals, terminal};

pub struct Session {
    pub record: Record,
    destination: Option<Destination>,
    /// Rewriting the file after every case would make a long sweep quadratic.
    next_save: Instant,
    cases: usize,
}

impl Session {
    pub fn new(command: String, destination: Option<Destination>) -> Self {
        let tool = format!("hookbench {}", env!("CARGO_PKG_VERSION"));
        let record = Record { format: record::FORMAT, tool, command, ..Record::default() };
        Self { record, destination, next_save: Instant::now(), cases: 1 }
    }

    pub fn expect_cases(&mut self, cases: usize) {
        self.cases = cases;
    }

    /// Adds rounds to `case` until the schedule is met, and adds the case to the record with
    /// whatever rounds it has, even on failure. `round` measures every arm once, in the order
    /// given, and returns their rounds in the case's order.
    pub fn measure(
        &mut self,
        mut case: Case,
        schedule: &Schedule,
        mut round: impl FnMut(&[usize]) -> Result<Vec<Round>>,
    ) -> Result<&mut Case> {
        let mut order: Vec<usize> = (0..case.arms.len()).collect();
        let mut headlines = vec![Vec::new(); order.len()];
        let (start, mut progress, mut outcome) = (Instant::now(), 0.0, Ok(()));
        while progress < 1.0 {
            let (done, of) = (self.record.cases.len(), self.cases);
            let doing = format!("case {} of {of}, round {}", done + 1, case.rounds() + 1);
            terminal::progress((done as f64 + progress) / of as f64, doing);
            fastrand::shuffle(&mut order);
            let rounds = match signals::check().and_then(|()| round(&order)) {
                Ok(rounds) => rounds,
                Err(error) if error.is::<CommandEnded>() && case.rounds() >= 2 => {
                    self.record.add_warnings([format!(
                        "{error}, after {} rounds: let it run longer for tighter intervals",
                        case.rounds()
                    )]);
                    break;
                }
                Err(error) => {
                    outcome = Err(error);
                    break;
                }
            };
            for ((arm, headline), round) in case.arms.iter_mut().zip(&mut headlines).zip(rounds) {
                headline.push(headline_of(&round, &self.record.clock));
                arm.rounds.push(round);
            }
            progress = schedule.progress(case.rounds(), start.elapsed(), &headlines);
        }
        if case.rounds() > 0 {
            self.record.cases.push(case);
        }
        outcome?;
        self.record.cases.last_mut().context("no round was measured")
    }

    /// Saves the cases so far, so that a kill costs little more than one.
    pub fn checkpoint(&mut self) -> Result<()> {
        let is_last = self.record.cases.len() == self.cases;
        let start = Instant::now();
        if let Some(destination) = self
            .destination
            .as_ref()
            .filter(|d| !d.is_stream && !is_last && start >= self.next_save)
        {
            record::file::write(&self.record, destination)?;
            self.next_save = Instant::now() + start.elapsed().max(Duration::from_millis(1)) * 50;
        }
        Ok(())
    }

    /// Saves what was measured. Returns it, if there is any, beside the first thing that failed.
    pub fn close(mut self, outcome: Result<()>) -> (Option<Record>, Result<()>) {
        self.record.complete = outcome.is_ok();
        if self.record.cases.is_empty() {
            let is_interrupted = outcome.as_ref().is_err_and(|error| error.is::<Interrupted>());
            return (
                None,
                if is_interrupted {
                    outcome.context("no round had finished, so nothing is saved")
                } else {
                    outcome
                },
            );
        }
        let saved = self.destination.map_or(Ok(()), |destination| {
            record::file::write(&self.record, &destination)?;
            let what = if self.record.complete { "the result" } else { "the finished rounds" };
            terminal::note(format_args!("saved {what} in {}", destination.path.display()));
            Ok(())
        });
        (Some(self.record), saved.and(outcome))
    }
}

/// The figure by which an arm's intervals are judged tight.
fn headline_of(round: &Round, clock: &Clock) -> f64 {
    match (&round.receiver, &round.delivery) {
        (Some(sample), _) => sample.entry.distribution(clock.resolution).quantile(0.5),
        (_, Some(delivery)) => delivery.packets as f64 / delivery.elapsed as f64,
        _ => f64::NAN,
    }
}
