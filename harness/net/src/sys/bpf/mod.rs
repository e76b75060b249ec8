//! The bpf(2) commands.

mod maps;
mod programs;

use std::os::fd::{AsFd, AsRawFd};

pub use maps::*;
pub use programs::*;

/// An options struct of libbpf's, zeroed but for its size and the given fields.
#[macro_export]
macro_rules! options {
    ($kind:ident { $($field:ident: $value:expr),* $(,)? }) => {
        libbpf_sys::$kind {
            sz: size_of::<libbpf_sys::$kind>() as _,
            $($field: $value,)*
            ..Default::default()
        }
    };
}
pub use options;

pub fn fd(object: &impl AsFd) -> i32 {
    object.as_fd().as_raw_fd()
}
