//! The addresses and frames of the test traffic, and the Internet checksum.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::PacketBuilder;
use serde::{Deserialize, Serialize};

use crate::model::{Framing, Ip, JobSettings, Link, Side, Transport};

pub const ETHERNET_BYTES: usize = 14;
pub const ETHER_TYPE_AT: usize = 12;
pub const VLAN_TAG_BYTES: usize = 4;
const HOP_LIMIT: u8 = 64;
// Offsets in a frame of IPv4 without options.
pub const IP_PROTOCOL_AT: usize = 23;
pub const IP_SOURCE_AT: usize = 26;
pub const UDP_HEADER_AT: usize = 34;
pub const UDP_DESTINATION_PORT_AT: usize = 36;
pub const UDP_CHECKSUM_AT: usize = 40;
pub const PAYLOAD_AT: usize = Transport::Udp.header_bytes();
/// A UDP payload begins with its scheduled send time.
pub const TIMESTAMP_BYTES: usize = 8;
/// Binding to this port makes the kernel choose a free one.
pub const ANY_PORT: u16 = 0;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Address {
    pub mac: [u8; 6],
    pub ip: IpAddr,
    pub port: u16,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Addresses {
    pub sender: Address,
    pub receiver: Address,
    pub vlan: Option<u16>,
}

impl Address {
    pub fn octets(&self) -> Vec<u8> {
        match self.ip {
            IpAddr::V4(ip) => ip.octets().into(),
            IpAddr::V6(ip) => ip.octets().into(),
        }
    }
}

// The private link's addresses. RFC 2544 sets 198.18.0.0/15 aside for benchmarks, and RFC 5180 2001:2::/48.
pub const SENDER_V4: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
pub const RECEIVER_V4: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
const SENDER_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, 1);
const RECEIVER_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, 2);
// The second link's, if the receiver is a router: the router's end, and the far end.
const SECOND_LINK_V4: [Ipv4Addr; 2] = [Ipv4Addr::new(198, 19, 0, 1), Ipv4Addr::new(198, 19, 0, 2)];
const SECOND_LINK_V6: [Ipv6Addr; 2] = [
    Ipv6Addr::new(0x2001, 2, 0, 2, 0, 0, 0, 1),
    Ipv6Addr::new(0x2001, 2, 0, 2, 0, 0, 0, 2),
];

impl Addresses {
    /// The private link's addresses, for untagged IPv4.
    pub const PRIVATE: Self = Self {
        sender: Address {
            mac: [2, 0, 0, 0, 0, 1],
            ip: IpAddr::V4(SENDER_V4),
            port: 40001,
        },
        receiver: Address {
            mac: [2, 0, 0, 0, 0, 2],
            ip: IpAddr::V4(RECEIVER_V4),
            port: 40002,
        },
        vlan: None,
    };

    pub fn private(framing: Framing) -> Self {
        let mut addresses = Self {
            vlan: framing.vlan,
            ..Self::PRIVATE
        };
        if framing.ip == Ip::V6 {
            addresses.sender.ip = SENDER_V6.into();
            addresses.receiver.ip = RECEIVER_V6.into();
        }
        addresses
    }

    /// The addresses on a router's second link, where the router is the sender.
    pub fn second_link(ip: Ip) -> Self {
        let [near, far] = match ip {
            Ip::V4 => SECOND_LINK_V4.map(IpAddr::from),
            Ip::V6 => SECOND_LINK_V6.map(IpAddr::from),
        };
        let mut addresses = Self::PRIVATE;
        (addresses.sender.mac, addresses.sender.ip) = ([2, 0, 0, 0, 0, 3], near);
        (addresses.receiver.mac, addresses.receiver.ip) = ([2, 0, 0, 0, 0, 4], far);
        addresses
    }

    /// The addresses in the frames that reach the program on a private link.
    pub fn of_traffic(common: &JobSettings) -> Self {
        let mut addresses = Self::private(common.framing);
        if common.forwards {
            addresses.receiver.ip = Self::second_link(common.framing.ip).receiver.ip;
        } else if common.link == Link::Lo {
            let own = match common.framing.ip {
                Ip::V4 => Ipv4Addr::LOCALHOST.into(),
                Ip::V6 => Ipv6Addr::LOCALHOST.into(),
            };
            (addresses.sender.ip, addresses.receiver.ip) = (own, own);
        }
        addresses
    }

