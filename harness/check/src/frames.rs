//! Finds a frame's headers, and repairs its lengths and checksums after a mutation.
//!
//! Unlike etherparse's parsers, it ignores the length fields, which a mutant has wrong.

use etherparse::{EtherType, IpNumber, Ipv4Header, Ipv6Header, TcpHeader, UdpHeader};

pub use hookbench_record::packets::is_a_runt;
use hookbench_record::packets::{self, ETHER_TYPE_AT, ETHERNET_BYTES, VLAN_TAG_BYTES, be16};

pub const PADDING: u8 = 0x5a;
const VLAN_ID: u16 = 100;
const ICMP_BYTES: usize = 8;
const TCP_FLAGS_AT: usize = 13;
const TCP_ACK: u8 = 0x10;
const TCP_PSH: u8 = 0x08;

/// A complete IP header.
#[derive(Clone, Copy)]
struct IpHeader {
    at: usize,
    is_v6: bool,
    /// The protocol after its options. `None` in an IPv4 fragment.
    next: Option<IpNumber>,
    end: usize,
}

fn is_tag(ether_type: u16) -> bool {
    [EtherType::VLAN_TAGGED_FRAME, EtherType::PROVIDER_BRIDGING].contains(&EtherType(ether_type))
}

pub fn is_tagged(frame: &[u8]) -> bool {
    is_tag(be16(frame, ETHER_TYPE_AT))
}

/// Adds an 802.1Q tag, unless it has a tag already.
pub fn tagged(frame: &[u8]) -> Vec<u8> {
    if is_tagged(frame) {
        return frame.into();
    }
    packets::with_vlan_tag(frame, EtherType::VLAN_TAGGED_FRAME.0, VLAN_ID)
}

fn ipv4(frame: &[u8], at: usize) -> Option<IpHeader> {
    let fixed = frame.get(at..at + Ipv4Header::MIN_LEN)?;
    let end = at + 4 * usize::from(fixed[0] & 0xf);
    let is_fragment = be16(fixed, 6) & 0x3fff != 0;
    let is_complete = (at + Ipv4Header::MIN_LEN..=frame.len()).contains(&end);
    is_complete.then_some(IpHeader {
        at,
        is_v6: false,
        next: (!is_fragment).then_some(IpNumber(fixed[9])),
        end,
    })
}

fn ipv6(frame: &[u8], at: usize) -> Option<IpHeader> {
    let mut next = IpNumber(frame.get(at..at + Ipv6Header::LEN)?[6]);
    let mut end = at + Ipv6Header::LEN;
    let options = [
        IpNumber::IPV6_HEADER_HOP_BY_HOP,
        IpNumber::IPV6_ROUTE_HEADER,
        IpNumber::IPV6_DESTINATION_OPTIONS,
    ];
    while options.contains(&next)
        && let Some(&[following, words]) = frame.get(end..end + 2)
        && let after = end + 8 * (1 + usize::from(words))
        && after <= frame.len()
    {
        (next, end) = (IpNumber(following), after);
    }
    Some(IpHeader {
        at,
        is_v6: true,
        next: Some(next),
        end,
    })
}

/// The outermost first.
fn ip_headers(frame: &[u8]) -> Vec<IpHeader> {
    let mut type_at = ETHER_TYPE_AT;
    while type_at + VLAN_TAG_BYTES + 2 <= frame.len() && is_tag(be16(frame, type_at)) {
        type_at += VLAN_TAG_BYTES;
    }
    let outermost = match EtherType(be16(frame, type_at)) {
        EtherType::IPV4 => ipv4(frame, type_at + 2),
        EtherType::IPV6 => ipv6(frame, type_at + 2),
        _ => None,
    };
    let inner = |outer: &IpHeader| match outer.next? {
        IpNumber::IPV4 => ipv4(frame, outer.end),
        IpNumber::IPV6 => ipv6(frame, outer.end),
        _ => None,
    };
    std::iter::successors(outermost, inner).collect()
}

/// The length of the transport header, and the checksum's offset in it, if the header is complete.
fn transport(frame: &[u8], ip: &IpHeader) -> Option<(usize, usize)> {
    let segment = &frame[ip.end..];
    let (bytes, checksum_at) = match ip.next? {
        IpNumber::TCP => (
            TcpHeader::MIN_LEN.max(4 * (*segment.get(12)? >> 4) as usize),
            16,
        ),
        IpNumber::UDP => (UdpHeader::LEN, 6),
        IpNumber::ICMP | IpNumber::IPV6_ICMP => (ICMP_BYTES, 2),
        _ => return None,
    };
    (bytes <= segment.len()).then_some((bytes, checksum_at))
}

