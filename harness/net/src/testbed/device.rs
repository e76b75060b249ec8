//! One network device, in whichever namespace.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rtnetlink::packet_route::address::{AddressHeaderFlags, AddressMessage};
use rtnetlink::packet_route::link::{LinkAttribute, LinkExtentMask, LinkMessage};
use rtnetlink::packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState,
};
use rtnetlink::packet_route::route::{RouteAttribute, RouteMetric, RouteScope, RouteType};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use rtnetlink::{AddressMessageBuilder, LinkMessageBuilder, LinkUnspec, RouteMessageBuilder};

use super::Netns;
use super::journal::Journal;
use crate::sys::ethtool::Ethtool;
use hookbench_record::packets::Address;

#[derive(Clone)]
pub struct Device {
    pub netns: Arc<Netns>,
    pub name: String,
    pub ifindex: u32,
    /// Only a device that isn't ours has one.
    pub(super) journal: Option<Arc<Journal>>,
    /// Only on the far port of a cable.
    pub(super) sockets_in: Option<Arc<Netns>>,
    /// Only on a veth of our own: its other end.
    pub(super) peer: Option<Box<Device>>,
}

/// The first of a link's or a filter's attributes that fits a pattern.
macro_rules! attribute {
    ($attributes:expr, $pattern:pat => $value:expr) => {
        $attributes.iter().find_map(|attribute| match attribute {
            $pattern => Some($value),
            _ => None,
        })
    };
}
pub(super) use attribute;

impl Device {
    pub fn find(netns: &Arc<Netns>, name: &str) -> Result<Self> {
        ensure!(
            (1..libc::IFNAMSIZ).contains(&name.len()),
            "there is no device named {name}"
        );
        let link = get_link(netns, LinkUnspec::new_with_name(name).build());
        let ifindex = link
            .with_context(|| format!("finding the device {name}"))?
            .header
            .index;
        Ok(Self {
            netns: netns.clone(),
            name: name.into(),
            ifindex,
            journal: None,
            sockets_in: None,
            peer: None,
        })
    }

    pub(super) fn with_index(netns: &Arc<Netns>, ifindex: u32) -> Result<Self> {
        let link = get_link(netns, LinkUnspec::new_with_index(ifindex).build())?;
        let name = attribute!(link.attributes, LinkAttribute::IfName(name) => name.clone())
            .unwrap_or_default();
        Ok(Self {
            netns: netns.clone(),
            name,
            ifindex,
            journal: None,
            sockets_in: None,
            peer: None,
        })
    }

    /// The namespace of the sockets whose traffic goes through it.
    pub fn socket_netns(&self) -> &Netns {
        self.sockets_in.as_ref().unwrap_or(&self.netns)
    }

    /// `None` for the loopback, which has none.
    pub fn driver(&self) -> Option<String> {
        self.ethtool().driver().ok()
    }

    pub fn mtu(&self) -> Result<u32> {
        attribute!(self.link()?.attributes, LinkAttribute::Mtu(mtu) => *mtu)
            .context("the device has no MTU")
    }

    /// `None` if it has no Ethernet address.
    pub fn mac(&self) -> Result<Option<[u8; 6]>> {
        let address =
            attribute!(self.link()?.attributes, LinkAttribute::Address(bytes) => bytes.clone());
        Ok(address.and_then(|bytes| bytes.try_into().ok()))
    }

    pub(super) fn link(&self) -> Result<LinkMessage> {
        let link = get_link(
            &self.netns,
            LinkUnspec::new_with_index(self.ifindex).build(),
        );
        link.with_context(|| format!("reading the device {}", self.name))
    }

    pub(super) fn set(
        &self,
        change: impl FnOnce(LinkMessageBuilder<LinkUnspec>) -> LinkMessageBuilder<LinkUnspec>,
    ) -> Result<()> {
        let message = change(LinkUnspec::new_with_index(self.ifindex)).build();
        if let Some(mtu) = attribute!(message.attributes, LinkAttribute::Mtu(mtu) => *mtu) {
            self.require_possible_mtu(mtu)?;
        }
        self.netns
            .netlink
            .change(Message::SetLink(message))
            .with_context(|| format!("setting up {}", self.name))
    }

    fn require_possible_mtu(&self, mtu: u32) -> Result<()> {
        let link = self.link()?;
        let least = attribute!(link.attributes, LinkAttribute::MinMtu(mtu) => *mtu).unwrap_or(0);
        // A device with no limit reports 0.
        let most = attribute!(link.attributes, LinkAttribute::MaxMtu(mtu @ 1..) => *mtu)
            .unwrap_or(u32::MAX);
        ensure!(
            (least..=most).contains(&mtu),
            "an MTU of {mtu} is impossible: {} takes {least} to {most}",
            self.name
        );
        Ok(())
    }

    /// Gives the device an address, and a fixed neighbour so that no ARP crosses the link.
    pub(super) fn connect(&self, own: Address, peer: Address) -> Result<()> {
        if own.ip.is_ipv6() {
            self.enable_ipv6()?;
        }
        self.add_address(own.ip)?;
        self.add_neighbour(peer)
    }

