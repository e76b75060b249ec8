//! The tests that depend on the verifier or on a helper. A guest runs these too, so they use little but the shell.

mod budgets;
mod daemon;
mod differences;
mod merged;
mod senders;

use std::io::Write;

use libbpf_rs::{ObjectBuilder, ProgramInput};
use test_tag::tag;

use super::host::*;

fn set_switch(host: &Host, pin: &str, closed: u8) {
    host.sh(&format!(
        "bpftool map update pinned {pin} key 0 0 0 0 value {closed} 0 0 0"
    ));
}

#[tag(root, serial)]
#[test]
fn a_firewall_in_stages_follows_its_pinned_switch_at_either_hook() {
    let host = Host::new();
    let switch = "/sys/fs/bpf/is_closed";
    host.sh(&format!(
        "bpftool map create {switch} type array key 4 value 4 entries 1 name is_closed"
    ));
    let before = host.state();
    for hook in ["cls_bpf", "tcx"] {
        set_switch(&host, switch, 1);
        host.export(&format!("{FIREWALL} --hook {hook}"));
        let at = if hook == "tcx" && is_newer_than_6_1() {
            "first at TCX"
        } else {
            "first at cls_bpf"
        };
        host.attach("")
            .expect(0, &[at, "stages[0] holds second_stage"]);
        assert_eq!(host.lets_through(100), NONE, "{hook}");
        set_switch(&host, switch, 0);
        assert_eq!(host.lets_through(100), ALL, "{hook}");
        set_switch(&host, switch, 1);
        host.detach();
        assert_eq!(host.lets_through(100), ALL, "{hook}");
        assert_eq!(host.state(), before);
    }
}

#[tag(root, serial)]
#[test]
fn a_stage_that_the_verifier_rejects_at_tc_is_refused_with_its_line() {
    let host = Host::new();
    let export = format!("export {} -o tc.o", FIREWALL.replace("stages", "rejected"));
    host.scratch.hookbench(&export).expect(
        1,
        &[
            "second_stage at tc, at stages.c:35",
            "the verifier rejects it",
        ],
    );
    assert!(!host.scratch.path("tc.o").exists());
}

#[tag(root, serial)]
#[test]
fn a_tail_call_into_an_entry_or_from_a_subprogram_keeps_its_verdict() {
    let host = Host::new();
    // The original holds the pinned array and devmap, and the export can't share those.
    host.sh("bpftool prog loadall chains.o /sys/fs/bpf/original");
    let mut frame = udp_frame(OPEN, 100);
    // The TTL, and the checksum to match.
    frame[22] += 2;
    frame[24] -= 2;
    host.sh("hookbench export drop -o drop.o; bpftool prog loadall drop.o /sys/fs/bpf/other");
    for (entry, index, stage) in [
        ("count_down", 0, "count_down"),
        ("through_subprogram", 1, "to_port"),
    ] {
        host.export(&format!("chains.o:{entry}"));
        host.attach(&format!("--tail-call 'next[{index}]={stage}'"))
            .ok();
        assert_eq!(host.delivered(&frame, OPEN), None, "{entry}");
        let slot = format!("pinned /sys/fs/bpf/next key {index} 0 0 0");
        host.sh(&format!(
            "bpftool map update {slot} value pinned /sys/fs/bpf/other/drop"
        ));
        assert_eq!(
            host.delivered(&frame, OPEN),
            None,
            "{entry} into another export"
        );
        host.sh(&format!("bpftool map delete {slot}"));
        assert!(host.delivered(&frame, OPEN).is_some(), "{entry}");
        host.detach();
    }
    // The pin leads to the original's map again.
    host.sh("bpftool map update pinned /sys/fs/bpf/next key 0 0 0 0 value pinned /sys/fs/bpf/original/to_port");
}

#[tag(root, serial)]
#[test]
fn a_subprogram_that_tail_calls_need_not_have_a_result() {
    let host = Host::new();
    host.export("chains.o:whatever_comes_back");
    host.attach("--tail-call 'next[1]=to_port' --map 'ports[0]={ifindex=12}'")
        .ok();
    assert_eq!(host.lets_through(100), NONE);
}

#[tag(root, serial)]
#[test]
fn headers_in_a_fragment_are_filtered() {
    let host = Host::new();
    let observe = || [100, NON_LINEAR].map(|bytes| host.lets_through(bytes));
    host.assert_both("deployed.o:block_port", [ONLY_OPEN; 2], observe);
    let either_version = "deployed.o:block_port_in_either_version";
    host.assert_both(either_version, [ONLY_OPEN; 2], observe);
    // Slices came with Linux 6.4.
    if is_newer_than_6_1() {
        host.assert_both("dynptr.o:block_port_by_slice", [ONLY_OPEN; 2], observe);
    }
}

