//! `--maps-from` of `run` and `check`, and the maps that have no keys or hold sockets.

use libbpf_rs::{MapCore, MapFlags, MapHandle};
use test_tag::tag;

use super::PREPARED;
use super::host::*;

const DROPS_ALL: &str = "verdicts: drop 20 (of";
const PASSES_ALL: &str = "verdicts: pass 20 (of";
const SENDS_ALL_ON: &str = "verdicts: tx or redirect 20 (of";
const GUARD: &str = "check live.o --maps-from wire";

/// `guard` runs on `wire`, and drops every packet. The other programs are loaded too.
fn running() -> Host {
    let host = Host::new();
    host.sh("bpftool prog loadall loader.o /sys/fs/bpf/live pinmaps /sys/fs/bpf/maps; cd /sys/fs/bpf/maps
         put() { map=$1; shift; bpftool map update pinned $map \"$@\"; }
         put loader_bss key 0 0 0 0 value 1 0 0 0
         put rules key 1 0 0 0 value 7 0 0 0 0 0 0 0
         put prefixes key 8 0 0 0 10 0 0 0 value 1 0 0 0
         put by_cpu key 3 0 0 0 value 7 0 0 0
         put suspects value 7 0 0 0
         bpftool map create ../made type hash key 4 value 4 entries 100 name made
         put ../made key 5 0 0 0 value 7 0 0 0
         put builtin key 6 0 0 0 value 7 0 0 0
         put tables key 1 0 0 0 value pinned ../made
         bpftool map delete pinned tables key 0 0 0 0
         bpftool map delete pinned stages key 0 0 0 0
         put stages key 1 0 0 0 value pinned ../live/last_stage
         ip link set wire xdpgeneric pinned ../live/guard");
    assert_eq!(host.lets_through(100), NONE);
    host
}

fn live_state(host: &Host) -> String {
    host.sh("for map in rules loader_bss tables stages; do bpftool map dump pinned /sys/fs/bpf/maps/$map; done")
        + &host.state()
}

#[tag(root)]
#[test]
fn every_kind_of_state_is_taken_and_none_is_changed() {
    let host = running();
    let before = live_state(&host);
    let taken = "by_cpu (1 entry), prefixes (1 entry), rules (1 entry), stages (1 tail call), \
        suspects (read in place), tables (2 entries in 2 maps), 2 globals";
    let hookbench = |arguments: &str| host.scratch.hookbench(arguments);
    hookbench(GUARD).finds_no_difference(&[DROPS_ALL, "maps from: guard (id ", taken]);
    let figures = host.scratch.measure(
        "run --program live.o --maps-from /sys/fs/bpf/live/guard --traffic udp-stream \
         --hooks xdpgeneric,cls_bpf",
    );
    for arm in ["xdpgeneric", "cls_bpf"] {
        assert_eq!(figures.share(arm, "verdicts drop"), 1.0);
    }
    hookbench("report result.json --format mail").expect(
        0,
        &["maps from guard (id ", taken, "/sys/fs/bpf/live/guard"],
    );
    hookbench("check live.o:guard --maps-from /sys/fs/bpf/maps").finds_no_difference(&[DROPS_ALL]);

    // The options come on top, in the copy.
    for option in [
        "--set is_armed=0",
        "--map 'rules[1]={mark=8}'",
        "--map 'tables[1][5]=8'",
        "--map 'builtin[6]=8'",
        "--map 'suspects[]=8'",
    ] {
        hookbench(&format!("{GUARD} {option}")).finds_no_difference(&[PASSES_ALL]);
    }
    hookbench(&format!("{GUARD} --tail-call 'stages[1]=withdrawn'"))
        .finds_no_difference(&[SENDS_ALL_ON]);
    assert_eq!(live_state(&host), before);
}

#[tag(root)]
#[test]
fn an_object_that_is_not_the_running_programs_is_refused() {
    let host = running();
    let hookbench = |arguments: &str| host.scratch.hookbench(arguments);
    for (object, cause) in [
        ("live.o:tally", "the functions have different names"),
        ("edited.o", "is `rule->hits++;` in the running program"),
        ("reordered.o", "rules: value.hits is at another offset"),
    ] {
        let refused = hookbench(&format!("check {object} --maps-from wire"));
        assert!(refused.says(cause), "{}", refused.stderr);
        assert!(matches!(refused.code, Some(1 | 2)) && refused.stdout.is_empty());
    }
    hookbench("check new-default.o --maps-from /sys/fs/bpf/live/by_device")
        .expect(1, &["it is another build"]);
    // A newer version may run beside the running one.
    let figures = host
        .scratch
        .measure("run --program edited.o --baseline live.o --maps-from wire --hooks xdpgeneric");
    assert_eq!(figures.share("xdpgeneric", "verdicts drop"), 1.0);

    // Its own defaults are a part of it.
    let figures = host.scratch.measure(
        "run --program new-default.o --baseline live.o --maps-from wire --hooks xdpgeneric",
    );
    assert_eq!(figures.share("xdpgeneric", "verdicts pass"), 1.0);
    assert_eq!(figures.share("xdpgeneric@baseline", "verdicts drop"), 1.0);

    let needs_it = "needs the object";
    hookbench("run --maps-from wire").expect(2, &[needs_it, "--program"]);
    hookbench("run --program id:12").expect(2, &[needs_it, "--maps-from id:12"]);
    hookbench("check /sys/fs/bpf/live/guard")
        .expect(2, &[needs_it, "--maps-from /sys/fs/bpf/live/guard"]);
    hookbench("check live.o --maps-from sender").expect(1, &["it has no XDP program"]);
    hookbench(&format!("vm --kernel . -- {GUARD}")).expect(2, &["--map-file"]);

    host.sh(
        "bpftool prog loadall neighbours.o /sys/fs/bpf/theirs; cd /sys/fs/bpf
         bpftool map update pinned maps/stages key 0 0 0 0 value pinned theirs/drop_at_xdp",
    );
    hookbench(GUARD).expect(1, &["stages[0] holds drop_at_xdp", "--tail-call"]);
}

#[tag(root)]
#[test]
fn a_live_devmap_leads_to_the_second_link_and_a_live_queue_is_left_alone() {
    let host = running();
    let check = |name: &str, options: &str| {
        let check = format!("check live.o --maps-from /sys/fs/bpf/live/{name} {options}");
        host.scratch.hookbench(&check)
    };
    check("forward", "").finds_no_difference(&[PASSES_ALL, "empty: ports"]);
    check("first_and_last", "").finds_no_difference(&[PASSES_ALL]);
    host.sh(
        "cd /sys/fs/bpf/maps; bpftool map update pinned ports key 3 0 0 0 value 11 0 0 0
         bpftool map push pinned queue value 99 0 0 0",
    );
    check("forward", "").finds_no_difference(&[SENDS_ALL_ON, "redirected 20"]);
    check("first_and_last", "").expect(1, &["queue can't be taken", "--map 'MAP[]=VALUE'"]);
    check(
        "first_and_last",
        "--map 'queue[]=10..20' --map 'stack[]=10..20'",
    )
    .finds_no_difference(&[DROPS_ALL]);
    assert!(
        host.sh("bpftool map pop pinned /sys/fs/bpf/maps/queue")
            .contains("63 00 00 00")
    );
}

#[tag(root)]
#[test]
fn a_difference_in_a_large_live_map_is_found() {
    const ENTRIES: u32 = 120_000;
    let host = running();
    let rules = MapHandle::from_pinned_path("/sys/fs/bpf/maps/rules").unwrap();
    let keys = Vec::from_iter((1..=ENTRIES).flat_map(u32::to_ne_bytes));
    let (values, any) = (vec![0; 2 * keys.len()], MapFlags::ANY);
    rules
        .update_batch(&keys, &values, ENTRIES, any, any)
        .unwrap();
    let options = "live.o --maps-from /sys/fs/bpf/live/tally";
    let check = |port: &str| host.scratch.hookbench(&format!("check {options} {port}"));
    check("").expect(
        0,
        &[
            DROPS_ALL,
            "retired, rules not compared:",
            "rules (120000 entries)",
        ],
    );
    check("--tc-program live.o:tally_twice").expect(3, &["map rules"]);
    let overwritten = "live.o --maps-from /sys/fs/bpf/live/note --tc-program live.o:note_fragments";
    host.scratch
        .hookbench(&format!("check {overwritten}"))
        .expect(3, &["map rules, key 77"]);
    let run = format!("run --program {options} --traffic udp-stream --hooks xdpgeneric,cls_bpf");
    assert_eq!(
        host.scratch.measure(&run).share("cls_bpf", "verdicts drop"),
        1.0
    );
}

#[tag(root)]
#[test]
fn a_bloom_filter_takes_values_and_a_nearly_full_lru_map_keeps_its_entries() {
    let host = Host::new();
    let check = |arguments: &str| host.scratch.hookbench(&format!("check live.o:{arguments}"));
    check("sieve --map 'suspects[]=198.18.0.1'").expect(0, &["result: agree", "verdicts: drop"]);
    check("sieve --map 'suspects[0]=198.18.0.1'").expect(2, &["'suspects[]=VALUE'"]);
    check("sieve --map 'recent[]=1'").expect(2, &["it needs a key"]);
    check("sieve --map 'queue[]=0..64'").expect(2, &["queue[]: the map is full at 64"]);
    check("sieve --map 'sockets[0]=1'").expect(2, &["--receiver xsk"]);
    let lru = "oldest --map 'recent[0..189]=1' --map 'rules[1]={}' --map 'recent[100..150]=2'";
    check(lru).finds_no_difference(&[DROPS_ALL]);
    check("oldest --map 'recent[0..200]=1'").expect(2, &["recent: the map is full at 200"]);
}

#[tag(root)]
#[test]
fn an_af_xdp_program_gets_the_receivers_socket() {
    let host = Host::new();
    let run = "run --program live.o:to_socket --hooks xdpgeneric --receiver xsk";
    let figures = host
        .scratch
        .measure(&format!("{run} --traffic udp-stream,xsk-rr"));
    for traffic in ["udp-stream", "xsk-rr"] {
        let case = figures.case(&format!("traffic={traffic}"));
        assert_eq!(case.share("xdpgeneric", "verdicts redirect"), 1.0);
        assert_eq!(case.get("xdpgeneric", "outcome vanished"), 0.0);
        assert!(case.get("xdpgeneric", "rate pps") > 0.0);
    }
    assert!(
        figures
            .case("traffic=xsk-rr")
            .get("xdpgeneric", "sender rtt n")
            > 0.0
    );
    assert!(!figures.stderr.contains("never did"), "{}", figures.stderr);
    let without = host
        .scratch
        .measure("run --program live.o:to_socket --hooks xdpgeneric");
    assert!(without.stderr.contains("a socket with --receiver xsk"));
}

#[tag(root)]
#[test]
fn xdp_filter_is_checked_with_its_live_rules_and_traffic_may_miss_them() {
    let host = Host::new();
    host.load_xdp_filter(40002);
    let checked = host
        .scratch
        .hookbench("check xdpfilt_alw_udp.o --maps-from wire");
    checked.expect(
        0,
        &["result: agree", "verdicts: drop ", "filter_ports (1 entry)"],
    );
    let filter = PREPARED.join("xdp-filter");
    host.sh(&format!(
        "'{0}' port 53; '{0}' port --remove 40002",
        filter.display()
    ));
    let run = "run --program xdpfilt_alw_udp.o --maps-from wire --traffic udp-stream";
    host.scratch
        .measure(&format!("{run} --hooks xdpgeneric,cls_bpf"));
    let report = host.scratch.hookbench("report result.json --format mail");
    assert!(
        !report.says("missed the program's work"),
        "{}",
        report.stdout
    );
}

#[tag(root)]
#[test]
fn a_map_is_copied_faithfully_or_refused() {
    let host = Host::new();
    host.sh(
        "cd /sys/fs/bpf; bpftool prog loadall $OLDPWD/uncopyable.o live pinmaps maps
         bpftool map update pinned maps/sessions key 0 0 0 0 value 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0
         bpftool map update pinned maps/ports key 11 0 0 0 value 11 0 0 0
         bpftool map update pinned maps/first key 0 0 0 0 value 1 0 0 0 0 0 0 0
         bpftool map update pinned maps/tables key 1 0 0 0 value pinned maps/first
         ip link set wire xdpgeneric pinned live/sieve_twice",
    );
    let check = |name: &str, options: &str| {
        let check = format!("check uncopyable.o --maps-from /sys/fs/bpf/live/{name} {options}");
        host.scratch.hookbench(&check)
    };
    check("timed", "").expect(1, &["its values have a bpf_timer"]);
    check("flood", "").expect(1, &["the program may broadcast"]);
    check("count_under_lock", "").finds_no_difference(&[DROPS_ALL]);
    check("count_under_lock", "--map 'tables[1]=new'").finds_no_difference(&[PASSES_ALL]);
    check("sieve_twice", "--map 'filters[0][]=5'")
        .expect(2, &["the running program's Bloom filter"]);
    check("sieve_twice", "--map 'seen[]=5'").finds_no_difference(&[DROPS_ALL]);
    assert_eq!(host.lets_through(100), ALL);
}

#[tag(root)]
#[test]
fn static_variables_of_one_name_keep_their_own_values() {
    let host = Host::new();
    let scratch = &host.scratch;
    for (name, limit, code) in [
        (
            "one",
            1,
            "int other(void); SEC(\"xdp\") int both(void *ctx) { return other() == limit + 1 ? XDP_DROP : XDP_PASS; }",
        ),
        ("two", 2, "__noinline int other(void) { return limit; }"),
    ] {
        scratch.write(
            "part.c",
            format!("#include <linux/bpf.h>\n#include <bpf/bpf_helpers.h>\nstatic volatile int limit = {limit};\n{code}"),
        );
        scratch.compile_file(&scratch.path("part.c"), "-g", &format!("{name}.o"));
    }
    host.sh("bpftool gen object both.o one.o two.o; bpftool prog load both.o /sys/fs/bpf/both");
    let checked = scratch.hookbench("check both.o --maps-from /sys/fs/bpf/both");
    checked.finds_no_difference(&[DROPS_ALL, "2 globals"]);
}

#[tag(root)]
#[test]
fn the_copy_has_the_running_programs_ifindex_clock_and_inner_keys() {
    let host = running();
    let hookbench = |arguments: &str| host.scratch.hookbench(arguments);
    // Ours have these two otherwise.
    for (device, ifindex) in [("sender", 11), ("out", 12)] {
        host.sh(&format!(
            "cd /sys/fs/bpf; bpftool map update pinned maps/rules key {ifindex} 0 0 0 value 0 0 0 0 0 0 0 0
             ip link set {device} xdpgeneric pinned live/by_device"
        ));
        let sees = format!("it sees ifindex {ifindex}, as on {device}");
        hookbench("check live.o --maps-from /sys/fs/bpf/live/by_device")
            .finds_no_difference(&[DROPS_ALL, &sees]);
        let run = format!(
            "run --program live.o --maps-from {device} --traffic udp-stream --hooks cls_bpf"
        );
        assert_eq!(
            host.scratch.measure(&run).share("cls_bpf", "verdicts drop"),
            1.0
        );
        host.sh(&format!("ip link set {device} xdpgeneric off"));
    }

    let now = nix::time::clock_gettime(nix::time::ClockId::CLOCK_MONOTONIC).unwrap();
    let now = (std::time::Duration::from(now).as_nanos() as u64).to_ne_bytes();
    let last_seen = MapHandle::from_pinned_path("/sys/fs/bpf/maps/last_seen").unwrap();
    last_seen.update(&[0; 4], &now, MapFlags::ANY).unwrap();
    hookbench("check live.o --maps-from /sys/fs/bpf/live/if_fresh")
        .finds_no_difference(&[DROPS_ALL]);

    let options = "live.o --maps-from /sys/fs/bpf/live/in_inner_map";
    hookbench(&format!("check {options} --tc-program live.o:pass_all")).expect(3, &["DISAGREE"]);
    host.scratch
        .measure(&format!("run --program {options} --hooks xdpgeneric"));
    assert!(!hookbench("report result.json").says("missed the program's work"));
}
