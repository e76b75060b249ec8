//! The tables of a report. Each is `None` where it would hold nothing.

pub mod changes;
pub mod costs;
pub mod counts;
pub mod spans;
pub mod sweeps;
