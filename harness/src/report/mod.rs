//! From records to what people read. Pure, and tested with made-up rounds.
//!
//! A report is first a [`Document`], which a renderer then lays out as text, Markdown or HTML.

mod advice;
mod charts;
pub mod compare;
mod csv;
pub mod document;
mod doubts;
mod numbers;
pub mod profile;
mod rates;
pub mod render;
mod run;
mod setup;
#[cfg(test)]
mod tests;

pub use csv::facts_as_csv;

use anyhow::Result;

use crate::record::{self, Kind, Record};
use crate::stats::Summary;
use compare::Comparison;
use document::{Block, Document};

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    /// ASCII within 72 columns, for mail and commit messages
    Text,
    Markdown,
    /// One tidy table of every figure
    Csv,
    /// The result file itself
    Json,
    /// One self-contained page with plots
    Html,
}

/// A case with its figures worked out.
struct Analysed<'a> {
    case: &'a record::Case,
    arms: Vec<Summary<'a>>,
}

impl<'a> Analysed<'a> {
    fn all(record: &'a Record) -> Vec<Self> {
        record
            .cases
            .iter()
            .map(|case| Self { case, arms: Summary::of_case(case, &record.clock) })
            .collect()
    }

    fn arm(&self, label: &str) -> Option<&Summary<'a>> {
        self.arms.iter().find(|summary| summary.arm.label == label)
    }
}

/// The report, and its warnings for stderr.
pub struct Rendered {
    pub text: String,
    pub warnings: Vec<String>,
}

/// A record that holds several kernels is shown as their comparison.
pub fn of_record(record: &Record, format: Format) -> Result<Rendered> {
    let kernels = record.by_kernel();
    let mut rendered = match format {
        _ if kernels.len() > 1 => Comparison::new(&kernels)?.render(format)?,
        Format::Csv | Format::Json => {
            let cases = Analysed::all(record);
            let text = if format == Format::Csv {
                csv::write(csv::rows(&cases, record.clock.unit, None))?
            } else {
                String::new()
            };
            Rendered { text, warnings: warnings(record, &cases) }
        }
        _ => rendered(format, |with_charts| document(record, with_charts))?,
    };
    if format == Format::Json {
        rendered.text = record::file::to_json(record)?;
    }
    Ok(rendered)
}

fn rendered(format: Format, build: impl Fn(bool) -> Result<Document>) -> Result<Rendered> {
    let document = build(format == Format::Html)?;
    Ok(Rendered { text: render::document(&document, format), warnings: document.warnings() })
}

fn warnings(record: &Record, cases: &[Analysed]) -> Vec<String> {
    record.warnings.iter().cloned().chain(cases.iter().flat_map(doubts::warnings)).collect()
}

fn document(record: &Record, with_charts: bool) -> Result<Document> {
    let (cases, unit) = (Analysed::all(record), record.clock.unit);
    let common = setup::common_facts(record);
    let mut document =
        Document::new(format!("hookbench {}", if record.kind == Kind::Run { "run" } else { "tx" }));
    if cases.len() > 1 {
        document.extend(advice::overview(&cases, record.kind, unit));
        document.extend(if with_charts {
            charts::by_size(&cases, record.kind, unit)?
        } else {
            Vec::new()
        });
    }
    for analysed in &cases {
        document.push(Block::Heading(setup::title(&analysed.case.params)));
        let (tables, advice) = match record.kind {
            Kind::Run => (run::tables(analysed, unit), advice::for_run(analysed, unit)),
            Kind::Tx => (rates::tx_tables(analysed, unit), advice::for_tx(analysed, unit)),
        };
        document.extend(tables);
        document.extend(advice.map(Block::Advice));
        document.extend(doubts::warnings(analysed).into_iter().map(Block::Warning));
        document.extend(setup::notes(analysed.case, &common));
        if with_charts {
            document.extend(charts::of_arms(
                &analysed.arms.iter().map(|s| (s.arm.label.clone(), s)).collect::<Vec<_>>(),
                &record.clock,
            )?);
        }
        for arm in &analysed.case.arms {
            document.extend(profile::blocks(arm, with_charts)?);
        }
    }
    document.extend(setup::blocks(record, &common));
    Ok(document)
}
