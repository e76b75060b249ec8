//! What a virtual device is handed that no NIC receives: a sender's own skb, with its offloads undone.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use rtnetlink::packet_route::link::{
    InfoKind, LinkAttribute, LinkFlags, LinkLayerType, LinkMessage, XdpAttached,
};

use super::change::Change;
use super::device::attribute;
use super::offloads::{GRO, HARDWARE_GRO};
use super::relatives::kind;
use super::{Device, UndoStack};

/// Every kind of GSO skb needs one of these. The other features qualify them, or add a tunnel.
const SEGMENTATION: [&str; 4] = [
    "tx-tcp-segmentation",
    "tx-tcp6-segmentation",
    "tx-udp-segmentation",
    "tx-sctp-segmentation",
];

impl Device {
    /// Why GSO skbs would reach it after [`Self::stop_gso_from_sender`], and with its own merging off.
    pub fn source_of_gso(&self) -> Result<Option<String>> {
        use InfoKind::*;
        let name = &self.name;
        let link = self.link()?;
        let lowers = match kind(&link) {
            Some(kind @ (Veth | Vlan)) => match self.linked()? {
                Some(linked) => Vec::from_iter((*kind == Vlan).then_some(linked)),
                None => {
                    return Ok(Some(format!(
                        "the device that feeds {name} is out of reach"
                    )));
                }
            },
            Some(Tun) if self.takes_virtio_headers() => {
                return Ok(Some(format!("{name} takes GSO skbs with a virtio header")));
            }
            None | Some(Tun | Bridge | Bond | Team) => self.adjacent("lower_"),
            Some(kind) => return Ok(Some(format!("{name} is a {kind}, which can get GSO skbs"))),
        };
        for lower in lowers {
            // `attach` turns LRO off there.
            let merging = lower.active_among(&[GRO, HARDWARE_GRO])?.join(", ");
            if !merging.is_empty() {
                return Ok(Some(format!(
                    "{}, below {name}, has {merging} on",
                    lower.name
                )));
            }
            if let Some(sender) = lower.sender()? {
                let offloads = sender.active_among(&SEGMENTATION)?.join(", ");
                if !offloads.is_empty() {
                    let sender = sender.name;
                    return Ok(Some(format!(
                        "{sender}, which sends to {name}, has {offloads} on"
                    )));
                }
            }
            if let Some(source) = lower.source_of_gso()? {
                return Ok(Some(source));
            }
        }
        Ok(None)
    }

    /// Makes a veth's peer, or the loopback, segment what it sends. Names that device if it didn't.
    pub fn stop_gso_from_sender(&self, undo: &mut UndoStack) -> Result<Option<String>> {
        let Some(sender) = self.sender()? else {
            return Ok(None);
        };
        let offloads = sender.active_among(&SEGMENTATION)?;
        if offloads.is_empty() {
            return Ok(None);
        }
        let wanted = |name: &str| offloads.contains(&name).then_some(false);
        let were = sender.requested_otherwise(wanted)?;
        self.expect(Change::SenderFeatures { were }, undo)?;
        sender.set_features(wanted)?;
        Ok(Some(sender.name))
    }

    pub(super) fn restore_sender(&self, were: &BTreeMap<String, bool>) -> Result<Option<String>> {
        let sender = self.sender()?.context("its peer is out of reach")?;
        let step = sender.restore_features(were)?;
        Ok(step.map(|_| format!("turned segmentation offload on again on {}", sender.name)))
    }

    /// A tunnel device that can send to it directly. The skb then keeps its `encapsulation` bit.
    pub fn local_tunnel(&self) -> Result<Option<String>> {
        let mut senders = Vec::new();
        for device in self.lowers().iter().chain([self]) {
            senders.extend(device.sender()?.map(|sender| sender.netns.inode));
        }
        if senders.is_empty() {
            return Ok(None);
        }
        for tunnel in self.anywhere(is_live_tunnel)? {
            let netns = tunnel.linked_netns()?;
            if netns.is_some_and(|netns| senders.contains(&netns.inode)) {
                return Ok(Some(tunnel.name));
            }
        }
        Ok(None)
    }

    /// Its peer's name, if it is a veth and that has generic XDP.
    pub fn peer_with_generic_xdp(&self) -> Result<Option<String>> {
        let Some(peer) = self.sender()?.filter(|peer| !peer.is(self)) else {
            return Ok(None);
        };
        let has_it = matches!(peer.xdp_program()?, Some((XdpAttached::SocketBuffer, _)));
        Ok(has_it.then_some(peer.name))
    }

    /// The veths beside it that lead to another namespace.
    pub fn veths_leading_out(&self) -> Result<Vec<Self>> {
        let leads_out = |link: &&LinkMessage| {
            let nsid = attribute!(link.attributes, LinkAttribute::LinkNetNsId(id) => id);
            kind(link) == Some(&InfoKind::Veth) && nsid.is_some()
        };
        let links = self.netns.links(None)?;
        let indexes = links.iter().filter(leads_out).map(|link| link.header.index);
        indexes
            .filter_map(|ifindex| Self::unless_gone(&self.netns, ifindex).transpose())
            .collect()
    }

    /// The device whose transmission is this one's reception.
    fn sender(&self) -> Result<Option<Self>> {
        let link = self.link()?;
        match kind(&link) {
            Some(InfoKind::Veth) => self.linked(),
            _ => Ok((link.header.link_layer_type == LinkLayerType::Loopback).then(|| self.clone())),
        }
    }

    fn takes_virtio_headers(&self) -> bool {
        let flags = self.sysfs_file("tun_flags");
        let flags = flags.and_then(|file| std::fs::read_to_string(file).ok());
        let flags =
            flags.and_then(|text| i32::from_str_radix(text.trim().strip_prefix("0x")?, 16).ok());
        flags.is_none_or(|flags| flags & libc::IFF_VNET_HDR != 0)
    }
}

/// Those that call `iptunnel_handle_offloads`.
fn is_live_tunnel(link: &LinkMessage) -> bool {
    use InfoKind::*;
    let over_ip = [IpIp, Ip6Tnl, SitTun, GreTun, GreTun6, GreTap, GreTap6];
    let is_tunnel = |kind| over_ip.contains(kind) || [Vxlan, Geneve, BareUdp].contains(kind);
    link.header.flags.contains(LinkFlags::Up) && kind(link).is_some_and(is_tunnel)
}
