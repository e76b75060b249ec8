//! The options that take a measurement to an existing device, or to two hosts.

use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

use hookbench_programs::layout::Filter;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Real devices")]
pub struct DeviceOptions {
    /// Use this existing device in place of a private link
    #[arg(long, value_name = "IFACE")]
    pub dev: Option<String>,
    /// The host at the other end of the link, as your ssh knows it
    #[arg(long, requires = "dev", value_name = "SSH-HOST")]
    pub peer: Option<String>,
    /// The peer's device [default: the one that leads to --dev's address]
    #[arg(long, requires = "peer", value_name = "IFACE")]
    pub peer_dev: Option<String>,
    /// A hookbench that is already on the peer [default: the same build on its PATH, or a copy]
    #[arg(long, requires = "peer", value_name = "PATH")]
    pub peer_binary: Option<String>,
    /// A configuration file for ssh, in place of your own
    #[arg(long, requires = "peer", value_name = "FILE")]
    pub ssh_config: Option<PathBuf>,
    /// Attach a program that may drop or rewrite packets to a device that the host depends on
    #[arg(long, requires = "dev")]
    pub force: bool,
}

/// The part of tcpdump's language that needs no more than a five-tuple.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct PacketFilter {
    pub protocol: Option<u8>,
    pub port: Option<u16>,
    pub host: Option<IpAddr>,
}

impl FromStr for PacketFilter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        fn once<T>(place: &mut Option<T>, value: Option<T>) -> bool {
            place.is_none() && value.map(|value| *place = Some(value)).is_some()
        }
        let mut filter = Self::default();
        let mut words = text.split_whitespace().filter(|word| *word != "and");
        while let Some(word) = words.next() {
            let is_good = match word {
                "icmp" => once(&mut filter.protocol, Some(libc::IPPROTO_ICMP as u8)),
                "icmp6" => once(&mut filter.protocol, Some(libc::IPPROTO_ICMPV6 as u8)),
                "tcp" => once(&mut filter.protocol, Some(libc::IPPROTO_TCP as u8)),
                "udp" => once(&mut filter.protocol, Some(libc::IPPROTO_UDP as u8)),
                "port" => once(
                    &mut filter.port,
                    words.next().and_then(|port| port.parse().ok()).filter(|port| *port > 0),
                ),
                "host" => once(&mut filter.host, words.next().and_then(|host| host.parse().ok())),
                _ => false,
            };
            if !is_good {
                return Err(format!(
                    "at `{word}`: expected at most one each of tcp|udp|icmp|icmp6, port NUMBER and host ADDRESS"
                ));
            }
        }
        Ok(filter)
    }
}

impl From<PacketFilter> for Filter {
    fn from(PacketFilter { protocol, port, host }: PacketFilter) -> Self {
        let address = match host {
            Some(IpAddr::V4(address)) => address.to_ipv6_mapped().octets(),
            Some(IpAddr::V6(address)) => address.octets(),
            None => [0; 16],
        };
        Self { address, port: port.unwrap_or(0), protocol: protocol.unwrap_or(0).into() }
    }
}
