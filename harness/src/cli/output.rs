//! Where a measurement goes: the result file, the report and the flame graph.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};

use super::commands::FormatArg;
use super::redact;
use crate::engine::Observer;
use crate::error::Interrupted;
use crate::files::{self, Destination};
use crate::record::{self, Record};
use crate::report::{self, Format, Rendered};
use crate::terminal;

#[derive(clap::Args)]
pub struct Output {
    #[command(flatten)]
    pub format: FormatArg,
    /// Where to save the result; gzip if the name ends in .gz
    /// [default: a new name under results/, or in the current folder]
    #[arg(long, short, value_name = "FILE.json", help_heading = "Output")]
    pub output: Option<PathBuf>,
}

impl Output {
    /// Checks this and the command's other outputs against its inputs.
    pub fn require_apart(&self, other_outputs: &[&Path], inputs: &[PathBuf]) -> Result<()> {
        let flame_graph = self.output.as_deref().map(svg_beside);
        let mut outputs = other_outputs.to_vec();
        outputs.extend(self.output.iter().chain(&flame_graph).map(PathBuf::as_path));
        files::require_apart(&outputs, inputs)
    }

    /// Runs a measurement, then saves and shows all that it finished, whether or not it failed.
    pub fn deliver(
        &self,
        command: &str,
        measure: impl FnOnce(&mut Record, &mut dyn Observer) -> Result<()>,
    ) -> Result<Record> {
        let path = self.output.clone().unwrap_or_else(|| new_name(command));
        let destination = Destination::new(&path)?;
        let mut record = Record::new(redact::command_line(arguments()));
        let outcome = measure(&mut record, &mut Saver::to(&destination));
        record.complete = outcome.is_ok();
        if record.cases.is_empty() {
            if outcome
                .as_ref()
                .is_err_and(|error| error.is::<Interrupted>())
            {
                return Err(Interrupted).context("no round had finished, so nothing is saved");
            }
            return outcome.map(|()| record);
        }
        let record = redact::record(&record, arguments())?;
        let saved = save(&record, &destination);
        let shown = self.show(&record, &destination);
        saved?;
        outcome?;
        shown?;
        Ok(record)
    }

    fn show(&self, record: &Record, destination: &Destination) -> Result<()> {
        let format = self.format.format;
        print(report::of_record(record, format)?, format)?;
        if !destination.is_stream {
            write_flame_graph(record, &svg_beside(&destination.path))?;
        }
        Ok(())
    }
}

fn arguments() -> impl Iterator<Item = String> {
    std::env::args_os()
        .skip(1)
        .map(|word| word.to_string_lossy().into())
}

fn save(record: &Record, destination: &Destination) -> Result<()> {
    record::file::write(record, destination)?;
    let what = if record.complete {
        "the result"
    } else {
        "the finished rounds"
    };
    terminal::note(format_args!(
        "saved {what} in {}",
        destination.path.display()
    ));
    Ok(())
}

/// Shows progress, and saves the cases so far, so that a kill costs little more than one.
pub struct Saver<'a> {
    destination: Option<&'a Destination>,
    next_save: Instant,
}

impl<'a> Saver<'a> {
    /// Rewriting the file after every case would make a long sweep quadratic. So each save is
    /// followed by a pause of this many times its length.
    const PAUSE_PER_SAVE: u32 = 50;

    pub fn nowhere() -> Self {
        Self {
            destination: None,
            next_save: Instant::now(),
        }
    }

    fn to(destination: &'a Destination) -> Self {
        // A stream can be written only once.
        if destination.is_stream {
            return Self::nowhere();
        }
        Self {
            destination: Some(destination),
            next_save: Instant::now(),
        }
    }
}

impl Observer for Saver<'_> {
    fn progress(&mut self, fraction: f64, doing: String) {
        terminal::progress(fraction, doing);
    }

    fn checkpoint(&mut self, record: &Record) -> Result<()> {
        let start = Instant::now();
        if let Some(destination) = self.destination
            && start >= self.next_save
        {
            record::file::write(&redact::record(record, arguments())?, destination)?;
            let took = start.elapsed().max(Duration::from_millis(1));
            self.next_save = Instant::now() + took * Self::PAUSE_PER_SAVE;
        }
        Ok(())
    }
}

/// A person at a terminal sees the warnings in the text. Otherwise they go to stderr too.
pub fn print(rendered: Rendered, format: Format) -> Result<()> {
    let are_seen = matches!(format, Format::Text | Format::Mail) && std::io::stdout().is_terminal();
    if !are_seen {
        for warning in &rendered.warnings {
            terminal::warn(warning);
        }
    }
    terminal::print(&rendered.text)
}

fn new_name(command: &str) -> PathBuf {
    let seconds = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs();
    let name = format!("hookbench-{command}-{seconds}-{}.json", std::process::id());
    let folder = Path::new("results");
    if folder.is_dir() {
        folder.join(name)
    } else {
        name.into()
    }
}

fn svg_beside(result: &Path) -> PathBuf {
    let name = result.to_string_lossy();
    let stem = name.trim_end_matches(".gz").trim_end_matches(".json");
    format!("{stem}.svg").into()
}

fn write_flame_graph(record: &Record, path: &Path) -> Result<()> {
    if let Some(svg) = report::profile::flame_graph_of_all(record)? {
        Destination::new(path)?.write(svg.as_bytes())?;
        terminal::note(format_args!("saved the flame graph in {}", path.display()));
    }
    Ok(())
}
