//! Exports that are attached by the commands that `export` prints, and set against their originals
//! under generic XDP. The tests in `any_kernel` run here, and again inside each guest.

mod any_kernel;
mod host;
mod this_kernel;

use std::path::PathBuf;
use std::sync::LazyLock;

use super::guests::kernels;
use crate::support::{Scratch, provided, repository, side_by_side};

/// In a guest, which has no compiler: the folder that [`PREPARED`] was copied to.
const PREPARED_VARIABLE: &str = "HOOKBENCH_TEST_PREPARED";

/// The objects, and in `tcx` a bpftool that knows TCX.
static PREPARED: LazyLock<PathBuf> = LazyLock::new(|| {
    if let Some(folder) = std::env::var_os(PREPARED_VARIABLE) {
        return folder.into();
    }
    let scratch = Scratch::new();
    let sources = "deployed stages chains neighbours core features mapping firewall";
    for source in sources.split(' ') {
        scratch.compile(source, "-g -DSIZED");
    }
    let source = |name: &str| repository().join(format!("harness/tests/bpf/{name}.c"));
    scratch.compile_file(&source("stages"), "-g -DREJECTED", "rejected.o");
    scratch.compile_file(&source("deployed"), "-g -DDYNPTR", "dynptr.o");
    let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("prepared");
    let bpftool = provided("bpftool/7.5/usr/sbin/bpftool");
    scratch
        .sh(&format!(
            "mkdir -p '{0}/tcx'; cp *.o '{0}'; cp '{1}' '{0}/tcx'",
            folder.display(),
            bpftool.display()
        ))
        .ok();
    folder
});

#[test]
fn all_that_holds_on_every_distribution_kernel_too() {
    let suite = std::env::current_exe().unwrap();
    let name = suite.file_name().unwrap().display();
    let script = format!(
        "{PREPARED_VARIABLE}=/out {name} --test-threads=1 deployed::any_kernel > printed 2>&1\n\
         dmesg | grep -A 5 -e WARNING: -e BUG: > complaints\n\
         rm -r *.o tcx"
    );
    let boot = repository().join("harness/tests/guest/boot");
    let (prepared, suite, boot) = (PREPARED.display(), suite.display(), boot.display());
    side_by_side(kernels(), |kernel| {
        let scratch = Scratch::new();
        scratch.write("script", &script);
        scratch
            .sh(&format!(
                "cp -r '{prepared}' given; TOOLS='bash {suite}' '{boot}' '{kernel}' script tun"
            ))
            .ok();
        let printed = scratch.sh("cat printed").exits(0, &["test result: ok"]);
        assert!(!printed.says("ok. 0 passed"));
        assert_eq!(scratch.sh("cat complaints").ok(), "");
    });
}

#[test]
fn run_finds_that_the_firewall_in_stages_lets_nothing_through_on_any_kernel() {
    let guests = kernels().into_iter();
    let guests = guests.map(|kernel| format!("vm --kernel '{kernel}' --clock instructions --"));
    let run = |start: String| {
        let figures = Scratch::new().measure(&format!(
            "{start} run --program '{}'/{} --tail-call 'stages[0]=second_stage' \
             --map 'is_closed[0]=1' --hooks cls_bpf --traffic udp-stream --generator builtin",
            PREPARED.display(),
            host::FIREWALL
        ));
        assert!(figures.get("cls_bpf", "outcome offered") > 0.0);
        assert_eq!(figures.get("cls_bpf", "outcome delivered"), 0.0);
    };
    run(String::new());
    side_by_side(guests, run);
}
