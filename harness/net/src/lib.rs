//! The kernel-facing half of hookbench: it builds links, loads and attaches programs, and sends
//! traffic. It measures and judges nothing. The crates `measure`, `check` and `deploy` do that.
//!
//! A caller goes through four steps:
//!
//! 1. [`testbed::Testbed`] creates a link in private namespaces, or wraps an existing
//!    [`testbed::Device`]. Each change to a device goes on a [`testbed::UndoStack`].
//! 2. [`program::Instance`] links an object for one hook, creates its maps, and fills them from the
//!    user's [`program::ProgramConfig`]. Loading it gives a [`sys::bpf::Program`].
//! 3. [`testbed::Device::attach`] attaches that, and confirms the attachment with the kernel.
//! 4. [`traffic`] sends packets through it, from the CPUs that [`machine::Placement`] has chosen.
//!
//! Dropping any of these releases what it holds, so an error or a signal needs no cleanup code.
//!
//! [`sys`] wraps the system calls that no library does, [`child`] runs other programs, and [`pcap`]
//! reads and writes captures.

pub mod child;
pub mod machine;
pub mod pcap;
pub mod program;
pub mod sys;
pub mod testbed;
mod text;
pub mod traffic;
