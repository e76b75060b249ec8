//! What `attach` and `detach` do to a device, and to the maps of a running original.

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use libbpf_rs::{MapCore, MapFlags, MapHandle, Object, ObjectBuilder, Program, Xdp, XdpFlags};
use nix::sys::signal::Signal;
use test_tag::tag;

use super::host::*;
use crate::support::signal;

const CONFIGURED: &str = "differences.o:configured";

/// Attaches it as a daemon would, with nothing pinned.
fn load_original(host: &Host, function: &str, least_ttl: u8) -> Object {
    let open = ObjectBuilder::default().open_file(host.scratch.path("differences.o"));
    let mut open = open.unwrap();
    for mut map in open.maps_mut() {
        match &*map.name().to_string_lossy() {
            "banned" => map.set_autocreate(false).unwrap(),
            name if name.ends_with(".rodata") => map.initial_value_mut().unwrap()[0] = least_ttl,
            _ => {}
        }
    }
    for mut program in open.progs_mut() {
        program.set_autoload(program.name() == function);
    }
    let object = open.load().unwrap();
    let entry = object.progs().find(|program| program.name() == function);
    Xdp::new(entry.unwrap().as_fd())
        .attach(10, XdpFlags::SKB_MODE)
        .unwrap();
    object
}

fn map(object: &Object, name: &str) -> MapHandle {
    MapHandle::try_from(&object.maps().find(|map| map.name() == name).unwrap()).unwrap()
}

fn block(map: &MapHandle, port: u16) {
    map.update(&port.to_be_bytes(), &[1; 4], MapFlags::ANY)
        .unwrap();
}

#[tag(root, serial)]
#[test]
fn it_takes_over_maps_and_globals_that_are_not_pinned() {
    let host = Host::new();
    let original = load_original(&host, "configured", 30);
    let ports = map(&original, "blocked_by_destination_port");
    block(&ports, BLOCKED);
    let mut dying = udp_frame(OPEN, 100);
    // The TTL, and the checksum to match.
    (dying[22], dying[24]) = (dying[22] - 40, dying[24] + 40);
    let observe = || {
        (
            host.lets_through(100),
            host.delivered(&dying, OPEN).is_some(),
        )
    };
    assert_eq!(observe(), (ONLY_OPEN, false));

    host.export(CONFIGURED);
    host.attach("").expect(
        0,
        &[
            "shared: .bss, blocked_by_destination_port",
            "copied: .rodata",
            "xdpgeneric off",
        ],
    );
    assert!(host.sh("ip link show $DEV").contains("xdpgeneric"));
    host.detach_original();
    assert_eq!(observe(), (ONLY_OPEN, false));
    // Its daemon goes on as before.
    ports.delete(&BLOCKED.to_be_bytes()).unwrap();
    assert_eq!(observe(), (ALL, false));

    // A new version from the same file then takes over from that export.
    host.export(&format!("{CONFIGURED} --pull"));
    host.attach("--set least_ttl=1 --map 'blocked_by_destination_port[be16:9999]=1'")
        .expect(0, &["It replaces the earlier export"]);
    assert_eq!(observe(), (ONLY_OPEN, true));
    assert_eq!(ports.keys().count(), 1);
    host.detach();
    assert_eq!(observe(), (ALL, true));
}

#[tag(root, serial)]
#[test]
fn maps_whose_names_the_kernel_cuts_to_the_same_are_told_apart() {
    let host = Host::new();
    let original = load_original(&host, "either_port", 0);
    block(&map(&original, "blocked_by_port_of_target"), BLOCKED);
    block(&map(&original, "blocked_by_port_of_source"), OPEN);
    host.deploy("differences.o:either_port");
    host.detach_original();
    assert_eq!(host.lets_through(100), ONLY_OPEN);
}

#[tag(root, serial)]
#[test]
fn it_stops_at_a_program_whose_maps_it_cannot_match() {
    let host = Host::new();
    let _original = load_original(&host, "configured", 0);
    let before = host.state();
    let source = crate::support::repository().join("harness/tests/bpf/differences.c");
    for (change, function, cause) in [
        (
            "s/(blocked_by_destination_port, HASH, __be16, __u32/(blocked_by_destination_port, HASH, __be16, __u64/",
            "configured",
            "values of 8 here",
        ),
        (
            "s/blocked_by_destination_port/allowed/",
            "configured",
            "configured has no such map",
        ),
        (
            "s/is_closed/is_open/",
            "configured",
            "another global where the object has is_open",
        ),
        (
            "s/int configured/int renamed/",
            "renamed",
            "Name the original with --maps-from",
        ),
    ] {
        host.sh(&format!("sed '{change}' '{}' > other.c", source.display()));
        host.scratch
            .compile_file("other.c".as_ref(), "-g", "other.o");
        host.export(&format!("other.o:{function}"));
        host.attach("").expect(1, &[cause, "--force"]);
        assert_eq!(host.state(), before, "{change}");
    }
    host.attach("--maps-from wire --set is_closed=1")
        .expect(0, &["taken over from: configured"]);
    host.detach_original();
    assert_eq!(host.lets_through(100), NONE);
}

