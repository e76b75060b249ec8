//! What a device has received, by its driver's account.

use anyhow::{Context, Result};
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::stats::{StatsAttribute, StatsFilterMask, StatsMessage};

use super::device::{Device, attribute};
use hookbench_record::packets::ETHERNET_BYTES;

/// In every namespace.
const LOOPBACK_IFINDEX: u32 = 1;

#[derive(Debug, Clone, Copy, Default)]
pub struct Counters {
    pub packets: u64,
    pub bytes: u64,
    pub dropped: u64,
}

impl Device {
    /// On a NIC they may be seconds old. `bytes` may lack some of the Ethernet headers.
    pub fn counters(&self) -> Result<Counters> {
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
        // The loopback counts a frame's bytes once its Ethernet header is off.
        let uncounted = match self.ifindex {
            LOOPBACK_IFINDEX => ETHERNET_BYTES as u64 * stats.rx_packets,
            _ => 0,
        };
        Ok(Counters {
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
