//! What the fuzzer calls. Each function takes any bytes, and panics only on a bug.

use hookbench_lab::build::{mail, series};
use hookbench_net::{pcap, program};
use hookbench_record::model::{Family, PacketFilter, Pull};
use hookbench_report::Format;
use hookbench_rewrite::export::{self, ExportOptions};
use hookbench_rewrite::{Object, Selection, bytecode};

pub type Target = fn(&[u8]);

pub const TARGETS: [(&str, Target); 7] = [
    ("bytecode", bytecode::fuzz::all_passes),
    ("object", object),
    ("export", export),
    ("capture", capture),
    ("settings", |bytes| {
        settings(&String::from_utf8_lossy(bytes))
    }),
    ("patch", |bytes| {
        drop(mail::parse("patch", bytes).and_then(series::select))
    }),
    ("result", |bytes| result(&String::from_utf8_lossy(bytes))),
];

/// Whatever is written must be an object with the same program in it, now for tc.
fn export(bytes: &[u8]) {
    let Ok(object) = Object::parse("fuzz", bytes.to_vec()) else {
        return;
    };
    for entry in &object.entries {
        let selection = Selection {
            object: object.clone(),
            function: entry.name.clone(),
            written_for: Family::Xdp,
            path: None,
            built_in: None,
        };
        if let Ok(export) = export::for_tc(&selection, &ExportOptions::pulling(Pull::Needed)) {
            let written = Object::parse("written", export.bytes).unwrap();
            assert!(written.entries.iter().any(|entry| entry.section == "tc"));
        }
    }
}

fn object(bytes: &[u8]) {
    program::capture_log();
    if let Ok(object) = Object::parse("object", bytes.into()) {
        object.may_redirect();
        program::config::fuzz::all_globals(&object);
        let bytes = &object.bytes;
        let sections: Vec<&str> = object.entries.iter().map(|entry| &*entry.section).collect();
        drop((
            hookbench_rewrite::elf::with_sections_renamed(bytes, &sections),
            hookbench_rewrite::elf::globals(bytes),
            hookbench_rewrite::elf::declared_tail_calls(bytes),
        ));
    }
}

fn capture(bytes: &[u8]) {
    if let Ok(mut capture) =
        pcap::Capture::new(Box::new(std::io::Cursor::new(bytes.to_vec())), 1500)
    {
        while let Ok(Some(frame)) = capture.next_frame() {
            assert!((14..=1518).contains(&frame.len()));
        }
    }
}

fn settings(text: &str) {
    drop((text.parse::<PacketFilter>(), crate::values::duration(text)));
    program::config::fuzz::all_parsers(text);
}

fn result(text: &str) {
    let Ok(record) = hookbench_record::file::parse(text) else {
        return;
    };
    let Ok(findings) = hookbench_analysis::Findings::of(&record) else {
        return;
    };
    for format in [Format::Markdown, Format::Csv, Format::Html] {
        drop(hookbench_report::of(&findings, format));
    }
    for format in [Format::Text, Format::Mail] {
        let Ok(rendered) = hookbench_report::of(&findings, format) else {
            continue;
        };
        // A command's long word overruns its line, which starts with a prompt or is indented.
        let is_in_command = |line: &str| line.starts_with("  $ ") || line.starts_with("      ");
        let fits = |line: &str| line.len() <= 72 || is_in_command(line);
        assert!(rendered.text.is_ascii() && rendered.text.lines().all(fits));
    }
}

#[test]
fn no_target_panics_on_damaged_samples() {
    let samples: [&[u8]; 3] = [
        hookbench_programs::BUILT_IN[5].1,
        b"m[10.0.0.0/8,u8:1,...]=hex:00ff\n--- a/x\n+++ b/x\n@@ -1 +1,2 @@\n a\n+b\n",
        include_bytes!("../../tests/fixtures/format-1.json"),
    ];
    let mut rng = fastrand::Rng::with_seed(11);
    for sample in samples.iter().cycle().take(150) {
        let mut bytes = sample.to_vec();
        let at = rng.usize(..sample.len());
        bytes[at] = rng.u8(b'0'..=b'9');
        TARGETS.iter().for_each(|(_, target)| target(&bytes));
    }
}
