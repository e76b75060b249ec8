//! From records to what people read. Pure, and tested with made-up rounds.
//!
//! A report is first a [`Document`], which a renderer then lays out as text, Markdown or HTML.

mod advice;
mod analysed;
pub mod baseline;
mod behaviour;
mod charts;
pub mod compare;
mod csv;
mod decision;
mod device;
pub mod document;
mod grouping;
mod lead_charts;
mod linearization;
mod mail;
pub mod numbers;
mod outcome;
mod overview;
pub mod profile;
mod ranking;
mod rates;
pub mod render;
mod run;
mod setup;
#[cfg(test)]
mod tests;
mod warnings;

pub use csv::facts_as_csv;

use anyhow::Result;

use crate::model::{Facts, Kind, named_values};
use crate::record::{self, Record};
use analysed::Analysed;
use compare::Comparison;
use document::{Block, Document};

/// A share of skbs above which something is the rule and not a stray.
const NOTABLE: f64 = 0.01;

named_values! {
    pub enum Format {
        /// Every table, in ASCII within 72 columns
        Text,
        /// The finding, its table, the set-up in brief and the command, for a mail or a commit message
        Mail,
        Markdown,
        /// One tidy table of every figure
        Csv,
        /// The result file itself
        Json,
        /// One self-contained page with plots
        Html,
    }
}

/// The report, and its warnings for stderr.
pub struct Rendered {
    pub text: String,
    pub warnings: Vec<String>,
}

impl Rendered {
    fn of(document: &Document, format: Format) -> Self {
        Self {
            text: render::document(document, format),
            warnings: document.warnings(),
        }
    }
}

/// A record that holds several kernels is shown as their comparison.
pub fn of_record(record: &Record, format: Format) -> Result<Rendered> {
    if let Some(kernels) = record.by_kernel() {
        let mut rendered = Comparison::new(&kernels)?.render(format)?;
        if format == Format::Json {
            rendered.text = record::file::to_json(record)?;
        }
        return Ok(rendered);
    }
    let cases = Analysed::all(record);
    let text = match format {
        Format::Csv => csv::write(&csv::with_answer_first(
            csv::rows(&cases, &Facts::default()),
            &cases,
        ))?,
        Format::Json => record::file::to_json(record)?,
        Format::Mail => return Ok(Rendered::of(&mail::document(record, &cases), format)),
        _ => {
            let document = document(record, &cases, format == Format::Html)?;
            return Ok(Rendered::of(&document, format));
        }
    };
    let mut warnings = record.warnings.clone();
    warnings.extend(warnings::of_cases(&cases));
    Ok(Rendered { text, warnings })
}

fn document(record: &Record, cases: &[Analysed], with_charts: bool) -> Result<Document> {
    let common_facts = setup::common_facts(record);
    let mut document = Document::new(format!("hookbench {}", record.kind));
    document.mail = with_charts.then(|| mail::document(record, cases).into());
    document.extend(match cases {
        [case] => lead_of_one(case, record.kind, with_charts)?,
        _ => lead_of_sweep(record, cases, with_charts)?,
    });
    for case in cases {
        document.push(Block::Heading(setup::title(case.params())));
        if cases.len() > 1 {
            document.extend(answer(&advice::for_case(case, record.kind)));
            document.extend(advice::export_command(case));
        }
        document.extend(match record.kind {
            Kind::Run => run::tables(case),
            Kind::Tx => rates::tx_tables(case),
        });
        if cases.len() > 1 {
            let details = warnings::details(case).into_iter();
            document.extend(details.map(|text| Block::Paragraph(format!("Here {text}."))));
        }
        document.extend(setup::notes(case, &common_facts));
        if with_charts {
            document.extend(charts::of_arms(&charts::Drawn::all(case), &record.clock)?);
        }
        for arm in &case.case.arms {
            document.extend(profile::blocks(arm, with_charts)?);
        }
    }
    document.extend(setup::blocks(record, &common_facts));
    let warnings = [setup::warnings(record), warnings::of_cases(cases)].concat();
    document.extend(warnings.into_iter().map(Block::Warning));
    document.gather_warnings();
    Ok(document)
}

/// A page folds the case's tables away, so its lead needs one of its own.
fn lead_of_one(case: &Analysed, kind: Kind, with_charts: bool) -> Result<Vec<Block>> {
    let mut blocks = Vec::from_iter(answer(&advice::for_case(case, kind)));
    blocks.extend(advice::export_command(case));
    if with_charts {
        blocks.extend(mail::main_table(case, kind));
        blocks.extend(lead_charts::of_case(case, kind)?);
    }
    Ok(blocks)
}

/// The lead, and then a section with the other tables that cover every case.
fn lead_of_sweep(record: &Record, cases: &[Analysed], with_charts: bool) -> Result<Vec<Block>> {
    let overview = overview::of(cases, record.kind, record.clock.unit);
    let mut tables = overview.tables.into_iter();
    let mut blocks = Vec::from_iter(answer(&overview.sentences));
    blocks.extend(tables.next());
    let mut more: Vec<Block> = overview
        .remarks
        .into_iter()
        .map(Block::Paragraph)
        .chain(tables)
        .collect();
    if with_charts {
        blocks.extend(lead_charts::of_sweep(cases, overview.question)?);
        more.extend(charts::by_size(cases, record.kind, record.clock.unit)?);
    }
    if !more.is_empty() {
        blocks.push(Block::Heading(format!("All {} cases", cases.len())));
        blocks.extend(more);
    }
    Ok(blocks)
}

fn answer(sentences: &[String]) -> Option<Block> {
    (!sentences.is_empty()).then(|| Block::Advice(sentences.join(" ")))
}
