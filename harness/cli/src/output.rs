//! Where a measurement goes: the result file, the report and the flame graph.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, anyhow};

use super::print::FormatArg;
use super::redact;
use hookbench_analysis::Findings;
use hookbench_base::error::Interrupted;
use hookbench_base::files::{self, Destination, FileKind};
use hookbench_base::{shell, terminal};
use hookbench_measure::engine::Observer;
use hookbench_record::Record;
use hookbench_report::{Format, replay_commands};

#[derive(clap::Args)]
pub struct Output {
    #[command(flatten)]
    pub format: FormatArg,
    /// Where to save the result; gzip if the name ends in .gz
    ///
    /// [default: a new name under results/, or in the current folder]
    #[arg(long, short, value_name = "FILE.json", help_heading = "Output")]
    pub output: Option<PathBuf>,
}

impl Output {
    /// Checks this and the command's other outputs against its inputs.
    pub fn require_apart(&self, other_outputs: &[&Path], inputs: &[PathBuf]) -> Result<()> {
        let mut outputs = other_outputs.to_vec();
        outputs.extend(self.output.as_deref());
        files::require_distinct(&outputs, inputs)
    }

    /// Runs a measurement, then saves and shows all that it finished, whether or not it failed.
    pub fn deliver(
        &self,
        command: &str,
        measure: impl FnOnce(&mut Record, &mut dyn Observer) -> Result<()>,
    ) -> Result<Findings> {
        let path = self.output.clone().unwrap_or_else(|| new_name(command));
        let destination = Destination::new(&path, hookbench_record::file::RESULT)?;
        let mut record = Record::new(redact::command_line(arguments()));
        let outcome = measure(&mut record, &mut Saver::to(&destination));
        record.complete = outcome.is_ok();
        if record.cases.is_empty() {
            return Err(match outcome {
                Err(error) if error.is::<Interrupted>() => {
                    error.context("no round had finished, so nothing is saved")
                }
                Err(error) => error,
                Ok(()) => anyhow!("no round had finished, so nothing is saved"),
            });
        }
        let record = redact::record(&record, arguments())?;
        let saved = save(&record, &destination);
        let shown = self.show(&record, &destination);
        saved?;
        outcome?;
        shown
    }

    fn show(&self, record: &Record, destination: &Destination) -> Result<Findings> {
        let findings = Findings::of(record)?;
        let file = (!destination.is_stream).then_some(destination.path.as_path());
        self.format.print(&findings, Some(record), file)?;
        if !matches!(self.format.chosen(), Format::Csv | Format::Json) {
            note_unmasked_commands(&findings, record);
        }
        if let Some(file) = file {
            write_flame_graph(&findings, file)?;
        }
        Ok(findings)
    }
}

fn arguments() -> impl Iterator<Item = String> {
    std::env::args_os()
        .skip(1)
        .map(|word| word.to_string_lossy().into())
}

/// A report may get posted, so its commands lack the addresses and folders that they need to run.
fn note_unmasked_commands(findings: &Findings, record: &Record) {
    let typed = Vec::from_iter(["hookbench".into()].into_iter().chain(arguments()));
    let commands = replay_commands(findings, &shell::line(&typed));
    if commands != replay_commands(findings, &record.command) {
        terminal::note("The report masks addresses and folders. With yours, the commands are:\n");
        for command in commands {
            terminal::note(format_args!("  $ {command}\n"));
        }
    }
}

fn save(record: &Record, destination: &Destination) -> Result<()> {
    hookbench_record::file::write(record, destination)?;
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

/// Shows progress, and saves the blocks so far, so that a killed run loses little more than one.
pub struct Saver<'a> {
    destination: Option<&'a Destination>,
    next_save: Instant,
}

impl<'a> Saver<'a> {
    /// Rewriting the file after every block would make a long run quadratic. So each save is
    /// followed by a pause of this many times its length.
    const PAUSE_PER_SAVE: u32 = 50;

    pub fn nowhere() -> Self {
        Self {
            destination: None,
            next_save: Instant::now(),
        }
    }

    fn to(destination: &'a Destination) -> Self {
        Self {
            // A stream can be written only once.
            destination: (!destination.is_stream).then_some(destination),
            next_save: Instant::now(),
        }
    }
}

impl Observer for Saver<'_> {
    fn progress(&mut self, fraction: f64, doing: String) {
        terminal::progress(fraction, doing);
    }

    fn checkpoint(&mut self, record: &dyn Fn() -> Record) -> Result<()> {
        let start = Instant::now();
        if let Some(destination) = self.destination
            && start >= self.next_save
        {
            hookbench_record::file::write(&redact::record(&record(), arguments())?, destination)?;
            let took = start.elapsed().max(Duration::from_millis(1));
            self.next_save = Instant::now() + took * Self::PAUSE_PER_SAVE;
        }
        Ok(())
    }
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

const FLAME_GRAPH: FileKind = FileKind {
    name: "a flame graph from hookbench",
    matches: |path| {
        hookbench_report::profile::is_our_flame_graph(&files::read_prefix(path, 64 << 10))
    },
};

/// The user hasn't named this file, so it replaces only an earlier flame graph, and otherwise gets a number.
fn write_flame_graph(findings: &Findings, result: &Path) -> Result<()> {
    let Some(svg) = hookbench_report::profile::flame_graph_of_all(findings)? else {
        return Ok(());
    };
    let name = result.to_string_lossy();
    let stem = name.trim_end_matches(".gz").trim_end_matches(".json");
    let mut path = PathBuf::from(format!("{stem}.svg"));
    for number in 2.. {
        if path.symlink_metadata().is_err() || path.is_file() && (FLAME_GRAPH.matches)(&path) {
            break;
        }
        path = format!("{stem}-{number}.svg").into();
    }
    Destination::new(&path, FLAME_GRAPH)?.write(svg.as_bytes())?;
    terminal::note(format_args!("saved the flame graph in {}", path.display()));
    Ok(())
}
