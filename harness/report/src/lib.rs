//! [`Findings`] in, text out. It has the findings' wording, tables and plots, decides nothing, and needs no kernel.
//!
//! ```text
//! Findings --short, full--> Document --render--> text, Markdown, HTML
//!     +-----csv-----------> CSV, JSON
//! ```
//!
//! [`of`] is the way in. A [`document::Document`] is a list of blocks that knows no format, and `check`
//! and `attach` print through one too. `words` has the sentences, `tables` and `charts` the figures,
//! and `names` tells cases apart by the settings in which they differ.
//!
//! The tests make up records whose truth is known, and so cover the analysis as well.

mod charts;
mod csv;
pub mod document;
mod footer;
mod format;
mod full;
mod lead_charts;
mod names;
pub mod numbers;
pub mod profile;
pub mod render;
mod setup;
mod short;
mod tables;
#[cfg(test)]
mod tests;
mod titles;
mod words;

pub use csv::facts_as_csv;
pub use format::Format;
pub use words::gate::at_the_gate;
pub use words::replay::commands as replay_commands;

use anyhow::Result;

use hookbench_analysis::Findings;

/// The report, and its warnings for stderr.
pub struct Rendered {
    pub text: String,
    pub warnings: Vec<String>,
}

/// JSON here is the CSV's rows. The record crate writes the result file itself.
pub fn of(findings: &Findings, format: Format) -> Result<Rendered> {
    let text = match format {
        Format::Csv => csv::as_csv(findings)?,
        Format::Json => csv::as_json(findings)?,
        Format::Mail => render::document(&short::document(findings), format),
        _ => render::document(&full::document(findings, format)?, format),
    };
    let warnings = words::diagnostics::warnings(findings);
    Ok(Rendered { text, warnings })
}
