//! What happens to an attached export when its device, its filter or its maps change.

use libbpf_rs::{MapCore, MapFlags, MapHandle};
use test_tag::tag;

use super::host::*;

#[tag(root, serial)]
#[test]
fn attaching_again_describes_the_device_afresh_and_puts_the_export_first() {
    let host = Host::new();
    host.load_neighbours();
    host.sh("ip link set wire address 02:00:00:00:00:77");
    host.deploy("differences.o:take_gateway_mac");
    host.sh("ip link set wire address 02:00:00:00:00:02; \
         tc filter add dev wire ingress pref 1 handle 1 bpf da pinned /sys/fs/bpf/theirs/accept_all");
    let mut for_gateway = udp_frame(OPEN, 43);
    for_gateway[5] = 0x99;
    assert_eq!(host.delivered(&for_gateway, OPEN), None);
    host.attach("").expect(0, &["It replaces the earlier"]);
    assert_eq!(host.delivered(&for_gateway, OPEN), Some(vec![0]));
    host.detach();
    assert!(
        !host
            .sh("tc filter show dev wire ingress")
            .contains("hookbench")
    );
}

#[tag(root, serial)]
#[test]
fn the_maps_outlive_a_filter_that_someone_has_removed() {
    let host = Host::new();
    host.export("differences.o:configured");
    host.attach("--map 'blocked_by_destination_port[be16:9999]=1'")
        .ok();
    host.sh("tc qdisc del dev wire clsact");
    assert_eq!(host.lets_through(100), ALL);
    host.attach("")
        .expect(0, &["shared: .bss, blocked_by_destination_port"]);
    assert_eq!(host.lets_through(100), ONLY_OPEN);
}

#[tag(root, serial)]
#[test]
fn any_pin_of_a_devmap_leads_to_the_copy_and_its_changes_outlast_the_export() {
    let host = Host::new();
    host.sh(
        "bpftool prog loadall differences.o /sys/fs/bpf/original pinmaps /sys/fs/bpf; \
         ip link set wire xdpgeneric pinned /sys/fs/bpf/original/forward_or_fall_back",
    );
    let links = || MapHandle::from_pinned_path("/sys/fs/bpf/links").unwrap();
    let forwarded = || arriving_at("far", || host.send(&udp_frame(OPEN, 100))).len();
    let theirs = links();
    host.deploy("differences.o:forward_or_fall_back");
    host.detach_original();
    assert_eq!(forwarded(), 0);
    let second_link = 12_u32.to_ne_bytes();
    links()
        .update(&[0; 4], &second_link, MapFlags::ANY)
        .unwrap();
    assert_eq!(forwarded(), 1);
    host.sh("ip link set wire xdpgeneric pinned /sys/fs/bpf/original/forward_or_fall_back");
    // The original's daemon has kept its descriptor.
    theirs
        .update(&[1, 0, 0, 0], &second_link, MapFlags::ANY)
        .unwrap();
    host.detach();
    assert_eq!(forwarded(), 1);
    assert!(
        links()
            .lookup(&[1, 0, 0, 0], MapFlags::ANY)
            .unwrap()
            .is_some()
    );
}

#[tag(root, serial)]
#[test]
fn an_original_can_be_loaded_again_once_the_pin_of_the_copy_is_removed() {
    let host = Host::new();
    let load = |folder| {
        host.sh(&format!(
            "bpftool prog loadall chains.o /sys/fs/bpf/{folder}"
        ))
    };
    load("first");
    host.sh("ip link set wire xdpgeneric pinned /sys/fs/bpf/first/to_port");
    host.deploy("chains.o:to_port");
    host.sh("rm /sys/fs/bpf/ports");
    load("second");
    let pin = || host.sh("ls -i /sys/fs/bpf/ports");
    let of_second = pin();
    host.detach();
    assert_eq!(pin(), of_second);
}

#[tag(root, serial)]
#[test]
fn a_device_that_has_moved_is_restored_there() {
    for hook in ["cls_bpf", "tcx"] {
        let host = Host::new();
        host.move_sender_away();
        host.sh("ethtool -K wire gro on");
        host.deploy(&format!("differences.o:count --hook {hook}"));
        host.sh("ip link set wire netns client");
        if hook == "tcx" {
            // The TCX link has moved with the device, so this leaves its pins.
            host.sh("hookbench detach tc.o --dev out");
        }
        let there = |command| host.sh(&format!("nsenter --net=/run/netns/client {command}"));
        assert!(there("hookbench detach tc.o --dev wire").contains("Detached count"));
        assert!(there("ethtool -k wire").contains("generic-receive-offload: on"));
        assert_eq!(
            in_namespace("client", || tcx_programs("wire")),
            Some(vec![])
        );
    }
}

#[tag(root, serial)]
#[test]
fn a_new_device_with_the_old_index_starts_afresh() {
    let host = Host::new();
    host.sh("ethtool -K wire gro on");
    host.deploy("differences.o:count");
    host.sh("ip link del wire; ip link add wire index 10 type veth peer name sender index 11");
    let before = host.sh("ethtool -k wire");
    assert!(!host.attach("").exits(0, &[]).says("replaces"));
    host.detach();
    assert_eq!(host.sh("ethtool -k wire"), before);
}

#[tag(root, serial)]
#[test]
fn an_upgrade_keeps_the_constants_that_were_set_and_takes_the_new_defaults() {
    let host = Host::new();
    let source = crate::support::repository().join("harness/tests/bpf/differences.c");
    let upgrade = |least_ttl: u8| {
        let change = format!("s/__u8 least_ttl;/__u8 least_ttl = {least_ttl};/");
        host.sh(&format!("sed '{change}' '{}' > new.c", source.display()));
        host.scratch.compile_file("new.c".as_ref(), "-g", "new.o");
        host.deploy("new.o:configured");
        host.lets_through(100)
    };
    assert_eq!(upgrade(1), ALL);
    assert_eq!(upgrade(200), NONE);
    host.attach("--set least_ttl=2")
        .expect(0, &["constants: least_ttl"]);
    assert_eq!(upgrade(201), ALL);

    host.sh("hookbench export new.o:configured --pull -o second.o");
    host.scratch
        .hookbench("attach second.o --dev wire")
        .expect(0, &["meets the program twice", "hookbench detach", "tc.o"]);
}
