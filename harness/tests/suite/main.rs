//! Tests of the binary. None skips itself.

mod as_root;
mod offline;
mod printed;
mod support;
