//! The devices above and below one: VLANs, bonds, macvlans, bridges and their ports.

use anyhow::Result;
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::link::{
    InfoData, InfoKind, InfoVlan, LinkAttribute, LinkInfo, LinkMessage,
};
use rtnetlink::packet_route::nsid::{NsidAttribute, NsidMessage};

use super::Device;
use super::device::attribute;

/// These have no kind of their own, and get their packets as a bond does.
const FAILOVER_DRIVERS: [&str; 2] = ["hv_netvsc", "net_failover"];

/// How packets reach a device for which the receive tracepoint doesn't fire.
#[derive(Default)]
pub struct Underlay {
    /// The devices for which it does.
    pub ifindexes: Vec<u32>,
    /// Whether those are in another namespace, as a container's macvlan has it.
    pub is_elsewhere: bool,
    /// The outer tag and the destination that make one of their packets this device's.
    pub vlan_id: Option<u16>,
    pub mac: Option<[u8; 6]>,
    /// The kinds of device on the way down, this one's first.
    pub layers: Vec<String>,
}

impl Device {
    /// Every device above it in this namespace, each after one that it sits on.
    pub(super) fn uppers(&self) -> Vec<Self> {
        self.relatives("upper_")
    }

    /// The same below it.
    pub(super) fn lowers(&self) -> Vec<Self> {
        self.relatives("lower_")
    }

    /// Whether it gets its packets from other devices.
    pub fn is_stacked(&self) -> Result<bool> {
        Ok(!self.lowers().is_empty() || lower_in_another_namespace(&self.link()?).is_some())
    }

    /// The devices at the bottom, as far as this namespace shows. Itself, if there are none.
    pub fn hardware(&self) -> Vec<Self> {
        let mut all = vec![self.clone()];
        all.extend(self.lowers());
        all.retain(|device| device.adjacent("lower_").is_empty());
        all
    }

    fn relatives(&self, prefix: &str) -> Vec<Self> {
        let mut all = self.adjacent(prefix);
        let mut next = 0;
        while let Some(device) = all.get(next) {
            next += 1;
            for further in device.adjacent(prefix) {
                if all.iter().all(|known| known.ifindex != further.ifindex) {
                    all.push(further);
                }
            }
        }
        all
    }

    /// Their changes go in this device's journal, so that they are undone in order.
    pub(super) fn adjacent(&self, prefix: &str) -> Vec<Self> {
        let mut all = Vec::new();
        for entry in self.sysfs_names("") {
            if let Some(name) = entry.strip_prefix(prefix)
                && let Ok(device) = Self::find(&self.netns, name)
            {
                all.push(Self {
                    journal: self.journal.clone(),
                    ..device
                });
            }
        }
        all
    }

    /// `None` for a device that has a tracepoint of its own, as a NIC, a bridge or a tunnel does.
    pub fn underlay(&self) -> Result<Option<Underlay>> {
        let mut underlay = Underlay::default();
        let mut pending = vec![self.clone()];
        while let Some(device) = pending.pop() {
            let link = device.link()?;
            let Some(layer) = device.layer(&link) else {
                underlay.ifindexes.push(device.ifindex);
                continue;
            };
            underlay.layers.push(layer);
            underlay.vlan_id = vlan_id(&link).or(underlay.vlan_id);
            if matches!(kind(&link), Some(InfoKind::MacVlan | InfoKind::IpVlan))
                && underlay.mac.is_none()
            {
                underlay.mac = device.mac()?;
            }
            if let Some(ifindex) = lower_in_another_namespace(&link) {
                underlay.ifindexes.push(ifindex);
                underlay.is_elsewhere = true;
            }
            pending.extend(device.adjacent("lower_"));
        }
        Ok(if underlay.layers.is_empty() {
            None
        } else {
            Some(underlay)
        })
    }

    /// What it is, if it takes over another device's packets part-way through their reception.
    fn layer(&self, link: &LinkMessage) -> Option<String> {
        use InfoKind::{Bond, IpVlan, MacVlan, Team, Vlan};
        match kind(link) {
            Some(kind @ (Vlan | MacVlan | IpVlan | Bond | Team)) => Some(kind.to_string()),
            _ if self.adjacent("lower_").is_empty() => None,
            _ => self
                .driver()
                .filter(|driver| FAILOVER_DRIVERS.contains(&driver.as_str())),
        }
    }

    /// Whether a VLAN or the like that was moved to another namespace seems to sit on it.
    pub(super) fn has_upper_in_another_namespace(&self) -> Result<bool> {
        let netlink = &self.netns.netlink;
        for message in netlink.dump(Message::GetNsId(NsidMessage::default()))? {
            let Message::NewNsId(NsidMessage { attributes, .. }) = message else {
                continue;
            };
            let nsid = attribute!(attributes, NsidAttribute::Id(id) => *id);
            // The namespace may have gone meanwhile.
            let links = self.netns.links(nsid).unwrap_or_default();
            let mut lowers = links.iter().filter_map(lower_in_another_namespace);
            if lowers.any(|lower| lower == self.ifindex) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

fn infos(link: &LinkMessage) -> &[LinkInfo] {
    attribute!(link.attributes, LinkAttribute::LinkInfo(infos) => infos.as_slice())
        .unwrap_or_default()
}

pub(super) fn kind(link: &LinkMessage) -> Option<&InfoKind> {
    attribute!(infos(link), LinkInfo::Kind(kind) => kind)
}

fn vlan_id(link: &LinkMessage) -> Option<u16> {
    let settings = attribute!(infos(link), LinkInfo::Data(InfoData::Vlan(settings)) => settings)?;
    attribute!(settings, InfoVlan::Id(id) => *id)
}

fn lower_in_another_namespace(link: &LinkMessage) -> Option<u32> {
    use InfoKind::{IpVlan, IpVtap, MacVlan, MacVtap, Vlan};
    if !matches!(kind(link)?, Vlan | MacVlan | MacVtap | IpVlan | IpVtap) {
        return None;
    }
    attribute!(link.attributes, LinkAttribute::LinkNetNsId(_) => ())?;
    attribute!(link.attributes, LinkAttribute::Link(ifindex) => *ifindex)
}
