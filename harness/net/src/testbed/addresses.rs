//! A device's IP addresses, neighbours and routes.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use anyhow::{Context, Result};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use netlink_packet_route::link::LinkFlags;
use netlink_packet_route::neighbour::{NeighbourAttribute, NeighbourMessage, NeighbourState};
use netlink_packet_route::route::{RouteAttribute, RouteMessage, RouteMetric};
use netlink_packet_route::route::{RouteProtocol, RouteScope, RouteType};

use super::netlink::attribute;
use super::{Device, Netns};
use hookbench_base::files::read_setting;
use hookbench_record::packets::{ANY_PORT, Address};

/// An address and a prefix length.
pub type Prefix = (IpAddr, u8);

impl Device {
    /// The output device of the route to `address`.
    pub fn toward(netns: &Arc<Netns>, address: IpAddr) -> Result<Self> {
        let no_route = || format!("no route to {address}");
        let request = Message::GetRoute(route_to(host(address)));
        let ifindex = match netns.netlink.get(request).with_context(no_route)? {
            Some(Message::NewRoute(route)) => output_devices(&route).next(),
            _ => None,
        };
        Self::unless_gone(netns, ifindex.with_context(no_route)?)?.with_context(no_route)
    }

    /// Its MAC and first IPv4 address, with no port.
    pub fn address(&self) -> Result<Address> {
        let mut addresses = self.netlink().addresses()?;
        addresses.retain(|address| address.header.index == self.ifindex);
        let ip = addresses.iter().find_map(
            |own| attribute!(own.attributes, AddressAttribute::Local(ip @ IpAddr::V4(_)) => *ip),
        );
        Ok(Address {
            ip: ip.with_context(|| format!("{} has no IPv4 address", self.name))?,
            mac: self.mac()?.context("the device has no MAC address")?,
            port: ANY_PORT,
        })
    }

    /// Adds an address, and a permanent neighbour entry so that no ARP crosses the link.
    pub(super) fn connect(&self, own: Address, peer: Address) -> Result<()> {
        if own.ip.is_ipv6() {
            self.enable_ipv6()?;
        }
        self.add_address(own.ip)?;
        self.add_neighbour(peer)
    }

    pub(super) fn add_neighbour(&self, peer: Address) -> Result<()> {
        let request = Message::NewNeighbour(self.neighbour_message(peer));
        self.netlink().create(request).context("adding a neighbour")
    }

    pub(super) fn add_address(&self, ip: IpAddr) -> Result<()> {
        let mut address = self.address_message(ip, (ip, if ip.is_ipv6() { 64 } else { 24 }));
        match ip {
            IpAddr::V4(ip) => {
                let broadcast = AddressAttribute::Broadcast(ip | Ipv4Addr::new(0, 0, 0, 255));
                address.attributes.push(broadcast);
            }
            IpAddr::V6(_) => address.header.flags = AddressHeaderFlags::Nodad,
        }
        let request = Message::NewAddress(address);
        self.netlink().create(request).context("adding an address")
    }

    /// With `IFF_NOARP`, no link-local address and no DAD, IPv6 sends nothing of its own.
    pub(super) fn enable_ipv6(&self) -> Result<()> {
        self.set_flag(LinkFlags::Noarp, true)?;
        let settings = [
            ("addr_gen_mode", "1"),
            ("accept_dad", "0"),
            ("accept_ra", "0"),
            ("disable_ipv6", "0"),
        ];
        self.netns
            .set_sysctls(&format!("ipv6/conf/{}", self.name), &settings)
            .context("IPv6 needs a kernel that has it, and a writable /proc/sys")
    }

    /// `None` if the device has no IPv6 state at all, not even `disable_ipv6`.
    pub(super) fn ipv6_mtu(&self) -> Option<u32> {
        read_setting(self.ipv6_mtu_file())?.parse().ok()
    }

    pub(super) fn ipv6_mtu_file(&self) -> String {
        format!("/proc/sys/net/ipv6/conf/{}/mtu", self.name)
    }

    /// Routes a network through `gateway`. Without one, adds a local route, which makes all the
    /// network's addresses this host's.
    pub(super) fn route(&self, network: Prefix, gateway: Option<IpAddr>) -> Result<()> {
        let mut route = self.route_message(network, gateway);
        if gateway.is_none() {
            route.header.kind = RouteType::Local;
            route.header.scope = RouteScope::Host;
            route.header.table = libc::RT_TABLE_LOCAL;
        }
        let request = Message::NewRoute(route);
        self.netlink().create(request).context("adding a route")
    }

    /// Sets `advmss` on the route to `peer`. `None` leaves the MSS to the MTU.
    pub fn advertise_mss(
        &self,
        peer: IpAddr,
        gateway: Option<IpAddr>,
        mss: Option<u32>,
    ) -> Result<()> {
        let mut route = self.route_message(host(peer), gateway);
        let metrics = mss.map(|bytes| RouteAttribute::Metrics(vec![RouteMetric::Advmss(bytes)]));
        route.attributes.extend(metrics);
        let replaced = self.netlink().create_or_replace(Message::NewRoute(route));
        replaced.context("limiting the segment size by a route")
    }

    fn route_message(&self, network: Prefix, gateway: Option<IpAddr>) -> RouteMessage {
        let mut route = route_to(network);
        let gateway = gateway.map(|ip| RouteAttribute::Gateway(ip.into()));
        route.attributes.extend(gateway);
        route.attributes.push(RouteAttribute::Oif(self.ifindex));
        route
    }

    /// Except on a point-to-point link, `peer` is `local`.
    pub(super) fn address_message(&self, local: IpAddr, (peer, length): Prefix) -> AddressMessage {
        let mut message = AddressMessage::default();
        message.header.family = local.into();
        message.header.prefix_len = length;
        message.header.index = self.ifindex;
        message.attributes.push(AddressAttribute::Local(local));
        message.attributes.push(AddressAttribute::Address(peer));
        message
    }

    pub(super) fn neighbour_message(&self, peer: Address) -> NeighbourMessage {
        let mut message = NeighbourMessage::default();
        message.header.family = peer.ip.into();
        message.header.ifindex = self.ifindex;
        message.header.state = NeighbourState::Permanent;
        message.attributes = vec![
            NeighbourAttribute::Destination(peer.ip.into()),
            NeighbourAttribute::LinkLayerAddress(peer.mac.into()),
        ];
        message
    }

    /// The routes, of any table, that have it as an output device.
    pub(super) fn routes(&self) -> Result<Vec<RouteMessage>> {
        let mut routes = self.netlink().routes()?;
        routes.retain(|route| output_devices(route).any(|ifindex| ifindex == self.ifindex));
        Ok(routes)
    }
}

fn host(address: IpAddr) -> Prefix {
    (address, if address.is_ipv6() { 128 } else { 32 })
}

fn route_to((network, length): Prefix) -> RouteMessage {
    let mut route = RouteMessage::default();
    route.header.address_family = network.into();
    route.header.destination_prefix_length = length;
    route.header.table = libc::RT_TABLE_MAIN;
    route.header.protocol = RouteProtocol::Static;
    route.header.kind = RouteType::Unicast;
    route.attributes = vec![RouteAttribute::Destination(network.into())];
    route
}

pub(super) fn output_devices(route: &RouteMessage) -> impl Iterator<Item = u32> {
    let hops = attribute!(route.attributes, RouteAttribute::MultiPath(hops) => hops);
    let hops = hops.into_iter().flatten().map(|hop| hop.interface_index);
    hops.chain(attribute!(route.attributes, RouteAttribute::Oif(ifindex) => *ifindex))
}
