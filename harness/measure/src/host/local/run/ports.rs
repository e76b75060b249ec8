//! Gives each flow of a set-up the same ports, as those decide its queue on a device that has several.

use std::net::{IpAddr, TcpListener, UdpSocket};

use anyhow::{Context, Result};

use hookbench_net::testbed::{Device, Testbed};
use hookbench_net::traffic::Spec;
use hookbench_record::model::Transport;

/// Those of the ends that this host has, once they have been chosen.
#[derive(Default)]
pub struct Ports {
    sender: Option<u16>,
    receiver: Option<u16>,
}

impl Ports {
    pub fn fill_in(&mut self, spec: &mut Spec, testbed: &Testbed) -> Result<()> {
        let transport = spec.case.traffic.transport();
        let ends = [
            (
                testbed.origin(),
                &mut self.sender,
                &mut spec.addresses.sender,
            ),
            (
                testbed.destination(),
                &mut self.receiver,
                &mut spec.addresses.receiver,
            ),
        ];
        for (device, port, address) in ends {
            if let Some(device) = device.filter(|_| spec.keeps_its_ports) {
                address.port = match *port {
                    Some(port) => port,
                    None => *port.insert(free_port(device, address.ip, transport)?),
                };
            }
        }
        Ok(())
    }
}

fn free_port(device: &Device, ip: IpAddr, transport: Transport) -> Result<u16> {
    let find = || {
        let bound = match transport {
            Transport::Tcp => TcpListener::bind((ip, 0))?.local_addr()?,
            Transport::Udp => UdpSocket::bind((ip, 0))?.local_addr()?,
        };
        Ok(bound.port())
    };
    device
        .socket_netns()
        .enter(find)
        .context("finding a free port")
}
