//! The errors that decide an exit status, or that callers tell apart.

use std::fmt;

use anyhow::{Context, Result};

/// The command line asks for something that makes no sense: exit status 2.
#[derive(Debug)]
pub struct Usage(String);

impl fmt::Display for Usage {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

pub fn usage(message: impl fmt::Display) -> anyhow::Error {
    Usage(message.to_string()).into()
}

#[macro_export]
macro_rules! ensure_usage {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::error::usage(format!($($message)+)));
        }
    };
}
pub use ensure_usage;

/// A signal asked us to stop.
#[derive(Debug)]
pub struct Interrupted;

impl fmt::Display for Interrupted {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("interrupted")
    }
}

impl std::error::Error for Interrupted {}

/// The user's traffic command has ended, through no fault of its own.
#[derive(Debug)]
pub struct CommandEnded;

impl fmt::Display for CommandEnded {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("the traffic command ended before the measuring did")
    }
}

impl std::error::Error for CommandEnded {}

/// The traffic doesn't get through one arm, though it may through the others.
#[derive(Debug)]
pub struct ArmStalled {
    /// What the arm did, to follow its name.
    pub cause: String,
    /// The error, should no arm be left.
    pub message: String,
}

impl fmt::Display for ArmStalled {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.message)
    }
}

impl std::error::Error for ArmStalled {}

/// Runs a library that may panic on bad input, and keeps its panic off the terminal.
pub fn without_panic<T>(call: impl FnOnce() -> T) -> Option<T> {
    let hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(|_| {}));
    let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(call));
    std::panic::set_hook(hook);
    result.ok()
}

/// For the error about a name that isn't among these.
pub fn it_has(names: &[&str]) -> String {
    match names {
        [] => "(it has none)".into(),
        _ => format!("(it has: {})", names.join(", ")),
    }
}

/// Turns a C-style return value into a result.
pub fn check<T: Into<i64>>(call: &'static str, returned: T) -> Result<i64> {
    let value = returned.into();
    if value < 0 {
        Err(std::io::Error::last_os_error()).context(call)
    } else {
        Ok(value)
    }
}
