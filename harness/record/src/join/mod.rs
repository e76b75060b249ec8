//! Joins repeated runs into one record. The worst observation of any of them survives.
//!
//! Each struct is built here field by field, without `..`, so a new field doesn't compile until it
//! says how it is joined.

mod observations;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use super::{
    ArmResult, CallTree, Case, Clock, Record, Retries, Round, SmtProbing, TimeSpent, Warnings,
};
use crate::model::{ArmName, KeyValues, Mismatch, Windows};
use observations::union;

/// One of the runs that are joined, or a part of one.
pub struct Run<T> {
    /// As in "boot 2".
    pub name: String,
    pub part: T,
}

impl Record {
    /// Fails if the runs differ in a setting or a fact, since their variance would then not be noise.
    /// A run that ended early may lack the last cases, and any run may lack arms.
    pub fn require_repeats(runs: &[Run<Self>]) -> Result<()> {
        for [one, other] in runs.iter().array_combinations() {
            let both = format!("{} and {} are not repeats", one.name, other.name);
            let [one, other] = [&one.part, &other.part];
            ensure!(
                (one.kind, one.clock.unit) == (other.kind, other.clock.unit),
                "{both}: they are from different commands or clocks"
            );
            for (own, theirs) in one.cases.iter().zip(&other.cases) {
                let have_it = |label: &ArmName| own.arm(label).and(theirs.arm(label)).is_some();
                let conditions = one.conditions_of(own, have_it);
                let mut differences = own.params.as_text().mismatches(&theirs.params.as_text());
                differences.extend(conditions.mismatches(&other.conditions_of(theirs, have_it)));
                if let Some(Mismatch {
                    name,
                    first,
                    second,
                }) = differences.first()
                {
                    bail!("{both}: {name} is {first} in one and {second} in the other");
                }
            }
            let shorter = std::cmp::min_by_key(one, other, |record| record.cases.len());
            ensure!(
                one.cases.len() == other.cases.len() || !shorter.complete,
                "{both}: they don't have the same cases"
            );
        }
        Ok(())
    }

    /// Each case gets its runs' rounds one after another, in the order of the runs' names. `None` if
    /// there is no run.
    pub fn joined(mut runs: Vec<Run<Self>>) -> Option<Self> {
        if runs.len() < 2 {
            return runs.pop().map(|run| run.part);
        }
        runs.sort_by_key(|run| (run.name.len(), run.name.clone()));
        let mut cases: Vec<Vec<Run<Case>>> = Vec::new();
        for Run { name, part } in &mut runs {
            for (index, part) in std::mem::take(&mut part.cases).into_iter().enumerate() {
                cases.resize_with(cases.len().max(index + 1), Vec::new);
                let name = name.clone();
                cases[index].push(Run { name, part });
            }
        }
        let all = || runs.iter().map(|run| &run.part);
        let first = &runs[0].part;
        let mut warnings = Warnings::default();
        warnings.add(all().flat_map(|run| run.warnings.iter().cloned()));
        let wants_all_windows = all().any(|run| run.windows == Windows::All);
        let mut joined = Self {
            format: first.format,
            // Repeats differ in these only by file names.
            tool: first.tool.clone(),
            command: first.command.clone(),
            kind: first.kind,
            question: first.question,
            windows: if wants_all_windows {
                Windows::All
            } else {
                Windows::Quiet
            },
            complete: all().all(|run| run.complete),
            clock: clock(all().map(|run| run.clock))?,
            time_spent: all().map(|run| run.time_spent).reduce(TimeSpent::sum)?,
            environment: observations::facts(all().map(|run| &run.environment)),
            warnings,
            cases: cases.into_iter().map(case).collect(),
        };
        if !all().map(|run| run.question).all_equal() {
            joined.question = joined.implied_question();
        }
        Some(joined)
    }
}

impl Case {
    /// How many rounds each separate run gave.
    fn run_lengths(&self) -> Vec<usize> {
        if self.runs.is_empty() {
            vec![self.rounds()]
        } else {
            self.runs.clone()
        }
    }
}

