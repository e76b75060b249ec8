//! Building kernels, and booting them to measure inside.

pub mod build;
mod bzimage;
mod trailer;
pub mod vm;
