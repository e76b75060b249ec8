//! Programs as they are deployed: with routes, their flags and a reader, and on the loopback.

use std::fs;

use etherparse::PacketBuilder;
use serde_json::Value;
use test_tag::tag;

use super::outcomes::{assert_all, report, write_tcp_capture};
use crate::support::{Scratch, fixture};

const BOTH: &str = "run --hooks xdpgeneric,cls_bpf";
const HOOKS: [&str; 2] = ["xdpgeneric", "cls_bpf"];
const MISSED: &str = "the traffic missed the program's work";

/// The global `counted`, of the first arm in maps.json.
fn counted(scratch: &Scratch) -> u64 {
    let arms: Value =
        serde_json::from_slice(&fs::read(scratch.path("maps.json")).unwrap()).unwrap();
    let byte = |index: usize| {
        let hex = arms[0]["maps"][".bss"][0]["value"][index].as_str();
        hex.map_or(0, |hex| u8::from_str_radix(&hex[2..], 16).unwrap())
    };
    u64::from_le_bytes(std::array::from_fn(byte))
}

#[tag(root)]
#[test]
fn a_router_gets_no_advice_without_routes_and_forwards_a_capture_with_them() {
    let scratch = Scratch::with_object("work");
    fs::copy(fixture("transit.pcap"), scratch.path("transit.pcap")).unwrap();
    let options = "--program work.o:router --traffic pcap:transit.pcap";
    scratch.measure(&format!("{BOTH} {options}"));
    report(&scratch).expect(0, &[MISSED, "every lookup failed", "--forward"]);

    let figures = scratch.measure(&format!(
        "run --hooks none,xdpgeneric,cls_bpf {options} --forward"
    ));
    assert_all(&figures, &["none"], "forwarded");
    for arm in HOOKS {
        assert_eq!(figures.share(arm, "verdicts redirect"), 1.0);
        assert_eq!(figures.get(arm, "outcome vanished"), 0.0);
    }
    assert!(!report(&scratch).says(MISSED));
}

#[tag(root)]
#[test]
fn nor_does_one_whose_other_lookups_succeed() {
    let scratch = Scratch::with_object("work");
    let run = format!("{BOTH} --program work.o:counting_router --traffic udp-stream");
    scratch.measure(&run);
    report(&scratch).expect(0, &[MISSED, "every route lookup failed", "--forward"]);
    scratch.measure(&format!("{run} --forward"));
    assert!(!report(&scratch).says(MISSED));
}

#[tag(root)]
#[test]
fn a_capture_with_both_versions_of_ip_is_forwarded_whole() {
    let scratch = Scratch::new();
    fs::copy(fixture("transit.pcap"), scratch.path("transit.pcap")).unwrap();
    scratch
        .sh(
            "hookbench check pass -o stock.pcap && tcpdump -r transit.pcap -c 4 -w - > both.pcap \
             && tcpdump -r stock.pcap -w - ip6 | tail -c +25 >> both.pcap",
        )
        .ok();
    let figures = scratch.measure("run --hooks none --traffic pcap:both.pcap --forward");
    assert_all(&figures, &["none"], "forwarded");
}

#[tag(root)]
#[test]
fn tcp_crosses_a_router_over_both_versions_of_ip() {
    let scratch = Scratch::with_object("work");
    let figures = scratch
        .measure("run --hooks none,xdpgeneric,cls_bpf --program work.o:router --forward --ip 4,6");
    for ip in ["ip=4", "ip=6"] {
        let case = figures.case(&format!("forward=on traffic=tcp-stream {ip}"));
        assert_all(&case, &["none"], "forwarded");
        assert_all(&case, &HOOKS, "redirected");
        assert_eq!(case.get("xdpgeneric", "outcome returned"), 0.0);
        // The ACKs that come back are no part of the rate.
        for arm in ["none", "cls_bpf"] {
            assert!(
                (case.get(arm, "rate pps") / case.get(arm, "rate far_end_pps") - 1.0).abs() < 0.1
            );
        }
    }
}

#[tag(root)]
#[test]
fn a_program_that_takes_fragments_is_given_them() {
    let scratch = Scratch::with_object("work");
    scratch.measure("run --hooks xdpgeneric --program work.o:takes_fragments --offloads tso --dump-maps maps.json");
    assert!(counted(&scratch) > 0);
    let mail = scratch.hookbench("report result.json --format mail");
    let phrases = ["XDP loaded with BPF_F_XDP_HAS_FRAGS", "merged skbs of"];
    assert!(!mail.exits(0, &phrases).says("ruled out"));
}

