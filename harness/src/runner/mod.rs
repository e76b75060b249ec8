//! Carries out a plan. Only this module and those under it touch the kernel.

pub mod bench;
mod counters;
pub mod health;
mod programs;
pub mod run;
mod session;
pub mod sink;
pub mod site;
pub mod station;
#[cfg(test)]
mod tests;
pub mod tx;

pub use session::Session;
