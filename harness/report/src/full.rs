//! The whole report: the answer and every warning, then the tables of each case, then the set-up.

use std::slice;

use anyhow::Result;

use super::document::{Block, Document};
use super::format::Format;
use super::setup::SharedSetUp;
use super::tables::{changes, costs, counts, spans, sweeps};
use super::{charts, lead_charts, names, profile, short, words};
use hookbench_analysis::{CaseFindings, Findings};
use hookbench_record::model::{Kind, Question};

pub fn document(findings: &Findings, format: Format) -> Result<Document> {
    let is_page = format == Format::Html;
    let is_one_case = findings.cases.len() == 1;
    let mut document = short::with_answer(findings);
    // One case's own tables hold the answer's figures, but a page folds those away.
    if is_page || !is_one_case || findings.question == Question::DidItChange {
        document.extend(short::tables(findings));
        document.extend(profile::in_brief(findings));
    }
    if is_page {
        document.mail = Some(short::document(findings).into());
        document.extend(lead_charts::of(findings)?);
    }
    let warnings = words::diagnostics::warnings(findings);
    document.extend(warnings.into_iter().map(Block::Warning));

    if is_page {
        let heading = "Differential flame graph";
        document.featured = Some(heading);
        document.section(heading, profile::differential_flame_graphs(findings)?);
    }
    if findings.across.is_some() {
        document.section("Further figures", changes::secondary(findings));
        if is_page {
            document.section("Plots", charts::side_by_side(findings)?);
        }
    } else if !is_one_case {
        let heading = format!("All {} cases", findings.cases.len());
        document.section(heading, of_sweep(findings, is_page)?);
    }
    let mut add_section = |heading: String, blocks| match format {
        Format::Text if is_one_case => document.extend(blocks),
        _ => document.section(heading, blocks),
    };
    let shared = SharedSetUp::of(findings);
    for case in &findings.cases {
        let mut blocks = [
            advice(findings, case),
            tables(findings, case),
            shared.beyond(case),
        ]
        .concat();
        if is_page && findings.across.is_none() {
            blocks.extend(charts::of_case(case)?);
        }
        blocks.extend(profile::of_case(findings, case, is_page)?);
        add_section(names::title_of(findings, case), blocks);
    }
    let notes = words::diagnostics::notes(findings).into_iter();
    let notes = notes.map(|note| Block::Paragraph(format!("Note: {note}")));
    let hint = words::diagnostics::how_to_get_quiet_times(findings)
        .map(|hint| Block::Paragraph(format!("Note: {hint}")));
    add_section(
        "Set-up".into(),
        notes.chain(hint).chain(shared.blocks(format)).collect(),
    );
    Ok(document)
}

/// What a sweep shows beside its answer.
fn of_sweep(findings: &Findings, is_page: bool) -> Result<Vec<Block>> {
    let mut blocks = Vec::from_iter(match findings.question {
        Question::CostOfCopy => sweeps::hooks(findings),
        Question::WhichHook => sweeps::copy(findings),
        Question::DidItChange | Question::WhichMode => None,
    });
    blocks.extend(words::copy::fits(findings).map(Block::Paragraph));
    if is_page {
        blocks.extend(charts::by_size(findings)?);
    }
    Ok(blocks)
}

/// For one case of a sweep. It gets an export command unless the answer has one that serves every case.
fn advice(findings: &Findings, case: &CaseFindings) -> Vec<Block> {
    if case
        .advice
        .as_ref()
        .is_some_and(|advice| advice.superseded_by.is_some())
    {
        return Vec::new();
    }
    let is_sweep = findings.deciding().count() > 1;
    let mut blocks =
        Vec::from_iter(Block::advice(&words::advice::of_case(case)).filter(|_| is_sweep));
    if words::commands::export(findings.deciding()).is_empty() {
        blocks.extend(words::commands::export(slice::from_ref(case)));
    }
    blocks
}

fn tables(findings: &Findings, case: &CaseFindings) -> Vec<Block> {
    let tables = match findings.kind {
        Kind::Tx => vec![
            (findings.cases.len() == 1)
                .then(|| costs::of_modes(findings))
                .flatten(),
            counts::frames(case),
            counts::inspected_frames(case),
        ],
        Kind::Run if findings.across.is_some() => Vec::new(),
        Kind::Run => vec![
            costs::of_hooks(case),
            spans::entry(case),
            spans::total(case),
            counts::skbs(case),
            counts::verdicts(case),
            spans::by_verdict(case),
            counts::outcomes(case),
            counts::events(case),
            counts::paths(case),
            spans::per_cpu(case),
        ],
    };
    let latency = spans::latency(case).filter(|_| findings.across.is_none());
    tables.into_iter().flatten().chain(latency).collect()
}
