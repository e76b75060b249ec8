//! Rewrites BPF objects between XDP and tc. An object goes in and an object comes out, with no
//! need for root or a kernel.
//!
//! ```no_run
//! use hookbench_record::model::{Family, Pull};
//! use hookbench_rewrite::Selection;
//! use hookbench_rewrite::export::{self, ExportOptions};
//!
//! let program = Selection::open("firewall.o:filter", Family::Xdp)?;
//! let export = export::for_tc(&program, &ExportOptions::pulling(Pull::Needed))?;
//! std::fs::write("firewall-tc.o", export.bytes)?;
//! # anyhow::Ok(())
//! ```
//!
//! An [`Object`] is an ELF file, and a [`Selection`] is one program in it. [`export::for_tc`]
//! takes that through four steps:
//!
//! 1. [`unlinked`] decodes the program and its subprograms into [`bytecode::Bytecode`].
//! 2. [`bytecode::usage`] analyses what it does with a packet. That decides which rows of
//!    `HookDifference`, the table of XDP and tc differences, apply.
//! 3. [`bytecode::to_tc`] translates context fields and helper calls, [`bytecode::pull`] makes the
//!    program pull what it needs, and [`bytecode::adapter`] adds what the kernel does around generic
//!    XDP. A use of the context that they can't follow is refused.
//! 4. [`export`] writes a new object, with the original's maps and BTF.
//!
//! To translate another helper, add its row to `bytecode/helpers.rs`. If it takes more than a few
//! instructions, write it as a function in `programs/bpf/shims.bpf.c` and name that in the row.

pub mod btf;
pub mod bytecode;
pub mod declared;
pub mod definition;
pub mod elf;
pub mod export;
pub mod facts;
pub mod lines;
pub mod object;
pub mod scalar;
mod selection;
pub mod unlinked;

pub use self::object::Object;
pub use definition::MapDefinition;
pub use lines::source_line;
pub use scalar::hex;
pub use selection::Selection;
