//! Plumbing for all the other crates. It knows nothing of BPF.
//!
//! - [`error`] has the errors that callers downcast to, such as an invalid command line.
//! - [`signals`] turns SIGINT and SIGTERM into one of those, so that destructors clean up.
//! - [`files`] reads users' files up to a size limit, and writes ours atomically.
//! - [`terminal`] is the only module that prints.
//! - [`shell`] quotes the commands that reports print.
//! - [`threads`] runs work in parallel.

#[cfg(not(all(target_os = "linux", target_endian = "little")))]
compile_error!("hookbench runs on little-endian Linux");

pub mod error;
pub mod files;
pub mod shell;
pub mod signals;
pub mod terminal;
pub mod threads;
