//! From records to what people read. Pure, and tested with made-up rounds.
//!
//! A report is first a [`Document`], which a renderer then lays out as text, Markdown or HTML.

mod advice;
mod behaviour;
mod charts;
pub mod compare;
mod csv;
pub mod document;
mod numbers;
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

use crate::model::{Arm, Facts, Kind, Label, Side, Unit, named_values};
use crate::record::{self, Case, Counts, Record};
use crate::stats::Summary;
use compare::Comparison;
use document::{Block, Document};

/// A share of skbs above which something is the rule and not a stray.
const NOTABLE: f64 = 0.01;

named_values! {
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
}

/// A case with its figures worked out.
struct Analysed<'a> {
    case: &'a Case,
    arms: Vec<Summary<'a>>,
    unit: Unit,
}

impl<'a> Analysed<'a> {
    fn all(record: &'a Record) -> Vec<Self> {
        let analyse = |case| Self {
            case,
            arms: Summary::of_case(case, &record.clock),
            unit: record.clock.unit,
        };
        record.cases.iter().map(analyse).collect()
    }

    fn params(&self) -> &'a Facts {
        &self.case.params
    }

    fn labelled(&self, label: &Label) -> Option<&Summary<'a>> {
        self.arms.iter().find(|summary| summary.label() == label)
    }

    /// The arm's first occurrence.
    fn arm(&self, arm: impl Into<Arm>) -> Option<&Summary<'a>> {
        self.labelled(&Label::of(arm))
    }

    /// The receiver's counts in each arm that has them.
    fn receiver_counts(&self) -> impl Iterator<Item = Counts> {
        self.arms
            .iter()
            .filter_map(|summary| summary.counts(Side::Receiver))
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
        Format::Csv => csv::write(&csv::rows(&cases, &Facts::default()))?,
        Format::Json => record::file::to_json(record)?,
        _ => {
            let document = document(record, &cases, format == Format::Html)?;
            return Ok(Rendered::of(&document, format));
        }
    };
    let mut warnings = record.warnings.clone();
    warnings.extend(cases.iter().flat_map(warnings::of_case));
    Ok(Rendered { text, warnings })
}

fn document(record: &Record, cases: &[Analysed], with_charts: bool) -> Result<Document> {
    let common_facts = setup::common_facts(record);
    let mut document = Document::new(format!("hookbench {}", record.kind));
    if cases.len() > 1 {
        document.extend(overview::blocks(cases, record.kind, record.clock.unit));
        if with_charts {
            document.extend(charts::by_size(cases, record.kind, record.clock.unit)?);
        }
    }
    for case in cases {
        document.push(Block::Heading(setup::title(case.params())));
        let (tables, advice) = match record.kind {
            Kind::Run => (run::tables(case), advice::for_run(case)),
            Kind::Tx => (rates::tx_tables(case), advice::for_tx(case)),
        };
        document.extend(tables);
        document.extend(advice.map(Block::Advice));
        document.extend(warnings::of_case(case).into_iter().map(Block::Warning));
        document.extend(setup::notes(case.case, &common_facts));
        if with_charts {
            let arms: Vec<_> = case
                .arms
                .iter()
                .map(|arm| (arm.label().to_string(), arm))
                .collect();
            document.extend(charts::of_arms(&arms, &record.clock)?);
        }
        for arm in &case.case.arms {
            document.extend(profile::blocks(arm, with_charts)?);
        }
    }
    document.extend(setup::blocks(record, &common_facts));
    Ok(document)
}
