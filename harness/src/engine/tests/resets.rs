//! Arms that take the link down for seconds when they go on or come off.

use super::fake::{Event, Script, measure};
use crate::model::{Hook, Link, Point, Traffic};
use crate::plan::{ExistingDevice, RunOptions, plan_run};

#[test]
fn an_arm_that_resets_the_link_does_so_twice_a_round_and_loses_no_window() {
    for point in [Point::GenericXdp, Point::NativeXdp] {
        for traffic in [Traffic::TcpStream, Traffic::UdpStream] {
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
            let script = Script {
                resetting: Some(point),
                ..Script::default()
            };
            let outcome = measure(&plan_run(&options).unwrap(), script);
            outcome.result.as_ref().unwrap();

            let case = &outcome.record.cases[0];
            assert_eq!(case.rounds(), 8);
            assert!(case.arms.iter().all(|arm| arm.retries.is_none()));
            // The first block also admits the arms and warms up.
            for block in outcome.events.split(|event| *event == Event::Renew).skip(1) {
                let resets = block.iter().filter(|event| **event == Event::Reset).count();
                assert!(resets <= 2, "{block:?}");
            }
        }
    }
}
