//! The private links: a veth pair, a tap or a loopback, and what some traffic and programs need beside it.

use std::fs::File;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Context, Result};
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::link::{InfoData, InfoVeth};
use rtnetlink::{LinkBridge, LinkUnspec, LinkVeth};

use super::hooks::Direction;
use super::{Device, Netns};
use crate::sys;
use crate::sys::bpf::Program;
use hookbench_record::model::{Framing, Ip, Offloads, Side};
use hookbench_record::packets::Addresses;

/// Fixed, so that a user's maps and globals can name them. The ends of a veth pair differ,
/// because the kernel is slow to bring up a pair whose indexes are equal.
pub(super) const RECEIVER: (&str, u32) = ("hb-rx", 10);
const SENDER: (&str, u32) = ("hb-tx", 11);
pub const REDIRECT_IFINDEX: u32 = 12;
pub(super) const REDIRECT: (&str, u32) = ("hb-out", REDIRECT_IFINDEX);
const FAR_END: (&str, u32) = ("hb-far", 13);
const FEEDER: (&str, u32) = ("hb-feed", 20);
const BRIDGE: &str = "hb-bridge";
const BRIDGE_PORT: (&str, u32) = ("hb-port", 21);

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
        match side {
            Side::Receiver => Self {
                receiver: Some(device),
                ..Self::default()
            },
            Side::Sender => Self {
                sender: Some(device),
                ..Self::default()
            },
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
        &self
            .ends()
            .next()
            .expect("every testbed has an end")
            .1
            .netns
    }

    /// For untagged IPv4.
    pub fn veth(mtu: u32, offloads: Offloads, with_feeder: bool) -> Result<Self> {
        Self::veth_for(Addresses::PRIVATE, mtu, offloads, with_feeder)
    }

    pub fn veth_for(
        addresses: Addresses,
        mtu: u32,
        offloads: Offloads,
        with_feeder: bool,
    ) -> Result<Self> {
        let Addresses {
            sender: from,
            receiver: to,
            ..
        } = addresses;
        let receiving = Netns::private()?;
        let sending = Netns::private()?;
        let [receiver, sender] =
            veth_pair([(&receiving, RECEIVER), (&sending, SENDER)], mtu, offloads)?;
        receiver.set(|link| link.address(to.mac.into()))?;
        sender.set(|link| link.address(from.mac.into()))?;
        receiver.connect(to, from)?;
        let mut testbed = Self::of(Side::Receiver, receiver);
        if with_feeder {
            let [feeder, port] = veth_pair(
                [(&sending, FEEDER), (&sending, BRIDGE_PORT)],
                mtu,
                Offloads::Wire,
            )?;
            // With snooping off, the bridge sends nothing of its own.
            let bridge = LinkBridge::new(BRIDGE)
                .mcast_snooping(false)
                .address(from.mac.into());
            sending
                .netlink
                .create(Message::NewLink(bridge.build()))
                .context("making a bridge, which needs the bridge module")?;
            let bridge = Device::find(&sending, BRIDGE)?;
            port.set(|link| link.controller(bridge.ifindex))?;
            sender.set(|link| link.controller(bridge.ifindex))?;
            bring_up(&[&bridge])?;
            bridge.connect(from, to)?;
            testbed.feeder = Some(feeder);
        } else {
            sender.connect(from, to)?;
        }
        Ok(Self {
            sender: Some(sender),
            ..testbed
        })
    }

    pub fn tap(addresses: Addresses, mtu: u32, takes_gso: bool) -> Result<Self> {
        let Addresses {
            sender: from,
            receiver: to,
            ..
        } = addresses;
        let netns = Netns::private()?;
        let file = netns.enter(|| sys::net::open_tap(RECEIVER.0, RECEIVER.1, takes_gso))?;
        let receiver = Device::find(&netns, RECEIVER.0)?;
        receiver.set(|link| link.address(to.mac.into()).mtu(mtu))?;
        bring_up(&[&receiver])?;
        receiver.connect(to, from)?;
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
        receiver.set(|link| link.mtu(mtu))?;
        bring_up(&[&receiver])?;
        // netperf's getaddrinfo finds no address, not even a loopback's, on a host that has no other.
        receiver.add_address(Addresses::private(Framing { ip, vlan: None }).receiver.ip)?;
        Ok(Self {
            is_loopback: true,
            ..Self::of(Side::Receiver, receiver)
        })
    }

    /// Puts a whole network on the sender's side, for its flows to come from. Only TCP needs to own it.
    pub fn add_sources(
        &self,
        network: (IpAddr, u8),
        gateway: IpAddr,
        are_owned: bool,
    ) -> Result<()> {
        if let Some(receiver) = &self.receiver {
            receiver.route(network, Some(gateway))?;
        }
        match &self.sender {
            Some(sender) if are_owned => sender.route(network, None),
            _ => Ok(()),
        }
    }

    /// Each end gets the two programs that stand in for a VLAN device.
    pub fn add_vlan(&self, tag: &Program, untag: &Program) -> Result<()> {
        for (_, device) in self.ends() {
            // The tag must be in the frame when XDP sees it, as on a wire.
            device.set_features(|feature| (feature == "tx-vlan-hw-insert").then_some(false))?;
            device.add_outer_filter(Direction::Egress, tag)?;
            device.add_outer_filter(Direction::Ingress, untag)?;
        }
        Ok(())
    }

    /// On veth, a frame that is sent alone has a poll to itself, and GRO finds nothing to merge it
    /// with. This makes GRO wait for the next, as a NIC's interrupt coalescing does.
    pub fn let_gro_wait(&self) -> Result<()> {
        // Longer than any tick. A timer that was the next to expire would have the CPU's own
        // reprogrammed for every frame, which takes microseconds in a guest, and only at tc.
        const WAIT_NS: &str = "20000000";
        let file = self
            .receiver
            .as_ref()
            .and_then(|device| device.sysfs_file("gro_flush_timeout"));
        std::fs::write(
            file.context("there is no sysfs to set gro_flush_timeout in")?,
            WAIT_NS,
        )
        .context("setting gro_flush_timeout")
    }

    /// Gives every namespace that runs the program a link to redirect to.
    pub fn add_redirect_link(&mut self, mtu: u32, offloads: Offloads) -> Result<()> {
        for device in self.receiver.iter().chain(&self.sender) {
            let [_, far_end] = second_link(&device.netns, mtu, offloads)?;
            self.far_ends.push(far_end);
        }
        Ok(())
    }
}

