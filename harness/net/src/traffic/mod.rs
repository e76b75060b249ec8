//! Test traffic. A [`Spec`] says what to send; a [`Flow`] owns the threads and children that do.

pub mod capture;
pub mod cold;
pub mod datagram;
mod flow;
pub mod flows;
mod meter;
pub mod netperf;
pub mod policy;
pub mod sources;
pub mod tcp;
pub mod xsk;

pub use flow::{Flow, Totals};

use std::net::UdpSocket;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::sys;
use crate::testbed::{Device, Testbed};
use datagram::{Pace, Source, Sources};
use flows::Heads;
use hookbench_record::model::{Framing, RunCase, Side, TapPath, Traffic, Transport};
use hookbench_record::packets::{Address, Addresses};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub case: RunCase,
    /// A port that is left open is filled in when its socket is bound.
    pub addresses: Addresses,
    /// Whether the next flow is to have the same, so that this one must leave no connection behind.
    pub keeps_its_ports: bool,
    /// netserver's, once it listens.
    pub control_port: Option<u16>,
    /// Of a capture.
    pub first_frame: u64,
    /// No loop or child runs for longer, whatever becomes of us.
    pub lifetime: Duration,
}

impl Spec {
    fn frame_bytes(&self) -> Result<usize> {
        let traffic = &self.case.traffic;
        self.case
            .size
            .with_context(|| format!("{traffic} traffic has no one frame size"))
    }

    fn payload_bytes(&self) -> Result<usize> {
        Ok(self.frame_bytes()?
            - self
                .case
                .framing()
                .payload_at(self.case.traffic.transport()))
    }

    /// `None` where a frame needs only its stamp.
    fn heads(&self, addresses: &Addresses, frame: &[u8]) -> Option<Heads> {
        let is_plain = self.case.flows.is_none() && self.case.framing() == Framing::PLAIN;
        (!is_plain).then(|| Heads::new(addresses, frame, self.case.flows.unwrap_or(1)))
    }
}

/// Where one end of a flow lives.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub device: &'a Device,
    pub cpu: usize,
}

impl Place<'_> {
    pub fn udp_socket(&self, address: &mut Address) -> Result<UdpSocket> {
        let bind = || UdpSocket::bind((address.ip, address.port)).context("binding a UDP socket");
        let socket = self.device.socket_netns().enter(bind)?;
        socket.set_read_timeout(Some(flow::PATIENCE))?;
        address.port = socket.local_addr()?.port();
        Ok(socket)
    }
}

impl Flow {
    /// Starts the receiving end, and notes its ports in `spec`.
    pub fn serve(
        &mut self,
        spec: &mut Spec,
        place: Place,
        xsk: Option<xsk::Receiver>,
    ) -> Result<()> {
        match &spec.case.traffic {
            _ if spec.case.uses_netperf() => netperf::serve(self, spec, place),
            Traffic::TcpStream | Traffic::TcpRr => tcp::serve(self, spec, place),
            Traffic::Pcap(_) | Traffic::Ambient => Ok(()),
            Traffic::Command(command) => self.run_command(command, place.device, None),
            traffic => {
                let socket = place.udp_socket(&mut spec.addresses.receiver)?;
                let policy = policy::of(&spec.case.common(), Side::Receiver);
                let echo = traffic.is_request_response();
                datagram::serve(self, socket, xsk, echo, place.cpu, policy)
            }
        }
    }

    /// Starts the sending end. On a tap, `place` is the tap itself.
    pub fn drive(&mut self, spec: &Spec, place: Place, testbed: &Testbed) -> Result<()> {
        let case = &spec.case;
        if case.uses_netperf() {
            return netperf::drive(self, spec, place);
        }
        if case.traffic.transport() == Transport::Tcp {
            return tcp::drive(self, spec, place);
        }
        if let Some(tap) = &testbed.tap {
            sys::net::limit_tap_buffer(tap, case.tap_path == Some(TapPath::Slow))?;
        }
        let mut replies = None;
        let sources = if let Traffic::Pcap(path) = &case.traffic {
            let outlet = match &testbed.tap {
                Some(tap) => tap.try_clone()?,
                None => sources::packet_socket(place.device, false)?.into(),
            };
            let router = case.forwards.then_some(spec.addresses.receiver.mac);
            let mut replay = capture::Replay::new(path, case.mtu, outlet, router)?;
            replay.seek(spec.first_frame)?;
            Sources::one(Box::new(replay))
        } else if let Some(tap) = &testbed.tap {
            Sources::one(Box::new(sources::Tap::new(tap.try_clone()?, spec)?))
        } else {
            let mut addresses = spec.addresses;
            let socket = place.udp_socket(&mut addresses.sender)?;
            socket.connect((addresses.receiver.ip, addresses.receiver.port))?;
            if case.traffic.is_request_response() {
                replies = Some(socket.try_clone()?);
            }
            let frame = addresses.frame(Transport::Udp, spec.frame_bytes()?);
            let heads = spec.heads(&addresses, &frame);
            if case.traffic.is_xsk() {
                xsk_sources(place.device, testbed.feeder.as_ref(), &frame, heads)?
            } else if let (Some(heads), Some(_)) = (heads, case.flows) {
                Sources::one(Box::new(sources::Batches::of_flows(
                    place.device,
                    &frame,
                    heads,
                )?))
            } else if case.is_cold() {
                Sources::one(Box::new(cold::Datagrams::new(
                    socket,
                    cold::pool(place.cpu)?,
                    spec.payload_bytes()?,
                )))
            } else {
                Sources::one(Box::new(sources::Batches::udp(
                    socket,
                    &frame[case.framing().payload_at(Transport::Udp)..],
                )))
            }
        };
        let pace = Pace {
            batch: case.batch,
            rate: case.rate,
            count: None,
            stamped: true,
        };
        datagram::drive(self, sources, replies, pace, place.cpu)
    }
}

/// AF_XDP skips tc egress, where skbs are prelinearized. So marked passes go through the feeder.
fn xsk_sources(
    device: &Device,
    feeder: Option<&Device>,
    frame: &[u8],
    heads: Option<Heads>,
) -> Result<Sources> {
    let options = xsk::Options {
        stamped: true,
        ..xsk::Options::default()
    };
    let mut sources = Sources::one(xsk::sender(device, frame, &options, heads.clone())?);
    if let Some(feeder) = feeder {
        sources.for_marked_passes = Some(xsk::sender(feeder, frame, &options, heads)?);
    }
    Ok(sources)
}
