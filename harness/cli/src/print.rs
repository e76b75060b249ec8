//! Prints a report in the format that was asked for, or in the one that suits standard output.

use std::path::Path;

use anyhow::Result;

use super::values::named;
use hookbench_analysis::Findings;
use hookbench_base::shell::{ShellCommand, operand};
use hookbench_base::terminal;
use hookbench_record::Record;
use hookbench_report::Format;

#[derive(clap::Args)]
pub struct FormatArg {
    /// What to print on standard output [default: mail on a terminal, and otherwise text]
    #[arg(long, help_heading = "Output", value_parser = named::<Format>())]
    pub format: Option<Format>,
}

impl FormatArg {
    pub fn chosen(&self) -> Format {
        let for_people = terminal::stdout_is_terminal().then_some(Format::Mail);
        self.format.or(for_people).unwrap_or(Format::Text)
    }

    /// `record` is what JSON shows, if the findings are of one. `saved_as` is where it was just saved.
    pub fn print(
        &self,
        findings: &Findings,
        record: Option<&Record>,
        saved_as: Option<&Path>,
    ) -> Result<()> {
        let format = self.chosen();
        let mut rendered = hookbench_report::of(findings, format)?;
        if let (Format::Json, Some(record)) = (format, record) {
            rendered.text = hookbench_record::file::to_json(record)?;
        }
        if !(format.shows_warnings() && terminal::stdout_joins_stderr()) {
            for warning in &rendered.warnings {
                terminal::warn(warning);
            }
        }
        if self.format.is_none() && format == Format::Mail {
            rendered.text += &match saved_as.map(operand) {
                Some(path) => {
                    let command = ShellCommand::new("hookbench report {} --format text", &[&path]);
                    format!("For every table: {command}\n")
                }
                None => "For every table, add --format text.\n".into(),
            };
        }
        terminal::print(&rendered.text)
    }
}
