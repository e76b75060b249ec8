//! A cable whose ports have four queues.

use test_tag::tag;

use super::devices::Hosts;
use crate::support::private_mounts;

/// With GRO and without TSO, a veth counts what each queue receives. A filter on `port` notes the flows.
fn cable_with_filter_on(port: &str) -> Hosts {
    private_mounts();
    let hosts = Hosts::new();
    hosts.scratch.compile("flows", "-g");
    hosts.sh(&format!(
        "ip link add near numtxqueues 4 numrxqueues 4 type veth peer name far numtxqueues 4 numrxqueues 4; \
         ip link set near up; ip link set far up; ethtool -K far gro on; ethtool -K near tso off; \
         mount -t bpf none /sys/fs/bpf; bpftool prog load flows.o /sys/fs/bpf/program pinmaps /sys/fs/bpf; \
         tc qdisc add dev {port} clsact; tc filter add dev {port} ingress prio 1 bpf pinned /sys/fs/bpf/program da"
    )).ok();
    hosts
}

fn count_flows(hosts: &Hosts) -> usize {
    hosts
        .sh("bpftool map dump pinned /sys/fs/bpf/flows")
        .ok()
        .matches("key")
        .count()
}

/// Those of `far` that got more than some trial frames.
fn busy_queues(hosts: &Hosts) -> String {
    hosts
        .sh("ethtool -S far | awk '/rx_queue_._xdp_packets/ && $2 > 500 { printf $1 }'")
        .ok()
}

const TX: &str = "hookbench tx --dev near --loop far --size 1200 --count 3000";

#[tag(root, serial)]
#[test]
fn every_mode_sends_on_one_queue_and_from_one_port() {
    let steer = "mount -t sysfs none /sys; echo 2 > /sys/class/net/near/queues/tx-3/xps_cpus";
    for (set_up, queue) in [("true", 1), (steer, 3)] {
        let hosts = cable_with_filter_on("far");
        hosts
            .sh(&format!(
                "unshare -m sh -ec '{set_up}'; {TX} --cpus 1 --modes xsk-copy,udp,packet"
            ))
            .ok();
        assert_eq!(count_flows(&hosts), 1);
        assert_eq!(
            busy_queues(&hosts),
            format!("rx_queue_{queue}_xdp_packets:")
        );
    }
}

#[tag(root, serial)]
#[test]
fn on_a_stacked_device_that_is_a_queue_of_the_device_below() {
    let hosts = cable_with_filter_on("far");
    let tx = TX.replace("near", "upper");
    hosts
        .sh(&format!(
            "ip link add upper link near up type macvlan; {tx} --modes xsk-copy,udp,packet"
        ))
        .expect(0, &["udp", "packet", "xsk-copy"]);
    assert_eq!(busy_queues(&hosts).matches("rx_queue").count(), 1);
}

#[tag(root, serial)]
#[test]
fn a_mode_whose_threads_would_spread_over_queues_is_left_out() {
    let hosts = cable_with_filter_on("far");
    hosts
        .sh(&format!("{TX} --cpus 1,0 --threads 2"))
        .expect(0, &["from CPU 0 the kernel doesn't send it on queue 1"]);
    assert_eq!(busy_queues(&hosts), "rx_queue_1_xdp_packets:");
}

#[tag(root, serial)]
#[test]
fn a_flow_that_starts_again_on_one_set_up_has_the_same_ports() {
    for generator in ["netperf", "builtin"] {
        let hosts = cable_with_filter_on("near");
        // Each change of case starts a flow, and each round has a set-up.
        hosts.sh(&format!(
            "hookbench run --dev near --loop far --generator {generator} --traffic tcp-rr --size 1200,1300,1400 \
             --hooks none,xdpgeneric --rounds 2"
        )).ok();
        assert_eq!(count_flows(&hosts), 2);
    }
}
