//! The short form: the answer to the question that was asked, one table, the top of any profile,
//! the warnings that matter, the set-up and the command.

use itertools::Itertools;

use super::document::{Block, Document};
use super::names::Names;
use super::numbers::framed;
use super::tables::{changes, costs, spans, sweeps};
use super::{footer, profile, words};
use hookbench_analysis::{CaseFindings, Findings};
use hookbench_record::model::Question;

pub fn document(findings: &Findings) -> Document {
    let mut document = with_answer(findings);
    match (&findings.cases[..], findings.deciding().count()) {
        // With GRO off and on, the answer may compare any two rows.
        (both @ [_, _], 1) if findings.question == Question::WhichHook => {
            document.extend(both.iter().filter_map(costs::with_gro_state));
        }
        _ => document.extend(tables(findings)),
    }
    document.extend(profile::in_brief(findings));
    let warnings = words::diagnostics::warnings(findings);
    document.extend(warnings.into_iter().map(Block::Warning));
    document.push(footer::block(findings));
    document
}

/// How every report starts: the answer, and the commands that act on it.
pub fn with_answer(findings: &Findings) -> Document {
    let mut document = Document::new(match findings.across {
        Some(_) => "hookbench: before and after".into(),
        None => format!("hookbench {}", findings.kind),
    });
    let answer = match findings.question {
        Question::DidItChange => words::changes::of(findings),
        Question::WhichHook | Question::WhichMode => words::advice::of(findings),
        Question::CostOfCopy => [words::copy::of(findings), words::advice::of(findings)].concat(),
    };
    let headline = words::headline::of(findings).into_iter();
    let sentences = headline
        .chain(answer)
        .chain(words::replay::shares_that_ran(findings));
    document.extend(Block::advice(&Vec::from_iter(sentences)));
    document.extend(words::commands::export(findings.deciding()));
    document.extend(words::commands::with_gro(findings));
    document.extend(words::replay::blocks(findings));
    document
}

/// The table that supports the answer, or one for each kind of traffic.
pub fn tables(findings: &Findings) -> Vec<Block> {
    if !has_table_for_each_case(findings) {
        return Vec::from_iter(one_table(findings));
    }
    let named = findings.cases.iter().zip(Names::of_cases(findings).all());
    named
        .filter_map(|(case, name)| spans::of_the_copy(&framed("", &name, ": "), case))
        .collect()
}

pub fn has_table_for_each_case(findings: &Findings) -> bool {
    let traffic = |case: &CaseFindings| case.params.traffic.as_ref().map(ToString::to_string);
    findings.question == Question::CostOfCopy && findings.cases.iter().map(traffic).all_unique()
}

fn one_table(findings: &Findings) -> Option<Block> {
    match (findings.question, &findings.cases[..]) {
        (Question::DidItChange, _) => changes::answer(findings),
        (Question::CostOfCopy, _) => sweeps::copy(findings),
        (Question::WhichHook, [case]) => costs::of_hooks(case),
        (Question::WhichHook, _) => sweeps::hooks(findings),
        (Question::WhichMode, _) => costs::of_modes(findings),
    }
}
