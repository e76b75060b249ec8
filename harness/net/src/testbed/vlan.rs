//! Tells whether a device's VLAN tags are in the frame when generic XDP runs. At tc they never are.

use anyhow::Result;
use netlink_packet_route::link::{InfoKind, LinkAttribute, LinkMessage};

use super::Device;
use super::change::Direction;
use super::netlink::{attribute, iflink, kind, link_nsid};
use crate::sys::loaded::LoadedProgram;
use hookbench_record::model::DeviceTraits;

/// For 802.1Q and for 802.1ad.
const STRIPPING: [&str; 2] = ["rx-vlan-hw-parse", "rx-vlan-stag-hw-parse"];
const INSERTING: [&str; 2] = ["tx-vlan-hw-insert", "tx-vlan-stag-hw-insert"];

impl Device {
    pub fn traits(&self) -> Result<DeviceTraits> {
        use InfoKind::*;
        let link = self.link()?;
        let [strips_8021q, strips_8021ad] = match kind(&link) {
            Some(Veth) => self.tags_from_peer(&link)?,
            // Its own tag is gone, and `skb_vlan_untag` strips an inner one only after XDP.
            Some(Vlan) => [false; 2],
            // The kernel has taken the tag out on the device below.
            Some(Bridge | Bond | Team | MacVlan | MacVtap | IpVlan | IpVtap) => [true; 2],
            _ if self.underlay()?.is_some() => [true; 2],
            _ => self.are_on(STRIPPING)?,
        };
        Ok(DeviceTraits {
            address: self.mac()?,
            strips_8021q,
            strips_8021ad,
            gso_is_from_gro: Some(self.gso_is_from_gro()?),
        })
    }

    /// A VLAN device whose tags reach this macvlan sometimes in the frame and sometimes stripped. A
    /// macvlan gets a sibling's broadcasts directly, and everything else through the lower device.
    pub fn sender_of_mixed_tags(&self) -> Result<Option<String>> {
        let Some(lower) = self.below_macvlan()? else {
            return Ok(None);
        };
        for vlan in self.find_in_all_netns(|link| kind(link) == Some(&InfoKind::Vlan))? {
            if let Some(sibling) = vlan.linked()?.filter(|sibling| !sibling.is(self))
                && sibling.below_macvlan()?.is_some_and(|own| own.is(&lower))
            {
                return Ok(Some(vlan.name));
            }
        }
        Ok(None)
    }

    fn below_macvlan(&self) -> Result<Option<Self>> {
        match kind(&self.link()?) {
            Some(InfoKind::MacVlan | InfoKind::MacVtap) => self.linked(),
            _ => Ok(None),
        }
    }

    fn are_on(&self, names: [&str; 2]) -> Result<[bool; 2]> {
        let active = self.active_among(&names)?;
        Ok(names.map(|name| active.contains(&name)))
    }

    /// A veth strips nothing, whatever it reports. But a tag that the kernel adds starts in
    /// `skb->vlan_tci`, and stays there if the peer claims TX VLAN offload.
    fn tags_from_peer(&self, link: &LinkMessage) -> Result<[bool; 2]> {
        if let Some(peer) = &self.peer {
            let has_uppers = !peer.uppers().is_empty();
            return Ok(peer.are_on(INSERTING)?.map(|is_on| is_on && has_uppers));
        }
        if let Some(peer) = self.linked()? {
            let inserts = peer.are_on(INSERTING)?;
            let gets_tags = inserts.contains(&true) && peer.is_given_tags()?;
            return Ok(inserts.map(|is_on| is_on && gets_tags));
        }
        // The peer's features can't be read, and a veth starts with both on.
        let peer = iflink(link).unwrap_or(0);
        let links = self.netlink().links(link_nsid(link))?;
        let tags = |l: &LinkMessage| l.header.index == peer && is_port(l) || is_vlan_on(l, peer);
        Ok([links.iter().any(tags); 2])
    }

    /// Whether a bridge, a bond, a VLAN device or an egress filter hands it tags to send.
    fn is_given_tags(&self) -> Result<bool> {
        let filters = self.filters(Direction::Egress)?;
        if is_port(&self.link()?) || filters.iter().any(|filter| filter.has_vlan_action) {
            return Ok(true);
        }
        let at_tcx = self.tcx_programs(Direction::Egress).unwrap_or_default();
        let in_filters = filters.iter().filter_map(|filter| filter.program_id);
        for id in in_filters.chain(at_tcx) {
            if LoadedProgram::with_id(id)?.calls("bpf_skb_vlan_push")? {
                return Ok(true);
            }
        }
        for vlan in self.find_in_all_netns(|link| is_vlan_on(link, self.ifindex))? {
            if vlan.linked()?.is_some_and(|lower| lower.is(self)) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

fn is_port(link: &LinkMessage) -> bool {
    attribute!(link.attributes, LinkAttribute::Controller(_) => ()).is_some()
}

fn is_vlan_on(link: &LinkMessage, ifindex: u32) -> bool {
    kind(link) == Some(&InfoKind::Vlan) && iflink(link) == Some(ifindex)
}