    pub(super) fn add_neighbour(&self, peer: Address) -> Result<()> {
        self.netns
            .netlink
            .create(Message::NewNeighbour(self.neighbour(peer)))
            .context("adding a neighbour")
    }

    pub(super) fn add_address(&self, ip: IpAddr) -> Result<()> {
        let address = self.address_message(ip, if ip.is_ipv6() { 64 } else { 24 });
        self.netns
            .netlink
            .create(Message::NewAddress(address))
            .context("adding an address")
    }

    /// With no link-local address, no duplicate detection and no multicast, IPv6 sends nothing of its own.
    pub(super) fn enable_ipv6(&self) -> Result<()> {
        self.set(|link| link.arp(false))?;
        self.netns.enter(|| {
            for (name, value) in [
                ("addr_gen_mode", "1"),
                ("accept_dad", "0"),
                ("accept_ra", "0"),
                ("disable_ipv6", "0"),
            ] {
                std::fs::write(
                    format!("/proc/sys/net/ipv6/conf/{}/{name}", self.name),
                    value,
                )
                .context("IPv6 needs a kernel that has it, and a writable /proc/sys")?;
            }
            Ok(())
        })
    }

    pub(super) fn address_message(&self, ip: IpAddr, prefix: u8) -> AddressMessage {
        let mut message = match ip {
            IpAddr::V4(ip) => AddressMessageBuilder::<Ipv4Addr>::new()
                .address(ip, prefix)
                .build(),
            IpAddr::V6(ip) => AddressMessageBuilder::<Ipv6Addr>::new()
                .address(ip, prefix)
                .build(),
        };
        message.header.index = self.ifindex;
        if ip.is_ipv6() {
            message.header.flags |= AddressHeaderFlags::Nodad;
        }
        message
    }

    /// Reaches a whole network through `gateway` or, without one, takes all its addresses as this host's.
    pub(super) fn route(
        &self,
        (network, prefix): (IpAddr, u8),
        gateway: Option<IpAddr>,
    ) -> Result<()> {
        let route = RouteMessageBuilder::<IpAddr>::new()
            .destination_prefix(network, prefix)?
            .output_interface(self.ifindex);
        let route = match gateway {
            Some(gateway) => route.gateway(gateway)?,
            None => route
                .kind(RouteType::Local)
                .scope(RouteScope::Host)
                .table_id(libc::RT_TABLE_LOCAL.into()),
        };
        self.netns
            .netlink
            .create(Message::NewRoute(route.build()))
            .context("adding a route")
    }

    /// Has TCP here ask `peer` for segments of at most this many bytes, or for what the MTU allows.
    pub fn advertise_mss(
        &self,
        peer: IpAddr,
        gateway: Option<IpAddr>,
        mss: Option<u32>,
    ) -> Result<()> {
        let mut route = RouteMessageBuilder::<IpAddr>::new()
            .destination_prefix(peer, if peer.is_ipv6() { 128 } else { 32 })?
            .output_interface(self.ifindex);
        if let Some(gateway) = gateway {
            route = route.gateway(gateway)?;
        }
        let mut route = route.build();
        route
            .attributes
            .extend(mss.map(|bytes| RouteAttribute::Metrics(vec![RouteMetric::Advmss(bytes)])));
        self.netns
            .netlink
            .replace(Message::NewRoute(route))
            .context("limiting the segment size by a route")
    }

    pub(super) fn neighbour(&self, peer: Address) -> NeighbourMessage {
        let mut neighbour = NeighbourMessage::default();
        neighbour.header.family = if peer.ip.is_ipv6() {
            AddressFamily::Inet6
        } else {
            AddressFamily::Inet
        };
        neighbour.header.ifindex = self.ifindex;
        neighbour.header.state = NeighbourState::Permanent;
        neighbour.attributes = vec![
            NeighbourAttribute::Destination(NeighbourAddress::from(peer.ip)),
            NeighbourAttribute::LinkLayerAddress(peer.mac.into()),
        ];
        neighbour
    }

    pub fn ethtool(&self) -> Ethtool<'_> {
        Ethtool {
            socket: self.netns.any_socket(),
            device: &self.name,
        }
    }

    /// The inode of its sysfs folder. It keeps that when it is renamed or moved, and no later device gets it.
    pub fn identity(&self) -> Result<u64> {
        let folder = self.sysfs_file("");
        let folder = folder.with_context(|| format!("sysfs doesn't show {}", self.name))?;
        Ok(std::os::unix::fs::MetadataExt::ino(&folder.metadata()?))
    }

    /// A file in the device's sysfs folder, if it exists.
    pub fn sysfs_file(&self, name: &str) -> Option<PathBuf> {
        Some(
            self.netns
                .sysfs()?
                .join("class/net")
                .join(&self.name)
                .join(name),
        )
        .filter(|path| path.exists())
    }
}

fn get_link(netns: &Netns, mut request: LinkMessage) -> Result<LinkMessage> {
    // The kernel would sum each of IPv6's counters over all possible CPUs.
    request
        .attributes
        .push(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]));
    match netns.netlink.get(Message::GetLink(request))? {
        Some(Message::NewLink(link)) => Ok(link),
        _ => bail!("rtnetlink returned no link"),
    }
}