#[tag(root)]
#[test]
fn events_are_read_and_counted() {
    let scratch = Scratch::with_object("work");
    let figures = scratch.measure(&format!(
        "{BOTH} --traffic xsk --program work.o:report_each,work.o:ring_each --dump-maps maps.json"
    ));
    assert!(counted(&scratch) > 0);
    for program in ["report_each", "ring_each"] {
        let case = figures.case(&format!("program=work.o:{program}"));
        for arm in HOOKS {
            assert!(
                case.get(arm, "events read") > case.get(arm, "events lost"),
                "{program} {arm}"
            );
        }
    }
    assert!(
        !report(&scratch)
            .exits(0, &["the program's events"])
            .says(MISSED)
    );
}

#[tag(root)]
#[test]
fn traffic_that_misses_the_work_gets_no_advice() {
    let scratch = Scratch::with_object("work");
    let programs = "work.o:allowlist,work.o:divert_port,work.o:ring_in_vain,work.o:chatty";
    let figures = scratch.measure(&format!(
        "run --hooks xdpgeneric --traffic xsk --program {programs} --set port=40002"
    ));
    assert_eq!(
        figures
            .case("program=work.o:ring_in_vain")
            .get("xdpgeneric", "events read"),
        0.0
    );
    report(&scratch).expect(
        0,
        &[
            "No advice for work.o:allowlist or work.o:divert_port or work.o:ring_in_vain: the traffic missed",
            "every lookup failed",
            "it can redirect, and never did",
            "every event was lost",
            "for work.o:chatty: bpf_printk is on the packet's path",
            "port is declared in network order, and a lone number is put in host order",
        ],
    );
    let work = "--set port=be16:40002 --map 'ports[be16:40002]=1'";
    scratch.measure(&format!(
        "run --hooks cls_bpf --traffic xsk --program work.o:allowlist,work.o:divert_port {work}"
    ));
    let text = report(&scratch);
    assert!(!text.says(MISSED) && !text.says("host order"));
}

#[tag(root)]
#[test]
fn a_baseline_whose_events_are_lost_did_other_work() {
    Scratch::with_object("work")
        .hookbench("run --hooks cls_bpf --program work.o:ring_each --baseline work.o:ring_in_vain --rounds 2")
        .expect(0, &["their times are of different work", "the baseline's fall-through path"]);
}

#[tag(root)]
#[test]
fn a_counter_in_a_hash_map_does_not_hide_an_empty_table() {
    let figures = Scratch::with_object("work")
        .measure("run --hooks cls_bpf --traffic xsk --program work.o:counting_allowlist");
    assert!(
        figures.stderr.contains("no lookup in ports found anything"),
        "{}",
        figures.stderr
    );
}

#[tag(root)]
#[test]
fn every_arm_is_audited_on_the_same_frames_of_a_capture_that_changes() {
    let scratch = Scratch::with_object("work");
    let datagram = |index| {
        let mut frame = Vec::new();
        PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2])
            .ipv4([198, 18, 0, 1], [198, 18, 0, 2], 64)
            .udp(1, if index < 40_000 { 80 } else { 81 })
            .write(&mut frame, &[0; 18])
            .unwrap();
        frame
    };
    scratch.write_capture("phases.pcap", (0..50_000).map(datagram));
    let figures = scratch.measure(&format!(
        "{BOTH} --program work.o:allowlist --map 'ports[be16:80]=1' --traffic pcap:phases.pcap"
    ));
    for arm in HOOKS {
        let counts =
            ["offered", "delivered"].map(|count| figures.get(arm, &format!("outcome {count}")));
        assert_eq!(counts, [20_000.0, 16_000.0], "{arm}");
    }
}

#[tag(root)]
#[test]
fn a_port_that_no_one_listens_on_is_named() {
    let scratch = Scratch::with_object("work");
    let run = "run --hooks cls_bpf --link lo --traffic udp-stream --size 100 --rounds 2 --program work.o:next_port";
    scratch
        .hookbench(&format!("{run} --generator builtin"))
        .expect(0, &["found no socket"]);
    scratch.hookbench(run).expect(1, &["found no socket"]);
}

#[tag(root)]
#[test]
fn a_tcp_stream_that_finds_no_socket_has_stalled_and_gets_no_figure() {
    let outcome =
        Scratch::with_object("work").hookbench("run --program work.o:next_port --format mail");
    let outcome = outcome.exits(1, &["stalls the tcp-stream flow", "found no socket"]);
    assert_eq!(outcome.stdout, "");
}

