//! Builds the private links: a veth pair, a tap or a loopback device, and their auxiliary devices.

use std::fs::File;
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use netlink_packet_route::link::{InfoBridge, InfoData, InfoKind, InfoVeth};
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkMessage};

use super::addresses::Prefix;
use super::change::Direction;
use super::netlink::link_message;
use super::offloads::GRO;
use super::{Device, Netns};
use crate::sys;
use crate::sys::bpf::Program;
use hookbench_record::model::{Framing, Ip, Offloads, Side};
use hookbench_record::packets::Addresses;

/// The ifindexes are fixed, so that a user's maps and globals can name them. The two ends of a veth
/// pair differ, because `linkwatch_urgent_event` delays the carrier if they are equal.
pub const RECEIVER_IFINDEX: u32 = 10;
const SENDER_IFINDEX: u32 = 11;
const REDIRECT_IFINDEX: u32 = 12;
const RECEIVER: &str = "hb-rx";
const SENDER: &str = "hb-tx";
pub(super) const REDIRECT: &str = "hb-out";
const FAR_END: (&str, u32) = ("hb-far", 13);
const FEEDER: (&str, u32) = ("hb-feed", 20);
const BRIDGE: &str = "hb-bridge";
const BRIDGE_PORT: (&str, u32) = ("hb-port", 21);

/// That of the second link, given the receiver's.
pub fn redirect_ifindex(receiver: u32) -> u32 {
    unless_taken(REDIRECT_IFINDEX, receiver)
}

/// A receiver that stands in for a running program's device swaps with whichever has that ifindex.
fn unless_taken(usual: u32, receiver: u32) -> u32 {
    if usual == receiver {
        RECEIVER_IFINDEX
    } else {
        usual
    }
}

#[derive(Default)]
pub struct Testbed {
    /// On two hosts, each has one of the two. A tap and a loopback have no sender.
    pub receiver: Option<Device>,
    pub sender: Option<Device>,
    /// A device whose frames reach `sender` through a bridge, and so pass its tc egress hook.
    pub feeder: Option<Device>,
    /// The other ends of the links that programs redirect to, the receiver's first.
    pub far_ends: Vec<Device>,
    /// Where the receiver is a router: its own end of the second link.
    pub second_port: Option<Device>,
    pub tap: Option<File>,
    pub is_loopback: bool,
}

impl Testbed {
    pub fn of(side: Side, device: Device) -> Self {
        let mut testbed = Self::default();
        *testbed.end_mut(side) = Some(device);
        testbed
    }

    pub(super) fn end_mut(&mut self, side: Side) -> &mut Option<Device> {
        match side {
            Side::Receiver => &mut self.receiver,
            Side::Sender => &mut self.sender,
        }
    }

    pub fn end(&self, side: Side) -> Option<&Device> {
        match side {
            Side::Receiver => self.receiver.as_ref(),
            Side::Sender => self.sender.as_ref(),
        }
    }

    pub fn ends(&self) -> impl Iterator<Item = (Side, &Device)> {
        Side::BOTH
            .into_iter()
            .filter_map(|side| Some((side, self.end(side)?)))
    }

    /// The device at which this host's frames start, if it sends any. On a tap, the tap itself.
    pub fn origin(&self) -> Option<&Device> {
        if self.tap.is_some() || self.is_loopback {
            self.receiver.as_ref()
        } else {
            self.sender.as_ref()
        }
    }

    /// The device at which the traffic ends, if this host has it.
    pub fn destination(&self) -> Option<&Device> {
        match self.second_port {
            Some(_) => self.far_ends.first(),
            None => self.receiver.as_ref(),
        }
    }

    /// The device that has the sender's address.
    pub(super) fn senders_port(&self) -> Result<Option<Device>> {
        match &self.feeder {
            Some(feeder) => Device::find(&feeder.netns, BRIDGE).map(Some),
            None => Ok(self.sender.clone()),
        }
    }

    /// The namespace of this host's first end.
    pub fn netns(&self) -> &Netns {
        let (_, first) = self.ends().next().expect("every testbed has an end");
        &first.netns
    }

