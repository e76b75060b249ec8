//! Sends real frames to exports that `attach` has installed, and to their originals at generic XDP.
//! The tests in `any_kernel` run here, and again inside each guest.

mod again;
mod any_kernel;
mod attaching;
mod devices;
mod host;
mod older_kernels;
mod this_kernel;

use std::path::PathBuf;
use std::sync::LazyLock;

use crate::support::{Scratch, repository};

/// In a guest, which has no compiler: the folder that [`PREPARED`] was copied to.
const PREPARED_VARIABLE: &str = "HOOKBENCH_TEST_PREPARED";

/// The objects.
pub static PREPARED: LazyLock<PathBuf> = LazyLock::new(|| {
    if let Some(folder) = std::env::var_os(PREPARED_VARIABLE) {
        return folder.into();
    }
    let scratch = Scratch::new();
    let sources =
        "deployed stages chains neighbours core features mapping firewall differences relocated";
    for source in sources.split(' ') {
        scratch.compile(source, "-g -DSIZED");
    }
    let source = |name: &str| repository().join(format!("harness/tests/bpf/{name}.c"));
    scratch.compile_file(&source("stages"), "-g -DREJECTED", "rejected.o");
    scratch.compile_file(&source("deployed"), "-g -DDYNPTR", "dynptr.o");
    scratch.compile_file(&source("differences"), "-g -DKFUNCS", "kfuncs.o");
    let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("prepared");
    scratch
        .sh(&format!("mkdir -p '{0}'; cp *.o '{0}'", folder.display()))
        .ok();
    folder
});
