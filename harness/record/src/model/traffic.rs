//! The kinds of traffic that `run` sends, and their properties.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Framing, named_values};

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

/// The kinds whose frames we choose.
const GENERATED: [(&str, Traffic); 6] = [
    ("tcp-stream", Traffic::TcpStream),
    ("tcp-rr", Traffic::TcpRr),
    ("udp-stream", Traffic::UdpStream),
    ("udp-rr", Traffic::UdpRr),
    ("xsk", Traffic::Xsk),
    ("xsk-rr", Traffic::XskRr),
];

impl Traffic {
    pub fn transport(&self) -> Transport {
        match self {
            Self::TcpStream | Self::TcpRr => Transport::Tcp,
            _ => Transport::Udp,
        }
    }

    pub fn is_request_response(&self) -> bool {
        matches!(self, Self::TcpRr | Self::UdpRr | Self::XskRr)
    }

    /// Then the flow stalls unless packets get through.
    pub fn is_two_way(&self) -> bool {
        self.is_request_response() || *self == Self::TcpStream
    }

    /// Whether we send it, and so can start it again.
    pub fn is_ours(&self) -> bool {
        !matches!(self, Self::Ambient | Self::Command(_))
    }

    pub fn is_capture(&self) -> bool {
        matches!(self, Self::Pcap(_))
    }

    /// Whether we choose its frames, and so their size.
    pub fn is_generated(&self) -> bool {
        self.is_ours() && !self.is_capture()
    }

    pub fn is_xsk(&self) -> bool {
        matches!(self, Self::Xsk | Self::XskRr)
    }
}

impl FromStr for Traffic {
    type Err = String;

    /// Reads what `--traffic` takes.
    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(path) = text.strip_prefix("pcap:") {
            return Ok(Self::Pcap(path.into()));
        }
        match GENERATED.into_iter().find(|(name, _)| *name == text) {
            Some((_, traffic)) => Ok(traffic),
            None => {
                let names = GENERATED.map(|(name, _)| name);
                Err(format!("expected {} or pcap:FILE", names.join(", ")))
            }
        }
    }
}

impl fmt::Display for Traffic {
    /// Results get posted, so this leaves out a capture's folder and a command's text.
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Pcap(path) => {
                let name = path.file_name().unwrap_or(path.as_os_str());
                write!(out, "pcap:{}", name.display())
            }
            Self::Ambient => out.write_str("ambient"),
            Self::Command(_) => out.write_str("command"),
            generated => {
                let entry = GENERATED.iter().find(|(_, known)| known == generated);
                out.write_str(entry.expect("the table has every other kind").0)
            }
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Transport {
    Tcp,
    Udp,
}

impl Transport {
    /// From the start of an untagged IPv4 frame to the payload.
    pub const fn header_bytes(self) -> usize {
        Framing::PLAIN.payload_at(self)
    }
}

named_values! {
    /// What makes generated traffic.
    pub enum Generator {
        Netperf,
        Builtin,
    }
}

named_values! {
    /// What takes built-in UDP and AF_XDP traffic at the far end.
    pub enum Receiver {
        /// A UDP socket behind every arm
        Socket,
        /// An AF_XDP socket behind the XDP arms, and a UDP socket behind the others
        Xsk,
    }
}
