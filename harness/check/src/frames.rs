//! Finds a frame's headers, and makes its lengths and checksums right after a change.

use etherparse::{EtherType, IpNumber, Ipv4Header, Ipv6Header, TcpHeader, UdpHeader};

use hookbench_record::packets::{self, ETHER_TYPE_AT, ETHERNET_BYTES, VLAN_TAG_BYTES, be16};

const VLAN_ID: u16 = 100;
const ICMP_BYTES: usize = 8;
const TCP_FLAGS_AT: usize = 13;
const TCP_ACK: u8 = 0x10;
const TCP_PSH: u8 = 0x08;

/// An IP header that is whole.
#[derive(Clone, Copy)]
struct Network {
    at: usize,
    is_v6: bool,
    /// What follows it and its options. `None` in a fragment.
    next: Option<IpNumber>,
    end: usize,
}

fn is_tag(ether_type: u16) -> bool {
    [EtherType::VLAN_TAGGED_FRAME, EtherType::PROVIDER_BRIDGING].contains(&EtherType(ether_type))
}

pub fn is_tagged(frame: &[u8]) -> bool {
    is_tag(be16(frame, ETHER_TYPE_AT))
}

/// The kernel drops a frame that ends with its VLAN tag as it takes the tag out.
pub fn is_a_runt(frame: &[u8]) -> bool {
    const SHORTEST_WITH_A_TAG: usize = 20;
    (ETHERNET_BYTES..SHORTEST_WITH_A_TAG).contains(&frame.len()) && is_tagged(frame)
}

pub fn with_tag(frame: &[u8], protocol: u16, tag: u16) -> Vec<u8> {
    let (addresses, rest) = frame.split_at(ETHER_TYPE_AT.min(frame.len()));
    [addresses, &protocol.to_be_bytes(), &tag.to_be_bytes(), rest].concat()
}

/// As it is, if it has a tag already.
pub fn tagged(frame: &[u8]) -> Vec<u8> {
    if is_tagged(frame) {
        return frame.into();
    }
    with_tag(frame, EtherType::VLAN_TAGGED_FRAME.0, VLAN_ID)
}

fn ipv4(frame: &[u8], at: usize) -> Option<Network> {
    let fixed = frame.get(at..at + Ipv4Header::MIN_LEN)?;
    let end = at + 4 * usize::from(fixed[0] & 0xf);
    let is_fragment = be16(fixed, 6) & 0x3fff != 0;
    (at + Ipv4Header::MIN_LEN..=frame.len())
        .contains(&end)
        .then_some(Network {
            at,
            is_v6: false,
            next: (!is_fragment).then_some(IpNumber(fixed[9])),
            end,
        })
}

fn ipv6(frame: &[u8], at: usize) -> Option<Network> {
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
    Some(Network {
        at,
        is_v6: true,
        next: Some(next),
        end,
    })
}

/// From the outermost in.
fn networks(frame: &[u8]) -> Vec<Network> {
    let mut type_at = ETHER_TYPE_AT;
    while type_at + VLAN_TAG_BYTES + 2 <= frame.len() && is_tag(be16(frame, type_at)) {
        type_at += VLAN_TAG_BYTES;
    }
    let outermost = match EtherType(be16(frame, type_at)) {
        EtherType::IPV4 => ipv4(frame, type_at + 2),
        EtherType::IPV6 => ipv6(frame, type_at + 2),
        _ => None,
    };
    let inner = |outer: &Network| match outer.next? {
        IpNumber::IPV4 => ipv4(frame, outer.end),
        IpNumber::IPV6 => ipv6(frame, outer.end),
        _ => None,
    };
    std::iter::successors(outermost, inner).collect()
}

/// The length of the transport header, and where in it the checksum is, if that header is whole.
fn transport(frame: &[u8], network: &Network) -> Option<(usize, usize)> {
    let segment = &frame[network.end..];
    let (bytes, checksum_at) = match network.next? {
        IpNumber::TCP => (
            (4 * usize::from(segment.get(12)? >> 4)).max(TcpHeader::MIN_LEN),
            16,
        ),
        IpNumber::UDP => (UdpHeader::LEN, 6),
        IpNumber::ICMP | IpNumber::IPV6_ICMP => (ICMP_BYTES, 2),
        _ => return None,
    };
    (bytes <= segment.len()).then_some((bytes, checksum_at))
}

/// Where the headers that can be recognised end.
pub fn payload_at(frame: &[u8]) -> usize {
    networks(frame).last().map_or(ETHERNET_BYTES, |network| {
        network.end + transport(frame, network).map_or(0, |(bytes, _)| bytes)
    })
}

/// Its IP packet, where it has one and no tag.
pub fn without_ethernet(frame: &[u8]) -> Option<&[u8]> {
    let network = networks(frame).into_iter().next()?;
    let version = if network.is_v6 { 6 } else { 4 };
    (network.at == ETHERNET_BYTES && frame[network.at] >> 4 == version)
        .then(|| &frame[network.at..])
}

/// An IP packet behind an Ethernet header of no addresses.
pub fn with_ethernet(packet: &[u8]) -> Vec<u8> {
    let ether_type = if packet[0] >> 4 == 6 {
        EtherType::IPV6
    } else {
        EtherType::IPV4
    };
    [&[0; ETHER_TYPE_AT][..], &ether_type.0.to_be_bytes(), packet].concat()
}

