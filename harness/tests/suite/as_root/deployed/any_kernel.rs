//! What rests on the verifier or on a helper. A guest runs these too, so they use little but the shell.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::Path;

use super::host::*;
use crate::printed::{commands, commands_after};

const NONE: [bool; 2] = [false; 2];
const ALL: [bool; 2] = [true; 2];
const ONLY_OPEN: [bool; 2] = [false, true];

fn set_switch(host: &Host, pin: &str, closed: u8) {
    host.sh(&format!(
        "bpftool map update pinned {pin} key 0 0 0 0 value {closed} 0 0 0"
    ));
}

#[test]
fn a_firewall_in_stages_follows_its_pinned_switch_at_either_hook() {
    let host = Host::new();
    let switch = "/sys/fs/bpf/is_closed";
    host.sh(&format!(
        "bpftool map create {switch} type array key 4 value 4 entries 1 name is_closed"
    ));
    let tcx = tcx_prelude().map(|prelude| ("tcx", prelude));
    for (hook, prelude) in [("cls_bpf", String::new())].into_iter().chain(tcx) {
        set_switch(&host, switch, 1);
        let printed = host.export(&format!("{FIREWALL} --hook {hook}"));
        host.attach_with(&prelude, &printed).ok();
        assert_eq!(host.lets_through(100), NONE, "{hook}");
        set_switch(&host, switch, 0);
        assert_eq!(host.lets_through(100), ALL, "{hook}");
        set_switch(&host, switch, 1);
        host.undo_with(&prelude, &printed).ok();
        assert_eq!(host.lets_through(100), ALL, "{hook}");
        assert!(!host.sh("ls /sys/fs/bpf").contains("first_stage"));
    }
}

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

#[test]
fn a_tail_call_into_an_entry_or_from_a_subprogram_keeps_its_verdict() {
    let host = Host::new();
    // The original holds the pinned array and devmap, and the export can't share those.
    host.sh("bpftool prog loadall chains.o /sys/fs/bpf/original");
    let mut frame = udp_frame(OPEN, 100);
    // The TTL, and the checksum to suit.
    frame[22] += 2;
    frame[24] -= 2;
    let other_file = host.export("drop");
    host.paste(commands(&other_file)[0]).ok();
    let other_file = format!("{}/drop", folder_in(&other_file));
    for (entry, index, stage) in [
        ("count_down", 0, "count_down"),
        ("count_down", 0, &other_file),
        ("through_subprogram", 1, "to_port"),
        ("through_subprogram", 1, &other_file),
    ] {
        let printed = host.export(&format!("chains.o:{entry}"));
        let pin = Path::new(&folder_in(&printed)).join(stage);
        let slot = format!("INDEX={index} STAGE={}", pin.display());
        host.attach_with(&slot, &printed).ok();
        assert_eq!(host.delivered(&frame, OPEN), None, "{entry} {stage}");
        host.sh(&format!(
            "bpftool map delete pinned /sys/fs/bpf/next key {index} 0 0 0"
        ));
        assert!(host.delivered(&frame, OPEN).is_some(), "{entry} {stage}");
        host.undo_with("", &printed).ok();
    }
    // The name is the original's again.
    host.sh("bpftool map update pinned /sys/fs/bpf/next key 0 0 0 0 value pinned /sys/fs/bpf/original/to_port");
}

#[test]
fn a_subprogram_that_tail_calls_need_not_have_a_result() {
    let host = Host::new();
    let printed = host.export("chains.o:whatever_comes_back");
    let slot = format!("INDEX=1 STAGE={}/to_port", folder_in(&printed));
    host.attach_with(&slot, &printed).ok();
    assert_eq!(host.lets_through(100), NONE);
}

#[test]
fn headers_in_a_fragment_are_filtered() {
    let host = Host::new();
    let observe = || [100, NON_LINEAR].map(|bytes| host.lets_through(bytes));
    let printed = host.assert_both("deployed.o:block_port", [ONLY_OPEN; 2], observe);
    host.undo_with("", &printed).ok();
    let either_version = "deployed.o:block_port_in_either_version";
    let printed = host.assert_both(either_version, [ONLY_OPEN; 2], observe);
    host.undo_with("", &printed).ok();
    // Slices came with Linux 6.4.
    if tcx_prelude().is_some() {
        host.assert_both("dynptr.o:block_port_by_slice", [ONLY_OPEN; 2], observe);
    }
}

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

