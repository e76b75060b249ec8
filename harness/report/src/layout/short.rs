//! The short form: the answer to the question that was asked, one table, the top of any profile,
//! the warnings that matter, the set-up and the command.

use super::document::{Block, Document};
use super::tables::{changes, costs, spans, sweeps};
use super::{colophon, profile, setup, words};
use crate::analysis::Findings;
use hookbench_record::model::Question;

pub fn document(findings: &Findings) -> Document {
    let mut document = Document::new(setup::title(findings));
    document.extend(answer(findings));
    document.extend(table(findings));
    document.extend(profile::in_brief(findings));
    let warnings = words::warnings::of(findings, |concern| concern.matters);
    document.extend(warnings.into_iter().map(Block::Warning));
    document.push(colophon::block(findings));
    document
}

/// Behind the notice of a shared core, and with the commands that act on it, if there are such.
pub fn answer(findings: &Findings) -> Vec<Block> {
    let sentences = match findings.question {
        Question::DidItChange => words::changes::of(findings),
        Question::WhichHook | Question::WhichMode => words::advice::of(findings),
        Question::CostOfCopy => [words::copy::of(findings), words::advice::of(findings)].concat(),
    };
    let mut blocks = Vec::from_iter(words::windows::shared_core(findings).map(Block::Advice));
    blocks.extend(Block::advice(&sentences));
    blocks.extend(words::advice::export_command(&findings.cases));
    blocks.extend(words::advice::gro_command(findings));
    blocks
}

/// The one that bears the answer out.
pub fn table(findings: &Findings) -> Option<Block> {
    match (findings.question, &findings.cases[..]) {
        (Question::DidItChange, _) => changes::answer(findings),
        (Question::CostOfCopy, [case]) => spans::of_the_copy(case),
        (Question::CostOfCopy, _) => sweeps::copy(findings),
        (Question::WhichHook, [case]) => costs::of_hooks(case),
        (Question::WhichHook, _) => sweeps::hooks(findings),
        (Question::WhichMode, _) => costs::of_modes(findings, &findings.cases),
    }
}
