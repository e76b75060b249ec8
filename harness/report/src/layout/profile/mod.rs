//! Profiles: where two costs differ, what the copy and the program are made of, and each arm's stacks.

mod arms;
mod contrasts;
mod flames;
mod parts;
mod words;

use anyhow::Result;
use itertools::Itertools;

use super::document::Block;
use crate::analysis::{Contrast, Findings, Rank};
pub use flames::{differential_flame_graphs, flame_graph_of_all, is_our_flame_graph};
use hookbench_record::model::Question;

/// How many functions or lines a table lists.
const IN_BRIEF: usize = 5;
const IN_FULL: usize = 15;

/// For the short form: the top rows of the tables that bear on the question.
pub(super) fn in_brief(findings: &Findings) -> Vec<Block> {
    let profiles = &findings.profiles;
    let Some(headline) = ranked(findings, Rank::Headline).next() else {
        if findings.question == Question::DidItChange && !profiles.costs.is_empty() {
            let why = "No functions are compared, as no arm has a like profile on both sides.";
            return vec![Block::Paragraph(why.into())];
        }
        let first = profiles.costs.first();
        let dearest = first.and_then(|costs| arms::dearest(findings, costs, IN_BRIEF));
        let program = first.and_then(|costs| parts::lines(findings, &[costs], IN_BRIEF));
        return dearest.into_iter().chain(program).collect();
    };
    let functions = || contrasts::by_function(findings, headline, IN_BRIEF);
    let blocks = match findings.question {
        Question::DidItChange if findings.versions.is_some() => {
            vec![contrasts::by_line(findings, headline, IN_BRIEF).or_else(functions)]
        }
        Question::DidItChange => vec![functions()],
        Question::CostOfCopy => {
            let split = parts::of_the_copy(findings, &profiles.copies.iter().collect_vec());
            let is_sweep = findings.cases.len() > 1 && split.is_some();
            vec![split, functions().filter(|_| !is_sweep)]
        }
        Question::WhichHook | Question::WhichMode => {
            let sides = [&headline.before, &headline.after].into_iter();
            let sides = sides.filter_map(|arm| profiles.costs_of(arm.case, &arm.label));
            vec![
                functions(),
                parts::lines(findings, &sides.collect_vec(), IN_BRIEF),
            ]
        }
    };
    blocks.into_iter().flatten().collect()
}

/// All that there is about the case at this place.
pub(super) fn of_case(findings: &Findings, case: usize, is_page: bool) -> Result<Vec<Block>> {
    let profiles = &findings.profiles;
    let mut blocks = Vec::new();
    for (rank, most) in [(Rank::Headline, IN_FULL), (Rank::Further, IN_BRIEF)] {
        for contrast in ranked(findings, rank).filter(|of| of.after.case == case) {
            if findings.question == Question::DidItChange {
                blocks.push(contrasts::by_line(findings, contrast, most));
            }
            blocks.push(contrasts::by_function(findings, contrast, most));
        }
    }
    let copies = profiles.copies.iter().filter(|copy| copy.case == case);
    blocks.push(parts::of_the_copy(findings, &copies.collect_vec()));

    let costs = profiles.costs.iter().filter(|costs| costs.of.case == case);
    let newer = costs.clone().filter(|costs| !costs.of.label.is_baseline());
    let newer = newer.collect_vec();
    blocks.push(parts::lines(findings, &newer, IN_FULL));
    blocks.push(parts::helpers(findings, &newer, IN_FULL));
    if profiles.contrasts.is_empty() {
        blocks.extend(costs.map(|costs| arms::dearest(findings, costs, IN_FULL)));
    }

    let mut blocks = blocks.into_iter().flatten().collect_vec();
    for arm in &findings.cases[case].arms {
        if let Some(stacks) = &arm.stacks {
            let costs = profiles.costs_of(case, &arm.label);
            blocks.extend(arms::chosen(findings, &arm.label, stacks, costs));
            if is_page {
                blocks.push(flames::of_arm(&arm.label, stacks)?);
            }
        }
    }
    Ok(blocks)
}

fn ranked(findings: &Findings, rank: Rank) -> impl Iterator<Item = &Contrast> {
    let all = findings.profiles.contrasts.iter();
    all.filter(move |contrast| contrast.rank == rank)
}
