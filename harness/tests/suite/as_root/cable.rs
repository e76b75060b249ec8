//! `--dev` with `--loop`, on a veth pair whose two ends are in one namespace that the test makes.

use nix::sys::signal::Signal;
use test_tag::tag;

use super::devices::Hosts;
use crate::support::{eventually, signal};

pub const RUN: &str = "hookbench run --dev near --loop far";

/// Each port has an address and a route of its own, which a run must leave alone.
pub fn host_with_cable() -> Hosts {
    let hosts = Hosts::new();
    hosts.sh("echo 0 > /proc/sys/net/ipv6/conf/default/accept_dad; ip link add near type veth peer name far; \
              ip address add 10.1.0.1/24 dev near; ip address add 10.2.0.1/24 dev far; ip address add fd00::1/64 dev far; \
              ip link set near up; ip link set far up; ip route add 10.9.0.0/24 via 10.2.0.2").ok();
    eventually("the link", || {
        let addresses = hosts.sh("ip address show near; ip address show far").ok();
        let on_both = |text| addresses.matches(text).count() == 2;
        (on_both("state UP") && on_both("inet6 fe80::")).then_some(())
    });
    hosts
}

fn frames_received(hosts: &Hosts, port: &str) -> f64 {
    let count = hosts
        .sh(&format!(
            "awk '$1 == \"{port}:\" {{ print $3 }}' /proc/net/dev"
        ))
        .ok();
    count.trim().parse().unwrap()
}

#[tag(root, serial)]
#[test]
fn traffic_crosses_the_cable_and_both_ports_end_as_they_began() {
    let hosts = host_with_cable();
    let before = hosts.whole_state();

    let figures = hosts
        .on(
            0,
            &format!("{RUN} --offloads wire --mtu 1400 --rounds 3 --format csv"),
        )
        .figures();
    figures.case("generator=netperf link=dev").assert_copies();
    assert!(
        figures.get("cls_bpf", "sender entry n") > 0.0 && figures.get("xdpdrv", "rate pps") > 0.0
    );
    assert!(frames_received(&hosts, "near") > figures.get("none", "packets received"));

    let figures = hosts.on(0, &format!("{RUN} --traffic xsk --hooks xdpdrv,cls_bpf --program drop,pass --rounds 2 --format csv")).figures();
    assert!(figures.case("program=drop").get("xdpdrv", "rate pps") > 0.0);
    assert!(figures.case("program=pass").get("cls_bpf", "oneway n") > 0.0);

    hosts
        .on(0, &format!("{RUN} --size 300 --rounds 2 --format mail"))
        .expect(0, &["xdpdrv is not compared", "size=300", "merged skbs of"]);

    let at_far_port = frames_received(&hosts, "far");
    let figures = hosts
        .on(
            0,
            "hookbench tx --dev near --loop far --count 3000 --format csv",
        )
        .figures();
    assert_eq!(
        ["xsk-copy", "udp", "packet"].map(|mode| figures.get(mode, "packets received")),
        [3000.0; 3]
    );
    assert!(frames_received(&hosts, "far") >= at_far_port + 9000.0);
    assert_eq!(hosts.whole_state(), before);

    let killed = hosts.start(
        0,
        &format!("{RUN} --offloads wire --mtu 1400 --hooks cls_bpf --duration 100s"),
    );
    eventually("the filter", || {
        hosts
            .sh("tc filter show dev far ingress")
            .says("hookbench")
            .then_some(())
    });
    signal(killed.id(), Signal::SIGKILL);
    drop(killed.finish());
    hosts.on(0, "hookbench doctor --repair").expect(
        0,
        &["removed our address", "set the MTU from 1400 back to 1500"],
    );
    eventually("the macvlan to go", || {
        (hosts.whole_state() == before).then_some(())
    });
}

#[tag(root, serial)]
#[test]
fn ports_that_are_down_are_down_again_and_those_without_a_cable_are_refused() {
    let hosts = Hosts::new();
    // A device gets its default qdisc when it is first up, and keeps it.
    hosts.sh("ip link add near type veth peer name far; for state in up down; do ip link set near $state; ip link set far $state; done").ok();
    let before = hosts.whole_state();
    hosts
        .on(0, &format!("{RUN} --hooks cls_bpf --rounds 2"))
        .expect(0, &["loop: a cable"]);
    hosts
        .on(0, "hookbench run --dev data --loop data")
        .expect(1, &["the same port"]);
    hosts
        .on(
            0,
            "hookbench run --dev data --loop mgmt --traffic udp-stream --generator builtin",
        )
        .expect(1, &["Does a cable join"]);
    assert_eq!(hosts.whole_state(), before);
}
