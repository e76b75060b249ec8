//! The `hookbench` command. Its interface is the command line and the result file;
//! docs/architecture.md is the map of what is inside.

#[cfg(not(all(target_os = "linux", target_endian = "little")))]
compile_error!("hookbench runs on little-endian Linux");

mod analysis;
mod attach;
mod bytecode;
mod check;
mod child;
mod cli;
mod deploy;
mod doctor;
mod engine;
mod error;
mod files;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
mod host;
mod lab;
mod machine;
mod model;
mod packets;
mod pcap;
mod plan;
mod probe;
mod program;
mod record;
mod report;
mod shell;
mod signals;
mod stats;
mod sys;
mod terminal;
mod testbed;
mod traffic;

/// Runs the command that the process's arguments name.
pub fn main() -> std::process::ExitCode {
    cli::main()
}
