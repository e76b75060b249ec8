//! Sends traffic over a cable between two ports of this host.
//!
//! The stack delivers to its own addresses over the loopback device. So the far port's sockets live
//! in a private namespace, behind a macvlan, which sits above the hooks and is deleted when we exit.
//! Moving the port itself would lose its addresses, routes and settings.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result, ensure};
use netlink_packet_route::address::AddressAttribute::{Address as Peer, Local};
use netlink_packet_route::link::{InfoData, InfoKind, InfoMacVlan, MacVlanMode};
use netlink_packet_route::link::{LinkAttribute, LinkFlags};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};

use super::netlink::link_message;
use super::{Device, DeviceChange, Netns, Testbed, UndoStack};
use hookbench_record::model::Side;
use hookbench_record::packets::{Address, Addresses, RECEIVER_V4, SENDER_V4};

const MACVLAN: &str = "hb-loop";

impl Testbed {
    /// `near` is on the given side. Both ports have been claimed, and are up.
    pub fn cable(
        side: Side,
        near: Device,
        mut far: Device,
        undo: &mut UndoStack,
    ) -> Result<(Self, Addresses)> {
        let macvlan = add_macvlan(&far)?;
        undo.delete_later(macvlan.clone());

        let mut addresses = free_addresses(&near.netns)?;
        addresses.of_mut(side).mac = near.mac()?.context("the device has no MAC address")?;
        addresses.of_mut(side.other()).mac =
            macvlan.mac()?.context("the macvlan has no MAC address")?;
        let own = *addresses.of_mut(side);
        let peer = *addresses.of_mut(side.other());
        macvlan.connect(peer, own)?;
        near.add_test_address(own, peer, undo)?;

        far.sockets_in = Some(macvlan.netns);
        let mut testbed = Self::of(side, near);
        *testbed.end_mut(side.other()) = Some(far);
        Ok((testbed, addresses))
    }
}

fn add_macvlan(port: &Device) -> Result<Device> {
    let netns = Netns::private()?;
    let attributes = [
        LinkAttribute::IfName(MACVLAN.into()),
        LinkAttribute::Link(port.ifindex),
        LinkAttribute::NetNsFd(netns.raw_fd()),
    ];
    let mode = InfoData::MacVlan(vec![InfoMacVlan::Mode(MacVlanMode::Private)]);
    port.netns.add_link(link_message(0, attributes), InfoKind::MacVlan, mode).with_context(|| {
        format!("putting a macvlan on {}, which needs the macvlan module, and a port that is in no bridge or bond", port.name)
    })?;
    let macvlan = Device::find(&netns, MACVLAN)?;
    macvlan.set_flag(LinkFlags::Up, true)?;
    Ok(macvlan)
}

/// The private link's addresses, or the next pair that this host doesn't use.
fn free_addresses(netns: &Netns) -> Result<Addresses> {
    const PAIRS: u32 = 126;
    let addresses = netns.netlink.addresses()?.into_iter();
    let taken: Vec<_> = addresses.flat_map(|address| address.attributes).collect();
    let is_free = |ip| !taken.contains(&Local(ip)) && !taken.contains(&Peer(ip));
    for pair in 0..PAIRS {
        let [sender, receiver] = [SENDER_V4, RECEIVER_V4]
            .map(|ip| IpAddr::from(Ipv4Addr::from_bits(ip.to_bits() + 2 * pair)));
        if is_free(sender) && is_free(receiver) {
            let mut addresses = Addresses::PRIVATE;
            addresses.sender.ip = sender;
            addresses.receiver.ip = receiver;
            return Ok(addresses);
        }
    }
    anyhow::bail!("this host uses every test address from {SENDER_V4}")
}

impl Device {
    /// Fails if the two devices share their hardware.
    pub fn require_different_port(&self, other: &Self) -> Result<()> {
        let theirs = other.hardware();
        let is_shared = |own: &Self| theirs.iter().any(|device| device.ifindex == own.ifindex);
        ensure!(
            !self.hardware().iter().any(is_shared),
            "{} and {} are the same port, so no traffic between them would cross a cable",
            self.name,
            other.name
        );
        Ok(())
    }

    pub fn bring_up(&self, undo: &mut UndoStack) -> Result<()> {
        if self.is_up()? {
            return Ok(());
        }
        self.apply(
            DeviceChange::Up,
            || self.set_flag(LinkFlags::Up, true),
            undo,
        )
    }

    /// The address is point-to-point, so it adds a route to the far port only. The neighbour entry
    /// is permanent, so it survives a link reset and a program that drops ARP.
    fn add_test_address(&self, own: Address, peer: Address, undo: &mut UndoStack) -> Result<()> {
        let mut families = self
            .routes()?
            .into_iter()
            .map(|route| route.header.address_family);
        ensure!(
            self.address().is_ok() || families.all(|family| family != AddressFamily::Inet),
            "{} has IPv4 routes and no IPv4 address, so the kernel would delete them with the test's address",
            self.name
        );
        // Either request may fail, and the undo copes with that.
        self.record(DeviceChange::Address { own, peer }, undo)?;
        let request = Message::NewAddress(self.address_message(own.ip, (peer.ip, 32)));
        self.netlink()
            .create(request)
            .and_then(|()| self.add_neighbour(peer))
            .with_context(|| format!("giving {} a test address", self.name))
    }
}
