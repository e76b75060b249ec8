//! Makes traffic cross a cable between two ports of this host.
//!
//! A stack delivers to its own addresses without a wire. So the far port's sockets live in a
//! private namespace, behind a macvlan, which lies above the hooks and ends with us. Moving the
//! port itself would cost it its addresses, routes and settings.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result, ensure};
use rtnetlink::LinkMacVlan;
use rtnetlink::packet_route::address::{AddressAttribute, AddressMessage};
use rtnetlink::packet_route::link::MacVlanMode;
use rtnetlink::packet_route::route::RouteMessage;
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage as Message};

use super::change::Change;
use super::existing::outgoing_devices;
use super::{Device, Netns, Testbed, UndoStack};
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
        let (receiver, sender) = match side {
            Side::Receiver => (near, far),
            Side::Sender => (far, near),
        };
        Ok((
            Self {
                receiver: Some(receiver),
                sender: Some(sender),
                ..Self::default()
            },
            addresses,
        ))
    }
}

fn add_macvlan(port: &Device) -> Result<Device> {
    let netns = Netns::private()?;
    let request =
        LinkMacVlan::new(MACVLAN, port.ifindex, MacVlanMode::Private).setns_by_fd(netns.raw_fd());
    port.netns.netlink.create(Message::NewLink(request.build())).with_context(|| {
        format!("putting a macvlan on {}, which needs the macvlan module, and a port that is in no bridge or bond", port.name)
    })?;
    let macvlan = Device::find(&netns, MACVLAN)?;
    macvlan.set(|link| link.up())?;
    Ok(macvlan)
}

/// Those of the private link, or the next pair that this host doesn't use.
fn free_addresses(netns: &Netns) -> Result<Addresses> {
    const PAIRS: u32 = 126;
    let mut taken = Vec::new();
    for message in netns
        .netlink
        .dump(Message::GetAddress(AddressMessage::default()))?
    {
        if let Message::NewAddress(address) = message {
            for attribute in address.attributes {
                if let AddressAttribute::Local(ip) | AddressAttribute::Address(ip) = attribute {
                    taken.push(ip);
                }
            }
        }
    }
    for pair in 0..PAIRS {
        let [sender, receiver] = [SENDER_V4, RECEIVER_V4]
            .map(|ip| IpAddr::from(Ipv4Addr::from_bits(ip.to_bits() + 2 * pair)));
        if !taken.contains(&sender) && !taken.contains(&receiver) {
            let mut addresses = Addresses::PRIVATE;
            addresses.sender.ip = sender;
            addresses.receiver.ip = receiver;
            return Ok(addresses);
        }
    }
    anyhow::bail!("this host uses every test address from {SENDER_V4}")
}

impl Device {
    /// Refuses two ports between which no cable can run.
    pub fn require_apart_from(&self, other: &Self) -> Result<()> {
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
        self.make(Change::Up, || self.set(|link| link.up()), undo)
    }

    /// The neighbour is fixed, so that it outlasts a reset, and a program that drops ARP.
    fn add_test_address(&self, own: Address, peer: Address, undo: &mut UndoStack) -> Result<()> {
        ensure!(
            self.address().is_ok() || !self.has_ipv4_route()?,
            "{} has IPv4 routes and no IPv4 address, so the kernel would delete them with the test's address",
            self.name
        );
        let netlink = &self.netns.netlink;
        let add = || {
            netlink.create(Message::NewAddress(self.test_address(own, peer)))?;
            netlink.create(Message::NewNeighbour(self.neighbour(peer)))
        };
        // Either of the two may fail, and the undoing copes with that.
        self.expect(Change::Address { own, peer }, undo)?;
        add().with_context(|| format!("giving {} a test address", self.name))
    }

    /// Returns whether it was still there.
    pub(super) fn remove_test_address(&self, own: Address, peer: Address) -> Result<bool> {
        let mut was_there = false;
        for request in [
            Message::DelNeighbour(self.neighbour(peer)),
            Message::DelAddress(self.test_address(own, peer)),
        ] {
            match self.netns.netlink.change(request) {
                Ok(()) => was_there = true,
                Err(error)
                    if matches!(
                        crate::sys::errno(&error),
                        Some(libc::ENOENT | libc::EADDRNOTAVAIL)
                    ) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(was_there)
    }

    /// Point to point, so that it adds a route to the far port and to nothing else.
    fn test_address(&self, own: Address, peer: Address) -> AddressMessage {
        let mut message = self.address_message(own.ip, 32);
        message.attributes = vec![
            AddressAttribute::Local(own.ip),
            AddressAttribute::Address(peer.ip),
        ];
        message
    }

    fn has_ipv4_route(&self) -> Result<bool> {
        let mut request = RouteMessage::default();
        request.header.address_family = AddressFamily::Inet;
        let routes = self.netns.netlink.dump(Message::GetRoute(request))?;
        Ok(routes
            .iter()
            .flat_map(outgoing_devices)
            .any(|ifindex| ifindex == self.ifindex))
    }
}