#[tag(root)]
#[test]
fn a_program_that_spoils_checksums_gets_no_advice() {
    let scratch = Scratch::with_object("work");
    scratch.measure(&format!(
        "{BOTH} --traffic xsk --program work.o:wrong_checksum"
    ));
    report(&scratch).expect(
        0,
        &[
            "No advice: the program spoils",
            "a wrong TCP or UDP checksum",
        ],
    );
}

#[tag(root)]
#[test]
fn a_program_that_bounces_gets_advice_only_from_traffic_that_it_bounces() {
    let scratch = Scratch::with_object("work");
    let run = format!("{BOTH} --traffic xsk --program work.o:bounce_port --set");
    scratch.measure(&format!("{run} port=be16:53"));
    report(&scratch).expect(0, &[MISSED, "it can return XDP_TX, and never did"]);
    scratch.measure(&format!("{run} port=be16:40002"));
    assert!(!report(&scratch).says(MISSED));
    // A verdict that is read from memory might be XDP_TX, which is no sign of work.
    scratch.measure(&format!("{BOTH} --traffic xsk --program work.o:configured"));
    assert!(!report(&scratch).says(MISSED));
}

#[tag(root)]
#[test]
fn a_global_keeps_the_fields_that_are_not_set() {
    let scratch = Scratch::with_object("work");
    scratch
        .hookbench("check work.o:configured --set 'config={port=80}' --map 'ports[80]=1'")
        .expect(
            0,
            &["drop 20", "the key of ports is declared in network order"],
        );
    scratch
        .hookbench("check work.o:configured --set 'config={port=80}' --set 'config={verdict=3}'")
        .expect(0, &["tx or redirect 20"]);
}

#[tag(root)]
#[test]
fn the_second_link_has_the_mtu_that_is_printed() {
    let scratch = Scratch::new();
    scratch.compile("deployed", "-g");
    let figures = scratch.measure("run --hooks xdpgeneric --program deployed.o:forward --link tap --tap-path slow --size 9000 --mtu 1500");
    assert_all(&figures, &["xdpgeneric"], "vanished");
    let figures = scratch.measure(&format!(
        "{BOTH} --program deployed.o:vxlan --traffic xsk --size 1464,1514"
    ));
    assert_all(&figures.case("size=1464"), &HOOKS, "redirected");
    assert_all(&figures.case("size=1514"), &HOOKS, "vanished");
    report(&scratch).expect(0, &["1,564 bytes they exceed the MTU of 1500"]);
}

#[tag(root)]
#[test]
fn merged_skbs_that_a_tunnel_loses_are_named() {
    let scratch = Scratch::new();
    scratch.compile("deployed", "-g");
    write_tcp_capture(&scratch);
    scratch.measure(&format!(
        "{BOTH} --program deployed.o:vxlan --traffic pcap:tcp.pcap --offloads gro"
    ));
    assert!(
        !report(&scratch)
            .exits(0, &["they were merged skbs"])
            .says("@redirect")
    );
}

#[tag(root)]
#[test]
fn a_program_that_drops_everything_is_not_excused() {
    let run = Scratch::new().hookbench(
        "run --hooks cls_bpf --program drop --baseline pass --traffic tcp-stream --rounds 2",
    );
    assert!(
        !run.exits(0, &["The program dropped everything"])
            .says("non-linear")
    );
}

#[tag(root)]
#[test]
fn the_loopback_has_its_own_mtu_and_tells_data_from_acks() {
    let figures = Scratch::new().measure(&format!("{BOTH} --link lo"));
    let case = figures.case("link=lo mtu=65536 size=65549 offloads=tso");
    for arm in HOOKS {
        assert_eq!(case.get(arm, "length p50"), 65549.0);
        assert_eq!(case.get(arm, "sender length p50"), 66.0);
        // An ACK is longer only by TCP's options, such as SACK.
        assert!(case.get(arm, "sender length max") <= 94.0);
    }
    assert_all(&case, &HOOKS, "delivered");
    assert!(case.share("xdpgeneric", "skbs copied") > 0.99);
}

#[tag(root)]
#[test]
fn an_existing_loopback_is_named_and_has_its_true_mtu() {
    let traffic = "while echo a >/dev/udp/127.0.0.1/9; do :; done";
    let scratch = Scratch::new();
    scratch.write("traffic", traffic);
    scratch
        .sh("unshare -n sh -c 'ip link set lo up; hookbench run --dev lo --mtu 65536 --hooks xdpgeneric \
             --rounds 2 --traffic-cmd \"timeout 60 bash traffic\"'")
        .expect(0, &["On loopback, generic XDP copied", "mtu=65536"]);
}
