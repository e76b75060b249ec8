//! libFuzzer on the target that TARGET names. `fuzz/run` builds and starts it.
#![no_main]

use std::sync::LazyLock;

use hookbench::fuzzing::{TARGETS, Target};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let wanted = std::env::var("TARGET").expect("TARGET names a target");
    TARGETS
        .iter()
        .find(|(name, _)| *name == wanted)
        .expect("there is no such target")
        .1
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes));
