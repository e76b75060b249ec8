//! The built-in packets that seed the search when there is no capture.

use etherparse::{EtherType, PacketBuilder};

use crate::frames;
use hookbench_record::model::Transport::{Tcp, Udp};
use hookbench_record::packets::{self, Addresses, ETHERNET_BYTES, RECEIVER_V4, SENDER_V4};

/// A macro because each transport's builder is a type of its own.
macro_rules! frame {
    ($builder:expr, $payload_bytes:expr) => {{
        let mut frame = Vec::new();
        let written = $builder.write(&mut frame, &[frames::PADDING; $payload_bytes]);
        written.expect("a seed packet is well-formed");
        frame
    }};
}

pub fn packets() -> Vec<(&'static str, Vec<u8>)> {
    let link = Addresses::PRIVATE;
    let (from, to) = (link.sender, link.receiver);
    let v6 = |last| std::net::Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, last).octets();
    let ethernet = || PacketBuilder::ethernet2(from.mac, to.mac);
    let ipv4 = || ethernet().ipv4(SENDER_V4.octets(), RECEIVER_V4.octets(), 64);
    let ipv6 = || ethernet().ipv6(v6(1), v6(2), 64);

    let syn = frame!(ipv4().tcp(from.port, 80, 1, 512).syn(), 0);
    let fin = frame!(ipv4().tcp(from.port, 80, 2, 512).ack(1).fin(), 0);
    let udp = link.frame(Udp, 128);
    let ping = frame!(ipv4().icmpv4_echo_request(1, 1), 56);
    let pong = frame!(ipv4().icmpv4_echo_reply(1, 2), 56);
    let syn6 = frame!(ipv6().tcp(from.port, 80, 1, 512).syn(), 0);
    let data6 = frame!(ipv6().tcp(from.port, 443, 2, 512).ack(1), 1440);
    let ping6 = frame!(ipv6().icmpv6_echo_request(1, 2), 56);
    let arp = [
        &[0xff; 6][..],
        &from.mac,
        &[8, 6, 0, 1, 8, 0, 6, 4, 0, 1],
        &from.mac,
        &SENDER_V4.octets(),
        &[0; 6],
        &RECEIVER_V4.octets(),
    ];
    let vlan = frames::tagged(&frame!(ipv4().udp(from.port, to.port), 64));
    let qinq = frame!(ipv6().tcp(from.port, 80, 1, 512), 8);
    let qinq = packets::with_vlan_tag(&qinq, EtherType::VLAN_TAGGED_FRAME.0, 200);
    let qinq = packets::with_vlan_tag(&qinq, EtherType::PROVIDER_BRIDGING.0, 100);
    let unknown = [&udp[..12], &[0x88, 0xb5, 1, 2, 3, 4]].concat();
    vec![
        ("IPv4 TCP SYN", syn),
        ("IPv4 TCP data", link.frame(Tcp, 200)),
        ("IPv4 TCP FIN", fin),
        ("IPv4 TCP, full size", link.frame(Tcp, 1514)),
        ("IPv4 UDP", udp.clone()),
        ("IPv4 UDP to port 53", frame!(ipv4().udp(from.port, 53), 32)),
        ("IPv4 UDP, full size", link.frame(Udp, 1514)),
        ("IPv4 ICMP echo request", ping),
        ("IPv4 ICMP echo reply", pong),
        ("IPv4 first fragment", fragment(&udp, 0x2000)),
        ("IPv4 last fragment", fragment(&udp, 185)),
        ("IPv6 TCP SYN", syn6),
        ("IPv6 TCP, full size", data6),
        ("IPv6 UDP", frame!(ipv6().udp(from.port, to.port), 64)),
        ("IPv6 ICMP echo request", ping6),
        ("ARP request", arp.concat()),
        ("VLAN IPv4 UDP", vlan),
        ("QinQ IPv6 TCP", qinq),
        ("short: no UDP header", udp[..packets::UDP_HEADER_AT].into()),
        ("short: unknown EtherType", unknown),
    ]
}

fn fragment(frame: &[u8], flags_and_offset: u16) -> Vec<u8> {
    let mut frame = frame.to_vec();
    frames::set_be16(&mut frame, ETHERNET_BYTES + 6, flags_and_offset);
    frames::repaired(frame)
}
