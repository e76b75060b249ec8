//! Starts each end of a flow with the generator that its case calls for.

use anyhow::Result;

use super::datagram::{self, Pace, Sources};
use super::socket::{packet_socket, udp_socket};
use super::sources::{FrameSource, Sendmmsg, Tap};
use super::{Flow, FlowSpec, capture, cold, netperf, policy, tcp, xsk};
use crate::sys;
use crate::testbed::{Device, Testbed};
use hookbench_record::model::{Side, TapPath, Traffic, Transport};

impl Flow {
    /// Also fills in the receiver's ports in `spec`.
    pub fn start_receiver(
        &mut self,
        spec: &mut FlowSpec,
        device: &Device,
        cpu: usize,
        xsk: Option<xsk::XskReceiver>,
    ) -> Result<()> {
        match &spec.case.traffic {
            Traffic::Pcap(_) | Traffic::Ambient => Ok(()),
            Traffic::Command(command) => self.run_command(command, device, None),
            _ if spec.case.uses_netperf() => netperf::receive(self, spec, device, cpu),
            kind if kind.transport() == Transport::Tcp => tcp::receive(self, spec, device, cpu),
            kind => {
                let socket = udp_socket(device, &mut spec.addresses.receiver)?;
                let policy = policy::of(&spec.case.common(), Side::Receiver);
                datagram::receive(self, socket, xsk, kind.is_request_response(), cpu, policy)
            }
        }
    }

    /// Does nothing unless this host has the sending end.
    pub fn start_sender(&mut self, spec: &FlowSpec, testbed: &Testbed, cpu: usize) -> Result<()> {
        let case = &spec.case;
        let Some(device) = testbed.origin() else {
            return Ok(());
        };
        if case.uses_netperf() {
            return netperf::send(self, spec, device, cpu);
        }
        if case.traffic.transport() == Transport::Tcp {
            return tcp::send(self, spec, device, cpu);
        }
        if let Some(tap) = &testbed.tap {
            sys::net::limit_tap_buffer(tap, case.tap_path == Some(TapPath::Slow))?;
        }
        let (mut replies, mut marked) = (None, None);
        let usual: Box<dyn FrameSource> = if let Traffic::Pcap(path) = &case.traffic {
            let output = match &testbed.tap {
                Some(tap) => tap.try_clone()?,
                None => packet_socket(device, false)?.into(),
            };
            let router = case.forwards.then_some(spec.addresses.receiver.mac);
            let mut replay = capture::Replay::new(path, case.mtu, output, router)?;
            replay.seek(spec.first_frame)?;
            Box::new(replay)
        } else if let Some(tap) = &testbed.tap {
            Box::new(Tap::new(tap.try_clone()?, spec)?)
        } else {
            let mut addresses = spec.addresses;
            let socket = udp_socket(device, &mut addresses.sender)?;
            socket.connect((addresses.receiver.ip, addresses.receiver.port))?;
            if case.traffic.is_request_response() {
                replies = Some(socket.try_clone()?);
            }
            let frame = addresses.frame(Transport::Udp, spec.frame_bytes()?);
            let headers = spec.headers(&addresses, &frame);
            if case.traffic.is_xsk() {
                let options = xsk::XskOptions {
                    stamped: true,
                    ..xsk::XskOptions::default()
                };
                let open = |device| xsk::sender(device, &frame, &options, headers.clone());
                let usual = open(device)?;
                // AF_XDP skips tc egress, where skbs are prelinearized. So marked passes go
                // through the feeder veth and its bridge.
                marked = testbed.feeder.as_ref().map(open).transpose()?;
                usual
            } else if case.flows.is_some() {
                // A UDP socket has one source address, so many flows need AF_PACKET.
                let socket = packet_socket(device, false)?;
                Box::new(Sendmmsg::new(socket, &frame, headers))
            } else if case.is_cold() {
                Box::new(cold::Datagrams {
                    socket,
                    payloads: cold::payloads(cpu)?,
                    payload_bytes: spec.payload_bytes()?,
                })
            } else {
                let payload = &frame[case.framing().payload_at(Transport::Udp)..];
                Box::new(Sendmmsg::new(socket.into(), payload, None))
            }
        };
        let pace = Pace {
            batch: case.batch,
            rate: case.rate,
            count: None,
            stamped: true,
        };
        datagram::send(self, Sources { usual, marked }, replies, pace, cpu)
    }
}
