//! Sends real frames to exports that `attach` has installed, and to their originals at generic XDP.
//! The tests in `any_kernel` run here, and again inside each guest.

mod again;
mod any_kernel;
mod attaching;
mod devices;
mod host;
mod late;
mod live;
mod older_kernels;
mod this_kernel;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use crate::support::{Scratch, provided, repository};

/// In a guest, which has no compiler: the folder that [`PREPARED`] was copied to.
const PREPARED_VARIABLE: &str = "HOOKBENCH_TEST_PREPARED";

/// The objects. Each test is a process, and the first of a run compiles them for all.
pub static PREPARED: LazyLock<PathBuf> = LazyLock::new(|| {
    if let Some(folder) = std::env::var_os(PREPARED_VARIABLE) {
        return folder.into();
    }
    let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("prepared");
    let run = std::env::var("NEXTEST_RUN_ID").unwrap_or(std::process::id().to_string());
    let stamp = folder.with_extension("run");
    let lock = File::create(folder.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    if fs::read_to_string(&stamp).ok().as_ref() != Some(&run) {
        compile_into(&folder);
        fs::write(stamp, run).unwrap();
    }
    folder
});

fn compile_into(folder: &Path) {
    let scratch = Scratch::new();
    let sources = "deployed stages chains neighbours core features mapping firewall differences relocated late peeks budgets live uncopyable sparse";
    for source in sources.split(' ') {
        scratch.compile(source, "-g -DSIZED");
    }
    let source = |name: &str| repository().join(format!("harness/tests/bpf/{name}.c"));
    scratch.compile_file(&source("stages"), "-g -DREJECTED", "rejected.o");
    scratch.compile_file(&source("deployed"), "-g -DDYNPTR", "dynptr.o");
    scratch.compile_file(&source("differences"), "-g -DKFUNCS", "kfuncs.o");
    for (flags, object) in [
        ("-g -DBYTES=448 -DTAIL", "tail448.o"),
        ("-g -DBYTES=504 -DTAIL", "tail504.o"),
        ("-g -DBYTES=504 -DPUSH", "push504.o"),
        ("-g -DBYTES=504", "stack504.o"),
    ] {
        scratch.compile_file(&source("stack"), flags, object);
    }
    scratch.compile_file(&source("live"), "-g -DLOADER", "loader.o");
    scratch.compile_file(&source("live"), "-g -DREORDERED", "reordered.o");
    scratch.compile_file(
        &source("live"),
        "-g -DWANTED=9 -DVERDICT=XDP_TX",
        "new-default.o",
    );
    let text = fs::read_to_string(source("live")).unwrap();
    scratch.write("live.c", text.replacen("hits++", "hits--", 1));
    scratch.compile_file(&scratch.path("live.c"), "-g", "edited.o");
    let (folder, tools) = (folder.display(), provided("xdp-tools").join("usr"));
    let tools = tools.display();
    scratch
        .sh(&format!(
            "mkdir -p '{folder}'; cp *.o '{tools}'/lib/*/bpf/*udp.o '{tools}'/lib/*/bpf/xdp-dispatcher.o \
             '{tools}/sbin/xdp-filter' '{folder}'"
        ))
        .ok();
}
