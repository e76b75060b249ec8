//! What `check` finds. `undone` has the broken exports that it must catch.

use serde_json::Value;
use test_tag::tag;

use super::workloads::with_balancer;
use crate::support::{Scratch, fixture, repository};

pub fn findings(scratch: &Scratch, arguments: &str, status: i32) -> Value {
    let outcome = scratch.hookbench(&format!("check {arguments} --format json"));
    serde_json::from_str(&outcome.exits(status, &[]).stdout).unwrap()
}

/// Each as "SCENARIO: WHAT DIFFERS".
pub fn failures(findings: &Value) -> Vec<String> {
    let all = findings["differences"].as_array().unwrap().iter();
    let failures = all.filter(|difference| difference["is_failure"] == true);
    let in_words = |failure: &Value| {
        let [scenario, what] = ["scenario", "differs_in"].map(|key| failure[key].as_str().unwrap());
        format!("{scenario}: {what}")
    };
    failures.map(in_words).collect()
}

fn share_reached(findings: &Value) -> f64 {
    findings["blocks_reached"].as_f64().unwrap() / findings["blocks"].as_f64().unwrap()
}

#[tag(root)]
#[test]
fn a_careless_port_is_shown_with_its_packet_and_its_condition() {
    let scratch = Scratch::with_object("careless");
    let ports = [
        (
            "pass_all",
            "pass_all_ending_the_chain",
            "with another filter behind",
        ),
        (
            "block_port",
            "block_port_without_pull",
            "with headers in a fragment",
        ),
        ("vxlan", "vxlan_with_gro", "with GRO on"),
        (
            "vxlan_by_pointers",
            "vxlan_by_linear_length",
            "with the payload in a fragment",
        ),
        (
            "unwrap_6in4",
            "unwrap_6in4_keeping_the_protocol",
            "in a linear skb differs in: skb->protocol",
        ),
        (
            "idle_store",
            "idle_store_classing_anew",
            "on a link with no Ethernet header",
        ),
        (
            "unwrap_ipip",
            "unwrap_ipip_spoiling_the_sum",
            "with a checksum from the NIC",
        ),
    ];
    for (original, port, condition) in ports {
        let condition = format!("condition: {condition}");
        scratch
            .hookbench(&format!(
                "check careless.o:{original} --tc-program careless.o:{port}"
            ))
            .expect(3, &["result: DISAGREE", &condition, " 0000: "]);
    }
}

#[tag(root)]
#[test]
fn no_assumption_hides_a_fault_that_it_does_not_explain() {
    let scratch = Scratch::with_object("subtle");
    for (name, failure) in [
        ("copy_addresses", "linear: skb->pkt_type"),
        ("cut", "linear: the verdict"),
        ("pad", "linear: the frame's bytes"),
        ("fit", "small-mtu: the verdict"),
        ("stamp", "linear: global last_seen"),
        ("window", "after-pauses: global window_start"),
        ("knock", "linear: global has_knocked"),
        ("whole_tcp", "headers-in-fragments: the verdict"),
        ("next_port", "linear: the frame's bytes, from offset 41"),
    ] {
        let assumed = "--assume own-address,resizes-fit,gro-off,no-vlan-tags,ethernet";
        let arguments = format!("subtle.o:{name} --tc-program subtle.o:{name}_wrong {assumed}");
        let found = failures(&findings(&scratch, &arguments, 3));
        assert!(found[0].starts_with(failure), "{name}: {found:?}");
    }
}

