//! Explains a difference, reproduces it from fresh maps, and minimizes its packet.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::assumption::Assumption;
use crate::case::TestCase;
use crate::divergence::{Divergence, ExecutionTrace};
use crate::executor::Executor;
use crate::findings::CaseDifference;
use crate::mismatch::{Aspect, FormMismatch};
use crate::program::Execution;
use hookbench_record::model::Family;
use hookbench_record::packets::Addresses;

/// Each step may have to reload the programs, which is slow.
const MINIMIZE_TIMEOUT: Duration = Duration::from_secs(1);

pub fn compare_effects(
    executor: &Executor,
    case: &TestCase,
    runs: &[Execution],
) -> Option<CaseDifference> {
    let mismatch = FormMismatch::in_effects(std::array::from_fn(|form| &runs[form].effects))?;
    Some(explain(executor, case, runs, mismatch))
}

fn compare_maps(
    executor: &Executor,
    case: &TestCase,
    runs: &[Execution],
) -> Result<Option<CaseDifference>> {
    let mismatch = FormMismatch::in_maps(&executor.dump_maps()?, &executor.programs);
    Ok(mismatch.map(|mismatch| explain(executor, case, runs, mismatch)))
}

/// Finds where the traces diverge, and which assumptions would excuse the mismatch.
fn explain(
    executor: &Executor,
    case: &TestCase,
    runs: &[Execution],
    mismatch: FormMismatch,
) -> CaseDifference {
    let forms = [Family::Xdp, Family::Tc].map(|hook| executor.form_at(hook));
    let [xdp, tc] = forms.map(|form| ExecutionTrace {
        program: &executor.programs[form].trace,
        entries: &runs[form].trace,
    });
    let (aspect, frame) = (mismatch.aspect, &case.frames[0]);
    let divergence = Divergence::find(&xdp, &tc, aspect);
    let is_an_export = executor.manifest().is_some();
    let came_for_us = frame.starts_with(&Addresses::PRIVATE.receiver.mac);

    let mut found = CaseDifference::new(case.scenario, mismatch);
    if aspect == Aspect::OtherHost && !came_for_us && !is_an_export {
        found.explained_by.push(Assumption::OwnAddress);
    }
    if divergence.is_a_resize_limit(&xdp.lengths(frame.len()), is_an_export) {
        found.explained_by.push(Assumption::ResizesFit);
    }
    let assumed = &executor.check.assumed;
    found.is_failure = !assumed.iter().any(|name| found.explained_by.contains(name));
    found.divergence = divergence.describe();
    found
}

/// Reproduces a difference from fresh maps, after as few packets as it can: none, the same one, or
/// all of `earlier`.
pub fn reproduce(
    executor: &mut Executor,
    earlier: &[&TestCase],
    case: &TestCase,
    known: &CaseDifference,
) -> Result<Option<CaseDifference>> {
    for earlier in [&[], &[case][..], earlier] {
        executor.reload()?;
        if let Some(mut again) = replay(executor, earlier, case, known)? {
            again.earlier_packets = earlier.len();
            return Ok(Some(again));
        }
    }
    Ok(None)
}

/// Runs `earlier` and then `case`. Returns the difference in `case`, if it is of the same kind as `known`.
fn replay(
    executor: &mut Executor,
    earlier: &[&TestCase],
    case: &TestCase,
    known: &CaseDifference,
) -> Result<Option<CaseDifference>> {
    let _pinned = executor.pin_to_cpu()?;
    for case in earlier {
        executor.run(case)?;
    }
    let runs = executor.run(case)?;
    let found = match known.mismatch.aspect {
        Aspect::Maps => compare_maps(executor, case, &runs)?,
        _ => compare_effects(executor, case, &runs),
    };
    Ok(found.filter(|found| {
        found.mismatch.aspect == known.mismatch.aspect && found.explained_by == known.explained_by
    }))
}

/// Bisects for the shortest payload that still shows the difference. `None` if there is no shorter one.
pub fn minimize(
    executor: &mut Executor,
    case: &TestCase,
    known: &CaseDifference,
) -> Result<Option<(TestCase, CaseDifference)>> {
    let deadline = Instant::now() + MINIMIZE_TIMEOUT;
    let (mut low, mut high) = (case.min_length(), case.frames[0].len());
    let mut length = low;
    while length < high && Instant::now() < deadline {
        // Only a difference in the maps needs fresh ones to show.
        if known.is_in_maps() {
            executor.reload()?;
        }
        match replay(executor, &[], &case.truncated(length), known)? {
            Some(_) => high = length,
            None => low = length + 1,
        }
        length = low.midpoint(high);
    }
    if high == case.frames[0].len() {
        return Ok(None);
    }
    let shortest = case.truncated(high);
    executor.reload()?;
    Ok(replay(executor, &[], &shortest, known)?.map(|found| (shortest, found)))
}

/// From fresh maps, the index of the first case after which the maps differ.
///
/// Dumping large maps after every case would be slow. So a first replay dumps them every sqrt(n)
/// cases, and a second dumps them after each case of the stride that the first has found.
pub fn first_map_difference(
    executor: &mut Executor,
    cases: &[TestCase],
) -> Result<Option<(usize, CaseDifference)>> {
    let mut replay_dumping = |dumps_after: &dyn Fn(usize) -> bool| {
        executor.reload()?;
        let _pinned = executor.pin_to_cpu()?;
        for (index, case) in cases.iter().enumerate() {
            let runs = executor.run(case)?;
            if dumps_after(index)
                && let Some(found) = compare_maps(executor, case, &runs)?
            {
                return Ok(Some((index, found)));
            }
        }
        Ok(None)
    };
    let stride = cases.len().isqrt().max(1);
    let ends_stride = |index: usize| (index + 1).is_multiple_of(stride) || index + 1 == cases.len();
    match replay_dumping(&ends_stride)? {
        Some((last, _)) => replay_dumping(&|index| index + stride > last),
        None => Ok(None),
    }
}
