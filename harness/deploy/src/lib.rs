//! deploy

pub mod attach;
pub mod instructions;
