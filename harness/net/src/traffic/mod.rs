//! Test traffic. A [`FlowSpec`] says what to send, and a [`Flow`] owns the threads and child
//! processes that send and receive it.
//!
//! `start` picks the generator: `netperf`, the built-in `tcp`, or the loops in `datagram`. The
//! sending loop takes its frames from a `FrameSource`: a socket or a tap (`sources`), AF_XDP
//! (`xsk`), a `capture`, or uncached pages (`cold`).

mod capture;
pub mod cold;
pub mod datagram;
mod flow;
pub mod flows;
pub mod netperf;
pub mod policy;
mod quota;
pub mod socket;
pub mod sources;
mod spec;
mod start;
pub mod tcp;
pub mod xsk;

pub use flow::{Flow, Totals};
pub use spec::FlowSpec;
