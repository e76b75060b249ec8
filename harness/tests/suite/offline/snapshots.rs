//! What the binary prints for saved results, to the byte. After a change that is meant to alter
//! it, run with `UPDATE_EXPECT=1` and read the diff of `tests/snapshots`.

use std::fmt::Write;
use std::path::PathBuf;

use expect_test::expect_file;

use crate::support::{Scratch, files_under, fixture, repository};

/// These formats are kept whole. The others are too large for that, and are kept as checksums.
const KEPT_WHOLE: [&str; 3] = ["mail", "text", "markdown"];
const KEPT_AS_CHECKSUMS: [&str; 3] = ["csv", "html", "json"];

fn assert_snapshot(name: &str, text: &str) {
    expect_file![repository().join("harness/tests/snapshots").join(name)].assert_eq(text);
}

/// Standard output, and then standard error.
fn printed(arguments: &str) -> String {
    let outcome = Scratch::new().hookbench(arguments).exits(0, &[]);
    format!("{}--- stderr\n{}", outcome.stdout, outcome.stderr)
}

fn assert_every_format(name: &str, arguments: &str) {
    let mut snapshot = String::new();
    for format in KEPT_AS_CHECKSUMS {
        let text = printed(&format!("{arguments} --format {format}"));
        let mut checksum = flate2::Crc::new();
        checksum.update(text.as_bytes());
        writeln!(
            snapshot,
            "=== {format}: {} bytes, CRC {:08x}",
            text.len(),
            checksum.sum()
        )
        .unwrap();
    }
    for format in KEPT_WHOLE {
        let text = printed(&format!("{arguments} --format {format}"));
        write!(snapshot, "=== {format}\n{text}").unwrap();
    }
    assert_snapshot(&format!("{name}.txt"), &snapshot);
}

fn sample() -> PathBuf {
    fixture("format-1.json")
}

#[test]
fn the_reference_results() {
    for path in files_under(&repository().join("results"), ".json.gz") {
        let name = path.file_prefix().unwrap().to_str().unwrap();
        assert_every_format(name, &format!("report '{}'", path.display()));
    }
}

#[test]
fn the_sample_of_format_1() {
    let report = format!("report '{}'", sample().display());
    assert_every_format("format-1", &report);
    assert_snapshot("format-1.csv", &printed(&format!("{report} --format csv")));
}

#[test]
fn comparisons() {
    let sample = sample().display().to_string();
    assert_every_format(
        "compare-repeats",
        &format!("compare '{sample}' '{sample},{sample}'"),
    );
    let results = repository().join("results").display().to_string();
    let methods =
        format!("compare '{results}/knob.json.gz' '{results}/knob-prelinearized.json.gz'");
    assert_every_format("compare-methods", &methods);
}

#[test]
fn the_help() {
    let mut help = String::new();
    for command in [
        "", "run", "check", "export", "tx", "report", "compare", "vm", "kernel", "doctor",
    ] {
        let text = Scratch::new()
            .sh(&format!("COLUMNS=100 hookbench {command} --help"))
            .ok();
        write!(help, "=== {command}\n{text}").unwrap();
    }
    assert_snapshot("help.txt", &help);
}
