//! What the fuzzer calls. Each function takes any bytes, and panics only on a bug.

use crate::program::setup::Setup;
use crate::program::{self, Object, value};
use crate::report::{self, Format};
use crate::{bytecode, kernel, pcap, plan, record};

pub fn bytecode(bytes: &[u8]) {
    bytecode::exercise::all_passes(bytes);
}

/// The first byte picks the parser.
pub fn parsers(bytes: &[u8]) {
    let Some((which, bytes)) = bytes.split_first() else { return };
    let text = String::from_utf8_lossy(bytes);
    match which % 5 {
        0 => object(bytes),
        1 => capture(bytes),
        2 => settings(&text),
        3 => drop(kernel::mail::parse("patch", &text)),
        _ => result(&text),
    }
}

fn object(bytes: &[u8]) {
    program::capture_log();
    if let Ok(object) = Object::parse("object", bytes.into()) {
        object.may_redirect();
        let sections: Vec<&str> = object.entries.iter().map(|entry| &*entry.section).collect();
        drop((
            program::elf::with_sections_renamed(bytes, &sections),
            program::elf::globals(bytes),
            program::elf::declared_tail_calls(bytes),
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
    drop((text.parse::<plan::PacketFilter>(), plan::duration(text)));
    for map in [None, Some("map")] {
        let mut setup = Setup::default();
        drop((setup.add_file(map, text), setup.add_tail_call(text), setup.add_map_size(text)));
        let values = setup.entries.iter().flat_map(|entry| entry.values.iter().chain([&entry.key]));
        for (text, size) in values.flat_map(|text| [0, 1, 4, 8, 20].map(|size| (text, size))) {
            assert!(value::encode(text, size).map_or(true, |bytes| bytes.len() == size));
        }
    }
}

fn result(text: &str) {
    let Ok(record) = record::file::parse(text) else { return };
    for format in [Format::Markdown, Format::Csv, Format::Html] {
        drop(report::of_record(&record, format));
    }
    if let Ok(rendered) = report::of_record(&record, Format::Text) {
        assert!(rendered.text.is_ascii() && rendered.text.lines().all(|line| line.len() <= 72));
    }
}