fn put(frame: &mut [u8], at: usize, value: u16) {
    frame[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

/// With the lengths and checksums of each whole header set to suit the frame.
pub fn repaired(mut frame: Vec<u8>) -> Vec<u8> {
    for network in networks(&frame) {
        let Network { at, end, .. } = network;
        let length = frame.len() - at;
        if network.is_v6 {
            put(&mut frame, at + 4, (length - Ipv6Header::LEN) as u16);
        } else {
            put(&mut frame, at + 2, length as u16);
            put(&mut frame, at + 10, 0);
            let checksum = !packets::sum(&frame[at..end]);
            put(&mut frame, at + 10, checksum);
        }
        repair_transport(&mut frame, &network);
    }
    frame
}

fn repair_transport(frame: &mut [u8], network: &Network) {
    let Some(((_, checksum_at), protocol)) = transport(frame, network).zip(network.next) else {
        return;
    };
    let Network { at, end, .. } = *network;
    let length = (frame.len() - end) as u16;
    if protocol == IpNumber::UDP {
        put(frame, end + 4, length);
    }
    put(frame, end + checksum_at, 0);
    let addresses = if network.is_v6 {
        at + 8..at + 40
    } else {
        at + 12..at + 20
    };
    let pseudo_header = match protocol {
        IpNumber::ICMP => Vec::new(),
        _ => [&frame[addresses], &[0, protocol.0], &length.to_be_bytes()].concat(),
    };
    let checksum = !packets::sum(&[&pseudo_header, &frame[end..]].concat());
    // In UDP, 0 says that there is no checksum.
    let stands_for_zero = checksum == 0 && protocol == IpNumber::UDP;
    put(
        frame,
        end + checksum_at,
        if stands_for_zero { 0xffff } else { checksum },
    );
}

/// Cut or padded to this length, and repaired.
pub fn resized(frame: &[u8], length: usize) -> Vec<u8> {
    let mut frame = frame.to_vec();
    frame.resize(length.max(ETHERNET_BYTES), PADDING);
    repaired(frame)
}

/// With the longest IPv4 header, whose options do nothing. `None` unless it has the shortest.
pub fn with_ip_options(frame: &[u8]) -> Option<Vec<u8>> {
    const NO_OPERATION: u8 = 1;
    let Network { at, end, is_v6, .. } = *networks(frame).first()?;
    (!is_v6 && end - at == Ipv4Header::MIN_LEN).then(|| {
        let options = [NO_OPERATION; Ipv4Header::MAX_LEN - Ipv4Header::MIN_LEN];
        let mut longer = [&frame[..end], &options, &frame[end..]].concat();
        longer[at] |= 0x0f;
        repaired(longer)
    })
}

/// As UDP over IPv4 may be sent. `None` for any other frame.
pub fn without_udp_checksum(frame: &[u8]) -> Option<Vec<u8>> {
    let network = *networks(frame).last()?;
    let (_, checksum_at) = transport(frame, &network)?;
    (!network.is_v6 && network.next == Some(IpNumber::UDP)).then(|| {
        let mut frame = frame.to_vec();
        put(&mut frame, network.end + checksum_at, 0);
        frame
    })
}

pub const PADDING: u8 = 0x5a;

/// Three segments like this TCP packet, which GRO merges. The last has PSH, so GRO then lets go.
pub fn train_of(frame: &[u8]) -> Option<Vec<Vec<u8>>> {
    const SEGMENTS: u32 = 3;
    const ADDED_PAYLOAD: usize = 64;
    without_ethernet(frame)?;
    let [network] = networks(frame)[..] else {
        return None;
    };
    let (header_bytes, _) =
        transport(frame, &network).filter(|_| network.next == Some(IpNumber::TCP))?;
    let tcp = network.end;
    let has_payload = frame.len() > tcp + header_bytes;
    let model = resized(
        frame,
        frame.len() + if has_payload { 0 } else { ADDED_PAYLOAD },
    );
    let payload = (model.len() - tcp - header_bytes) as u32;
    let sequence = u32::from_be_bytes(*model[tcp + 4..].first_chunk()?);
    let segment = |index: u32| {
        let mut segment = model.clone();
        let number = sequence.wrapping_add(index * payload);
        segment[tcp + 4..tcp + 8].copy_from_slice(&number.to_be_bytes());
        segment[tcp + TCP_FLAGS_AT] = if index + 1 == SEGMENTS {
            TCP_ACK | TCP_PSH
        } else {
            TCP_ACK
        };
        if !network.is_v6 {
            let id = be16(&model, network.at + 4).wrapping_add(index as u16);
            put(&mut segment, network.at + 4, id);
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

    /// By another parser's account.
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
            let train = train_of(&frame).unwrap_or_default();
            assert_eq!(
                train.is_empty(),
                transport == Transport::Udp || framing.vlan.is_some()
            );
            assert!(train.iter().all(|segment| has_right_sums(segment)));
        }
    }

    #[test]
    fn any_bytes_can_be_repaired_and_stay_so() {
        let mut rng = fastrand::Rng::with_seed(2);
        let telling = [0, 4, 6, 8, 17, 41, 0x45, 0x4f, 0x60, 0x81, 0x86, 0xdd, 0xf0];
        for _ in 0..20_000 {
            let length = rng.usize(ETHERNET_BYTES..130);
            let frame: Vec<u8> = (0..length).filter_map(|_| rng.choice(telling)).collect();
            let once = repaired(frame);
            assert_eq!(repaired(once.clone()), once);
            assert!(payload_at(&once) <= length);
            train_of(&once);
        }
    }
}