#[tag(root)]
#[test]
fn a_port_that_does_the_same_in_another_way_agrees() {
    let scratch = Scratch::with_object("subtle");
    let source = repository().join("harness/tests/bpf/subtle.c");
    scratch.compile_file(&source, "-g -DWITH_MORE", "ports.o");
    for (name, assumed, phrase) in [
        ("bounce", "", "conditions: none"),
        (
            "block_vlans",
            "tags-in-frame",
            "--assume no-vlan-tags or tags-in-frame.",
        ),
        ("block_ipv6", "ethernet,no-vlan-tags", "--assume ethernet."),
        (
            "stamp",
            "",
            "global a_global_ahead (in only one of the two)",
        ),
    ] {
        let check = format!("check subtle.o:{name} --tc-program ports.o:{name}_right");
        if assumed.is_empty() {
            scratch.hookbench(&check).expect(0, &[phrase]);
            continue;
        }
        scratch.hookbench(&check).expect(3, &[phrase]);
        let conditions = format!("conditions: {}", assumed.replace(',', ", "));
        scratch
            .hookbench(&format!("{check} --assume {assumed}"))
            .expect(0, &[&conditions, "not tried: ruled out by --assume"]);
    }
}

#[tag(root)]
#[test]
fn a_difference_is_minimized_and_has_its_line() {
    let arguments = "careless.o:block_port --tc-program careless.o:block_port_without_pull";
    let first = &findings(&Scratch::with_object("careless"), arguments, 3)["differences"][0];
    let frame = first["packet"]["bytes"].as_str().unwrap();
    assert_eq!((frame.len() / 2, &frame[72..76]), (42, "270f"), "{first}");
    assert_eq!([&first["original"], &first["other"]], ["drop", "pass"]);
    assert!(
        first["divergence"].as_str().unwrap().contains(".c:"),
        "{first}"
    );
}

#[tag(root)]
#[test]
fn a_right_port_agrees_and_eighteen_of_twenty_slips_are_caught() {
    let scratch = Scratch::new();
    let map_file = fixture("gateway.txt");
    let status_with = |slip: usize| {
        scratch.compile("ports", &format!("-g -DSLIP={slip}"));
        let versions =
            "ports.o:gateway --tc-program ports.o:port --assume no-vlan-tags,ethernet,gro-off";
        let arguments = format!(
            "check {versions} --map-file '{}' --format json",
            map_file.display()
        );
        let findings: Value = serde_json::from_str(&scratch.hookbench(&arguments).stdout).unwrap();
        failures(&findings)
    };
    assert_eq!(status_with(0), [""; 0]);
    let missed: Vec<_> = (1..=20)
        .filter(|&slip| status_with(slip).is_empty())
        .collect();
    assert!(missed.len() <= 2, "{missed:?}");
}

#[tag(root)]
#[test]
fn the_balancer_is_covered_by_the_same_packets_each_time_and_they_are_saved() {
    let scratch = with_balancer();
    let balancer = "balancer.o --map-file balancer.txt";
    let found = findings(&scratch, &format!("{balancer} --output first.pcap"), 0);
    assert!(share_reached(&found) >= 0.9, "{found}");
    findings(&scratch, &format!("{balancer} --output second.pcap"), 0);
    scratch.sh("cmp first.pcap second.pcap").ok();
    let listed = scratch.sh("tcpdump -nqr first.pcap --count").ok();
    assert_eq!(listed.trim(), format!("{} packets", found["compared"]));

    let replayed = findings(&scratch, &format!("{balancer} --pcap first.pcap"), 0);
    assert_eq!(replayed["blocks_given"], found["blocks_reached"]);
}

#[tag(root)]
#[test]
fn the_receiver_has_one_ifindex_and_both_forms_one_clock() {
    let scratch = Scratch::with_object("unlike");
    scratch
        .hookbench("check unlike.o:block_receiver")
        .expect(0, &["verdicts: drop 20", "at XDP: dropped 20"]);
    let found = findings(&scratch, "unlike.o:by_chance", 0);
    assert_eq!(
        (share_reached(&found), &found["nondeterministic_cases"]),
        (1.0, &0.into())
    );
}

#[tag(root)]
#[test]
fn a_global_that_differs_between_two_copies_of_the_original_is_not_compared() {
    Scratch::with_object("unlike")
        .hookbench("check unlike.o:unrepeatable")
        .expect(
            0,
            &["XDP differs from XDP on 0 packets and in these maps: global own_address"],
        );
}

