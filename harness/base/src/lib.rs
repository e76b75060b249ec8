//! What every other crate needs, and none of it about BPF.
//!
//! - [`error`] has the errors that callers tell apart, such as a wrong command line.
//! - [`signals`] turns SIGINT and SIGTERM into one of those, so that destructors clean up.
//! - [`files`] reads users' files within limits, and writes ours in one step.
//! - [`terminal`] is the only module that prints.
//! - [`shell`] quotes the commands that are printed.

#[cfg(not(all(target_os = "linux", target_endian = "little")))]
compile_error!("hookbench runs on little-endian Linux");

pub mod error;
pub mod files;
pub mod shell;
pub mod signals;
pub mod terminal;