fn agreed<T: PartialEq>(mut values: impl Iterator<Item = Option<T>>) -> Option<T> {
    values.all_equal_value().ok().flatten()
}

/// Empty if any list is, since the rest would no longer line up with the rounds.
fn concatenated<'r, T: Clone + 'r>(lists: impl Iterator<Item = &'r Vec<T>> + Clone) -> Vec<T> {
    let are_all_there = lists.clone().all(|list| !list.is_empty());
    lists.filter(|_| are_all_there).flatten().cloned().collect()
}

fn clock(clocks: impl Iterator<Item = Clock>) -> Option<Clock> {
    clocks.reduce(|one, other| Clock {
        unit: one.unit,
        read_cost: one.read_cost.max(other.read_cost),
        resolution: one.resolution.max(other.resolution),
    })
}

fn case(mut runs: Vec<Run<Case>>) -> Case {
    let lengths = runs.iter().flat_map(|run| run.part.run_lengths()).collect();
    let skipped = absences(&runs, |case, label| {
        let is_unasked = !case.arms_asked_for().contains(label);
        let reason = case.skipped.get(label.clone());
        reason.or(is_unasked.then_some("it wasn't asked for"))
    });
    let stalled = absences(&runs, |case, label| case.stalled.get(label.clone()));
    let mut call_tree = CallTree::default();
    for Run { part, .. } in &mut runs {
        let indexes = call_tree.merge(&part.call_tree);
        for round in part.arms.iter_mut().flat_map(|arm| &mut arm.rounds) {
            round.move_samples(&indexes);
        }
    }
    let arms = arms(&mut runs);
    let all = || runs.iter().map(|run| &run.part);
    let params = runs[0].part.params.clone();
    let mtus = all().filter_map(|case| case.device_mtu);
    Case {
        facts: observations::facts(all().map(|case| &case.facts)),
        // Unknown ranks between yes and no.
        reads_past_headers: all()
            .map(|case| case.reads_past_headers)
            .max_by_key(|reads| (*reads == Some(true), reads.is_none()))
            .flatten(),
        broken_by_merging: all()
            .filter_map(|case| case.broken_by_merging.clone())
            .min(),
        excess_pull: all().filter_map(|case| case.excess_pull.clone()).min(),
        program_path: agreed(all().map(|case| case.program_path.clone())),
        written_for: agreed(all().map(|case| case.written_for)),
        has_frags: all().any(|case| case.has_frags),
        differences: union(all().flat_map(|case| case.differences.clone())),
        caveats: union(all().flat_map(|case| case.caveats.clone())),
        sender_clock: clock(all().filter_map(|case| case.sender_clock)),
        skipped,
        stalled,
        coverage: observations::least_coverage(all().filter_map(|case| case.coverage)),
        calls: observations::calls(all().filter_map(|case| case.calls.as_ref())),
        baseline_calls: observations::calls(all().filter_map(|case| case.baseline_calls.as_ref())),
        checked: all()
            .filter_map(|case| case.checked.clone())
            .reduce(observations::checked),
        device_mtu: mtus.max_by_key(|&mtu| (Some(mtu) != params.mtu, mtu)),
        runs: lengths,
        blocks: concatenated(all().map(|case| &case.blocks)),
        looks: all()
            .map(|case| case.looks.clone())
            .max_by_key(Vec::len)
            .unwrap_or_default(),
        job: agreed(all().map(|case| case.job)),
        distances: concatenated(all().map(|case| &case.distances)),
        smt_probe: all()
            .map(|case| case.smt_probe.clone())
            .reduce(smt_probe)
            .flatten(),
        call_tree,
        arms,
        params,
    }
}

