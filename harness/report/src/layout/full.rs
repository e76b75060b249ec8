//! The whole report: the answer and every warning, then the tables of each case, then the set-up.

use std::slice;

use anyhow::Result;

use super::document::{Block, Document};
use super::format::Format;
use super::names::{self, Names};
use super::tables::{changes, costs, counts, spans, sweeps};
use super::{charts, lead_charts, profile, setup, short, words};
use crate::analysis::{Case, Findings};
use hookbench_record::model::{Kind, Question};

pub fn document(findings: &Findings, format: Format) -> Result<Document> {
    let is_page = format == Format::Html;
    let is_one_case = findings.cases.len() == 1;
    let mut document = Document::new(setup::title(findings));
    document.mail = is_page.then(|| short::document(findings).into());

    document.extend(short::answer(findings));
    // One case's own tables hold the answer's figures, but a page folds those away.
    if is_page || !is_one_case || findings.question == Question::DidItChange {
        document.extend(short::table(findings));
        document.extend(profile::in_brief(findings));
    }
    if is_page {
        document.extend(lead_charts::of(findings)?);
    }
    let warnings = words::warnings::of(findings, |_| true);
    document.extend(warnings.into_iter().map(Block::Warning));

    if is_page {
        let graphs = profile::differential_flame_graphs(findings)?;
        document.feature("Differential flame graph", graphs);
    }
    if findings.across.is_some() {
        document.section("Further figures", changes::further(findings));
        if is_page {
            document.section("Plots", charts::side_by_side(findings)?);
        }
    } else if !is_one_case {
        let heading = format!("All {} cases", findings.cases.len());
        document.section(heading, of_sweep(findings, is_page)?);
    }
    let common = setup::Common::of(findings);
    let mut sections = Vec::new();
    for (place, case) in findings.cases.iter().enumerate() {
        let mut blocks = of_case(findings, case, &common, is_page)?;
        blocks.extend(profile::of_case(findings, place, is_page)?);
        sections.push((names::title_of(findings, case), blocks));
    }
    sections.push(("Set-up".into(), common.blocks(format)));
    for (heading, blocks) in sections {
        if is_one_case && format == Format::Text {
            document.extend(blocks);
        } else {
            document.section(heading, blocks);
        }
    }
    Ok(document)
}

/// What a sweep shows beside its answer.
fn of_sweep(findings: &Findings, is_page: bool) -> Result<Vec<Block>> {
    let mut blocks = Vec::new();
    match findings.question {
        Question::CostOfCopy => blocks.extend(sweeps::hooks(findings)),
        Question::WhichHook => blocks.extend(sweeps::copy(findings)),
        Question::DidItChange | Question::WhichMode => {}
    }
    let lines = words::copy::lines(findings, &Names::of_cases(findings));
    blocks.extend(lines.into_iter().map(Block::Paragraph));
    if is_page {
        blocks.extend(charts::by_size(findings)?);
    }
    Ok(blocks)
}

fn of_case(
    findings: &Findings,
    case: &Case,
    common: &setup::Common,
    is_page: bool,
) -> Result<Vec<Block>> {
    let is_compared = findings.across.is_some();
    let is_one_case = findings.cases.len() == 1;
    let mut blocks = Vec::new();
    if !is_one_case {
        blocks.extend(Block::advice(&words::advice::of_case(case)));
        // The lead has a command that serves every case.
        if words::advice::export_command(&findings.cases).is_empty() {
            blocks.extend(words::advice::export_command(slice::from_ref(case)));
        }
    }
    let mut tables = Vec::new();
    if findings.kind == Kind::Tx {
        tables.extend([
            costs::of_modes(findings, slice::from_ref(case)).filter(|_| is_one_case),
            counts::frames(case),
            counts::inspected_frames(case),
        ]);
    }
    if !is_compared {
        if findings.kind == Kind::Run {
            tables.extend([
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
            ]);
        }
        tables.push(spans::latency(case));
    }
    blocks.extend(tables.into_iter().flatten());
    blocks.extend(common.beyond(case));
    if is_page && !is_compared {
        blocks.extend(charts::of_case(case)?);
    }
    Ok(blocks)
}
