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
mod linearization;
mod mail;
mod numbers;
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
    warnings.extend(cases.iter().flat_map(warnings::of_case));
    Ok(Rendered { text, warnings })
}

fn document(record: &Record, cases: &[Analysed], with_charts: bool) -> Result<Document> {
    let common_facts = setup::common_facts(record);
    let mut document = Document::new(format!("hookbench {}", record.kind));
    if cases.len() > 1 {
        let overview = overview::of(cases, record.kind, record.clock.unit);
        document.extend(answer(&overview.sentences));
        document.push(Block::Heading(format!("All {} cases", cases.len())));
        document.extend(overview.tables);
        if with_charts {
            document.extend(charts::by_size(cases, record.kind, record.clock.unit)?);
        }
    }
    for case in cases {
        let heading = Block::Heading(setup::title(case.params()));
        let answer = answer(&advice::for_case(case, record.kind));
        // Nothing comes ahead of the report's own answer.
        document.extend(match cases {
            [_] => [answer, Some(heading)].into_iter().flatten(),
            _ => [Some(heading), answer].into_iter().flatten(),
        });
        document.extend(match record.kind {
            Kind::Run => run::tables(case),
            Kind::Tx => rates::tx_tables(case),
        });
        document.extend(warnings::of_case(case).into_iter().map(Block::Warning));
        document.extend(setup::notes(case, &common_facts));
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

fn answer(sentences: &[String]) -> Option<Block> {
    (!sentences.is_empty()).then(|| Block::Advice(sentences.join(" ")))
}
