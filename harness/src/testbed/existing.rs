//! What there is to know about a device that we didn't make.

use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rtnetlink::RouteMessageBuilder;
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::address::{AddressAttribute, AddressMessage};
use rtnetlink::packet_route::link::{LinkAttribute, LinkLayerType};
use rtnetlink::packet_route::route::{RouteAttribute, RouteMessage};

use super::device::attribute;
use super::hooks::Direction;
use super::{Device, Netns};
use crate::files::read_setting;
use crate::packets::Address;
use crate::record::Facts;

impl Device {
    /// The device through which `address` is reached.
    pub fn toward(netns: &Arc<Netns>, address: IpAddr) -> Result<Self> {
        let bits = if address.is_ipv4() { 32 } else { 128 };
        let request =
            RouteMessageBuilder::<IpAddr>::new().destination_prefix(address, bits)?.build();
        let route = netns
            .netlink
            .get(Message::GetRoute(request))
            .with_context(|| format!("no route to {address}"))?;
        let ifindex = route.iter().flat_map(outgoing_devices).next();
        Self::with_index(netns, ifindex.with_context(|| format!("no route to {address}"))?)
    }

    pub fn require_usable(&self) -> Result<()> {
        let is_ethernet = matches!(
            self.link()?.header.link_layer_type,
            LinkLayerType::Ether | LinkLayerType::Loopback
        );
        ensure!(is_ethernet, "{} is not an Ethernet device", self.name);
        ensure!(self.is_running()?, "{} is down, or has no carrier", self.name);
        Ok(())
    }

    /// Its MAC and first IPv4 address, with the port left open.
    pub fn address(&self) -> Result<Address> {
        let link = self.link()?;
        let mac = attribute!(link.attributes, LinkAttribute::Address(mac) => mac)
            .and_then(|mac| mac[..].try_into().ok());
        let own = |message| -> Option<Ipv4Addr> {
            let Message::NewAddress(AddressMessage { header, attributes, .. }) = message else {
                return None;
            };
            attribute!(attributes, AddressAttribute::Local(IpAddr::V4(ip)) => *ip)
                .filter(|_| header.index == self.ifindex)
        };
        let ip = self
            .netns
            .netlink
            .dump(Message::GetAddress(AddressMessage::default()))?
            .into_iter()
            .find_map(own);
        let ip = ip.with_context(|| format!("{} has no IPv4 address", self.name))?;
        Ok(Address { mac: mac.context("the device has no MAC address")?, ip, port: 0 })
    }

    /// What the host would lose with this device, if anything: its default route, or the way
    /// to one of `ssh_hosts`. A bridge, bond or VLAN on top of the device counts as the device.
    pub fn lifeline(&self, ssh_hosts: &[IpAddr]) -> Result<Option<&'static str>> {
        let mut stack = vec![self.clone()];
        let mut next = 0;
        while let Some(lower) = stack.get(next).cloned() {
            next += 1;
            let uppers = lower
                .sysfs_names("")
                .into_iter()
                .filter_map(|name| Some(name.strip_prefix("upper_")?.to_string()));
            stack.extend(uppers.filter_map(|name| Self::find(&self.netns, &name).ok()));
        }
        let is_ours = |ifindex: u32| stack.iter().any(|device| device.ifindex == ifindex);
        let routes = self.netns.netlink.dump(Message::GetRoute(RouteMessage::default()))?;
        let is_default = |m: &&Message| matches!(m, Message::NewRoute(route) if route.header.destination_prefix_length == 0);
        if routes.iter().filter(is_default).flat_map(outgoing_devices).any(is_ours) {
            return Ok(Some("the default route"));
        }
        let mut toward_ssh =
            ssh_hosts.iter().filter_map(|&host| Self::toward(&self.netns, host).ok());
        Ok(toward_ssh.any(|device| is_ours(device.ifindex)).then_some("the SSH session"))
    }

    /// Other people's programs and filters. Each runs ahead of our tc arms.
    pub fn others_ahead(&self) -> Result<Vec<String>> {
        let xdp = self.xdp_program()?.map(|(_, id)| format!("XDP program {id}"));
        // A kernel that can't list TCX programs has none.
        let tcx = self
            .tcx_programs()
            .unwrap_or_default()
            .into_iter()
            .map(|id| format!("TCX program {id}"));
        let filters = self.filters(Direction::Ingress)?.into_iter();
        let filters =
            filters.map(|filter| format!("{} filter at priority {}", filter.kind, filter.priority));
        let mut all: Vec<String> = xdp.into_iter().chain(tcx).chain(filters).collect();
        all.dedup();
        Ok(all)
    }

    pub fn numa_node(&self) -> Option<u32> {
        // A virtio device sits one level below its PCI function.
        ["device/numa_node", "device/../numa_node"]
            .iter()
            .find_map(|name| read_setting(self.sysfs_file(name)?)?.parse().ok())
    }

    pub fn facts(&self) -> Result<Facts> {
        let queues = self.sysfs_names("queues");
        let [rx, tx] =
            ["rx-", "tx-"].map(|kind| queues.iter().filter(|name| name.starts_with(kind)).count());
        let mut irqs: Vec<u32> = ["device/msi_irqs", "device/../msi_irqs"]
            .iter()
            .flat_map(|f| self.sysfs_names(f))
            .flat_map(|irq| irq.parse())
            .collect();
        irqs.sort();
        let affinity = |irq| {
            Some(format!("{irq}:{}", read_setting(format!("/proc/irq/{irq}/smp_affinity_list"))?))
        };
        let affinities: Vec<String> = irqs.iter().filter_map(affinity).collect();
        let none = || "none".to_string();
        let facts = [
            ("driver", self.ethtool().driver().unwrap_or_else(|_| none())),
            ("offloads", self.describe_offloads()?),
            ("queues", format!("{rx} rx, {tx} tx")),
            (
                "ring sizes",
                self.ethtool()
                    .rings()
                    .map_or_else(|_| none(), |(rx, tx)| format!("{rx} rx, {tx} tx")),
            ),
            ("IRQ affinity", if affinities.is_empty() { none() } else { affinities.join(" ") }),
            ("NUMA node", self.numa_node().map_or_else(none, |node| node.to_string())),
        ];
        // The rest says nothing about a link of our own making.
        let shown = facts.into_iter().take(if self.netns.is_private { 2 } else { usize::MAX });
        Ok(shown.map(|(name, fact)| (name.into(), fact)).collect())
    }

    fn sysfs_names(&self, folder: &str) -> Vec<String> {
        let entries =
            self.sysfs_file(folder).and_then(|path| fs::read_dir(path).ok()).into_iter().flatten();
        entries.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
    }
}

fn outgoing_devices(message: &Message) -> Vec<u32> {
    let Message::NewRoute(route) = message else { return Vec::new() };
    let hops =
        attribute!(route.attributes, RouteAttribute::MultiPath(hops) => hops).into_iter().flatten();
    hops.map(|hop| hop.interface_index)
        .chain(attribute!(route.attributes, RouteAttribute::Oif(ifindex) => *ifindex))
        .collect()
}
