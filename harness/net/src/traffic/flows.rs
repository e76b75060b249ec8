//! `--flows`: each flow's source address and port, and the headers of its frames.
//!
//! The sources are a fixed function of the flow's number, so every run has the same ones.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use hookbench_record::model::{Framing, Ip, Transport};
use hookbench_record::packets::{self, Address, Addresses, TIMESTAMP_BYTES};

pub const MAX_FLOWS: u32 = 1_000_000;
/// Each TCP flow takes two sockets, and the receiver's buffers.
pub const MAX_TCP_FLOWS: u32 = 1_000;

/// RFC 6598's shared space, which has room for every flow to have an address of its own.
const NETWORK_V4: Ipv4Addr = Ipv4Addr::new(100, 64, 0, 0);
const NETWORK_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 2, 0, 1, 0, 0, 0, 0);
const HOST_BITS: u32 = 22;
const FIRST_PORT: u32 = 1024;
const SEED: u32 = 0x2545_f491;

/// The network of the flows' sources, and its prefix length.
pub fn network(ip: Ip) -> (IpAddr, u8) {
    match ip {
        Ip::V4 => (NETWORK_V4.into(), 32 - HOST_BITS as u8),
        Ip::V6 => (NETWORK_V6.into(), 64),
    }
}

/// Flow 0 has the `usual` source, so that one flow is the same as none.
pub fn source(flow: u32, usual: Address) -> Address {
    if flow == 0 {
        return usual;
    }
    let host = scatter(flow, HOST_BITS);
    let ip = match usual.ip {
        IpAddr::V4(_) => Ipv4Addr::from_bits(NETWORK_V4.to_bits() | host).into(),
        IpAddr::V6(_) => Ipv6Addr::from_bits(NETWORK_V6.to_bits() | u128::from(host)).into(),
    };
    let port = FIRST_PORT + scatter(flow, u32::BITS) % (u32::from(u16::MAX) + 1 - FIRST_PORT);
    Address {
        ip,
        port: port as u16,
        ..usual
    }
}

/// A permutation of the numbers of this many bits that maps 0 to 0. Multiplying by an odd number and an
/// xorshift are both invertible, so no two numbers collide.
fn scatter(number: u32, bits: u32) -> u32 {
    let mask = u32::MAX >> (u32::BITS - bits);
    let mut mixed = number;
    for _ in 0..2 {
        mixed = mixed.wrapping_mul(SEED) & mask;
        mixed ^= mixed >> (bits / 2);
    }
    mixed
}

/// Generates the start of each UDP frame, up to the end of its timestamp, for the flows in rotation.
#[derive(Clone)]
pub struct FlowHeaders {
    head: Vec<u8>,
    framing: Framing,
    usual: Address,
    flows: u32,
    next: u32,
    /// The partial checksum of the bytes that never change: the IP header's for IPv4, and UDP's for
    /// IPv6.
    fixed_sum: u32,
}

impl FlowHeaders {
    pub fn new(addresses: &Addresses, frame: &[u8], flows: u32) -> Self {
        let framing = addresses.framing();
        let payload_at = framing.payload_at(Transport::Udp);
        let udp_at = framing.transport_at();
        let mut blank = frame.to_vec();
        blank[framing.source_address_at()..][..addresses.sender.octets().len()].fill(0);
        blank[udp_at..][..2].fill(0);
        blank[udp_at + UDP_CHECKSUM_AT..payload_at + TIMESTAMP_BYTES].fill(0);
        let fixed_sum = match framing.ip {
            Ip::V4 => {
                blank[framing.ip_at() + IPV4_CHECKSUM_AT..][..2].fill(0);
                u32::from(packets::sum(&blank[framing.ip_at()..udp_at]))
            }
            Ip::V6 => {
                let pseudo_header = (frame.len() - udp_at) as u32 + libc::IPPROTO_UDP as u32;
                u32::from(packets::sum(&blank[framing.source_address_at()..])) + pseudo_header
            }
        };
        blank.truncate(payload_at + TIMESTAMP_BYTES);
        Self {
            head: blank,
            framing,
            usual: addresses.sender,
            flows,
            next: 0,
            fixed_sum,
        }
    }

