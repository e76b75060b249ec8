//! What the binary prints for saved results, to the byte. After a change that is meant to alter
//! it, run with `UPDATE_EXPECT=1` and read the diff of `tests/snapshots`.

use std::fmt::Write;
use std::path::PathBuf;

use expect_test::expect_file;

use crate::support::{Scratch, files_under, fixture, repository};

fn assert_snapshot(name: &str, text: &str) {
    expect_file![repository().join("harness/tests/snapshots").join(name)].assert_eq(text);
}

fn printed(arguments: &str) -> String {
    Scratch::new().hookbench(arguments).ok()
}

fn assert_mail_and_text(name: &str, arguments: &str) {
    let mut snapshot = String::new();
    for format in ["mail", "text"] {
        let text = printed(&format!("{arguments} --format {format}"));
        write!(snapshot, "=== {format}\n{text}").unwrap();
    }
    assert_snapshot(&format!("{name}.txt"), &snapshot);
}

/// The settings get a line of their own wherever they change.
fn assert_csv(name: &str, arguments: &str) {
    let mut csv = String::new();
    let mut settings = None;
    for row in printed(&format!("{arguments} --format csv")).lines() {
        let mut cells: Vec<&str> = row.split(',').collect();
        let own = cells.remove(3);
        if settings.replace(own) != Some(own) {
            writeln!(csv, "# {own}").unwrap();
        }
        writeln!(csv, "{}", cells.join(",")).unwrap();
    }
    assert_snapshot(&format!("{name}.csv"), &csv);
}

/// Of the page, only its captions.
fn assert_other_formats(name: &str, arguments: &str) {
    assert_csv(name, arguments);
    assert_snapshot(
        &format!("{name}.md"),
        &printed(&format!("{arguments} --format markdown")),
    );

    let page = printed(&format!("{arguments} --format html"));
    let captions = page.split("<figcaption>").skip(1);
    let captions = captions.filter_map(|rest| Some(rest.split_once('<')?.0.trim()));
    assert_snapshot(
        &format!("{name}.captions"),
        &(captions.collect::<Vec<_>>().join("\n") + "\n"),
    );
}

fn sample() -> PathBuf {
    fixture("format-1.json")
}

#[test]
fn the_reference_results() {
    for path in files_under(&repository().join("results"), ".json.gz") {
        let name = path.file_prefix().unwrap().to_str().unwrap();
        assert_mail_and_text(name, &format!("report '{}'", path.display()));
    }
}

/// They have a profile of shares alone, rounds at two distances, and two kernels.
#[test]
fn results_that_the_release_saved() {
    for name in ["released-tx", "released-remote", "released-kernels"] {
        let report = format!("report '{}'", fixture(&format!("{name}.json.gz")).display());
        assert_mail_and_text(name, &report);
        assert_other_formats(name, &report);
    }
}

/// The snapshots have the values that the release itself gives for them.
#[test]
fn the_last_results_of_format_1() {
    for name in ["run", "baseline", "tap", "tx"].map(|name| format!("format-1-564164e-{name}")) {
        assert_csv(
            &name,
            &format!("report '{}'", fixture(&format!("{name}.json.gz")).display()),
        );
    }
}

#[test]
fn the_sample_of_format_1() {
    let report = format!("report '{}'", sample().display());
    assert_mail_and_text("format-1", &report);
    assert_other_formats("format-1", &report);
}

#[test]
fn comparisons() {
    let sample = sample().display().to_string();
    let same = format!("compare '{sample}' '{sample}'");
    assert_mail_and_text("compare-same", &same);
    let results = repository().join("results").display().to_string();
    let methods =
        format!("compare '{results}/knob.json.gz' '{results}/knob-prelinearized.json.gz'");
    assert_mail_and_text("compare-methods", &methods);
    for name in ["patch-sweep", "three-kernels"] {
        let report = format!("report '{}'", fixture(&format!("{name}.json.gz")).display());
        assert_mail_and_text(name, &report);
    }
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
