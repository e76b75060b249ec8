//! The kinds of traffic that `run` sends, and their properties.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Transport, named_values};
use hookbench_base::files;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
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

    /// For a result, which may be posted: without a capture's folder or a command's text.
    pub fn redacted(&self) -> Self {
        match self {
            Self::Pcap(path) => Self::Pcap(files::name_of(path).into()),
            Self::Command(_) => Self::Command(String::new()),
            other => other.clone(),
        }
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
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Pcap(path) => write!(out, "pcap:{}", files::name_of(path)),
            Self::Ambient => out.write_str("ambient"),
            Self::Command(_) => out.write_str("command"),
            generated => {
                let entry = GENERATED.iter().find(|(_, known)| known == generated);
                out.write_str(entry.expect("the table has every other kind").0)
            }
        }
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
