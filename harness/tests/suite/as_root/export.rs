//! What `export` writes, under Debian's tc and bpftool and beside its original.

use super::guests::kernels;
use crate::support::{Scratch, repository, side_by_side};

const OK: u32 = 0;
const SHOT: u32 = 2;
const REDIRECT: u32 = 7;

/// Each program, and its tc verdict on a 64-byte frame that isn't IP.
const PROGRAMS: [(&str, u32); 14] = [
    ("pass", OK),
    ("drop", SHOT),
    ("parse", OK),
    ("payload", OK),
    ("tx", REDIRECT),
    ("redirect", SHOT),
    ("core.o:relocated", OK),
    ("features.o:globals", OK),
    ("features.o:blocklist", OK),
    ("features.o:dispatch", OK),
    ("mapping.o:head", REDIRECT),
    ("mapping.o:tail", SHOT),
    ("twins.o:counter_xdp", OK),
    ("firewall.o:firewall", OK),
];

fn with_objects() -> Scratch {
    let scratch = Scratch::new();
    for source in ["core", "features", "mapping", "twins", "firewall"] {
        scratch.compile(source, "-g -DSIZED");
    }
    scratch
}

/// The commands under the paragraph that has these words.
fn commands_after(words: &str, printed: &str) -> Option<String> {
    let paragraphs = printed
        .split("\n\n")
        .skip_while(|paragraph| !paragraph.contains(words))
        .skip(1);
    let commands: Vec<&str> = paragraphs
        .map_while(|paragraph| paragraph.strip_prefix("  $ "))
        .collect();
    (!commands.is_empty()).then(|| commands.join("\n") + "\n")
}

/// Fills `given` for `attach-exports`, and returns what that should print.
fn export_all(scratch: &Scratch) -> Vec<String> {
    scratch
        .sh(&format!(
            "mkdir given; cp '{}/harness/tests/guest/attach-exports' given",
            repository().display()
        ))
        .ok();
    let mut lines = Vec::new();
    for (program, verdict) in PROGRAMS {
        let name = program.rsplit(':').next().unwrap();
        let folder = if program.contains(':') { "../" } else { "" };
        let printed = scratch
            .sh(&format!(
                "cd given; hookbench export {folder}{program} --output {name}.o --pull"
            ))
            .ok();
        for tool in ["tc", "bpftool"] {
            let commands = commands_after(&format!("with {tool}"), &printed);
            assert_eq!(
                commands.is_none(),
                (name, tool) == ("dispatch", "tc"),
                "{printed}"
            );
            if let Some(commands) = commands {
                scratch.write(&format!("given/{name}.{tool}"), commands);
                lines.push(format!("{name}.{tool}: Return value: {verdict}"));
            }
        }
    }
    lines
}

#[test]
fn tc_and_bpftool_load_exports_here_and_on_every_distribution_kernel() {
    let exports = with_objects();
    let lines = export_all(&exports);
    let lines: Vec<&str> = lines.iter().map(String::as_str).collect();
    exports
        .sh("cd given; PATH=$PATH:/usr/sbin unshare -nm ./attach-exports")
        .expect(0, &lines);
    side_by_side(kernels(), |kernel| {
        let scratch = Scratch::new();
        scratch.write("script", "./attach-exports > printed 2>&1");
        let (given, guest) = (
            exports.path("given"),
            repository().join("harness/tests/guest"),
        );
        scratch
            .sh(&format!(
                "cp -r '{}' .; PATH=$PATH:/usr/sbin '{}/boot' '{kernel}' script ''",
                given.display(),
                guest.display()
            ))
            .ok();
        scratch.sh("cat printed").expect(0, &lines);
    });
}

#[test]
fn an_export_agrees_with_its_original() {
    let scratch = with_objects();
    scratch.compile("legacy", "");
    scratch.compile("cilium_style", "-g");
    for (program, options) in [
        ("tx", ""),
        ("core.o:relocated", ""),
        (
            "features.o:globals",
            "--set constant=1 --set variable=2 --set zeroed=1",
        ),
        ("features.o:callback", ""),
        (
            "features.o:dispatch",
            "--set variable=2 --tail-call 'stages[2]=bounce'",
        ),
        ("features.o:dispatch", ""),
        ("mapping.o:head", "--set delta=-20"),
        ("mapping.o:devmap", ""),
        ("mapping.o:push_tag", ""),
        ("mapping.o:dynptr", ""),
        ("legacy.o", "--set every=5"),
        ("cilium_style.o:entry", ""),
    ] {
        scratch
            .hookbench(&format!("export {program} --output tc.o --force"))
            .ok();
        scratch
            .hookbench(&format!("check {program} --tc-program tc.o:tc {options}"))
            .expect(0, &["result: agree"]);
    }
}
