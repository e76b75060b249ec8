//! Starts this host's ends of the traffic on a set-up for `run`.

use std::net::{IpAddr, TcpListener, UdpSocket};

use anyhow::{Context, Result};

use super::RunSetUp;
use crate::host::LinkRole;
use crate::probe::scope;
use hookbench_net::testbed::Device;
use hookbench_net::traffic::{Flow, FlowSpec, xsk};
use hookbench_record::model::{PacketFilter, Receiver, Side, Transport};

impl RunSetUp {
    pub(super) fn start_receiver(&mut self, mut spec: FlowSpec) -> Result<FlowSpec> {
        self.state.flow = None;
        // Every arm pays for the qdisc, on whichever link. It goes on before the flow starts, since
        // adding it drops packets.
        for side in Side::BOTH {
            if self.needs_clsact[side as usize] && self.link.is_private() {
                self.ensure_clsact(side)?;
            }
        }
        let mut flow = Flow::new(spec.lifetime);
        if spec.keeps_its_ports {
            self.fill_in_ports(&mut spec)?;
        }
        if let Some(device) = self.link.testbed.destination() {
            let mut xsk_socket = None;
            if spec.case.receiver == Receiver::Xsk {
                let socket = xsk::XskReceiver::new(device, spec.case.framing())?;
                if self.role == LinkRole::Shared {
                    self.programs.deliver_to(&socket)?;
                }
                xsk_socket = Some(socket);
            }
            flow.start_receiver(&mut spec, device, self.link.cpus.receiver, xsk_socket)?;
        }
        self.state.receiving_tasks = flow.tasks();
        self.state.flow = Some(flow);
        Ok(spec)
    }

    /// Gives every flow of the set-up the same ports, since RSS picks the queue by them.
    fn fill_in_ports(&mut self, spec: &mut FlowSpec) -> Result<()> {
        let (testbed, transport) = (&self.link.testbed, spec.case.traffic.transport());
        let devices = [testbed.origin(), testbed.destination()];
        let addresses = [&mut spec.addresses.sender, &mut spec.addresses.receiver];
        for (device, address, port) in itertools::izip!(devices, addresses, &mut self.ports) {
            let Some(device) = device else { continue };
            address.port = match *port {
                Some(port) => port,
                None => *port.insert(free_port(device, address.ip, transport)?),
            };
        }
        Ok(())
    }

    pub(super) fn start_sender(&mut self, spec: &FlowSpec, filter: PacketFilter) -> Result<()> {
        let testbed = &self.link.testbed;
        let mut watched: Vec<(Side, &Device)> = testbed.ends().collect();
        watched.retain(|(side, _)| self.runs_program(*side));
        let mut scope = scope::of(&watched, filter)?;
        if testbed.is_loopback {
            scope = scope::sharing_a_device(scope, spec.addresses.receiver.port);
        }
        self.state.scope = scope;
        self.probe.watch(scope)?;
        if let Some(counter) = &mut self.counter {
            counter.watch(scope)?;
        }
        if let Some(queues) = &self.queues {
            queues.watch(testbed, self.link.cpus, filter)?;
        }
        let flow = self
            .state
            .flow
            .as_mut()
            .context("no receiver has been started")?;
        flow.start_sender(spec, testbed, self.link.cpus.sender)
    }
}

fn free_port(device: &Device, ip: IpAddr, transport: Transport) -> Result<u16> {
    let bound = device.socket_netns().enter(|| match transport {
        Transport::Tcp => Ok(TcpListener::bind((ip, 0))?.local_addr()?),
        Transport::Udp => Ok(UdpSocket::bind((ip, 0))?.local_addr()?),
    });
    Ok(bound.context("finding a free port")?.port())
}
