//! Against the real kernel, with what `scripts/setup test` provides. Each test's `#[tag]` says what
//! it needs, and .config/nextest.toml explains the tags.

mod browser;
mod budgets;
mod cable;
mod cache;
mod captures;
mod check;
mod deployed;
mod devices;
mod drivers;
mod export;
mod faults;
mod gate;
mod guests;
mod hosts;
mod labels;
mod machines;
mod machines_booted;
mod manual;
mod messages;
mod one_guest;
mod outcomes;
mod paced;
mod profiles;
mod programs;
mod queues;
mod quiet;
mod reports;
mod restoring;
mod roles;
mod run;
mod tx;
mod undone;
mod work;
mod workloads;