    /// For untagged IPv4.
    pub fn veth(mtu: u32, offloads: Offloads, with_feeder: bool) -> Result<Self> {
        Self::veth_for(
            Addresses::PRIVATE,
            RECEIVER_IFINDEX,
            mtu,
            offloads,
            with_feeder,
        )
    }

    pub fn veth_for(
        addresses: Addresses,
        ifindex: u32,
        mtu: u32,
        offloads: Offloads,
        with_feeder: bool,
    ) -> Result<Self> {
        let (from, to) = (addresses.sender, addresses.receiver);
        let (receiving, sending) = (Netns::private()?, Netns::private()?);
        let ends = [
            (&receiving, (RECEIVER, ifindex)),
            (&sending, (SENDER, unless_taken(SENDER_IFINDEX, ifindex))),
        ];
        let [receiver, sender] = veth_pair(ends, mtu, offloads)?;
        receiver.set_mac(to.mac)?;
        sender.set_mac(from.mac)?;
        receiver.connect(to, from)?;
        let mut testbed = Self::of(Side::Receiver, receiver);
        if with_feeder {
            let ends = [(&sending, FEEDER), (&sending, BRIDGE_PORT)];
            let [feeder, port] = veth_pair(ends, mtu, Offloads::Wire)?;
            add_bridge(from.mac, [&port, &sender])?.connect(from, to)?;
            testbed.feeder = Some(feeder);
        } else {
            sender.connect(from, to)?;
        }
        testbed.sender = Some(sender);
        Ok(testbed)
    }

    pub fn tap(addresses: Addresses, ifindex: u32, mtu: u32, takes_gso: bool) -> Result<Self> {
        let netns = Netns::private()?;
        let file = netns.enter(|| sys::net::open_tap(RECEIVER, ifindex, takes_gso))?;
        let receiver = Device::find(&netns, RECEIVER)?;
        receiver.set_mac(addresses.receiver.mac)?;
        receiver.set_mtu(mtu)?;
        bring_up(&[&receiver])?;
        receiver.connect(addresses.receiver, addresses.sender)?;
        Ok(Self {
            tap: Some(file),
            ..Self::of(Side::Receiver, receiver)
        })
    }

    pub fn loopback(ip: Ip, mtu: u32) -> Result<Self> {
        let receiver = Device::find(&Netns::private()?, "lo")?;
        if ip == Ip::V6 {
            receiver.enable_ipv6()?;
        }
        receiver.set_mtu(mtu)?;
        bring_up(&[&receiver])?;
        // With `AI_ADDRCONFIG`, netperf's getaddrinfo finds nothing on a host that has only
        // loopback addresses.
        receiver.add_address(Addresses::private(Framing { ip, vlan: None }).receiver.ip)?;
        Ok(Self {
            is_loopback: true,
            ..Self::of(Side::Receiver, receiver)
        })
    }

    /// Routes a network of source addresses to the sender. Only TCP needs them to be local there.
    pub fn add_sources(&self, network: Prefix, gateway: IpAddr, are_owned: bool) -> Result<()> {
        if let Some(receiver) = &self.receiver {
            receiver.route(network, Some(gateway))?;
        }
        match &self.sender {
            Some(sender) if are_owned => sender.route(network, None),
            _ => Ok(()),
        }
    }

    /// Attaches the two programs that emulate a VLAN device to each end.
    pub fn add_vlan(&self, tag: &Program, untag: &Program) -> Result<()> {
        for (_, device) in self.ends() {
            // The tag must be in the frame when XDP sees it, as on a wire.
            device.set_feature("tx-vlan-hw-insert", false)?;
            device.add_outer_filter(Direction::Egress, tag)?;
            device.add_outer_filter(Direction::Ingress, untag)?;
        }
        Ok(())
    }

    /// On veth, each frame gets its own NAPI poll, so GRO has nothing to merge it with.
    /// `gro_flush_timeout` makes GRO wait for the next, as a NIC's interrupt coalescing does.
    pub fn set_gro_flush_timeout(&self) -> Result<()> {
        // Longer than any tick. If this hrtimer were the next to expire, each frame would reprogram
        // the clock event device, which costs microseconds in a guest, and only in the tc arms.
        const WAIT_NS: &str = "20000000";
        let receiver = self.receiver.as_ref();
        let file = receiver.and_then(|device| device.sysfs_file("gro_flush_timeout"));
        let file = file.context("there is no sysfs to set gro_flush_timeout in")?;
        std::fs::write(file, WAIT_NS).context("setting gro_flush_timeout")
    }

