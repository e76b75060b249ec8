//! A veth passes on its sender's own skb: unsegmented, and with its tag in `skb->vlan_tci`.

use std::net::UdpSocket;

use nix::sys::socket::{setsockopt, sockopt};
use test_tag::tag;

use super::super::host::*;

const VLAN_FILTER: &str = "differences.o:drop_vlan_100";

#[tag(root, serial)]
#[test]
fn a_gso_skb_is_segmented_before_it_is_resized() {
    let host = Host::new();
    let client = host.move_sender_away();
    setsockopt(&client, sockopt::UdpGsoSegment, &1400).unwrap();
    let offloads = || host.sh("ip netns exec client ethtool -k sender");
    let before = offloads();
    host.assert_both("differences.o:add_trailer", [4, 20], || {
        let server = UdpSocket::bind(("10.9.0.2", OPEN)).unwrap();
        server.set_nonblocking(true).unwrap();
        [4, 20].map(|count| {
            let payload = vec![7; 1400 * count];
            client.send_to(&payload, ("10.9.0.2", OPEN)).unwrap();
            let lengths = std::iter::from_fn(|| server.recv(&mut [0; 2000]).ok());
            lengths.filter(|&length| length == 1400).count()
        })
    });
    assert_eq!(offloads(), before);
}

/// Requires the filter to see the tag that `send` puts on just where the sender inserts it itself.
#[track_caller]
fn assert_tag_shows_without_offload(host: &Host, in_netns: &str, send: impl Fn()) {
    host.forward_what_passes();
    for (offload, passed) in [("on", 1), ("off", 0)] {
        host.sh(&format!("{in_netns} ethtool -K sender txvlan {offload}"));
        host.assert_both(VLAN_FILTER, passed, || arriving_at("far", &send).len());
    }
}

#[tag(root, serial)]
#[test]
fn a_tag_that_the_senders_program_pushes_is_stripped() {
    let host = Host::new();
    host.sh(
        "tc qdisc add dev sender clsact; bpftool prog loadall neighbours.o /sys/fs/bpf/pushing; \
         tc filter add dev sender egress bpf da pinned /sys/fs/bpf/pushing/push_tag_100",
    );
    assert_tag_shows_without_offload(&host, "", || host.send(&udp_frame(OPEN, 100)));
}

#[tag(root, serial)]
#[test]
#[ignore = "it needs act_vlan, and runs in the guests"]
fn a_tag_that_the_senders_action_pushes_is_stripped() {
    let host = Host::new();
    host.sh("tc qdisc add dev sender clsact; tc filter add dev sender egress matchall action vlan push id 100");
    assert_tag_shows_without_offload(&host, "", || host.send(&udp_frame(OPEN, 100)));
}

#[tag(root, serial)]
#[test]
#[ignore = "it needs VLAN devices, and runs in the guests"]
fn the_tag_of_a_vlan_device_in_a_third_namespace_is_stripped() {
    let host = Host::new();
    host.move_sender_away();
    host.sh("ip netns add third; ip netns exec third sh -c 'echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6'; \
         ip -n client link add link sender name tagging netns third type vlan id 100; \
         ip -n third link set tagging up");
    let send = || in_namespace("third", || send_from("tagging", [udp_frame(OPEN, 100)]));
    assert_tag_shows_without_offload(&host, "ip netns exec client", send);
}

#[tag(root, serial)]
#[test]
#[ignore = "it needs VLAN devices, and runs in the guests"]
fn a_macvlan_whose_sibling_sends_tags_is_refused() {
    let mut host = Host::new();
    host.device = "one";
    host.sh("for name in one other; do ip link add link wire name $name up type macvlan mode bridge; done; \
         ip link add link one name own up type vlan id 100");
    host.deploy(VLAN_FILTER);
    host.detach();
    host.sh("ip link add link other name tagging up type vlan id 100");
    host.attach("")
        .expect(1, &["the tags of tagging", "--force"]);
}