/// The offset after the last known header.
pub fn payload_at(frame: &[u8]) -> usize {
    ip_headers(frame).last().map_or(ETHERNET_BYTES, |ip| {
        ip.end + transport(frame, ip).map_or(0, |(bytes, _)| bytes)
    })
}

/// The IP packet in an untagged frame.
pub fn without_ethernet(frame: &[u8]) -> Option<&[u8]> {
    let ip = ip_headers(frame).into_iter().next()?;
    let version = if ip.is_v6 { 6 } else { 4 };
    (ip.at == ETHERNET_BYTES && frame[ip.at] >> 4 == version).then(|| &frame[ip.at..])
}

/// Prepends an Ethernet header with zero addresses to an IP packet.
pub fn with_ethernet(packet: &[u8]) -> Vec<u8> {
    let ether_type = match packet[0] >> 4 {
        6 => EtherType::IPV6,
        _ => EtherType::IPV4,
    };
    [&[0; ETHER_TYPE_AT][..], &ether_type.0.to_be_bytes(), packet].concat()
}

pub fn set_be16(frame: &mut [u8], at: usize, value: u16) {
    frame[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

/// Corrects the lengths and checksums of every complete header.
pub fn repaired(mut frame: Vec<u8>) -> Vec<u8> {
    for ip in ip_headers(&frame) {
        let IpHeader { at, end, .. } = ip;
        let length = frame.len() - at;
        if ip.is_v6 {
            set_be16(&mut frame, at + 4, (length - Ipv6Header::LEN) as u16);
        } else {
            set_be16(&mut frame, at + 2, length as u16);
            set_be16(&mut frame, at + 10, 0);
            let checksum = !packets::sum(&frame[at..end]);
            set_be16(&mut frame, at + 10, checksum);
        }
        repair_transport(&mut frame, &ip);
    }
    frame
}

fn repair_transport(frame: &mut [u8], ip: &IpHeader) {
    let Some(((_, checksum_at), protocol)) = transport(frame, ip).zip(ip.next) else {
        return;
    };
    let IpHeader { at, end, .. } = *ip;
    let length = (frame.len() - end) as u16;
    if protocol == IpNumber::UDP {
        set_be16(frame, end + 4, length);
    }
    // As for CHECKSUM_PARTIAL, the field first holds the sum of the pseudo-header.
    let addresses = &frame[at..][if ip.is_v6 { 8..40 } else { 12..20 }];
    let partial = match protocol {
        IpNumber::ICMP => 0,
        _ => packets::sum_pseudo_header(addresses, protocol.0, length),
    };
    set_be16(frame, end + checksum_at, partial);
    let checksum = match !packets::sum(&frame[end..]) {
        // In UDP, 0 means that there is no checksum.
        0 if protocol == IpNumber::UDP => 0xffff,
        checksum => checksum,
    };
    set_be16(frame, end + checksum_at, checksum);
}

/// Truncated or padded to this length, and repaired.
pub fn resized(frame: &[u8], length: usize) -> Vec<u8> {
    let mut frame = frame.to_vec();
    frame.resize(length.max(ETHERNET_BYTES), PADDING);
    repaired(frame)
}

/// Pads the IPv4 header to 60 bytes with NOP options. `None` unless it is IPv4 without options.
pub fn with_ip_options(frame: &[u8]) -> Option<Vec<u8>> {
    const NO_OPERATION: u8 = 1;
    let IpHeader { at, end, is_v6, .. } = *ip_headers(frame).first()?;
    (!is_v6 && end - at == Ipv4Header::MIN_LEN).then(|| {
        let options = [NO_OPERATION; Ipv4Header::MAX_LEN - Ipv4Header::MIN_LEN];
        let mut longer = [&frame[..end], &options, &frame[end..]].concat();
        longer[at] |= 0x0f;
        repaired(longer)
    })
}

/// Zeroes the checksum of UDP over IPv4. `None` for any other frame.
pub fn without_udp_checksum(frame: &[u8]) -> Option<Vec<u8>> {
    let ip = *ip_headers(frame).last()?;
    let (_, checksum_at) = transport(frame, &ip)?;
    (!ip.is_v6 && ip.next == Some(IpNumber::UDP)).then(|| {
        let mut frame = frame.to_vec();
        set_be16(&mut frame, ip.end + checksum_at, 0);
        frame
    })
}

/// Three consecutive TCP segments like this one, for GRO to merge. PSH in the last flushes them.
pub fn gro_segments(frame: &[u8]) -> Option<Vec<Vec<u8>>> {
    const SEGMENTS: u32 = 3;
    const ADDED_PAYLOAD: usize = 64;
    without_ethernet(frame)?;
    let [ip] = ip_headers(frame)[..] else {
        return None;
    };
    transport(frame, &ip).filter(|_| ip.next == Some(IpNumber::TCP))?;
    let (tcp, headers) = (ip.end, payload_at(frame));
    let payload = match frame.len() - headers {
        0 => ADDED_PAYLOAD,
        bytes => bytes,
    };
    let model = resized(frame, headers + payload);
    let sequence = u32::from_be_bytes(*model[tcp + 4..].first_chunk()?);
    let segment = |index: u32| {
        let bytes = if index + 1 == SEGMENTS {
            payload.div_ceil(2)
        } else {
            payload
        };
        let mut segment = resized(&model, headers + bytes);
        let number = sequence.wrapping_add(index * payload as u32);
        segment[tcp + 4..tcp + 8].copy_from_slice(&number.to_be_bytes());
        let push = if index + 1 == SEGMENTS { TCP_PSH } else { 0 };
        segment[tcp + TCP_FLAGS_AT] = TCP_ACK | push;
        if !ip.is_v6 {
            let id = be16(&model, ip.at + 4).wrapping_add(index as u16);
            set_be16(&mut segment, ip.at + 4, id);
        }
        repaired(segment)
    };
    Some((0..SEGMENTS).map(segment).collect())
}

#[cfg(test)]
mod tests {
    use etherparse::{NetSlice, SlicedPacket, TransportSlice};

    use super::*;
    use hookbench_record::model::{Framing, Ip, Transport};
    use hookbench_record::packets::Addresses;

    /// According to etherparse.
    fn has_right_sums(frame: &[u8]) -> bool {
        let packet = SlicedPacket::from_ethernet(frame).unwrap();
        match (packet.net.unwrap(), packet.transport.unwrap()) {
            (NetSlice::Ipv4(ip), transport) => {
                let ip = ip.header().to_header();
                ip.header_checksum == ip.calc_header_checksum()
                    && match transport {
                        TransportSlice::Tcp(tcp) => {
                            tcp.calc_checksum_ipv4(ip.source, ip.destination) == Ok(tcp.checksum())
                        }
                        TransportSlice::Udp(udp) => {
                            udp.to_header().calc_checksum_ipv4(&ip, udp.payload())
                                == Ok(udp.checksum())
                        }
                        _ => false,
                    }
            }
            (NetSlice::Ipv6(ip), TransportSlice::Tcp(tcp)) => {
                tcp.calc_checksum_ipv6(ip.header().source(), ip.header().destination())
                    == Ok(tcp.checksum())
            }
            (NetSlice::Ipv6(ip), TransportSlice::Udp(udp)) => {
                udp.to_header()
                    .calc_checksum_ipv6(&ip.header().to_header(), udp.payload())
                    == Ok(udp.checksum())
            }
            _ => false,
        }
    }

    #[test]
    fn a_changed_and_resized_packet_is_valid_again() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let framing = Framing {
                ip: if rng.bool() { Ip::V4 } else { Ip::V6 },
                vlan: rng.bool().then_some(7),
            };
            let transport = if rng.bool() {
                Transport::Tcp
            } else {
                Transport::Udp
            };
            let mut frame = Addresses::private(framing).frame(transport, 200);
            let payload = framing.payload_at(transport);
            assert_eq!(payload_at(&frame), payload);
            assert_eq!(repaired(frame.clone()), frame);
            rng.fill(&mut frame[payload..]);
            let frame = resized(&frame, rng.usize(payload..1500));
            assert!(has_right_sums(&frame));
            let segments = gro_segments(&frame).unwrap_or_default();
            assert_eq!(
                segments.is_empty(),
                transport == Transport::Udp || framing.vlan.is_some()
            );
            assert!(segments.iter().all(|segment| has_right_sums(segment)));
        }
    }

    #[test]
    fn any_bytes_can_be_repaired_and_stay_so() {
        let mut rng = fastrand::Rng::with_seed(2);
        let header_bytes = [0, 4, 6, 8, 17, 41, 0x45, 0x4f, 0x60, 0x81, 0x86, 0xdd, 0xf0];
        for _ in 0..20_000 {
            let length = rng.usize(ETHERNET_BYTES..130);
            let frame: Vec<u8> = (0..length)
                .filter_map(|_| rng.choice(header_bytes))
                .collect();
            let once = repaired(frame);
            assert_eq!(repaired(once.clone()), once);
            assert!(payload_at(&once) <= length);
            gro_segments(&once);
        }
    }
}
