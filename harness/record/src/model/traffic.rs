//! The kinds of traffic that `run` sends. Each is a variant of [`Traffic`] and a row of properties, and
//! both generators go by that row alone. So traffic that behaves in a new way needs a new `Pattern`,
//! which the built-in generator must either send, or be refused for in the plan.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;

use super::{Transport, named_values};
use hookbench_base::files;

#[derive(
    Debug, Clone, PartialEq, Serialize, Deserialize, strum::EnumIter, strum::IntoStaticStr,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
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

enum Pattern {
    Stream,
    RequestResponse,
}

enum Api {
    /// Ordinary sockets: the built-in generator's, or netperf's.
    Socket,
    AfXdp,
}

impl Traffic {
    /// `None` unless hookbench generates the frames.
    fn properties(&self) -> Option<(Transport, Pattern, Api)> {
        use {Api::*, Pattern::*, Transport::*};
        Some(match self {
            Self::TcpStream => (Tcp, Stream, Socket),
            Self::TcpRr => (Tcp, RequestResponse, Socket),
            Self::UdpStream => (Udp, Stream, Socket),
            Self::UdpRr => (Udp, RequestResponse, Socket),
            Self::Xsk => (Udp, Stream, AfXdp),
            Self::XskRr => (Udp, RequestResponse, AfXdp),
            Self::Pcap(_) | Self::Ambient | Self::Command(_) => return None,
        })
    }

    /// What `--traffic` takes, as a phrase.
    pub fn choices() -> String {
        let names = Self::iter().filter(Self::is_generated).join(", ");
        format!("{names} or pcap:FILE")
    }

    pub fn transport(&self) -> Transport {
        self.properties().map_or(Transport::Udp, |row| row.0)
    }

    pub fn netperf_test(&self) -> Option<&'static str> {
        match self.properties()? {
            (Transport::Tcp, Pattern::Stream, Api::Socket) => Some("TCP_STREAM"),
            (Transport::Tcp, Pattern::RequestResponse, Api::Socket) => Some("TCP_RR"),
            (Transport::Udp, Pattern::Stream, Api::Socket) => Some("UDP_STREAM"),
            (Transport::Udp, Pattern::RequestResponse, Api::Socket) => Some("UDP_RR"),
            (.., Api::AfXdp) => None,
        }
    }

    pub fn is_request_response(&self) -> bool {
        matches!(self.properties(), Some((_, Pattern::RequestResponse, _)))
    }

    pub fn is_tcp_stream(&self) -> bool {
        self.transport() == Transport::Tcp && !self.is_request_response()
    }

    /// Generated one-way UDP, from a socket or from AF_XDP.
    pub fn is_datagram_stream(&self) -> bool {
        self.is_generated() && !self.is_two_way()
    }

    pub fn is_udp_stream(&self) -> bool {
        self.is_datagram_stream() && !self.is_xsk()
    }

    /// Whether the sender waits for replies or ACKs, and so stalls if packets are dropped.
    pub fn is_two_way(&self) -> bool {
        self.is_request_response() || self.is_tcp_stream()
    }

    /// Whether hookbench sends it, and so can restart it.
    pub fn is_ours(&self) -> bool {
        !matches!(self, Self::Ambient | Self::Command(_))
    }

    pub fn is_capture(&self) -> bool {
        matches!(self, Self::Pcap(_))
    }

    /// Whether hookbench builds its frames, and so chooses their size.
    pub fn is_generated(&self) -> bool {
        self.properties().is_some()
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
        matches!(self.properties(), Some((.., Api::AfXdp)))
    }
}

impl FromStr for Traffic {
    type Err = String;

    /// Reads what `--traffic` takes.
    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(path) = text.strip_prefix("pcap:") {
            return Ok(Self::Pcap(path.into()));
        }
        let found = Self::iter().find(|kind| kind.is_generated() && kind.to_string() == text);
        found.ok_or_else(|| format!("expected {}", Self::choices()))
    }
}

impl fmt::Display for Traffic {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Pcap(path) => write!(out, "pcap:{}", files::name_of(path)),
            kind => out.write_str(kind.into()),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_generated_traffic_and_captures_can_be_named() {
        for kind in Traffic::iter().filter(Traffic::is_generated) {
            assert_eq!(kind.to_string().parse(), Ok(kind));
        }
        assert_eq!("xsk-rr".parse(), Ok(Traffic::XskRr));
        assert_eq!("pcap:a".parse(), Ok(Traffic::Pcap("a".into())));
        for name in ["ambient", "command", "pcap"] {
            assert!(name.parse::<Traffic>().is_err(), "{name}");
        }
    }
}