#[tag(root, serial)]
#[test]
fn maps_come_from_the_program_that_is_named() {
    let host = Host::new();
    host.sh("bpftool prog loadall differences.o /sys/fs/bpf/original pinmaps /sys/fs/bpf; \
         id=$(bpftool prog show pinned /sys/fs/bpf/original/configured | sed -n 's/.*map_ids //p' | tr , ' '); \
         for map in $id; do bpftool map update id $map key 39 15 value 1 0 0 0 || true; done");
    let id =
        host.sh("bpftool prog show pinned /sys/fs/bpf/original/configured | sed -n '1s/:.*//p'");
    host.export(CONFIGURED);
    for spec in [
        &format!("id:{}", id.trim()),
        "/sys/fs/bpf/original/configured",
        "/sys/fs/bpf/",
    ] {
        host.attach(&format!("--maps-from {spec}")).ok();
        assert_eq!(host.lets_through(100), ONLY_OPEN, "{spec}");
        host.detach();
    }
    host.attach("--maps-from out")
        .expect(1, &["it has no XDP program"]);
    host.attach("--maps-from /sys/fs/bpf/banned")
        .expect(1, &["neither a program nor a link"]);
}

#[tag(root, serial)]
#[test]
fn a_step_that_fails_leaves_nothing_changed() {
    let host = Host::new();
    host.sh("ethtool -K wire gro on");
    let original = load_original(&host, "configured", 0);
    let ports = map(&original, "blocked_by_destination_port");
    block(&ports, BLOCKED);
    let before = host.state();
    for hook in ["cls_bpf", "tcx"] {
        host.export(&format!("{CONFIGURED} --hook {hook}"));
        // The last step of all, as the map has room for 64.
        host.attach("--set is_closed=1 --map 'blocked_by_destination_port[0..100]=1'")
            .expect(2, &["the map is full"]);
        assert_eq!(host.state(), before);
        assert_eq!(ports.keys().count(), 1);
        assert_eq!(host.lets_through(100), ONLY_OPEN);
    }
    host.sh("ip link set wire mtu 20000");
    host.export("differences.o:pop_vlan");
    host.attach("")
        .expect(1, &["an MTU of 20000, over 15000", "(differences.c:"]);
    host.scratch
        .hookbench("attach differences.o --dev wire")
        .expect(1, &["isn't an export"]);
}

#[tag(root, serial)]
#[test]
fn detach_restores_everything_whenever_attach_was_killed() {
    let host = Host::new();
    host.sh("ethtool -K wire gro on; bpftool prog loadall chains.o /sys/fs/bpf/original");
    let before = host.state();
    let attach = "exec hookbench attach tc.o --dev wire --tail-call 'next[1]=to_port'";
    for hook in ["cls_bpf", "tcx"] {
        host.export(&format!("chains.o:through_subprogram --hook {hook}"));
        let start = std::time::Instant::now();
        host.sh(attach);
        let whole = start.elapsed();
        host.detach();
        for tenths in 1..20 {
            let running = host.scratch.start(attach);
            std::thread::sleep(whole * tenths / 20 + Duration::from_micros(100));
            signal(running.id(), Signal::SIGKILL);
            drop(running.finish());
            host.detach();
            assert_eq!(host.state(), before, "{hook} {tenths}");
        }
    }
}

#[tag(root, serial)]
#[test]
fn it_runs_first_and_a_passed_packet_goes_on_to_the_others() {
    let host = Host::new();
    host.load_neighbours();
    for (qdisc, place, hook) in [
        ("clsact", "", "cls_bpf"),
        ("clsact", "pref 1", "cls_bpf"),
        ("ingress", "pref 1", "cls_bpf"),
        ("clsact", "pref 1 protocol ip", "TCX"),
    ] {
        for (theirs, ours, expected) in [
            ("drop_all", "pass_all", NONE),
            ("accept_all", "block_port", ONLY_OPEN),
        ] {
            host.sh(&format!(
                "tc qdisc add dev $DEV {qdisc}; \
                 tc filter add dev $DEV ingress {place} bpf da pinned /sys/fs/bpf/theirs/{theirs}"
            ));
            let before = host.state();
            host.export(&format!("deployed.o:{ours}"));
            host.attach("").expect(0, &[&format!("first at {hook}")]);
            assert_eq!(host.lets_through(100), expected, "{qdisc} {place} {ours}");
            host.detach();
            assert_eq!(host.state(), before);
            host.sh(&format!("tc qdisc del dev $DEV {qdisc}"));
        }
    }
}

