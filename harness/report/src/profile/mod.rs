//! Profiles: where two costs differ, what the copy and the program are made of, and each arm's stacks.

mod arms;
mod diffs;
mod flames;
mod parts;
mod words;

use anyhow::Result;
use itertools::Itertools;

use super::document::Block;
pub(super) use flames::differential_flame_graphs;
pub use flames::{flame_graph_of_all, is_our_flame_graph};
use hookbench_analysis::thresholds::MAX_PROFILE_ROWS;
use hookbench_analysis::{CaseFindings, Findings, Tier};
use hookbench_record::model::Question;

/// How many functions or lines the short form lists.
const BRIEF_ROWS: usize = 5;

/// For the short form: the top rows of the tables that bear on the question.
pub(super) fn in_brief(findings: &Findings) -> Vec<Block> {
    let profiles = &findings.profiles;
    let Some(first) = profiles.costs.first() else {
        return Vec::new();
    };
    let functions = |diff| diffs::by_function(findings, diff, BRIEF_ROWS);
    let blocks = match (profiles.diffs_in(Tier::Primary).next(), findings.question) {
        (None, Question::DidItChange) => {
            let why = "No functions are compared, as no arm has a like profile on both sides.";
            [Some(Block::Paragraph(why.into())), None]
        }
        (None, _) => [
            arms::costliest(findings, first, BRIEF_ROWS),
            parts::lines(findings, &[first], BRIEF_ROWS),
        ],
        (Some(diff), Question::DidItChange) => {
            let lines =
                diffs::by_line(findings, diff, BRIEF_ROWS).filter(|_| findings.versions.is_some());
            [lines.or_else(|| functions(diff)), None]
        }
        (Some(diff), Question::CostOfCopy) => {
            let split = parts::of_the_copy(findings, &profiles.copies.iter().collect_vec());
            let is_sweep = findings.cases.len() > 1 && split.is_some();
            [split, functions(diff).filter(|_| !is_sweep)]
        }
        (Some(diff), Question::WhichHook | Question::WhichMode) => {
            let sides = [&diff.before, &diff.after].into_iter();
            let sides =
                Vec::from_iter(sides.flat_map(|arm| profiles.costs_of(arm.case, &arm.label)));
            [functions(diff), parts::lines(findings, &sides, BRIEF_ROWS)]
        }
    };
    blocks.into_iter().flatten().collect()
}

/// All that there is about one case.
pub(super) fn of_case(
    findings: &Findings,
    case: &CaseFindings,
    is_page: bool,
) -> Result<Vec<Block>> {
    let profiles = &findings.profiles;
    let mut blocks = Vec::new();
    for (tier, rows) in [
        (Tier::Primary, MAX_PROFILE_ROWS),
        (Tier::Secondary, BRIEF_ROWS),
    ] {
        for diff in profiles
            .diffs_in(tier)
            .filter(|of| of.after.case == case.index)
        {
            if findings.question == Question::DidItChange {
                blocks.extend(diffs::by_line(findings, diff, rows));
            }
            blocks.extend(diffs::by_function(findings, diff, rows));
        }
    }
    let copies = profiles.copies.iter().filter(|of| of.id.case == case.index);
    blocks.extend(parts::of_the_copy(findings, &copies.collect_vec()));

    let costs = profiles.costs.iter().filter(|of| of.id.case == case.index);
    let newer = Vec::from_iter(costs.clone().filter(|of| !of.id.label.is_baseline()));
    blocks.extend(parts::lines(findings, &newer, MAX_PROFILE_ROWS));
    blocks.extend(parts::helpers(findings, &newer, MAX_PROFILE_ROWS));
    if profiles.diffs.is_empty() {
        blocks.extend(costs.flat_map(|of| arms::costliest(findings, of, MAX_PROFILE_ROWS)));
    }
    for arm in &case.arms {
        if let Some(stacks) = &arm.stacks {
            let costs = profiles.costs_of(case.index, &arm.label);
            blocks.extend(arms::inclusive(findings, &arm.label, stacks, costs));
            if is_page {
                blocks.push(flames::of_arm(&arm.label, stacks)?);
            }
        }
    }
    Ok(blocks)
}