/// Why each arm is absent. If that holds for only some of the runs, the reason names them.
fn absences(
    runs: &[Run<Case>],
    reason: for<'c> fn(&'c Case, &ArmName) -> Option<&'c str>,
) -> KeyValues<ArmName> {
    let mut all = KeyValues::default();
    for label in runs
        .iter()
        .flat_map(|run| run.part.arms_asked_for())
        .unique()
    {
        let with_reason = |run| {
            let Run { name, part } = run as &Run<Case>;
            Some((name.clone(), reason(part, &label)?.to_string()))
        };
        let (names, reasons): (Vec<_>, Vec<_>) = runs.iter().filter_map(with_reason).unzip();
        match reasons.iter().min() {
            Some(why) if names.len() == runs.len() => all.set(label, why),
            Some(why) => all.set(label, format!("{why} (in {})", names.join(", "))),
            None => {}
        }
    }
    all
}

fn smt_probe(one: Option<SmtProbing>, other: Option<SmtProbing>) -> Option<SmtProbing> {
    use SmtProbing::{Read, Unread};
    Some(match (one?, other?) {
        (
            Read {
                model,
                peak_ipc,
                ipc_cutoff,
                usual_frequency,
                has_steal_clock,
            },
            Read {
                model: other_model,
                peak_ipc: other_peak_ipc,
                ipc_cutoff: other_cutoff,
                usual_frequency: other_frequency,
                has_steal_clock: other_has_steal_clock,
            },
        ) => {
            // The lowest frequency keeps a slower run's windows in, so the interval covers the difference.
            let known = [usual_frequency, other_frequency]
                .into_iter()
                .filter(|&f| f > 0.0);
            Read {
                model: model.min(other_model),
                peak_ipc: peak_ipc.max(other_peak_ipc),
                ipc_cutoff: ipc_cutoff.max(other_cutoff),
                usual_frequency: known.reduce(f64::min).unwrap_or(0.0),
                has_steal_clock: has_steal_clock && other_has_steal_clock,
            }
        }
        (Unread(one), Unread(other)) => Unread(std::cmp::min_by_key(one, other, |&why| why as u8)),
        (Unread(why), Read { .. }) | (Read { .. }, Unread(why)) => Unread(why),
    })
}

/// Moves the arms out of the runs. An arm gets empty rounds for a run that lacks it, to keep the rounds paired.
fn arms(runs: &mut [Run<Case>]) -> Vec<ArmResult> {
    let cases = runs.iter().map(|run| &run.part);
    let fullest_first = cases.sorted_by_key(|case| std::cmp::Reverse(case.arms.len()));
    let labels = fullest_first
        .flat_map(|case| &case.arms)
        .map(|arm| arm.label.clone());
    let labels = labels.unique().collect_vec();
    let lengths = runs.iter().map(|run| run.part.rounds()).collect_vec();
    let of_label = |label: ArmName| {
        let (mut rounds, mut present) = (Vec::new(), Vec::new());
        for (run, length) in runs.iter_mut().zip(&lengths) {
            let end = rounds.len() + length;
            if let Some(mut arm) = run
                .part
                .arms
                .extract_if(.., |arm| arm.label == label)
                .next()
            {
                rounds.append(&mut arm.rounds);
                let name = run.name.clone();
                present.push(Run { name, part: arm });
            }
            rounds.resize(end, Round::default());
        }
        arm(label, present, rounds)
    };
    labels.into_iter().map(of_label).collect()
}

fn arm(label: ArmName, runs: Vec<Run<ArmResult>>, rounds: Vec<Round>) -> ArmResult {
    let observed = runs.iter().map(|run| (&*run.name, &run.part.observed));
    let observed = observations::of_arm(&observed.collect_vec());
    let runs = runs.into_iter().map(|run| run.part).collect_vec();
    let mut retries = Retries::default();
    runs.iter().for_each(|arm| retries.add(arm.retries));
    ArmResult {
        label,
        // It is the same in all repeats.
        method: runs.iter().find_map(|arm| arm.method),
        observed,
        profile: runs
            .iter()
            .filter_map(|arm| arm.profile.clone())
            .reduce(observations::profile),
        retries,
        outcomes: runs.iter().flat_map(|arm| arm.outcomes.clone()).collect(),
        rounds,
    }
}
