//! What `--mtu` does to the devices around the one that is measured, and how that is undone.

use nix::sys::signal::Signal;
use test_tag::tag;

use super::devices::Hosts;
use crate::support::{eventually, signal};

const RUN: &str = "hookbench run --dev data --hooks cls_bpf";

fn with_macvlans() -> Hosts {
    let hosts = Hosts::new();
    hosts.sh("ip link add upper link data type macvlan; ip link add smaller link data mtu 1450 type macvlan; \
              echo 1470 > /proc/sys/net/ipv6/conf/data/mtu").ok();
    hosts
}

#[tag(root, serial)]
#[test]
fn upper_devices_and_ipv6_get_their_mtus_back() {
    let hosts = with_macvlans();
    let _chatter = hosts.chatter();
    let before = hosts.whole_state();
    hosts.on(0, &format!("{RUN} --rounds 2 --mtu 1400")).ok();
    assert_eq!(hosts.whole_state(), before);
}

#[tag(root, serial)]
#[test]
fn an_mtu_that_could_not_be_undone_is_refused_even_with_force() {
    let hosts = Hosts::new();
    let refuses = |mtu: u32, cause: &str| {
        let before = hosts.whole_state();
        hosts
            .on(0, &format!("{RUN} --mtu {mtu} --force"))
            .expect(1, &["couldn't be undone", cause]);
        assert_eq!(hosts.whole_state(), before);
    };
    refuses(1200, "deletes the IPv6 addresses");

    hosts
        .sh(
            "cd /proc/sys/net/ipv6/conf/data; echo 0 > accept_dad; echo 0 > disable_ipv6; \
              ip route add fd00:1::/64 dev data mtu 1450",
        )
        .ok();
    refuses(1400, "the MTU of an IPv6 route");

    hosts.sh("ip route del fd00:1::/64").ok();
    hosts
        .sh(&format!(
            "ip link add contained link data type macvlan; ip link set contained netns {}",
            hosts.holder(1)
        ))
        .ok();
    refuses(1400, "a device in another namespace");
}

#[tag(root, serial)]
#[test]
fn a_repair_leaves_what_was_set_by_hand_since_and_says_what_it_did() {
    let hosts = with_macvlans();
    let _chatter = hosts.chatter();
    let killed = hosts.start(
        0,
        &format!("{RUN} --mtu 1400 --offloads wire --duration 100s"),
    );
    eventually("the filter", || {
        hosts.state(0).contains("hookbench").then_some(())
    });
    signal(killed.id(), Signal::SIGKILL);
    drop(killed.finish());

    hosts
        .sh("ip link set data mtu 9000; ip link set smaller mtu 1300; ethtool -K data rx off")
        .ok();
    // A line that can't be read may name a change, so the journal is refused and kept.
    hosts
        .scratch
        .sh("cp -r journal kept; sed -i '1i\"Clsact\"' journal/*-*")
        .ok();
    hosts
        .on(0, "hookbench doctor --repair")
        .expect(1, &["which this hookbench can't read"]);
    hosts
        .scratch
        .sh("sed -i 1d journal/*-*; diff -r kept journal")
        .ok();

    let said = [
        "left the MTU at 9000, which someone else has set",
        "on upper, set the MTU from 1400 back to 1500",
        "on smaller, left the MTU at 1300",
        "removed our clsact qdisc",
        "tx-tcp-segmentation on",
    ];
    hosts.on(0, "hookbench doctor --repair").expect(0, &said);
    let state = hosts.state(0);
    assert!(
        state.contains("mtu 9000") && state.contains("rx-checksumming: off"),
        "{state}"
    );
}

#[tag(root, serial)]
#[test]
fn the_run_after_a_killed_one_plans_with_the_mtu_that_it_restores() {
    let hosts = Hosts::new();
    let _chatter = hosts.chatter();
    let killed = hosts.start(0, &format!("{RUN} --mtu 1400 --duration 100s"));
    eventually("the filter", || {
        hosts.state(0).contains("hookbench").then_some(())
    });
    signal(killed.id(), Signal::SIGKILL);
    drop(killed.finish());

    let next = hosts.on(0, &format!("{RUN} --rounds 2 --format csv"));
    let next = next.exits(0, &["back to 1500", "mtu=1500"]);
    assert!(
        !next.says("-asked") && !next.says("take effect"),
        "{next:?}"
    );
}