    /// What the second link has, or would have.
    pub fn redirect_ifindex(&self) -> u32 {
        redirect_ifindex(
            self.receiver
                .as_ref()
                .map_or(RECEIVER_IFINDEX, |device| device.ifindex),
        )
    }

    /// Gives every namespace that runs the program a link to redirect to.
    pub fn add_redirect_link(&mut self, mtu: u32, offloads: Offloads) -> Result<()> {
        let ifindex = self.redirect_ifindex();
        for device in self.receiver.iter().chain(&self.sender) {
            let [_, far_end] = second_link(&device.netns, ifindex, mtu, offloads)?;
            self.far_ends.push(far_end);
        }
        Ok(())
    }
}

/// Returns the end in `netns` and the far end. GSO skbs cross it whole with `Tso`, and as segments
/// with `Wire`.
pub(super) fn second_link(
    netns: &Arc<Netns>,
    ifindex: u32,
    mtu: u32,
    offloads: Offloads,
) -> Result<[Device; 2]> {
    let ends = [(netns, (REDIRECT, ifindex)), (&Netns::private()?, FAR_END)];
    let [port, far_end] = veth_pair(ends, mtu, offloads)?;
    // Native XDP can redirect only to a veth that runs NAPI, which GRO turns on.
    far_end.set_feature(GRO, true)?;
    Ok([port, far_end])
}

pub(super) fn add_veth(netns: &Netns, link: LinkMessage, peer: LinkMessage) -> Result<()> {
    netns
        .add_link(link, InfoKind::Veth, InfoData::Veth(InfoVeth::Peer(peer)))
        .context("making a veth pair, which needs the veth module")
}

fn add_bridge(mac: [u8; 6], ports: [&Device; 2]) -> Result<Device> {
    let netns = &ports[0].netns;
    let link = link_message(0, [LinkAttribute::IfName(BRIDGE.into())]);
    // With snooping off, the bridge sends nothing of its own.
    let data = InfoData::Bridge(vec![InfoBridge::MulticastSnooping(false)]);
    netns
        .add_link(link, InfoKind::Bridge, data)
        .context("making a bridge, which needs the bridge module")?;
    let bridge = Device::find(netns, BRIDGE)?;
    bridge.set_mac(mac)?;
    bridge.set_flag(LinkFlags::Up, true)?;
    for port in ports {
        port.set(LinkAttribute::Controller(bridge.ifindex))?;
    }
    bridge.await_carrier()?;
    Ok(bridge)
}

pub(super) fn veth_pair(
    ends: [(&Arc<Netns>, (&str, u32)); 2],
    mtu: u32,
    offloads: Offloads,
) -> Result<[Device; 2]> {
    let [link, mut peer] = ends.map(|(_, (name, ifindex))| {
        let name = LinkAttribute::IfName(name.into());
        link_message(ifindex, [name, LinkAttribute::Mtu(mtu)])
    });
    let [(netns, (name, _)), (peer_netns, (peer_name, _))] = ends;
    peer.attributes
        .push(LinkAttribute::NetNsFd(peer_netns.raw_fd()));
    add_veth(netns, link, peer)?;
    let one = Device::find(netns, name)?;
    let other = Device::find(peer_netns, peer_name)?;
    let devices = [(&one, &other), (&other, &one)].map(|(device, peer)| Device {
        peer: Some(Box::new(peer.clone())),
        ..device.clone()
    });
    for device in &devices {
        device.set_offloads(offloads)?;
    }
    bring_up(&[&devices[0], &devices[1]])?;
    Ok(devices)
}

/// Also waits, because a device drops packets until linkwatch has seen its carrier.
pub(super) fn bring_up(devices: &[&Device]) -> Result<()> {
    for device in devices {
        device.set_flag(LinkFlags::Up, true)?;
    }
    devices.iter().try_for_each(|device| device.await_carrier())
}
