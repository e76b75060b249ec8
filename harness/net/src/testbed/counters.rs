//! The kernel's packet counters: a device's, and a namespace's IP counters.

use std::collections::HashMap;

use anyhow::{Context, Result};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::stats::{StatsAttribute, StatsFilterMask, StatsMessage};

use super::netlink::attribute;
use super::netns::reread;
use super::{Device, Netns};
use hookbench_record::packets::ETHERNET_BYTES;

/// The same in every namespace.
pub const LOOPBACK_IFINDEX: u32 = 1;

#[derive(Debug, Clone, Copy, Default)]
pub struct RxCounters {
    pub packets: u64,
    pub bytes: u64,
    pub dropped: u64,
}

/// In packets, IPv4 and IPv6 together.
pub struct IpCounters {
    /// Delivered to a transport protocol.
    pub delivered: u64,
    /// Sent by the local stack, not counting forwarded packets.
    pub sent: u64,
    pub forwarded: u64,
    /// Of those delivered, the datagrams with a wrong UDP checksum.
    pub udp_checksum_errors: u64,
}

impl Netns {
    /// The kernel sums every counter over all possible CPUs, which can take a millisecond.
    pub fn ip_counters(&self) -> Result<IpCounters> {
        let snmp = reread(&self.snmp)?;
        let snmp6 = self.snmp6.as_ref().map(reread).transpose()?;
        // Each protocol has a line of names and one of values. Those of IP and UDP share no name.
        let of_protocol = |label| {
            let mut rows = snmp
                .lines()
                .filter_map(move |line| line.strip_prefix(label));
            let mut next_row = || rows.next().unwrap_or_default().split_whitespace();
            next_row().zip(next_row())
        };
        let mut counters: HashMap<_, _> = of_protocol("Ip:").chain(of_protocol("Udp:")).collect();
        let rows6 = snmp6.iter().flat_map(|text| text.lines());
        counters.extend(rows6.filter_map(|line| line.split_once(char::is_whitespace)));
        let get = |name: &str| -> Result<u64> {
            let missing = || format!("the kernel has no counter {name}");
            Ok(counters.get(name).with_context(missing)?.trim().parse()?)
        };
        // A kernel without IPv6 has no snmp6.
        let get6 = |name| snmp6.as_ref().map_or(Ok(0), |_| get(name));
        let mut sent = get("OutRequests")?;
        // On kernels without this counter, IPv4's OutRequests includes forwarded packets.
        if !counters.contains_key("OutTransmits") {
            sent = sent.saturating_sub(get("ForwDatagrams")?);
        }
        Ok(IpCounters {
            delivered: get("InDelivers")? + get6("Ip6InDelivers")?,
            sent: sent + get6("Ip6OutRequests")?,
            forwarded: get("ForwDatagrams")? + get6("Ip6OutForwDatagrams")?,
            udp_checksum_errors: get("InCsumErrors")? + get6("Udp6InCsumErrors")?,
        })
    }
}

impl Device {
    /// A NIC's may be seconds old. `bytes` may omit Ethernet headers: see
    /// [`Self::uncounted_bytes`].
    pub fn counters(&self) -> Result<RxCounters> {
        let mut request = StatsMessage::default();
        request.header.ifindex = self.ifindex;
        request.header.filter_mask = StatsFilterMask::Link64;
        let reply = self.netns.netlink.get(Message::GetStats(request));
        let stats = match reply.with_context(|| format!("reading the device {}", self.name))? {
            Some(Message::NewStats(reply)) => {
                attribute!(reply.attributes, StatsAttribute::Link64(stats) => *stats)
            }
            _ => None,
        };
        let stats = stats.with_context(|| format!("{} has no counters", self.name))?;
        // `loopback_xmit` counts a frame's length after pulling its Ethernet header.
        let uncounted = match self.ifindex {
            LOOPBACK_IFINDEX => ETHERNET_BYTES as u64 * stats.rx_packets,
            _ => 0,
        };
        Ok(RxCounters {
            packets: stats.rx_packets,
            bytes: stats.rx_bytes + uncounted,
            dropped: stats.rx_dropped + stats.rx_missed_errors,
        })
    }

    /// The bytes that [`Self::counters`] lacks on a veth of our own.
    ///
    /// With GRO or native XDP, a veth receives in NAPI. There `veth_xdp_rcv` counts an skb without
    /// its Ethernet header, but an XDP frame with it. Only the peer knows how many were frames.
    pub fn uncounted_bytes(&self) -> Result<u64> {
        let Some(peer) = &self.peer else {
            return Ok(0);
        };
        let in_napi = self.sum_over_queues(&["_xdp_packets"])?;
        if in_napi == 0 {
            return Ok(0);
        }
        let frames = peer.sum_over_queues(&["_xdp_tx", "_xdp_xmit"])?;
        Ok(ETHERNET_BYTES as u64 * in_napi.saturating_sub(frames))
    }

    fn sum_over_queues(&self, endings: &[&str]) -> Result<u64> {
        let statistics = self.ethtool().statistics()?.into_iter();
        Ok(statistics
            .filter(|(name, _)| endings.iter().any(|ending| name.ends_with(ending)))
            .map(|(_, count)| count)
            .sum())
    }
}
