//! Building kernels, and booting them to measure inside.

pub mod build;
pub mod vm;
