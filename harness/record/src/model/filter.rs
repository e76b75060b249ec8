//! Which of a device's packets count.

use std::net::IpAddr;
use std::num::NonZeroU16;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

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
        let mut filter = Self::default();
        let mut words = text.split_whitespace().filter(|word| *word != "and");
        while let Some(word) = words.next() {
            let is_understood = match word {
                "port" => {
                    let port = words
                        .next()
                        .and_then(|port| port.parse::<NonZeroU16>().ok());
                    fill_once(&mut filter.port, port.map(NonZeroU16::get))
                }
                "host" => {
                    let host = words.next().and_then(|host| host.parse().ok());
                    fill_once(&mut filter.host, host)
                }
                name => fill_once(&mut filter.protocol, protocol_number(name)),
            };
            if !is_understood {
                return Err(format!(
                    "at `{word}`: expected at most one each of tcp|udp|icmp|icmp6, port NUMBER \
                     and host ADDRESS"
                ));
            }
        }
        Ok(filter)
    }
}

fn protocol_number(name: &str) -> Option<u8> {
    let number = match name {
        "icmp" => libc::IPPROTO_ICMP,
        "icmp6" => libc::IPPROTO_ICMPV6,
        "tcp" => libc::IPPROTO_TCP,
        "udp" => libc::IPPROTO_UDP,
        _ => return None,
    };
    Some(number as u8)
}

/// Returns false if there is no value, or the place has one already.
fn fill_once<T>(place: &mut Option<T>, value: Option<T>) -> bool {
    if place.is_some() || value.is_none() {
        return false;
    }
    *place = value;
    true
}
