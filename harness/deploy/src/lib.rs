//! Deploys an *export*: an XDP program that has been rewritten for tc.
//!
//! For the `export` command, [`verify`] passes the new object to this kernel's verifier, and
//! [`instructions`] says how to use it. [`attach`] has the commands `attach` and `detach`.
//!
//! `attach` finds the `Original`, the running program that the export replaces. A `MapPlan` says which
//! of its maps are shared and which are copied. That gives a `LoadedExport`, and until then nothing
//! has been changed. The maps are then pinned in a `PinDir`, the device's offloads are set, and the
//! program is attached first at ingress. The device's `AttachState` records all that for `detach`.

pub mod attach;
pub mod instructions;
mod verify;

pub use verify::verified_export;
