//! A virtual device receives the sender's own skb, which unlike a NIC's may be GSO or encapsulated.

use anyhow::Result;
use netlink_packet_route::link::{InfoKind, LinkFlags, LinkLayerType, LinkMessage, XdpAttached};

use super::netlink::{kind, link_nsid};
use super::offloads::{GRO, HARDWARE_GRO};
use super::{Device, DeviceChange, UndoStack};
use crate::sys::loaded::LoadedProgram;
use hookbench_base::files::read_setting;

/// Every kind of GSO skb needs one of these. The other features qualify them, or add a tunnel.
const SEGMENTATION: [&str; 4] = [
    "tx-tcp-segmentation",
    "tx-tcp6-segmentation",
    "tx-udp-segmentation",
    "tx-sctp-segmentation",
];

/// Drivers that take GSO skbs from their hypervisor, and have no feature that stops it.
const PARAVIRTUAL: [&str; 2] = ["vif", "ibmveth"];

impl Device {
    /// Why GSO skbs would still reach it after [`Self::stop_gso_from_sender`], with its own GRO
    /// off.
    pub fn source_of_gso(&self) -> Result<Option<String>> {
        use InfoKind::*;
        let name = &self.name;
        let link = self.link()?;
        let lowers = match kind(&link) {
            Some(kind @ (Veth | Vlan)) => {
                let Some(linked) = self.linked()? else {
                    return Ok(Some(format!(
                        "the device that feeds {name} is out of reach"
                    )));
                };
                Vec::from_iter((*kind == Vlan).then_some(linked))
            }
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
                let lower = lower.name;
                return Ok(Some(format!("{lower}, below {name}, has {merging} on")));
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

    /// Whether every GSO skb is one that its own GRO has merged, once LRO and hardware GRO are off and
    /// [`Self::stop_gso_from_sender`] has run. A veth uses GRO only if its peer has TSO off.
    pub(super) fn gso_is_from_gro(&self) -> Result<bool> {
        let link = self.link()?;
        Ok(match (kind(&link), self.sender()?) {
            (Some(InfoKind::Veth), Some(peer)) => {
                peer.active_among(&SEGMENTATION[..2])?.is_empty()
                    && !self.active_among(&[GRO])?.is_empty()
            }
            (None, None) => {
                let passes_on_gso = self
                    .driver()
                    .is_some_and(|name| PARAVIRTUAL.contains(&&*name));
                !passes_on_gso && !self.is_stacked()?
            }
            _ => false,
        })
    }

    /// Whether it is a veth, and some program may hand it another device's merged skb directly.
    pub fn may_get_skbs_past_its_peer(&self) -> Result<bool> {
        Ok(self.sender()?.is_some() && LoadedProgram::any_at_tc_calls("bpf_redirect_peer")?)
    }

    /// Turns off segmentation offload on a veth's peer or the loopback device. Returns that
    /// device's name if anything was on.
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
        self.record(DeviceChange::SenderFeatures { were }, undo)?;
        sender.set_features(wanted)?;
        Ok(Some(sender.name))
    }

    /// A tunnel device that can transmit to it directly. The skb then keeps `skb->encapsulation`.
    pub fn local_tunnel(&self) -> Result<Option<String>> {
        let mut senders = Vec::new();
        for device in self.lowers().iter().chain([self]) {
            senders.extend(device.sender()?.map(|sender| sender.netns.inode));
        }
        if senders.is_empty() {
            return Ok(None);
        }
        for tunnel in self.find_in_all_netns(is_live_tunnel)? {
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

    /// The veths of its namespace whose peers are in another.
    pub fn veths_leading_out(&self) -> Result<Vec<Self>> {
        let mut veths = Vec::new();
        for link in self.netlink().links(None)? {
            if kind(&link) == Some(&InfoKind::Veth) && link_nsid(&link).is_some() {
                veths.extend(Self::unless_gone(&self.netns, link.header.index)?);
            }
        }
        Ok(veths)
    }

    /// The device whose transmitted skbs this one receives: a veth's peer, or the loopback itself.
    pub(super) fn sender(&self) -> Result<Option<Self>> {
        let link = self.link()?;
        match kind(&link) {
            Some(InfoKind::Veth) => self.linked(),
            _ => Ok((link.header.link_layer_type == LinkLayerType::Loopback).then(|| self.clone())),
        }
    }

    fn takes_virtio_headers(&self) -> bool {
        let text = self.sysfs_file("tun_flags").and_then(read_setting);
        let flags = text.and_then(|text| i32::from_str_radix(text.strip_prefix("0x")?, 16).ok());
        flags.is_none_or(|flags| flags & libc::IFF_VNET_HDR != 0)
    }
}

/// Whether it is up, and of a kind that calls `iptunnel_handle_offloads`.
fn is_live_tunnel(link: &LinkMessage) -> bool {
    use InfoKind::*;
    let over_ip = [IpIp, Ip6Tnl, SitTun, GreTun, GreTun6, GreTap, GreTap6];
    let is_tunnel = |kind| over_ip.contains(kind) || [Vxlan, Geneve, BareUdp].contains(kind);
    link.header.flags.contains(LinkFlags::Up) && kind(link).is_some_and(is_tunnel)
}
