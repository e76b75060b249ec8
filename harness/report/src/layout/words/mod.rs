//! The sentences of a report.

pub mod advice;
pub mod changes;
pub mod copy;
pub mod figures;
pub mod gate;
mod observations;
pub mod warnings;
pub mod windows;
