//! Test traffic. A [`Spec`] says what to send; a [`Flow`] owns the threads and children that do.

pub mod capture;
pub mod datagram;
mod flow;
pub mod netperf;
pub mod sources;
mod tcp;
pub mod xsk;

pub use flow::{CommandEnded, Flow};

use std::fmt;
use std::net::UdpSocket;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::packets::{Addresses, Transport};
use crate::testbed::{Device, Testbed};
use datagram::{Pace, Source};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Traffic {
    TcpStream,
    TcpRr,
    UdpStream,
    UdpRr,
    Xsk,
    XskRr,
    Pcap(PathBuf),
    /// Whatever reaches an existing device.
    Ambient,
    /// The user's shell command.
    Command(String),
}

const NAMES: [(&str, Traffic); 6] = [
    ("tcp-stream", Traffic::TcpStream),
    ("tcp-rr", Traffic::TcpRr),
    ("udp-stream", Traffic::UdpStream),
    ("udp-rr", Traffic::UdpRr),
    ("xsk", Traffic::Xsk),
    ("xsk-rr", Traffic::XskRr),
];

impl FromStr for Traffic {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let named = NAMES.into_iter().find(|(name, _)| *name == text).map(|(_, traffic)| traffic);
        let capture = text.strip_prefix("pcap:").map(|path| Self::Pcap(path.into()));
        named.or(capture).ok_or_else(|| {
            format!("expected {} or pcap:FILE", NAMES.map(|(name, _)| name).join(", "))
        })
    }
}

impl fmt::Display for Traffic {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Pcap(path) => write!(out, "pcap:{}", crate::files::name_of(path)),
            Self::Ambient => out.write_str("ambient"),
            Self::Command(_) => out.write_str("command"),
            _ => out.write_str(
                NAMES.iter().find(|(_, known)| known == self).map_or("", |(name, _)| name),
            ),
        }
    }
}

impl Traffic {
    pub fn transport(&self) -> Transport {
        if matches!(self, Self::TcpStream | Self::TcpRr) { Transport::Tcp } else { Transport::Udp }
    }

    pub fn is_request_response(&self) -> bool {
        matches!(self, Self::TcpRr | Self::UdpRr | Self::XskRr)
    }

    /// Then the sender runs the program too, and the flow stalls unless packets get through.
    pub fn is_two_way(&self) -> bool {
        self.is_request_response() || *self == Self::TcpStream
    }

    /// Whether we choose its frames, and so their size.
    pub fn is_generated(&self) -> bool {
        !matches!(self, Self::Pcap(_) | Self::Ambient | Self::Command(_))
    }

    pub fn is_xsk(&self) -> bool {
        matches!(self, Self::Xsk | Self::XskRr)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub traffic: Traffic,
    pub netperf: bool,
    pub size: usize,
    pub mtu: usize,
    pub pace: Pace,
    /// A port of 0 is filled in when its socket is bound.
    pub addresses: Addresses,
    pub control_port: u16,
    /// No loop or child runs for longer, whatever becomes of us.
    pub lifetime: Duration,
}

impl Spec {
    fn payload_bytes(&self) -> usize {
        self.size - self.traffic.transport().header_bytes()
    }
}

/// Where one end of a flow lives.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub device: &'a Device,
    pub cpu: usize,
}

impl Place<'_> {
    pub fn udp_socket(&self, address: &mut crate::packets::Address) -> Result<UdpSocket> {
        let bind = || UdpSocket::bind((address.ip, address.port)).context("binding a UDP socket");
        let socket = self.device.netns.enter(bind)?;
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
        match &spec.traffic {
            _ if spec.netperf => netperf::serve(self, spec, place),
            Traffic::TcpStream | Traffic::TcpRr => tcp::serve(self, spec, place),
            Traffic::Pcap(_) | Traffic::Ambient => Ok(()),
            Traffic::Command(command) => self.run_command(command, place.device, None),
            _ => {
                let socket = place.udp_socket(&mut spec.addresses.receiver)?;
                datagram::serve(self, socket, xsk, spec.traffic.is_request_response(), place.cpu)
            }
        }
    }

    /// Starts the sending end. On a tap, `place` is the tap itself.
    pub fn drive(&mut self, spec: &Spec, place: Place, testbed: &Testbed) -> Result<()> {
        if spec.netperf {
            return netperf::drive(self, spec, place);
        }
        if spec.traffic.transport() == Transport::Tcp {
            return tcp::drive(self, spec, place);
        }
        let mut addresses = spec.addresses;
        let (mut replies, mut sources) = (None, Vec::<Box<dyn Source>>::new());
        if let Traffic::Pcap(path) = &spec.traffic {
            let outlet = match &testbed.tap {
                Some(tap) => tap.try_clone()?,
                None => sources::packet_socket(place.device, false)?.into(),
            };
            sources.push(Box::new(capture::Replay::new(path, spec.mtu, outlet)?));
        } else if let Some(tap) = &testbed.tap {
            sources.push(Box::new(sources::Tap::new(tap.try_clone()?, spec)));
        } else {
            let socket = place.udp_socket(&mut addresses.sender)?;
            socket.connect((addresses.receiver.ip, addresses.receiver.port))?;
            replies = spec.traffic.is_request_response().then(|| socket.try_clone()).transpose()?;
            let frame = addresses.frame(Transport::Udp, spec.size);
            if spec.traffic.is_xsk() {
                let options = xsk::Options { stamped: true, ..xsk::Options::default() };
                for device in [place.device].into_iter().chain(&testbed.feeder) {
                    sources.extend(xsk::senders(device, &frame, &options, 1)?);
                }
            } else {
                sources.push(Box::new(sources::Batches::udp(socket, &frame)));
            }
        }
        datagram::drive(self, sources, replies, spec.pace, place.cpu)
    }
}
