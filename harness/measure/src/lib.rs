//! The measurements behind `run` and `tx`: options go in, and a `Record` comes out.
//!
//! ```text
//! plan ──Plan──> engine ──Request──> host ──> probe, and the crate hookbench-net
//!                  └──> Record
//! ```
//!
//! - [`plan`] turns [`plan::RunOptions`] or [`plan::TxOptions`] into a [`plan::Plan`], and refuses
//!   what is impossible. It does no I/O.
//! - [`engine::measure`] carries a plan out. It only sends requests and waits on an [`engine::Timer`],
//!   so its tests run against a fake host. What differs between `run` and `tx` is its `Driver`.
//! - A [`host::Host`] answers those requests. [`host::local::Local`] makes every change to this
//!   kernel, and the peer crate puts a `Local` behind ssh.
//! - [`probe`] has the instruments: the marker, the counters, the SMT probe and the profiler.
//!
//! The time of a command is divided like this:
//!
//! ```text
//! job           the cases that can share a set-up, and so are measured in the same rounds
//!   block       the rounds on one set-up. Each block has a fresh link, programs and maps
//!     round     every arm of every case, in random order
//!       pass    one arm's share of a round for one purpose: with the marker, without it, and so on
//!         turn  an unbroken part of a pass. The arms' turns are interleaved
//!           window   the time between two readings of the counters
//! ```

pub mod engine;
pub mod host;
pub mod plan;
pub mod probe;