    /// Goes to this index in the repeating sequence of frames.
    pub fn seek(&mut self, frame: u64) {
        self.next = (frame % u64::from(self.flows)) as u32;
    }

    /// Rewinds over frames that the kernel didn't take.
    pub fn unsend(&mut self, frames: usize) {
        let flows = u64::from(self.flows);
        self.seek(u64::from(self.next) + flows - frames as u64 % flows);
    }

    pub fn next(&mut self, stamp: [u8; TIMESTAMP_BYTES]) -> &[u8] {
        let Address { ip, port, .. } = source(self.next, self.usual);
        self.next += 1;
        if self.next == self.flows {
            self.next = 0;
        }
        let udp_at = self.framing.transport_at();
        self.put(udp_at, &port.to_be_bytes());
        self.put(self.framing.payload_at(Transport::Udp), &stamp);
        match ip {
            IpAddr::V4(ip) => {
                self.put(self.framing.source_address_at(), &ip.octets());
                let checksum = checksum(self.fixed_sum + words(&ip.octets()));
                let checksum_at = self.framing.ip_at() + IPV4_CHECKSUM_AT;
                self.put(checksum_at, &checksum.to_be_bytes());
            }
            IpAddr::V6(ip) => {
                self.put(self.framing.source_address_at(), &ip.octets());
                let changing = words(&ip.octets()) + u32::from(port) + words(&stamp);
                let checksum = checksum(self.fixed_sum + changing);
                // In UDP, zero would mean that there is none.
                let checksum = if checksum == 0 { u16::MAX } else { checksum };
                self.put(udp_at + UDP_CHECKSUM_AT, &checksum.to_be_bytes());
            }
        }
        &self.head
    }

    fn put(&mut self, at: usize, bytes: &[u8]) {
        self.head[at..][..bytes.len()].copy_from_slice(bytes);
    }
}

// From the start of each header.
const IPV4_CHECKSUM_AT: usize = 10;
const UDP_CHECKSUM_AT: usize = 6;

fn words(bytes: &[u8]) -> u32 {
    let word = |&pair: &[u8; 2]| u32::from(u16::from_be_bytes(pair));
    bytes.as_chunks().0.iter().map(word).sum()
}

fn checksum(sum: u32) -> u16 {
    let folded = (sum & 0xffff) + (sum >> 16);
    !(folded + (folded >> 16)) as u16
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_flow_has_an_address_of_its_own_and_the_ports_vary() {
        let sources: Vec<Address> = (0..MAX_FLOWS)
            .map(|flow| source(flow, Addresses::PRIVATE.sender))
            .collect();
        assert_eq!(
            sources
                .iter()
                .map(|source| source.ip)
                .collect::<HashSet<_>>()
                .len(),
            sources.len()
        );
        assert!(
            sources[..1000]
                .iter()
                .map(|source| source.port)
                .collect::<HashSet<_>>()
                .len()
                > 950
        );
    }

    #[test]
    fn a_head_makes_the_frame_that_would_be_built_for_its_flow() {
        let mut rng = fastrand::Rng::with_seed(14);
        for _ in 0..300 {
            let framing = Framing::new(
                rng.choice([Ip::V4, Ip::V6]),
                Some(rng.u16(..2) * rng.u16(..4095)),
            );
            let addresses = Addresses::private(framing);
            let size = rng.usize(80..1500);
            let mut frame = addresses.frame(Transport::Udp, size);
            let mut headers = FlowHeaders::new(&addresses, &frame, MAX_FLOWS);
            let flow = rng.u32(..MAX_FLOWS);
            headers.seek(u64::from(flow) + 5);
            headers.unsend(5);
            // A built frame's payload counts up from zero.
            let head = headers.next([0, 1, 2, 3, 4, 5, 6, 7]);
            frame[..head.len()].copy_from_slice(head);

            let mut built = Addresses {
                sender: source(flow, addresses.sender),
                ..addresses
            }
            .frame(Transport::Udp, size);
            if framing.ip == Ip::V4 {
                built[framing.transport_at() + UDP_CHECKSUM_AT..][..2].fill(0);
            }
            assert_eq!(frame, built);
        }
    }
}
