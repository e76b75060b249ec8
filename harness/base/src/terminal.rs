//! The one module that writes to the terminal: results on stdout, all else on stderr.

use std::fs::File;
use std::io::{IsTerminal, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};

const STEPS: f64 = 1000.0;
/// A default run ends before its log gets a line.
const SHORTEST_SILENCE: Duration = Duration::from_secs(8);
/// Longer work gets its lines further apart, by this share of the time that it has taken.
const SILENCE_PER_TIME_TAKEN: f64 = 0.2;

/// The work in hand, for a log, which can't show the bar.
struct Log {
    doing: String,
    start: Instant,
    next_line: Instant,
}

static LOG: Mutex<Option<Log>> = Mutex::new(None);

/// It draws nothing unless stderr is a terminal.
static BAR: LazyLock<ProgressBar> = LazyLock::new(|| {
    let style = ProgressStyle::with_template("[{bar:24}] {percent:>3}% {wide_msg}")
        .expect("the template is valid");
    ProgressBar::new(STEPS as u64).with_style(style.progress_chars("=> "))
});

pub fn progress(fraction: f64, doing: String) {
    if BAR.is_finished() {
        BAR.reset();
    }
    BAR.set_position((fraction * STEPS) as u64);
    working_on(format!("{:.0}%, {doing}", 100.0 * fraction));
    BAR.set_message(doing);
}

/// Progress for a log alone, where there is no fraction to give.
pub fn working_on(doing: String) {
    if std::io::stderr().is_terminal() {
        return;
    }
    if let Ok(mut log) = LOG.lock() {
        let start = Instant::now();
        let log = log.get_or_insert(Log {
            doing: String::new(),
            start,
            next_line: start + SHORTEST_SILENCE,
        });
        log.doing = doing;
    }
    log_progress();
}

/// Writes a line about the work in hand, if one is due. Whatever waits for long calls this.
pub fn log_progress() {
    if let Ok(mut log) = LOG.lock()
        && let Some(log) = log.as_mut()
        && Instant::now() >= log.next_line
    {
        let taken = log.start.elapsed();
        log.next_line =
            Instant::now() + taken.mul_f64(SILENCE_PER_TIME_TAKEN).max(SHORTEST_SILENCE);
        write_line(format_args!("after {} s: {}", taken.as_secs(), log.doing));
    }
}

/// For a terminal that no one watches.
pub fn hide_progress() {
    BAR.set_draw_target(indicatif::ProgressDrawTarget::hidden());
}

fn clear_progress() {
    BAR.finish_and_clear();
    if let Ok(mut log) = LOG.lock() {
        *log = None;
    }
}

/// Whether a person sees standard output as it is written.
pub fn is_watched() -> bool {
    std::io::stdout().is_terminal()
}

/// Whether standard output ends up beside standard error: in the same place, or through a pipe that
/// is likely to end at the same terminal.
pub fn streams_meet() -> bool {
    let about = |stream: BorrowedFd| {
        File::from(stream.try_clone_to_owned().ok()?)
            .metadata()
            .ok()
    };
    let (stdout, stderr) = (std::io::stdout(), std::io::stderr());
    let (Some(out), Some(errors)) = (about(stdout.as_fd()), about(stderr.as_fd())) else {
        return false;
    };
    (out.dev(), out.ino()) == (errors.dev(), errors.ino())
        || (stderr.is_terminal() && (stdout.is_terminal() || out.file_type().is_fifo()))
}

pub fn note(message: impl std::fmt::Display) {
    clear_progress();
    write_line(message);
}

/// Users' names pass through here, so no control character but a newline does.
fn write_line(message: impl std::fmt::Display) {
    let message = message
        .to_string()
        .replace(|c: char| c.is_control() && c != '\n', " ");
    // With stderr gone there is no one left to tell.
    let _ = writeln!(std::io::stderr(), "{message}");
}

pub fn warn(message: impl std::fmt::Display) {
    note(format_args!("warning: {message}"));
}

/// A reader that leaves early, as `head` does, is no failure.
pub fn print(text: &str) -> Result<()> {
    clear_progress();
    let mut stdout = std::io::stdout().lock();
    match stdout
        .write_all(text.as_bytes())
        .and_then(|()| stdout.flush())
    {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("can't write to standard output"),
    }
}