#[test]
fn a_frame_that_is_redirected_has_its_new_protocol() {
    let host = Host::new();
    let inner = [0x60; 100];
    let frame = [&udp_frame(OPEN, 100)[..14], &outer_ipv4(41, 100), &inner].concat();
    host.assert_both("deployed.o:unwrap_6in4", inner.to_vec(), || {
        host.seen_at("far", &frame).unwrap().0.split_off(14)
    });
    // Generic XDP sends past this socket.
    assert_eq!(host.seen_at("out", &frame).unwrap().1, 0x86dd);
}

#[test]
fn a_frame_that_is_not_ip_is_resized_and_then_delivered() {
    let host = Host::new();
    let foreign = |port, bytes| wrapped(&udp_frame(port, bytes), LOCAL_EXPERIMENTAL, &[1; 100]);
    let frame = foreign(OPEN, 100);
    let printed = host.assert_both("deployed.o:wrap_and_pass", Some(frame.clone()), || {
        host.delivered(&frame, OPEN)
    });
    host.undo_with("", &printed).ok();
    host.assert_both("deployed.o:unwrap_and_block_port", [ONLY_OPEN; 2], || {
        [100, NON_LINEAR].map(|bytes| {
            [BLOCKED, OPEN].map(|port| host.delivered(&foreign(port, bytes), port).is_some())
        })
    });
}

#[test]
fn a_packet_that_is_shorter_than_its_outer_header_is_delivered() {
    let host = Host::new();
    let frame = wrapped(&udp_frame(OPEN, 43), 0x86dd, &[0x60; 40]);
    host.assert_both("deployed.o:unwrap_4in6", Some(vec![0]), || {
        host.delivered(&frame, OPEN)
    });
}

#[test]
fn a_frame_is_classed_anew_only_if_its_header_has_changed() {
    let host = Host::new();
    let mut for_no_one = udp_frame(OPEN, 100);
    for_no_one[..6].fill(0);
    let printed = host.assert_both("deployed.o:idle_readdress", (ALL, None), || {
        (host.lets_through(100), host.delivered(&for_no_one, OPEN))
    });
    host.undo_with("", &printed).ok();
    if tcx_prelude().is_some() {
        let mistyped = wrapped(&udp_frame(OPEN, 43), LOCAL_EXPERIMENTAL, &[]);
        host.assert_both("dynptr.o:retype_by_dynptr", Some(vec![0]), || {
            host.delivered(&mistyped, OPEN)
        });
    }
}

#[test]
fn a_packet_with_no_ethernet_header_is_delivered() {
    let mut host = Host::new();
    host.device = "tun";
    let tun = File::options().write(true).open("/dev/net/tun").unwrap();
    // SAFETY: an ifreq of zeros is valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..3].copy_from_slice(&b"tun".map(|letter| letter as _));
    request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as i16;
    // SAFETY: the request is live and whole.
    let made = unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &request) };
    assert_eq!(made, 0);
    host.sh("ip address flush dev wire; ip address add 10.9.0.2/24 dev tun; ip link set tun up");
    let packet = &udp_frame(OPEN, 43)[14..];
    for function in ["idle_store", "idle_readdress", "flip_second_byte"] {
        let printed = host.assert_both(&format!("deployed.o:{function}"), Some(vec![0]), || {
            receive_on(OPEN, || (&tun).write_all(packet).unwrap())
        });
        host.undo_with("", &printed).ok();
    }
}

/// Each program, and its tc verdict on a 64-byte frame that isn't IP.
#[test]
fn every_feature_of_an_object_loads() {
    const NEXT: u32 = u32::MAX;
    const SHOT: u32 = 2;
    const REDIRECT: u32 = 7;
    let host = Host::new();
    host.scratch.write("frame", [b'0'; 64]);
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
        let printed = host.export(program);
        let function = program.rsplit(':').next().unwrap();
        let [attach, undo] =
            ["To attach it", "To undo"].map(|words| commands_after(words, &printed));
        let run = format!(
            "bpftool prog run pinned {}/{function} data_in frame",
            folder_in(&printed)
        );
        host.paste(&format!("{attach}{run}\n{undo}"))
            .expect(0, &[&format!("Return value: {verdict},")]);
    }
}
