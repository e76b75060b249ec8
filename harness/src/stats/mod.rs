//! From a case's rounds to its figures.

pub mod interval;
mod summary;
pub mod unpaired;

pub use interval::Estimate;
pub use summary::Summary;
