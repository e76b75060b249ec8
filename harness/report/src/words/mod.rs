//! The sentences of a report.

pub mod advice;
pub mod causes;
pub mod changes;
pub mod commands;
pub mod copy;
pub mod diagnostics;
pub mod figures;
pub mod gate;
pub mod headline;
pub mod replay;
