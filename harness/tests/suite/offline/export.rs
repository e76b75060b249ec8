//! What `export` decides from the file alone.

use object::{Object, ObjectSection, ObjectSymbol};

use crate::support::Scratch;

#[test]
fn the_same_input_gives_the_same_bytes_with_its_names_and_licence() {
    let scratch = Scratch::new();
    scratch.compile("features", "-g");
    let written = ["one.o", "other.o"].map(|name| {
        scratch
            .hookbench(&format!("export features.o:dispatch --pull -o {name}"))
            .expect(
                0,
                &[
                    "bpftool prog loadall",
                    "drop_ipv6",
                    "gives no size for hookbench_blocked.",
                ],
            );
        std::fs::read(scratch.path(name)).unwrap()
    });
    assert!(written[0] == written[1]);
    let file = object::File::parse(&*written[0]).unwrap();
    for name in ["stages", "hookbench_blocked", "variable", "drop_ipv6"] {
        assert!(file.symbol_by_name(name).is_some(), "{name}");
    }
    let entry = file
        .symbol_by_name("dispatch")
        .unwrap()
        .section_index()
        .unwrap();
    assert_eq!(file.section_by_index(entry).unwrap().name(), Ok("tc"));
    for name in ["license", ".BTF", ".BTF.ext"] {
        assert!(file.section_by_name(name).unwrap().size() > 0, "{name}");
    }
}

#[test]
fn what_would_not_work_at_tc_is_refused_and_nothing_is_written() {
    let scratch = Scratch::new();
    scratch.compile("mapping", "-g");
    for (program, cause) in [
        ("payload", "give --pull, or --force"),
        (
            "mapping.o:xskmap",
            "no counterpart to bpf_redirect_map on an xskmap, at mapping.c:",
        ),
        ("mapping.o:timestamp", "rx_timestamp"),
        ("mapping.o:tc_subset", "is a tc program already"),
    ] {
        scratch
            .hookbench(&format!("export {program} -o tc.o"))
            .expect(1, &[cause]);
        assert!(!scratch.path("tc.o").exists());
    }
    scratch
        .hookbench("export mapping.o:head -o mapping.o")
        .expect(2, &["is an input"]);
    for allowed in ["parse", "payload --pull", "payload --force"] {
        scratch.hookbench(&format!("export {allowed} -o tc.o")).ok();
    }
}
