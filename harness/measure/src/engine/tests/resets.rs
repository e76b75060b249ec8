//! Arms that take the link down for seconds when they go on or come off.

use itertools::Itertools;

use super::fake::{Event, Script, measure};
use crate::plan::{ExistingDevice, Plan, RunOptions, plan_run};
use hookbench_record::model::{Hook, Link, Point, Traffic};

fn plan_on_a_cable(traffic: Traffic) -> Plan {
    let mut options = RunOptions {
        link: Link::Dev,
        hooks: vec![
            Hook::None,
            Hook::Xdpgeneric,
            Hook::ClsBpf,
            Hook::XdpgenericFrags,
            Hook::Xdpdrv,
        ],
        traffic: vec![traffic],
        ..RunOptions::defaults()
    };
    options.shared.device = Some(ExistingDevice {
        name: "eth0".into(),
        mtu: 1500,
        has_peer: false,
        loop_device: Some("eth1".into()),
        peer_device: None,
        force: false,
    });
    plan_run(&options).unwrap()
}

#[test]
fn an_arm_that_resets_the_link_does_so_twice_a_round_and_loses_no_window() {
    for point in [Point::GenericXdp, Point::NativeXdp] {
        for traffic in [Traffic::TcpStream, Traffic::UdpStream] {
            let script = Script {
                resetting: Some(point),
                ..Script::default()
            };
            let outcome = measure(&plan_on_a_cable(traffic), script);
            outcome.result.as_ref().unwrap();

            let case = &outcome.record.cases[0];
            assert_eq!(case.rounds(), 8);
            assert!(case.arms.iter().all(|arm| arm.retries.is_none()));
            // The first block also tries the arms and warms up.
            for block in outcome.events.split(|event| *event == Event::Renew).skip(1) {
                let resets = block.iter().filter(|event| **event == Event::Reset).count();
                assert!(resets <= 2, "{block:?}");
            }
        }
    }
}

#[test]
fn a_flow_that_an_arm_moves_to_another_queue_returns_to_that_of_its_round() {
    let script = Script {
        resetting: Some(Point::NativeXdp),
        queues: 5,
        ..Script::default()
    };
    let outcome = measure(&plan_on_a_cable(Traffic::TcpStream), script);
    outcome.result.as_ref().unwrap();

    // Each of these blocks is one round.
    let blocks = outcome
        .events
        .split(|event| *event == Event::Renew)
        .skip(1)
        .collect_vec();
    assert_eq!(blocks.len(), 7);
    for block in blocks {
        let windows = block
            .iter()
            .filter(|event| matches!(event, Event::Window(_)))
            .collect_vec();
        assert!(
            block.contains(&Event::Reset) && windows.len() >= 5,
            "{block:?}"
        );
        assert!(windows.iter().all_equal(), "{block:?}");
    }
}
