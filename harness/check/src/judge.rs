//! Decides whether the two forms differed in a trial, and makes sure of a difference before it is reported.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::bench::Bench;
use super::circumstances::Circumstances;
use super::outcome::{Aspect, Mismatch};
use super::subject::Run;
use super::trial::Trial;
use super::way::{Parting, Way};
use crate::assumption::Assumption;
use hookbench_record::model::Family;

/// A step that has to load the programs again can take a while.
const TIME_TO_CUT_DOWN: Duration = Duration::from_secs(1);

pub struct Judge<'b, 'a> {
    pub bench: &'b mut Bench<'a>,
    pub assumed: &'b [Assumption],
    /// Whether to look for a shorter packet that shows a difference.
    pub cuts_down: bool,
}

/// A trial in which the two differed.
#[derive(Clone)]
pub struct Witness {
    pub trial: Trial,
    pub mismatch: Mismatch,
    pub explained_by: Vec<Assumption>,
    /// Whether the user vouches for none of those.
    pub is_failure: bool,
    pub parting: Option<String>,
    /// How many packets it took beforehand.
    pub earlier_packets: usize,
}

impl Witness {
    fn is_like(&self, other: &Self) -> bool {
        self.mismatch.aspect == other.mismatch.aspect && self.explained_by == other.explained_by
    }
}

impl Judge<'_, '_> {
    pub fn of_outcomes(&self, trial: &Trial, runs: &[Run]) -> Option<Witness> {
        let mismatch = Mismatch::of_outcomes(std::array::from_fn(|index| &runs[index].outcome))?;
        Some(self.witness(trial, runs, mismatch))
    }

    fn of_maps(&self, trial: &Trial, runs: &[Run]) -> Result<Option<Witness>> {
        let mismatch = Mismatch::of_maps(&self.bench.maps()?);
        Ok(mismatch.map(|mismatch| self.witness(trial, runs, mismatch)))
    }

    fn witness(&self, trial: &Trial, runs: &[Run], mismatch: Mismatch) -> Witness {
        let indexes = [Family::Xdp, Family::Tc].map(|hook| self.bench.index_at(hook));
        let [xdp, tc] = indexes.map(|index| Way {
            trace: &self.bench.subjects[index].trace,
            entries: &runs[index].way,
        });
        let parting = Parting::of(&xdp, &tc, mismatch.aspect);
        let circumstances = Circumstances {
            trial,
            aspect: mismatch.aspect,
            parting: &parting,
            calls: &xdp.calls(),
            is_an_export: self.bench.has_an_export(),
        };
        let explained_by = circumstances.explanations();
        Witness {
            trial: trial.clone(),
            is_failure: !explained_by.iter().any(|name| self.assumed.contains(name)),
            explained_by,
            mismatch,
            parting: parting.in_words(),
            earlier_packets: 0,
        }
    }

    /// From fresh maps: `earlier`, and then the trial, which alone is judged.
    fn replay(
        &mut self,
        earlier: &[&Trial],
        trial: &Trial,
        aspect: Aspect,
    ) -> Result<Option<Witness>> {
        self.bench.load_afresh()?;
        let _on_one_cpu = self.bench.stay_on_cpu()?;
        for trial in earlier {
            self.bench.run(trial)?;
        }
        let runs = self.bench.run(trial)?;
        let witness = match aspect {
            Aspect::Maps => self.of_maps(trial, &runs)?,
            _ => self.of_outcomes(trial, &runs),
        };
        Ok(witness.map(|witness| Witness {
            earlier_packets: earlier.len(),
            ..witness
        }))
    }

    /// The same difference from fresh maps, with as little as it takes. `None` if it doesn't come again.
    pub fn confirm(&mut self, suspect: &Witness, earlier: &[&Trial]) -> Result<Option<Witness>> {
        let Witness {
            trial, mismatch, ..
        } = suspect;
        for earlier in [&[], &[trial][..], earlier] {
            let witness = self.replay(earlier, trial, mismatch.aspect)?;
            if let Some(witness) = witness.filter(|witness| witness.is_like(suspect)) {
                return Ok(Some(if earlier.is_empty() && self.cuts_down {
                    self.cut_down(witness)?
                } else {
                    witness
                }));
            }
        }
        Ok(None)
    }

    /// Looks for the shortest payload with which it still differs.
    fn cut_down(&mut self, witness: Witness) -> Result<Witness> {
        let deadline = Instant::now() + TIME_TO_CUT_DOWN;
        let frame = &witness.trial.frames[0];
        let (mut shortest_possible, mut shortest_known) = (witness.trial.shortest(), frame.len());
        let mut best = None;
        let mut length = shortest_possible;
        while length < shortest_known && Instant::now() < deadline {
            match self.again_with(&witness.trial.cut_to(length), &witness)? {
                Some(shorter) => (shortest_known, best) = (length, Some(shorter)),
                None => shortest_possible = length + 1,
            }
            length = shortest_possible.midpoint(shortest_known);
        }
        let Some(best) = best else {
            return Ok(witness);
        };
        let confirmed = self.replay(&[], &best.trial, best.mismatch.aspect)?;
        Ok(confirmed
            .filter(|shorter| shorter.is_like(&witness))
            .unwrap_or(witness))
    }

    /// Only a difference in the maps needs fresh ones to show.
    fn again_with(&mut self, trial: &Trial, known: &Witness) -> Result<Option<Witness>> {
        let witness = if known.mismatch.aspect == Aspect::Maps {
            self.replay(&[], trial, Aspect::Maps)?
        } else {
            let _on_one_cpu = self.bench.stay_on_cpu()?;
            let runs = self.bench.run(trial)?;
            self.of_outcomes(trial, &runs)
        };
        Ok(witness.filter(|witness| witness.is_like(known)))
    }

    /// The first of these trials after which the maps differ, if they do from fresh ones.
    ///
    /// Reading large maps after every trial would be slow. So one replay finds the stretch, and another the trial.
    pub fn first_to_change_maps(&mut self, trials: &[&Trial]) -> Result<Option<(usize, Witness)>> {
        let stride = trials.len().isqrt().max(1);
        let ends_a_stretch =
            |index: usize| (index + 1).is_multiple_of(stride) || index + 1 == trials.len();
        let Some((last, _)) = self.replay_reading_maps(trials, ends_a_stretch)? else {
            return Ok(None);
        };
        self.replay_reading_maps(trials, |index| index + stride > last)
    }

    fn replay_reading_maps(
        &mut self,
        trials: &[&Trial],
        is_read_after: impl Fn(usize) -> bool,
    ) -> Result<Option<(usize, Witness)>> {
        self.bench.load_afresh()?;
        let _on_one_cpu = self.bench.stay_on_cpu()?;
        for (index, trial) in trials.iter().enumerate() {
            let runs = self.bench.run(trial)?;
            if is_read_after(index)
                && let Some(witness) = self.of_maps(trial, &runs)?
            {
                return Ok(Some((index, witness)));
            }
        }
        Ok(None)
    }
}
