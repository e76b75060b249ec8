//! From an object file to a program that the kernel has loaded for one hook.
//!
//! `Object` reads the ELF file, and `export` rewrites an XDP program into an object for tc. A linker
//! relocates an object and creates its maps, and `Instance` adds the instruments and loads it.

mod blocks;
mod calls;
pub mod events;
mod fill;
mod instance;
mod kfuncs;
mod link;
mod link_aya;
mod link_libbpf;
mod linked;
pub mod maps;
pub mod presets;
#[cfg(test)]
mod tests;
mod trace;
mod types;
mod written;

pub use blocks::BlockCounters;
pub use calls::CallCounters;
pub use instance::{ADDED_FUNCTION, Instance};
pub use linked::{Linked, Shape};
pub use presets::Presets;
pub use trace::Trace;

pub use link_libbpf::capture_log;
