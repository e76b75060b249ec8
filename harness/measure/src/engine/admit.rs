//! Finds out which of a plan's arms can run, by trying each on a quiet link.

use anyhow::Result;

use super::driver::{Admission, Driver, Tools, Trial};
use crate::host::Request;
use crate::plan::Plan;
use hookbench_base::error::{Interrupted, Usage};
use hookbench_net::machine;
use hookbench_record::model::{Hook, Label, PassKind};
use hookbench_record::{ArmResult, Case, Profile, Warning};

/// Adds each arm to `case`, as one to measure or as one that is skipped. Returns their trials.
pub fn admit_arms(
    plan: &Plan,
    driver: &mut dyn Driver,
    tools: &mut Tools,
    case: &mut Case,
    warnings: &mut Vec<Warning>,
) -> Result<Vec<Trial>> {
    let mut trials = Vec::new();
    let mut first_reason = None;
    for label in &plan.arms {
        // To the gate, a version that no longer loads is an answer.
        let is_judged = plan.effort.limit.is_some()
            && !label.is_baseline()
            && plan.arms.contains(&label.for_baseline());
        let must_run = plan.arms_were_named && !is_judged;
        match driver.admit(tools, label) {
            Ok(admission) => trials.push(add_arm(case, warnings, label, admission)),
            Err(error) if error.is::<Usage>() || error.is::<Interrupted>() => return Err(error),
            // Too few descriptors are no fault of the arm's, and no reason to go on without it.
            Err(error) if must_run || machine::is_out_of_files(&error) => {
                return Err(error.context(format!("{label} can't run")));
            }
            Err(error) => {
                case.skipped.set(label.clone(), format!("{error:#}"));
                first_reason.get_or_insert(error);
            }
        }
    }
    if let Some(newer) = &plan.only_loaded
        && let Err(error) = driver.admit(tools, newer)
    {
        tools.timer.check_for_signal()?;
        // With rounds for the baseline and none for it, the result shows that it no longer works.
        let older = newer.for_baseline();
        if let Ok(admission) = driver.admit(tools, &older) {
            trials.push(add_arm(case, warnings, &older, admission));
            case.skipped.set(newer.clone(), format!("{error:#}"));
        }
    }
    let is_only_a_baseline = trials.iter().all(|trial| trial.arm == Hook::None.into());
    match first_reason {
        Some(reason) if is_only_a_baseline => Err(driver.nothing_admitted(reason)),
        _ => Ok(trials),
    }
}

/// Gives a profiled pass to each trial that has one without the marker. `case` has their arms.
pub fn admit_profiler(
    functions: &[String],
    tools: &mut Tools,
    trials: &mut [Trial],
    case: &mut Case,
) -> Result<()> {
    let request = Request::DescribeProfile(functions.to_vec());
    let profile: Profile = tools.hosts.local().ask(request)?;
    tools.profile_scale = profile.scale;
    for (trial, arm) in trials.iter_mut().zip(&mut case.arms) {
        if trial.passes.contains(&PassKind::Unmarked) {
            trial.passes.push(PassKind::Profiled);
            arm.profile = Some(profile.clone());
        }
    }
    Ok(())
}

fn add_arm(
    case: &mut Case,
    all_warnings: &mut Vec<Warning>,
    label: &Label,
    admission: Admission,
) -> Trial {
    let Admission {
        method,
        version,
        passes,
        resets_link,
        observed,
        facts,
        differences,
        caveats,
        warnings,
    } = admission;
    all_warnings.extend(warnings);
    case.arms.push(ArmResult {
        method,
        observed,
        ..ArmResult::new(label.clone())
    });
    case.facts.merge(&facts);
    case.caveats.extend(caveats);
    case.caveats.sort();
    case.caveats.dedup();
    case.differences.extend(differences);
    case.differences.sort();
    case.differences.dedup();
    Trial {
        arm: label.arm.clone(),
        method,
        version,
        case: 0,
        passes,
        resets_link,
    }
}
