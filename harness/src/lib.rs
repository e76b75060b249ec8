//! The `hookbench` command. Its interface is the command line and the result file;
//! docs/architecture.md is the map of what is inside.

#[cfg(not(all(target_os = "linux", target_endian = "little")))]
compile_error!("hookbench runs on little-endian Linux");

mod arm;
mod bytecode;
mod check;
mod child;
mod cli;
mod doctor;
mod error;
mod files;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
mod kernel;
mod machine;
mod packets;
mod pcap;
mod peer;
mod plan;
mod probe;
mod program;
mod record;
mod report;
mod runner;
mod signals;
mod stats;
mod sys;
mod terminal;
mod testbed;
mod traffic;
mod vm;

/// Runs the command that the process's arguments name.
pub fn main() -> std::process::ExitCode {
    cli::main()
}
