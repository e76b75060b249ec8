//! From an object file to a program that the kernel has loaded for one hook.
//!
//! libbpf or aya-obj relocates the object and creates its maps, but loads nothing: that gives a
//! [`Linked`]. An [`Instance`] takes the bytecode from there, fills the maps, adds any
//! instrumentation, and loads the result.

pub mod bpftool_json;
pub mod config;
mod counters;
pub mod events;
pub mod export;
pub mod fields;
mod fill;
mod instance;
mod kfuncs;
mod link;
mod link_aya;
mod link_libbpf;
mod linked;
pub mod live;
mod lru;
pub mod maps;
mod tables;
#[cfg(test)]
mod tests;
mod trace;
pub mod types;
mod undo_log;
mod write;

pub use config::ProgramConfig;
pub use counters::{BlockCounters, CallCounters};
pub use instance::{ADDED_FUNCTION, Instance};
pub use link_libbpf::capture_log;
pub use linked::Linked;
pub use trace::Trace;
pub use write::MANY_ENTRIES;
