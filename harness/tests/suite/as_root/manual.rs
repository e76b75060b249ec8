//! The guides' commands, as they are written.

use std::fs;

use test_tag::tag;

use crate::pages::Page;
use crate::printed::unwrapped;
use crate::support::{Scratch, private_mounts, repository};

/// A block that begins so takes minutes, or installs packages. So do all of the README's.
const BY_HAND: [&str; 3] = ["scripts/setup ", "hookbench kernel ", "hookbench vm "];
/// The real sudo would find an installed hookbench, and not the one under test.
const SUDO: &str = r#"sudo() { "$@"; }"#;

/// A `text` block shows a part of what the last `sh` block printed on a terminal. The figures differ
/// from run to run, and so may the answer and the later tables. The first table's caption must not.
fn follow(guide: &str, scratch: &Scratch) {
    let path = repository().join(format!("docs/guides/{guide}.md"));
    let mut unshown = None;
    for block in Page::read(&path).code_blocks {
        if block.language == "text" {
            if let Some(printed) = unshown.take().filter(|text: &String| !text.is_empty()) {
                let caption = first_caption(&block.text);
                assert!(printed.contains(&caption), "no {caption} in {printed}");
            }
        } else if !BY_HAND.iter().any(|start| block.text.starts_with(start)) {
            let printed = scratch.on_a_terminal(&format!("set -e; {SUDO}\n{}", block.text));
            unshown = Some(unwrapped(&printed));
        }
    }
}

/// Up to the conditions of the run. Without a table, it is the first line.
fn first_caption(output: &str) -> String {
    let has_columns = |paragraph: &&str| paragraph.lines().any(|line| line.trim().contains("  "));
    let table = output.split("\n\n").find(has_columns).unwrap_or(output);
    unwrapped(table.split(['\n', ';', '(']).next().unwrap())
}

/// It shows a whole cost, which a run beside other tests may not have.
#[tag(root, alone)]
#[test]
fn choose_a_hook() {
    let scratch = Scratch::new();
    std::os::unix::fs::symlink(repository().join("examples"), scratch.path("examples")).unwrap();
    // Its pins and its namespace's name stay out of this machine's.
    private_mounts();
    scratch
        .sh("mount -t bpf none /sys/fs/bpf; mkdir -p /run/netns; mount -t tmpfs none /run/netns")
        .ok();
    follow("choose-a-hook", &scratch);
    assert!(scratch.path("blocklist-tc.o").exists());
}

#[tag(root)]
#[test]
fn measure_the_copy() {
    let scratch = Scratch::new();
    follow("measure-the-copy", &scratch);
    let mail = fs::read_to_string(scratch.path("copy.txt")).unwrap();
    assert!(mail.contains("Linearization costs"), "{mail}");
}

/// A reference result stands in for the one that the slow steps make.
#[tag(root)]
#[test]
fn measure_a_patch() {
    let scratch = Scratch::new();
    let result = repository().join("results/headroom-igb.json.gz");
    fs::copy(result, scratch.path("headroom.json")).unwrap();
    follow("measure-a-patch", &scratch);
}