    pub fn framing(&self) -> Framing {
        let ip = match self.sender.ip {
            IpAddr::V4(_) => Ip::V4,
            IpAddr::V6(_) => Ip::V6,
        };
        let vlan = self.vlan;
        Framing { ip, vlan }
    }

    pub fn of_mut(&mut self, side: Side) -> &mut Address {
        match side {
            Side::Sender => &mut self.sender,
            Side::Receiver => &mut self.receiver,
        }
    }

    /// A frame of `size` bytes from the sender to the receiver, with valid checksums.
    pub fn frame(&self, transport: Transport, size: usize) -> Vec<u8> {
        let (from, to) = (self.sender, self.receiver);
        let payload_bytes = size - self.framing().payload_at(transport);
        let payload: Vec<u8> = (0..payload_bytes).map(|at| at as u8).collect();
        let ethernet = PacketBuilder::ethernet2(from.mac, to.mac);
        let ip = match (from.ip, to.ip) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                ethernet.ipv4(from.octets(), to.octets(), HOP_LIMIT)
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                ethernet.ipv6(from.octets(), to.octets(), HOP_LIMIT)
            }
            _ => unreachable!("the two ends of a link have one version of IP"),
        };
        let mut frame = Vec::with_capacity(size);
        let written = match transport {
            Transport::Udp => ip.udp(from.port, to.port).write(&mut frame, &payload),
            Transport::Tcp => {
                // Two NOPs and a timestamp, as Linux sends.
                let options = [1, 1, 8, 10, 0, 0, 0, 1, 0, 0, 0, 1];
                let tcp = ip.tcp(from.port, to.port, 1, 512).ack(1);
                let tcp = tcp.options_raw(&options).expect("twelve bytes fit");
                tcp.write(&mut frame, &payload)
            }
        };
        written.expect("the plan keeps frames within 64 KiB");
        match self.vlan {
            Some(id) => with_vlan_tag(&frame, libc::ETH_P_8021Q as u16, id),
            None => frame,
        }
    }
}

/// Inserts a new outer VLAN tag.
pub fn with_vlan_tag(frame: &[u8], tpid: u16, tci: u16) -> Vec<u8> {
    let (addresses, rest) = frame.split_at(ETHER_TYPE_AT.min(frame.len()));
    [addresses, &tpid.to_be_bytes(), &tci.to_be_bytes(), rest].concat()
}

/// A frame that ends with its VLAN tag. `skb_vlan_untag` drops it, after generic XDP and before tc.
pub fn is_a_runt(frame: &[u8]) -> bool {
    const MIN_TAGGED_BYTES: usize = 20;
    const TPIDS: [u16; 2] = [0x8100, 0x88a8];
    (ETHERNET_BYTES..MIN_TAGGED_BYTES).contains(&frame.len())
        && TPIDS.contains(&be16(frame, ETHER_TYPE_AT))
}

/// The folded one's complement sum of RFC 1071, not inverted.
pub fn sum(bytes: &[u8]) -> u16 {
    let sum = etherparse::checksum::Sum16BitWords::new().add_slice(bytes);
    u16::from_be(!sum.ones_complement())
}

/// `addresses` are the IPv4 or IPv6 source and destination, and `length` is the TCP or UDP segment's.
pub fn sum_pseudo_header(addresses: &[u8], protocol: u8, length: u16) -> u16 {
    sum(&[addresses, &[0, protocol], &length.to_be_bytes()].concat())
}

/// What the TCP or UDP checksum field of an IPv4 frame holds under `CHECKSUM_PARTIAL`.
pub fn partial_checksum(frame: &[u8]) -> [u8; 2] {
    let addresses = &frame[IP_SOURCE_AT..UDP_HEADER_AT];
    let length = (frame.len() - UDP_HEADER_AT) as u16;
    sum_pseudo_header(addresses, frame[IP_PROTOCOL_AT], length).to_be_bytes()
}

/// The 16-bit field at this offset, in host order.
pub fn be16(frame: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([frame[at], frame[at + 1]])
}
