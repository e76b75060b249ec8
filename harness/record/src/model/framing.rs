//! The headers of a test packet, and their offsets.

use serde::{Deserialize, Serialize};

use super::named_values;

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
    pub enum Ip {
        #[strum(serialize = "4")]
        V4,
        #[strum(serialize = "6")]
        V6,
    }
}

impl Ip {
    /// Below this, the kernel takes IPv6 off a device, with its addresses, routes and settings.
    pub const IPV6_MIN_MTU: usize = 1280;
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Framing {
    pub ip: Ip,
    pub vlan: Option<u16>,
}

impl Framing {
    /// IPv4 without a tag.
    pub const PLAIN: Self = Self {
        ip: Ip::V4,
        vlan: None,
    };

    /// As the options give it. There, VLAN 0 is no tag.
    pub fn new(ip: Option<Ip>, vlan: Option<u16>) -> Self {
        Self {
            ip: ip.unwrap_or(Ip::V4),
            vlan: vlan.filter(|&id| id != 0),
        }
    }

    /// Behind the Ethernet header and its tag. The MTU counts from here.
    pub const fn ip_at(self) -> usize {
        if self.vlan.is_some() { 18 } else { 14 }
    }

    /// The longest frame that an MTU allows. The loopback's MTU exceeds the longest IPv4 packet.
    pub fn full_frame(self, mtu: usize) -> usize {
        self.ip_at()
            + match self.ip {
                Ip::V4 => mtu.min(u16::MAX.into()),
                Ip::V6 => mtu,
            }
    }

    pub const fn source_address_at(self) -> usize {
        self.ip_at()
            + match self.ip {
                Ip::V4 => 12,
                Ip::V6 => 8,
            }
    }

    pub const fn transport_at(self) -> usize {
        self.ip_at()
            + match self.ip {
                Ip::V4 => 20,
                Ip::V6 => 40,
            }
    }

    /// TCP has Linux's timestamp option.
    pub const fn payload_at(self, transport: Transport) -> usize {
        self.transport_at()
            + match transport {
                Transport::Tcp => 32,
                Transport::Udp => 8,
            }
    }
}
