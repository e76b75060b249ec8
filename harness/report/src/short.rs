//! The short form: the answer to the question that was asked, one table, the top of any profile,
//! the warnings that matter, the set-up and the command.

use super::document::{Block, Document};
use super::format::Format;
use super::tables::{changes, costs, spans, sweeps};
use super::{footer, profile, words};
use hookbench_analysis::Findings;
use hookbench_record::model::Question;

pub fn document(findings: &Findings) -> Document {
    let mut document = with_answer(findings);
    match (&findings.cases[..], findings.deciding().count()) {
        // With GRO off and on, the answer may compare any two rows.
        (both @ [_, _], 1) if findings.question == Question::WhichHook => {
            document.extend(both.iter().filter_map(costs::with_gro_state));
        }
        _ => document.extend(table(findings)),
    }
    document.extend(profile::in_brief(findings));
    let warnings = words::diagnostics::of(findings, Format::Mail);
    document.extend(warnings.into_iter().map(Block::Warning));
    document.push(footer::block(findings));
    document
}

/// How every report starts: any notice of a shared core, the answer, and the commands that act on it.
pub fn with_answer(findings: &Findings) -> Document {
    let mut document = Document::new(match findings.across {
        Some(_) => "hookbench: before and after".into(),
        None => format!("hookbench {}", findings.kind),
    });
    document.extend(words::diagnostics::shared_core(findings).map(Block::Advice));
    document.extend(Block::advice(&match findings.question {
        Question::DidItChange => words::changes::of(findings),
        Question::WhichHook | Question::WhichMode => words::advice::of(findings),
        Question::CostOfCopy => [words::copy::of(findings), words::advice::of(findings)].concat(),
    }));
    document.extend(words::commands::export(findings.deciding()));
    document.extend(words::commands::with_gro(findings));
    document
}

/// The table that supports the answer.
pub fn table(findings: &Findings) -> Option<Block> {
    match (findings.question, &findings.cases[..]) {
        (Question::DidItChange, _) => changes::answer(findings),
        (Question::CostOfCopy, [case]) => spans::of_the_copy(case),
        (Question::CostOfCopy, _) => sweeps::copy(findings),
        (Question::WhichHook, [case]) => costs::of_hooks(case),
        (Question::WhichHook, _) => sweeps::hooks(findings),
        (Question::WhichMode, _) => costs::of_modes(findings),
    }
}