#[tag(root, serial)]
#[test]
fn a_length_that_is_taken_from_the_pointers_is_the_whole_packets() {
    let host = Host::new();
    let frame = udp_frame(OPEN, NON_LINEAR);
    let outer_length = (NON_LINEAR as u16 + 36).to_be_bytes().to_vec();
    host.assert_both(
        "deployed.o:vxlan_by_pointers",
        (outer_length, frame.clone()),
        || {
            let (wrapped, _) = host.seen_at("far", &frame).unwrap();
            (wrapped[16..18].to_vec(), wrapped[50..].to_vec())
        },
    );
}

#[tag(root, serial)]
#[test]
fn a_frame_that_is_redirected_has_its_new_protocol() {
    let host = Host::new();
    let inner = [0x60; 100];
    let frame = [&udp_frame(OPEN, 100)[..14], &outer_ipv4(41, 100), &inner].concat();
    host.assert_both("deployed.o:unwrap_6in4", inner.to_vec(), || {
        host.seen_at("far", &frame).unwrap().0.split_off(14)
    });
    // Generic XDP sends past this socket.
    host.attach("").ok();
    assert_eq!(host.seen_at("out", &frame).unwrap().1, 0x86dd);
}

#[tag(root, serial)]
#[test]
fn a_frame_that_is_not_ip_is_resized_and_then_delivered() {
    let host = Host::new();
    let foreign = |port, bytes| wrapped(&udp_frame(port, bytes), LOCAL_EXPERIMENTAL, &[1; 100]);
    let frame = foreign(OPEN, 100);
    host.assert_both("deployed.o:wrap_and_pass", Some(frame.clone()), || {
        host.delivered(&frame, OPEN)
    });
    host.assert_both("deployed.o:unwrap_and_block_port", [ONLY_OPEN; 2], || {
        [100, NON_LINEAR].map(|bytes| {
            [BLOCKED, OPEN].map(|port| host.delivered(&foreign(port, bytes), port).is_some())
        })
    });
}

#[tag(root, serial)]
#[test]
fn a_packet_that_is_shorter_than_its_outer_header_is_delivered() {
    let host = Host::new();
    let frame = wrapped(&udp_frame(OPEN, 43), 0x86dd, &[0x60; 40]);
    host.assert_both("deployed.o:unwrap_4in6", Some(vec![0]), || {
        host.delivered(&frame, OPEN)
    });
}

#[tag(root, serial)]
#[test]
fn a_frame_is_classed_anew_only_if_its_header_has_changed() {
    let host = Host::new();
    let mut for_no_one = udp_frame(OPEN, 100);
    for_no_one[..6].fill(0);
    host.assert_both("deployed.o:idle_readdress", (ALL, None), || {
        (host.lets_through(100), host.delivered(&for_no_one, OPEN))
    });
    if is_newer_than_6_1() {
        let mistyped = wrapped(&udp_frame(OPEN, 43), LOCAL_EXPERIMENTAL, &[]);
        host.assert_both("dynptr.o:retype_by_dynptr", Some(vec![0]), || {
            host.delivered(&mistyped, OPEN)
        });
    }
}

#[tag(root, serial)]
#[test]
fn a_device_with_no_ethernet_header_takes_only_a_program_that_cannot_tell() {
    let mut host = Host::new();
    host.device = "tun";
    let tun = open_tun();
    host.sh("ip address flush dev wire; ip address add 10.9.0.2/24 dev tun; ip link set tun up");
    let packet = &udp_frame(OPEN, 43)[14..];
    let observe = || receive_on(OPEN, || (&tun).write_all(packet).unwrap());
    host.assert_both("deployed.o:idle_store", Some(vec![0]), observe);
    let before = host.state();
    for function in ["idle_readdress", "flip_second_byte"] {
        host.export(&format!("deployed.o:{function}"));
        host.attach("")
            .expect(1, &["tun is no Ethernet device", "(deployed.c:"]);
        assert_eq!(host.state(), before);
        host.attach("--force").ok();
        assert_eq!(observe(), Some(vec![0]), "{function}");
        host.detach();
    }
}

/// Each program, and its tc verdict on a 64-byte frame that isn't IP.
#[tag(root, serial)]
#[test]
fn every_feature_of_an_object_loads() {
    const NEXT: u32 = u32::MAX;
    const SHOT: u32 = 2;
    const REDIRECT: u32 = 7;
    let host = Host::new();
    for (program, verdict) in [
        ("payload", NEXT),
        ("tx", REDIRECT),
        ("redirect", SHOT),
        ("core.o:relocated", NEXT),
        ("features.o:globals", NEXT),
        ("features.o:blocklist", NEXT),
        ("features.o:dispatch", NEXT),
        ("mapping.o:tail", SHOT),
        ("firewall.o:firewall", NEXT),
    ] {
        host.export(program);
        let object = ObjectBuilder::default().open_file(host.scratch.path("tc.o"));
        let object = object.unwrap().load().unwrap();
        let function = program.rsplit(':').next().unwrap();
        let entry = object.progs_mut().find(|found| found.name() == function);
        let input = ProgramInput {
            data_in: Some(&[b'0'; 64]),
            ..ProgramInput::default()
        };
        assert_eq!(
            entry.unwrap().test_run(input).unwrap().return_value,
            verdict,
            "{program}"
        );
    }
}
