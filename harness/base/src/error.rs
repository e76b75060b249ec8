//! The errors that decide an exit status, or that callers downcast to.

use anyhow::{Context, Result};
use thiserror::Error;

/// An invalid command line: exit status 2.
#[derive(Debug, Error)]
#[error("{0}")]
pub struct UsageError(String);

pub fn usage(message: impl ToString) -> anyhow::Error {
    UsageError(message.to_string()).into()
}

/// Like `anyhow::ensure!`, with a usage error.
#[macro_export]
macro_rules! ensure_usage {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::error::usage(format!($($message)+)));
        }
    };
}
pub use ensure_usage;

/// SIGINT, SIGTERM or SIGHUP has arrived.
#[derive(Debug, Error)]
#[error("interrupted")]
pub struct Interrupted;

/// The user's traffic command has exited successfully, but too early.
#[derive(Debug, Error)]
#[error("the traffic command ended before the measuring did")]
pub struct CommandEnded;

/// No traffic gets through one arm. The other arms may still work.
#[derive(Debug, Error)]
#[error("{message}")]
pub struct ArmStalled {
    /// What the arm did, worded to follow its name in a sentence.
    pub cause: String,
    /// The error to show if no working arm is left.
    pub message: String,
}

/// Calls a library that may panic on bad input. A panic prints nothing, and returns `None`.
pub fn without_panic<T>(call: impl FnOnce() -> T) -> Option<T> {
    let hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(|_| {}));
    let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(call));
    std::panic::set_hook(hook);
    result.ok()
}

/// Lists the valid names, for the end of an error about an unknown one.
pub fn list_of_available(names: &[&str]) -> String {
    match names {
        [] => "(it has none)".into(),
        _ => format!("(it has: {})", names.join(", ")),
    }
}

/// Turns a C function's negative return value into the error in `errno`.
pub fn check_errno<T: Into<i64>>(call: &'static str, returned: T) -> Result<i64> {
    match returned.into() {
        ..0 => Err(std::io::Error::last_os_error()).context(call),
        value => Ok(value),
    }
}
