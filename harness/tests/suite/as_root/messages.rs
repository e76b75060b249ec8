//! What the kernel refuses is said in words, and a result keeps nothing private.

use test_tag::tag;

use super::devices::Hosts;
use crate::support::Scratch;

#[tag(root, serial)]
#[test]
fn an_mtu_or_a_map_that_is_too_large_is_named() {
    let scratch = Scratch::new();
    scratch
        .hookbench("run --hooks xdpdrv --mtu 9000")
        .expect(1, &["native XDP at an MTU of 9000"]);
    scratch
        .hookbench("run --link tap --mtu 65535")
        .expect(1, &["an MTU of 65535 is impossible", "to 65521"]);
    scratch.compile("firewall", "-g");
    let refusal = scratch
        .hookbench("check firewall.o --map-size rules=4000000000")
        .exits(1, &["no room for map rules with 4000000000 entries"]);
    assert!(refusal.stderr.len() < 200, "{}", refusal.stderr);
}

#[tag(root, serial)]
#[test]
fn a_shared_block_is_named_and_a_device_keeps_its_mac_to_itself() {
    let hosts = Hosts::new();
    let ports = "ip link add enx02aabbccddee type veth peer name far && ip link set far up && ip link set enx02aabbccddee up";
    hosts.on(0, ports).ok();
    let run = "hookbench run --dev enx02aabbccddee --loop far --traffic udp-stream --hooks cls_bpf --rounds 2 -o result.json";
    hosts.on(0, run).ok();
    hosts
        .scratch
        .sh("grep -c 02aabbccddee result.json")
        .expect(1, &["0"]);
    hosts
        .on(0, "tc qdisc add dev enx02aabbccddee ingress_block 7 clsact")
        .ok();
    hosts.on(0, run).expect(1, &["has a shared filter block"]);
}

#[tag(root, serial)]
#[test]
fn a_result_holds_no_address_or_folder_that_the_command_had() {
    let scratch = Scratch::new();
    scratch.compile("firewall", "-g");
    scratch.measure("run --traffic xsk --hooks cls_bpf --capture 10.1.2.3.pcap");
    scratch.sh("cp 10.1.2.3.pcap 10.1.2.4.pcap; hookbench run --traffic pcap:10.1.2.3.pcap,pcap:10.1.2.4.pcap --hooks cls_bpf --rounds 2 --program firewall.o --map 'rules[hex:000000000a010203]=1' -o$PWD/result.json").ok();
    let result = scratch.sh("cat result.json").ok();
    for private in [
        "10.1.2",
        "0a010203",
        &scratch.path("").display().to_string(),
    ] {
        assert!(!result.contains(private), "{private}");
    }
    assert!(result.contains("ADDRESS1.pcap") && result.contains("ADDRESS2.pcap"));
}
