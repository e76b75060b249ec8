//! The one module that writes to the terminal: results on stdout, all else on stderr.

use std::io::{IsTerminal, Write};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use nix::sys::stat::fstat;

const STEPS: f64 = 1000.0;
/// Long enough that a default run logs no progress line.
const MIN_LOG_INTERVAL: Duration = Duration::from_secs(8);
/// The interval grows to this fraction of the elapsed time.
const LOG_BACKOFF: f64 = 0.2;

/// Progress as occasional lines, for when stderr is no terminal and can't show the bar.
struct ProgressLog {
    doing: String,
    start: Instant,
    next_line: Instant,
}

static LOG: Mutex<Option<ProgressLog>> = Mutex::new(None);

/// Draws nothing unless stderr is a terminal.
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

/// Progress without a fraction. It goes only to the log, not to the bar.
pub fn working_on(doing: String) {
    if std::io::stderr().is_terminal() {
        return;
    }
    if let Ok(mut log) = LOG.lock() {
        let start = Instant::now();
        let log = log.get_or_insert(ProgressLog {
            doing: String::new(),
            start,
            next_line: start + MIN_LOG_INTERVAL,
        });
        log.doing = doing;
    }
    log_progress();
}

/// Logs a progress line if one is due. Call it during any long wait.
pub fn log_progress() {
    if let Ok(mut log) = LOG.lock()
        && let Some(log) = log.as_mut()
        && Instant::now() >= log.next_line
    {
        let elapsed = log.start.elapsed();
        log.next_line = Instant::now() + elapsed.mul_f64(LOG_BACKOFF).max(MIN_LOG_INTERVAL);
        write_line(format_args!("after {} s: {}", elapsed.as_secs(), log.doing));
    }
}

/// For a guest's serial console, which no one watches.
pub fn hide_progress() {
    BAR.set_draw_target(indicatif::ProgressDrawTarget::hidden());
}

fn clear_progress() {
    BAR.finish_and_clear();
    if let Ok(mut log) = LOG.lock() {
        *log = None;
    }
}

/// Whether stdout is a terminal.
pub fn stdout_is_terminal() -> bool {
    std::io::stdout().is_terminal()
}

/// Whether stdout and stderr end up together: in one file, or probably at one terminal, perhaps
/// through a pipe.
pub fn stdout_joins_stderr() -> bool {
    let (stdout, stderr) = (std::io::stdout(), std::io::stderr());
    let (Ok(out), Ok(errors)) = (fstat(&stdout), fstat(&stderr)) else {
        return false;
    };
    let is_pipe = out.st_mode & libc::S_IFMT == libc::S_IFIFO;
    (out.st_dev, out.st_ino) == (errors.st_dev, errors.st_ino)
        || (stderr.is_terminal() && (stdout.is_terminal() || is_pipe))
}

pub fn note(message: impl std::fmt::Display) {
    clear_progress();
    write_line(message);
}

/// Messages quote untrusted names, so every control character but a newline is blanked.
fn write_line(message: impl std::fmt::Display) {
    let is_unsafe = |c: char| c.is_control() && c != '\n';
    let message = message.to_string().replace(is_unsafe, " ");
    // A failure to write to stderr has nowhere to be reported.
    let _ = writeln!(std::io::stderr(), "{message}");
}

pub fn warn(message: impl std::fmt::Display) {
    note(format_args!("warning: {message}"));
}

/// Writes to stdout. `EPIPE`, as from a pipe to `head`, is not an error.
pub fn print(text: &str) -> Result<()> {
    clear_progress();
    let mut stdout = std::io::stdout().lock();
    let written = stdout.write_all(text.as_bytes());
    match written.and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("can't write to standard output"),
    }
}
