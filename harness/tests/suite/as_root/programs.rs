use test_tag::tag;

use super::check::findings;
use crate::support::{Scratch, files_under, provided};

#[tag(root)]
#[test]
fn every_row_of_the_mapping_table_agrees() {
    let scratch = Scratch::with_object("mapping");
    let rows = [
        ("head --set delta=-20", "tx or redirect 20"),
        ("head --set delta=4", "tx or redirect 20"),
        ("head --set delta=20", "drop 1, tx or redirect 19"),
        ("tail --set delta=-30", "pass"),
        ("tail --set delta=30", "pass"),
        ("bytes", "drop 3, pass 17"),
        ("plain_redirect --set target=@redirect", "tx or redirect 20"),
        (
            "plain_redirect --set target=@redirect --set delta=1",
            "drop 20",
        ),
        ("devmap", "tx or redirect 20"),
        ("devmap --map 'devices[7]=@redirect'", "pass 20"),
        (
            "last_redirect_counts --set target=@redirect",
            "tx or redirect 20",
        ),
        ("devmap_after_an_absent_target", "tx or redirect 20"),
        ("dynptr", "pass 12"),
        (
            "tc_subset --assume no-filter-behind,gro-off,ethernet,tags-stripped",
            "tx or redirect 2",
        ),
    ];
    for (arguments, verdicts) in rows {
        scratch
            .hookbench(&format!("check mapping.o:{arguments}"))
            .expect(0, &["result: agree", verdicts]);
    }
}

#[tag(root)]
#[test]
fn a_refusal_names_the_thing_and_the_line_and_the_other_hook_still_runs() {
    let scratch = Scratch::with_object("mapping");
    for (function, cause) in [
        ("broadcast", "BPF_F_BROADCAST"),
        ("cpumap", "a cpumap"),
        ("xskmap", "an xskmap"),
        ("timestamp", "rx_timestamp"),
        ("tc_mark", "skb->mark"),
    ] {
        scratch
            .hookbench(&format!("check mapping.o:{function}"))
            .expect(1, &["has no counterpart to", cause, "at mapping.c:"]);
    }
    let run = "run --program mapping.o:xskmap --traffic xsk --rounds 2";
    scratch.hookbench(run).expect(
        0,
        &[
            "Skipped cls_bpf: tc has no counterpart",
            "linearization cost",
        ],
    );
    scratch
        .hookbench(&format!("{run} --hooks xdpgeneric,cls_bpf"))
        .expect(1, &["cls_bpf can't run"]);
    scratch
        .hookbench("run --program mapping.o:unverifiable")
        .expect(1, &["the verifier rejects it", "invalid access to packet"]);
}

#[tag(root)]
#[test]
fn objects_load_as_people_have_them() {
    let scratch = Scratch::with_object("features");
    let check = |arguments: &str, phrases: &[&str]| {
        scratch
            .hookbench(&format!("check {arguments}"))
            .finds_no_difference(phrases)
    };
    scratch
        .hookbench("check features.o")
        .expect(2, &["several programs", "globals", "dispatch"]);
    check("features.o:globals", &["pass 20", "XDP against XDP agrees"]);
    check(
        "features.o:globals --set constant=1 --set variable=2 --set zeroed=1",
        &["tx or redirect 20"],
    );
    check("features.o:callback", &["drop", "pass", "(100%)"]);
    check("features.o:dispatch", &["drop 4, pass 16"]);
    check("features.o:dispatch --set variable=2", &["drop 20"]);
    check(
        "features.o:dispatch --set variable=2 --tail-call 'stages[2]=bounce'",
        &["tx or redirect 20"],
    );
    for flags in ["-g", ""] {
        scratch.compile("legacy", flags);
        check(
            "legacy.o --set every=5",
            &["loader: aya", "compared: counts", "drop 4, pass 16"],
        );
    }
    // A taken tail call must still end its sample, with the verdict mapped once.
    let figures = scratch.measure("run --program features.o:dispatch --set variable=2 --tail-call 'stages[2]=bounce' --traffic xsk");
    for arm in ["xdpgeneric", "cls_bpf", "tcx"] {
        assert_eq!(
            (
                figures.share(arm, "verdicts tx"),
                figures.get(arm, "skbs lost")
            ),
            (1.0, 0.0)
        );
    }
}

#[tag(root)]
#[test]
fn maps_fill_from_every_form_and_no_pin_is_touched() {
    let scratch = Scratch::with_object("features");
    let dump = r#"[{"key":["0x0f","0x00","0x00","0x00","0xc6","0x12","0x00","0x00"],"value":["0x01","0x00","0x00","0x00"],"formatted":{}}]"#;
    scratch.write("dump.json", dump);
    scratch.write(
        "lines.txt",
        "\u{feff}# ours\r\n\r\nhookbench_blocked[198.18.0.0/15] = 1\r\n",
    );
    scratch
        .sh("touch failed.json; hookbench check pass --map-file failed.json")
        .expect(1, &["is empty"]);
    let private_bpffs = "unshare -m sh -c 'mount -t bpf none /sys/fs/bpf && \"$@\" && ! ls /sys/fs/bpf/hookbench*' sh";
    for (option, verdicts) in [
        ("", "pass 20"),
        ("--map 'hookbench_blocked[u32:15,198.18.0.0]=1'", "drop 12"),
        ("--map-file lines.txt", "drop 12"),
        ("--map-file hookbench_blocked=dump.json", "drop 12"),
    ] {
        scratch
            .sh(&format!(
                "{private_bpffs} hookbench check features.o:blocklist {option}"
            ))
            .expect(0, &[verdicts]);
    }
    for (option, cause) in [
        ("--map 'hookbench_blocked[10.0.0.1]=1'", "4 bytes where 8"),
        ("--map 'no[1]=1'", "no map named no"),
        ("--set no=1", "no global named no"),
    ] {
        scratch
            .hookbench(&format!("check features.o:blocklist {option}"))
            .expect(2, &[cause]);
    }
}