#[tag(root)]
#[test]
fn pointers_from_before_a_resize_are_numbers_at_tc_too() {
    findings(
        &Scratch::with_object("unlike"),
        "unlike.o:length_before_growing",
        0,
    );
}

#[tag(root)]
#[test]
fn lines_that_never_ran_are_listed() {
    let scratch = Scratch::with_object("unlike");
    scratch
        .hookbench("check unlike.o:with_a_switch")
        .expect(0, &["not reached: unlike.c:44 "]);
    scratch
        .hookbench("check unlike.o:with_a_switch --set is_strict=1")
        .expect(0, &["not reached: nothing"]);
}

#[tag(root)]
#[test]
fn a_helper_that_runs_out_of_room_is_named_by_check_and_by_run() {
    let scratch = Scratch::with_object("unlike");
    let cause = [
        "bpf_xdp_adjust_tail ran out of room under XDP",
        "unlike.c:17",
    ];
    scratch
        .hookbench("check unlike.o:long_reply")
        .expect(3, &cause);
    let run = "run --hooks xdpgeneric,cls_bpf --traffic xsk --size 92 --rounds 3";
    scratch
        .hookbench(&format!("{run} --program unlike.o:long_reply"))
        .expect(0, &[&format!("Likely cause: {}", cause[0]), cause[1]]);
}

#[tag(root)]
#[test]
fn a_large_program_gets_coverage() {
    let scratch = Scratch::new();
    scratch.compile("unlike", "-g -DLARGE");
    let found = findings(&scratch, "unlike.o:large", 0);
    assert!(found["blocks"].as_u64().unwrap() > 2000, "{found}");
    assert_eq!(share_reached(&found), 1.0);
}

#[tag(root)]
#[test]
fn an_export_is_checked_as_attach_would_leave_it() {
    let scratch = Scratch::with_object("deployed");
    let phrases = [
        "result: agree conditions: none",
        "agree, as `attach` turns GRO off",
        "not tried: `attach` refuses such a device",
    ];
    scratch
        .hookbench("check deployed.o:vxlan")
        .expect(0, &phrases);
    scratch
        .hookbench("export deployed.o:vxlan --hook tcx -o tc.o")
        .ok();
    scratch
        .hookbench("check deployed.o:vxlan --tc-program tc.o")
        .expect(0, &phrases);
}

#[tag(root)]
#[test]
fn it_cannot_tell_of_a_program_that_hardly_ran() {
    let scratch = with_balancer();
    scratch
        .hookbench("check balancer.o")
        .expect(4, &["result: couldn't tell: most of the program never ran"]);
}

#[tag(root)]
#[test]
fn a_router_is_given_routes() {
    let found = findings(&Scratch::with_object("work"), "work.o:router", 0);
    assert_eq!(share_reached(&found), 1.0, "{found}");
}

#[tag(root)]
#[test]
fn generated_programs_do_not_differ_from_their_exports() {
    let script = repository().join("bench/generated.py");
    Scratch::new()
        .sh(&format!("'{}' --count 8 --first 276", script.display()))
        .expect(0, &["don't differ at all"]);
}

#[tag(root)]
#[test]
fn a_difference_in_a_map_or_a_global_is_shown_by_its_fields() {
    let scratch = Scratch::with_object("roles");
    let key = "map services, key {address=198.18.0.2, port=be16:53, unused=0}, CPU";
    for (set_up, place) in [("", key), ("--set port=1", "global total")] {
        let check = format!("check roles.o:meter --tc-program roles.o:meter_wrong {set_up}");
        let sides = "field credit at XDP: {packets=1, credit=-1} at tc: {packets=1, credit=-2}";
        scratch.hookbench(&check).expect(3, &[place, sides]);
    }
}