#[tag(root, serial)]
#[test]
fn it_goes_ahead_of_a_tcx_program_and_leaves_that() {
    let host = Host::new();
    host.load_neighbours();
    let theirs = Program::fd_from_pinned_path("/sys/fs/bpf/theirs/accept_all").unwrap();
    // SAFETY: the call takes no pointers.
    let attached = unsafe {
        libbpf_sys::bpf_prog_attach(theirs.as_raw_fd(), 10, libbpf_sys::BPF_TCX_INGRESS, 0)
    };
    assert_eq!(attached, 0);
    let before = host.state();
    for hook in ["cls_bpf", "tcx"] {
        host.deploy(&format!("deployed.o:block_port --hook {hook}"));
        assert_eq!(host.lets_through(100), ONLY_OPEN);
        host.attach("").expect(0, &["It replaces the earlier"]);
        host.detach();
        assert_eq!(host.state(), before);
    }
    // The machine may have a bpffs of its own below ours.
    host.sh("mount -t tmpfs none /sys/fs/bpf");
    host.attach("").expect(1, &["there is no bpffs"]);
    assert_eq!(host.lets_through(100), ALL);
}

#[tag(root, serial)]
#[test]
fn gro_stays_off_while_any_export_needs_that() {
    let host = Host::new();
    host.sh("ethtool -K wire gro on");
    let before = host.state();
    let has_gro = || host.state().contains("generic-receive-offload: on");
    for function in ["count", "drop_pushed", "drop_syn"] {
        host.sh(&format!("hookbench export differences.o:{function} -o {function}.o; hookbench attach {function}.o --dev wire"));
    }
    host.export("drop");
    host.scratch
        .hookbench("detach tc.o --dev wire")
        .expect(1, &["isn't attached", "count.o"]);
    for (function, expected) in [("count", false), ("drop_pushed", true), ("drop_syn", true)] {
        host.sh(&format!(
            "rm {function}.o; hookbench detach {function}.o --dev wire"
        ));
        assert_eq!(has_gro(), expected, "{function}");
    }
    assert_eq!(host.state(), before);
}

/// `through_subprogram` tail-calls `to_port`, which drops unless its devmap has a device.
#[tag(root, serial)]
#[test]
fn a_program_array_and_a_devmap_are_copied_and_their_pins_lead_to_the_copies() {
    let host = Host::new();
    host.load_neighbours();
    host.sh("bpftool prog loadall chains.o /sys/fs/bpf/original; \
         bpftool map update pinned /sys/fs/bpf/next key 1 0 0 0 value pinned /sys/fs/bpf/original/to_port; \
         ip link set wire xdpgeneric pinned /sys/fs/bpf/original/through_subprogram");
    let ports = || MapHandle::from_pinned_path("/sys/fs/bpf/ports").unwrap();
    let point_at_second_link = |program_fd: i32| {
        let entry = [12, program_fd].map(i32::to_ne_bytes).concat();
        ports().update(&[0; 4], &entry, MapFlags::ANY).unwrap();
    };
    let program = Program::fd_from_pinned_path("/sys/fs/bpf/theirs/in_devmap").unwrap();
    point_at_second_link(program.as_raw_fd());
    host.export("chains.o:through_subprogram");
    host.attach("").expect(1, &["ports[0] has a program"]);
    point_at_second_link(0);

    let pins = || host.sh("ls -iR /sys/fs/bpf");
    let before = pins();
    host.attach("").expect(0, &["copied: next, ports"]);
    host.sh("hookbench attach tc.o --dev far --maps-from wire");
    host.detach_original();
    assert_eq!(host.lets_through(100), ALL);
    // The two devices have one devmap, and the name stays with the one that is left.
    host.sh("hookbench detach tc.o --dev far");
    ports().delete(&[0; 4]).unwrap();
    assert_eq!(host.lets_through(100), NONE);
    host.detach();
    assert_eq!(pins(), before);
    assert_eq!(ports().lookup(&[0; 4], MapFlags::ANY).unwrap(), None);
}

#[tag(root, serial)]
#[test]
fn a_slot_that_it_cannot_fill_stops_it() {
    let host = Host::new();
    let printed = host.export("chains.o:count_down");
    assert!(crate::printed::unwrapped(&printed).contains("doesn't say what goes in next"));
    host.attach("")
        .expect(1, &["--tail-call 'next[INDEX]=FUNCTION'"]);
    host.sh("bpftool prog loadall chains.o /sys/fs/bpf/original; bpftool prog loadall stages.o /sys/fs/bpf/other; \
         bpftool map update pinned /sys/fs/bpf/next key 0 0 0 0 value pinned /sys/fs/bpf/other/second_stage");
    host.attach("").expect(1, &["next[0] holds second_stage"]);
    assert_eq!(host.sh("tc filter show dev $DEV ingress"), "");
}

#[tag(root, serial)]
#[test]
fn the_suggested_check_runs_the_only_stage() {
    let host = Host::new();
    let printed = host.export(FIREWALL);
    let check = crate::printed::commands(&printed)[2];
    let closed = format!("sudo() {{ \"$@\" --map 'is_closed[0]=1'; }}\n{check}");
    host.scratch.write("pasted", closed);
    host.scratch
        .sh("bash pasted")
        .expect(0, &["result: agree", "drop 20"]);
}

#[tag(root, serial)]
#[test]
fn the_pins_of_a_device_that_is_gone_go_too() {
    let host = Host::new();
    host.deploy(&format!("{CONFIGURED} --hook tcx"));
    host.sh("ip link del wire; hookbench detach tc.o --dev out");
    assert!(!host.sh("ls /sys/fs/bpf").contains("hookbench"));
}