#[tag(root)]
#[test]
fn check_shows_the_first_packet_that_differs() {
    let scratch = Scratch::with_object("twins");
    let check = |arguments: &str| scratch.hookbench(&format!("check twins.o:{arguments}"));
    let verdict = "firewall_xdp --map 'blocked_ports[53]=1' --tc-program twins.o:reflector_tc";
    check(verdict).expect(
        3,
        &[
            "DISAGREE",
            "first to differ: IPv4 TCP SYN",
            "at XDP: pass at tc: tx or redirect",
        ],
    );
    check("counter_xdp --tc-program twins.o:firewall_tc").expect(
        3,
        &[
            "first to differ: IPv4 TCP SYN",
            "map per_protocol, key 6, CPU",
        ],
    );
}

#[tag(root)]
#[test]
fn a_tc_version_written_in_c_agrees_with_the_rewrite_on_live_traffic() {
    let scratch = Scratch::with_object("twins");
    for (name, verdict, own_verdict) in [
        ("counter", "pass", "pass"),
        ("firewall", "drop", "drop"),
        ("reflector", "tx", "redirect"),
    ] {
        let (program, own) = (
            format!("twins.o:{name}_xdp --map 'blocked_ports[40002]=1'"),
            format!("--tc-program twins.o:{name}_tc"),
        );
        // They make no pull, and two of them return TC_ACT_OK.
        if name != "reflector" {
            findings(&scratch, &format!("{program} {own}"), 3);
        }
        let assumed = "linear-skbs,no-filter-behind,gro-off,tags-stripped";
        findings(&scratch, &format!("{program} {own} --assume {assumed}"), 0);
        for (own, verdict) in [("", verdict), (&own, own_verdict)] {
            let figures = scratch.measure(&format!(
                "run --hooks xdpgeneric,cls_bpf --traffic xsk --program {program} {own}"
            ));
            assert_eq!(
                figures.share("cls_bpf", &format!("verdicts {verdict}")),
                1.0
            );
            assert!(
                !figures.stderr.contains("differently"),
                "{}",
                figures.stderr
            );
        }
    }
}

#[tag(root)]
#[test]
fn a_difference_on_live_traffic_is_explained_and_not_recommended() {
    let outcome = Scratch::with_object("features")
        .hookbench("run --program features.o:deep --tc-program features.o:deep_at_tc --traffic xsk --mtu 9000 --rounds 5");
    let outcome = outcome.exits(
        0,
        &[
            "cls_bpf and tcx are ruled out",
            "Likely cause: non-linear data",
        ],
    );
    assert!(!outcome.says("Use cls_bpf:") && !outcome.says("Use cls_bpf or"));
}

#[tag(root)]
#[test]
fn a_file_that_is_no_program_gets_one_line() {
    let scratch = Scratch::with_object("tracer");
    scratch.sh("echo hello > text.o; head -c 700 tracer.o > cut.o; echo 'int x;' | cc -xc -c - -o host.o; truncate -s 65M big.o").ok();
    let files = [
        ("text", "not an ELF file"),
        ("cut", "truncated"),
        ("host", "not BPF"),
        ("tracer", "no XDP or tc program"),
        ("big", "64 MiB"),
        ("none", "No such file"),
    ];
    for (name, cause) in files {
        for command in ["check", "run --program"] {
            assert_eq!(
                scratch
                    .hookbench(&format!("{command} {name}.o"))
                    .exits(1, &[cause])
                    .stderr
                    .lines()
                    .count(),
                1
            );
        }
    }
}

#[tag(root)]
#[test]
fn every_xdp_program_that_debian_ships_runs_at_both_hooks_or_is_refused_by_name() {
    let scratch = Scratch::new();
    let mut ran = 0;
    for object in files_under(&provided("xdp-tools"), ".o") {
        let listing = scratch.hookbench(&format!("check '{}:?'", object.display()));
        let Some((_, names)) = listing.stderr.split_once("from: ") else {
            listing.expect(1, &["holds no XDP or tc program"]);
            continue;
        };
        for name in names.trim().split(", ") {
            let program = format!("'{}:{name}'", object.display());
            let checked = scratch.hookbench(&format!("check {program}"));
            if checked.code == Some(1) {
                checked.expect(1, &["tc has no counterpart to"]);
                continue;
            }
            checked.finds_no_difference(&[]);
            let figures = scratch.measure(&format!(
                "run --program {program} --hooks xdpgeneric,cls_bpf --traffic xsk"
            ));
            assert!(
                figures.get("xdpgeneric", "total n") > 0.0
                    && figures.get("cls_bpf", "total n") > 0.0
            );
            assert!(
                !figures.stderr.contains("differently"),
                "{program}: {}",
                figures.stderr
            );
            ran += 1;
        }
    }
    assert!(ran >= 10, "only {ran} ran");
}
