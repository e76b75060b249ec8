//! What becomes of an attached export when its device, its filter or its maps change.

use libbpf_rs::{MapCore, MapFlags, MapHandle};

use super::host::*;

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

#[test]
fn any_pin_of_a_devmap_leads_to_the_copy_and_its_changes_outlast_the_export() {
    let host = Host::new();
    host.sh(
        "bpftool prog loadall differences.o /sys/fs/bpf/original pinmaps /sys/fs/bpf; \
         ip link set wire xdpgeneric pinned /sys/fs/bpf/original/forward_or_fall_back",
    );
    let links = || MapHandle::from_pinned_path("/sys/fs/bpf/links").unwrap();
    let forwarded = || arriving_at("far", || host.send(&udp_frame(OPEN, 100))).len();
    host.deploy("differences.o:forward_or_fall_back");
    host.detach_original();
    assert_eq!(forwarded(), 0);
    let second_link = 12_u32.to_ne_bytes();
    links()
        .update(&[0; 4], &second_link, MapFlags::ANY)
        .unwrap();
    assert_eq!(forwarded(), 1);
    host.sh("ip link set wire xdpgeneric pinned /sys/fs/bpf/original/forward_or_fall_back");
    host.detach();
    assert_eq!(forwarded(), 1);
}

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

#[test]
fn a_link_that_has_moved_with_its_device_is_detached_there() {
    let host = Host::new();
    host.sh("ethtool -K wire gro on");
    host.deploy("differences.o:count --hook tcx");
    host.sh(
        "mount -t tmpfs none /run/netns 2>/dev/null || mkdir /run/netns; ip netns add moved; \
         ip link set wire netns moved; hookbench detach tc.o --dev out",
    );
    let there = |command| host.sh(&format!("nsenter --net=/run/netns/moved {command}"));
    assert!(there("hookbench detach tc.o --dev wire").contains("Detached count"));
    assert!(there("ethtool -k wire").contains("generic-receive-offload: on"));
    assert_eq!(in_namespace("moved", || tcx_programs("wire")), Some(vec![]));
}
