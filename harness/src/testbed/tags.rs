//! Tells whether a device's VLAN tags are in the frame when generic XDP runs. At tc they never are.

use std::fs;
use std::sync::Arc;

use anyhow::Result;
use itertools::Itertools;
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::link::{InfoKind, LinkAttribute, LinkMessage};
use rtnetlink::packet_route::nsid::{NsidAttribute, NsidMessage};

use super::device::attribute;
use super::relatives::kind;
use super::{Device, Netns};
use crate::model::DeviceTraits;

/// For 802.1Q and for 802.1ad.
const STRIPPING: [&str; 2] = ["rx-vlan-hw-parse", "rx-vlan-stag-hw-parse"];
const INSERTING: [&str; 2] = ["tx-vlan-hw-insert", "tx-vlan-stag-hw-insert"];

impl Device {
    pub fn traits(&self) -> Result<DeviceTraits> {
        use InfoKind::*;
        let link = self.link()?;
        let [strips_8021q, strips_8021ad] = match kind(&link) {
            Some(Veth) => self.tags_from_peer(&link)?,
            // Its own tag is gone, and the kernel takes the next one out after XDP.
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
        })
    }

    fn are_on(&self, names: [&str; 2]) -> Result<[bool; 2]> {
        let features = self.ethtool().features()?;
        Ok(names.map(|name| features.get(name).is_some_and(|feature| feature.active)))
    }

    /// A veth strips nothing, whatever it reports. But a VLAN device or a bridge above its peer keeps
    /// the tag beside the frame, and the peer hands it over so if it claims to insert tags.
    fn tags_from_peer(&self, link: &LinkMessage) -> Result<[bool; 2]> {
        if let Some(peer) = &self.peer {
            let has_uppers = !peer.uppers().is_empty();
            return Ok(peer.are_on(INSERTING)?.map(|is_on| is_on && has_uppers));
        }
        let ifindex = attribute!(link.attributes, LinkAttribute::Link(ifindex) => *ifindex);
        let nsid = attribute!(link.attributes, LinkAttribute::LinkNetNsId(id) => *id);
        let Some(ifindex) = ifindex else {
            return Ok([false; 2]);
        };
        let mut request = LinkMessage::default();
        request
            .attributes
            .extend(nsid.map(LinkAttribute::IfNetnsId));
        let beside_peer = self.netns.netlink.dump(Message::GetLink(request))?;
        if !beside_peer.iter().any(|found| shows_upper(found, ifindex)) {
            return Ok([false; 2]);
        }
        let netns = nsid.map_or(Some(self.netns.clone()), |id| self.netns.known_as(id));
        // From inside a container, the host's namespace can't be entered. A veth starts with both on.
        netns.map_or(Ok([true; 2]), |netns| {
            Self::with_index(&netns, ifindex)?.are_on(INSERTING)
        })
    }
}

/// Whether this is a VLAN device on that device, or that device itself as a port of another.
fn shows_upper(message: &Message, ifindex: u32) -> bool {
    let Message::NewLink(link) = message else {
        return false;
    };
    let is_port = attribute!(link.attributes, LinkAttribute::Controller(_) => ()).is_some();
    let lower = attribute!(link.attributes, LinkAttribute::Link(lower) => *lower);
    link.header.index == ifindex && is_port
        || kind(link) == Some(&InfoKind::Vlan) && lower == Some(ifindex)
}

impl Netns {
    /// The namespace that has this id here, if it has a name or a process.
    fn known_as(&self, id: i32) -> Option<Arc<Self>> {
        let within = |folder| fs::read_dir(folder).into_iter().flatten().flatten();
        let named = within("/run/netns").map(|entry| entry.path());
        let of_processes = within("/proc").map(|entry| entry.path().join("ns/net"));
        let files = named.chain(of_processes.unique_by(|path| fs::read_link(path).ok()));
        let has_id = |file: &fs::File| {
            let mut request = NsidMessage::default();
            let fd = std::os::fd::AsRawFd::as_raw_fd(file);
            request.attributes.push(NsidAttribute::Fd(fd as u32));
            matches!(self.netlink.get(Message::GetNsId(request)),
                Ok(Some(Message::NewNsId(found))) if found.attributes.contains(&NsidAttribute::Id(id)))
        };
        let file = files.flat_map(fs::File::open).find(has_id)?;
        Self::of_file(&file).ok()
    }
}
