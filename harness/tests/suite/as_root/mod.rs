//! Against the real kernel. These need root and what `scripts/setup test` provides. They share
//! the CPUs, so run them with `--test-threads=1`, as `make test` does.

mod browser;
mod cache;
mod captures;
mod devices;
mod faults;
mod guests;
mod hosts;
mod outcomes;
mod programs;
mod run;
mod tx;
