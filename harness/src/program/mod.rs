//! From an object file to a program that the kernel has loaded for one hook.
//!
//! `Object` reads the ELF file, and `export` rewrites an XDP program into an object for tc. A linker
//! relocates an object and creates its maps, and `Instance` adds the instruments and loads it.

mod blocks;
mod calls;
pub mod declared;
mod definition;
pub mod elf;
pub mod export;
mod fill;
mod instance;
mod kfuncs;
mod lines;
mod link;
mod link_aya;
mod link_libbpf;
mod linked;
pub mod maps;
mod object;
pub mod presets;
mod scalar;
mod trace;
mod types;
mod unlinked;
mod written;

pub use crate::bytecode::calls::Counted;
pub use crate::bytecode::frame::Variant;
pub use blocks::BlockCounters;
pub use calls::CallCounters;
pub use definition::Definition;
pub use instance::{ADDED_FUNCTION, Instance};
pub use lines::source_line;
pub use linked::{Linked, Shape};
pub use object::{Object, Selection};
pub use presets::Presets;
pub use scalar::hex;
pub use trace::Trace;

pub use link_libbpf::capture_log;
