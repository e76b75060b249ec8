//! The one module that writes to the terminal: results on stdout, all else on stderr.

use std::io::Write;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};

const STEPS: f64 = 1000.0;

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
    BAR.set_message(doing);
}

/// For a terminal that is only a log.
pub fn hide_progress() {
    BAR.set_draw_target(indicatif::ProgressDrawTarget::hidden());
}

fn clear_progress() {
    BAR.finish_and_clear();
}

/// Users' names pass through here, so no control character but a newline does.
pub fn note(message: impl std::fmt::Display) {
    clear_progress();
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
