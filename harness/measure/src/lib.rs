//! measure

pub mod engine;
pub mod host;
pub mod plan;
pub mod probe;
