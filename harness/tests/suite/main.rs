//! The binary against the real kernel. These need root and what `scripts/setup test` provides;
//! none skips itself. They share two CPUs, so run them with `--test-threads=1`, as `make test` does.

mod captures;
mod devices;
mod faults;
mod guests;
mod hosts;
mod patches;
mod programs;
mod results;
mod run;
mod support;
mod tx;
