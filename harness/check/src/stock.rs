//! The packets that `check` starts from when it is given no capture.

use etherparse::{PacketBuilder, VlanId};

use super::frames;
use hookbench_record::model::Transport;
use hookbench_record::packets::{self, Addresses, ETHERNET_BYTES, RECEIVER_V4, SENDER_V4};

const LINK: Addresses = Addresses::PRIVATE;

pub fn packets() -> Vec<(String, Vec<u8>)> {
    let from = LINK.sender;
    let to = LINK.receiver;
    let v6 = |last| std::net::Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, last).octets();
    let ethernet = || PacketBuilder::ethernet2(from.mac, to.mac);
    let ipv4 = || ethernet().ipv4(SENDER_V4.octets(), RECEIVER_V4.octets(), 64);
    let ipv6 = || ethernet().ipv6(v6(1), v6(2), 64);
    let vlan = |id| VlanId::try_new(id).expect("the id has 12 bits");
    macro_rules! frame {
        ($builder:expr, $payload:expr) => {{
            let mut frame = Vec::new();
            $builder
                .write(&mut frame, &[frames::PADDING; $payload])
                .expect("a stock packet is well-formed");
            frame
        }};
    }
    let udp = LINK.frame(Transport::Udp, 128);
    let arp = [
        &[0xff; 6][..],
        &from.mac,
        &[8, 6, 0, 1, 8, 0, 6, 4, 0, 1],
        &from.mac,
        &SENDER_V4.octets(),
        &[0; 6],
        &RECEIVER_V4.octets(),
    ];
    let all = [
        (
            "IPv4 TCP SYN",
            frame!(ipv4().tcp(from.port, 80, 1, 512).syn(), 0),
        ),
        ("IPv4 TCP data", LINK.frame(Transport::Tcp, 200)),
        (
            "IPv4 TCP FIN",
            frame!(ipv4().tcp(from.port, 80, 2, 512).ack(1).fin(), 0),
        ),
        ("IPv4 TCP, full size", LINK.frame(Transport::Tcp, 1514)),
        ("IPv4 UDP", udp.clone()),
        ("IPv4 UDP to port 53", frame!(ipv4().udp(from.port, 53), 32)),
        ("IPv4 UDP, full size", LINK.frame(Transport::Udp, 1514)),
        (
            "IPv4 ICMP echo request",
            frame!(ipv4().icmpv4_echo_request(1, 1), 56),
        ),
        (
            "IPv4 ICMP echo reply",
            frame!(ipv4().icmpv4_echo_reply(1, 2), 56),
        ),
        ("IPv4 first fragment", fragment(&udp, 0x2000)),
        ("IPv4 last fragment", fragment(&udp, 185)),
        (
            "IPv6 TCP SYN",
            frame!(ipv6().tcp(from.port, 80, 1, 512).syn(), 0),
        ),
        (
            "IPv6 TCP, full size",
            frame!(ipv6().tcp(from.port, 443, 2, 512).ack(1), 1440),
        ),
        ("IPv6 UDP", frame!(ipv6().udp(from.port, to.port), 64)),
        (
            "IPv6 ICMP echo request",
            frame!(ipv6().icmpv6_echo_request(1, 2), 56),
        ),
        ("ARP request", arp.concat()),
        (
            "VLAN IPv4 UDP",
            frame!(
                ethernet()
                    .single_vlan(vlan(100))
                    .ipv4(SENDER_V4.octets(), RECEIVER_V4.octets(), 64)
                    .udp(from.port, to.port),
                64
            ),
        ),
        (
            "QinQ IPv6 TCP",
            frame!(
                ethernet()
                    .double_vlan(vlan(100), vlan(200))
                    .ipv6(v6(1), v6(2), 64)
                    .tcp(from.port, 80, 1, 512),
                8
            ),
        ),
        (
            "short: no UDP header",
            udp[..packets::UDP_HEADER_AT].to_vec(),
        ),
        (
            "short: unknown EtherType",
            [&udp[..12], &[0x88, 0xb5, 1, 2, 3, 4]].concat(),
        ),
    ];
    all.into_iter()
        .map(|(name, frame)| (name.into(), frame))
        .collect()
}

fn fragment(frame: &[u8], flags_and_offset: u16) -> Vec<u8> {
    let mut frame = frame.to_vec();
    frame[ETHERNET_BYTES + 6..][..2].copy_from_slice(&flags_and_offset.to_be_bytes());
    frames::repaired(frame)
}