/// Its end in `netns`, and its far end. With `Tso` it takes merged skbs whole, and with `Wire` as frames.
pub(super) fn second_link(netns: &Arc<Netns>, mtu: u32, offloads: Offloads) -> Result<[Device; 2]> {
    let ends = [(netns, REDIRECT), (&Netns::private()?, FAR_END)];
    let [port, far_end] = veth_pair(ends, mtu, offloads)?;
    // Native XDP can redirect only to a veth that runs NAPI, which GRO turns on.
    far_end.set_features(|feature| (feature == "rx-gro").then_some(true))?;
    Ok([port, far_end])
}

/// Attaches an XDP program to a spare device that stays down, for as long as the link is open.
///
/// The kernel waits for RCU whenever a program enters or leaves its XDP dispatcher, which would
/// take longer than a window. A parked program never leaves it. Native mode keeps the
/// machine-wide generic XDP key off, so the other arms pay nothing for this.
pub fn park(program: &Program, netns: &Arc<Netns>) -> Result<OwnedFd> {
    let [name, peer] = ["a", "b"].map(|end| format!("hb-{}{end}", program.id));
    let pair = Message::NewLink(LinkVeth::new(&name, &peer).build());
    netns
        .netlink
        .create(pair)
        .context("making a veth pair, which needs the veth module")?;
    let ifindex = Device::find(netns, &name)?.ifindex;
    netns.enter(|| program.link(ifindex, libbpf_sys::BPF_XDP, libbpf_sys::XDP_FLAGS_DRV_MODE))
}

pub(super) fn veth_pair(
    ends: [(&Arc<Netns>, (&str, u32)); 2],
    mtu: u32,
    offloads: Offloads,
) -> Result<[Device; 2]> {
    let [
        (netns, (name, ifindex)),
        (peer_netns, (peer_name, peer_ifindex)),
    ] = ends;
    let peer = LinkUnspec::new_with_name(peer_name)
        .index(peer_ifindex)
        .mtu(mtu)
        .setns_by_fd(peer_netns.raw_fd());
    let pair = LinkVeth::new(name, peer_name).index(ifindex).mtu(mtu);
    let pair = pair.set_info_data(InfoData::Veth(InfoVeth::Peer(peer.build())));
    netns
        .netlink
        .create(Message::NewLink(pair.build()))
        .context("making a veth pair, which needs the veth module")?;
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

/// A device drops what it is given until the kernel has noticed its carrier.
pub(super) fn bring_up(devices: &[&Device]) -> Result<()> {
    for device in devices {
        device.set(|link| link.up())?;
    }
    for device in devices {
        device.await_carrier()?;
    }
    Ok(())
}
