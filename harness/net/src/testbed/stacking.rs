//! Upper and lower devices: VLANs, bonds, macvlans, bridges and their ports.

use anyhow::Result;
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::link::{InfoData, InfoKind, InfoVlan, LinkInfo, LinkMessage};
use netlink_packet_route::nsid::{NsidAttribute, NsidMessage};

use super::Device;
use super::netlink::{attribute, iflink, kind, link_info, link_nsid};

/// These have no rtnetlink kind, and receive through an `rx_handler` as a bond does.
const FAILOVER_DRIVERS: [&str; 2] = ["hv_netvsc", "net_failover"];

/// How packets reach a stacked device, for which the `netif_receive_skb` tracepoint doesn't fire.
#[derive(Default)]
pub struct Underlay {
    /// The lower devices for which it does.
    pub ifindexes: Vec<u32>,
    /// Whether those are in another namespace, as a container's macvlan has it.
    pub is_elsewhere: bool,
    /// The outer VLAN id and destination MAC that select this device's packets among theirs.
    pub vlan_id: Option<u16>,
    pub mac: Option<[u8; 6]>,
    /// The kinds of device on the way down, this one's first.
    pub layers: Vec<String>,
}

impl Device {
    /// All its upper devices in this namespace, breadth first.
    pub(super) fn uppers(&self) -> Vec<Self> {
        self.walk("upper_")
    }

    /// All its lower devices in this namespace, breadth first.
    pub(super) fn lowers(&self) -> Vec<Self> {
        self.walk("lower_")
    }

    /// Whether it gets its packets from other devices.
    pub fn is_stacked(&self) -> Result<bool> {
        Ok(!self.lowers().is_empty() || lower_in_another_namespace(&self.link()?).is_some())
    }

    /// Its lowest devices in this namespace, or itself if it isn't stacked.
    pub fn hardware(&self) -> Vec<Self> {
        let mut all = vec![self.clone()];
        all.extend(self.lowers());
        all.retain(|device| device.adjacent("lower_").is_empty());
        all
    }

    fn walk(&self, prefix: &str) -> Vec<Self> {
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

    /// Its direct uppers or lowers. They share its journal, so that changes are undone in order.
    pub(super) fn adjacent(&self, prefix: &str) -> Vec<Self> {
        let find = |entry: &String| {
            let mut device = Self::find(&self.netns, entry.strip_prefix(prefix)?).ok()?;
            device.journal = self.journal.clone();
            Some(device)
        };
        self.sysfs_names("").iter().filter_map(find).collect()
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
        Ok((!underlay.layers.is_empty()).then_some(underlay))
    }

    /// Its kind, if it takes over a lower device's packets inside `__netif_receive_skb_core`.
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

    /// Whether a VLAN or macvlan in another namespace has this device's ifindex as its lower.
    pub(super) fn has_upper_in_another_namespace(&self) -> Result<bool> {
        let netlink = &self.netns.netlink;
        for message in netlink.dump(Message::GetNsId(NsidMessage::default()))? {
            let Message::NewNsId(NsidMessage { attributes, .. }) = message else {
                continue;
            };
            let nsid = attribute!(attributes, NsidAttribute::Id(id) => *id);
            // The namespace may have gone meanwhile.
            let links = netlink.links(nsid).unwrap_or_default();
            let mut lowers = links.iter().filter_map(lower_in_another_namespace);
            if lowers.any(|lower| lower == self.ifindex) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

fn vlan_id(link: &LinkMessage) -> Option<u16> {
    let settings =
        attribute!(link_info(link), LinkInfo::Data(InfoData::Vlan(settings)) => settings)?;
    attribute!(settings, InfoVlan::Id(id) => *id)
}

fn lower_in_another_namespace(link: &LinkMessage) -> Option<u32> {
    use InfoKind::{IpVlan, IpVtap, MacVlan, MacVtap, Vlan};
    if !matches!(kind(link)?, Vlan | MacVlan | MacVtap | IpVlan | IpVtap) {
        return None;
    }
    link_nsid(link).and(iflink(link))
}
