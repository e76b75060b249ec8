//! What there is to know about a device that we didn't make.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rtnetlink::RouteMessageBuilder;
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::address::{AddressAttribute, AddressMessage};
use rtnetlink::packet_route::link::LinkLayerType;
use rtnetlink::packet_route::route::{RouteAttribute, RouteMessage};

use super::device::attribute;
use super::hooks::Direction;
use super::{Device, Netns};
use crate::sys::loaded::LoadedProgram;
use hookbench_base::files::read_setting;
use hookbench_record::model::{Facts, fact};
use hookbench_record::packets::{ANY_PORT, Address};

impl Device {
    /// The device through which `address` is reached.
    pub fn toward(netns: &Arc<Netns>, address: IpAddr) -> Result<Self> {
        let bits = if address.is_ipv4() { 32 } else { 128 };
        let request = RouteMessageBuilder::<IpAddr>::new()
            .destination_prefix(address, bits)?
            .build();
        let route = netns
            .netlink
            .get(Message::GetRoute(request))
            .with_context(|| format!("no route to {address}"))?;
        let ifindex = route.iter().flat_map(outgoing_devices).next();
        Self::with_index(
            netns,
            ifindex.with_context(|| format!("no route to {address}"))?,
        )
    }

    pub fn is_ethernet(&self) -> Result<bool> {
        Ok(matches!(
            self.link()?.header.link_layer_type,
            LinkLayerType::Ether | LinkLayerType::Loopback
        ))
    }

    pub fn require_usable(&self) -> Result<()> {
        ensure!(
            self.is_ethernet()?,
            "{} is not an Ethernet device",
            self.name
        );
        ensure!(self.is_up()?, "{} is down", self.name);
        Ok(())
    }

    /// Its MAC and first IPv4 address, with the port left open.
    pub fn address(&self) -> Result<Address> {
        let mac = self.mac()?;
        let own = |message| -> Option<Ipv4Addr> {
            let Message::NewAddress(AddressMessage {
                header, attributes, ..
            }) = message
            else {
                return None;
            };
            if header.index != self.ifindex {
                return None;
            }
            attribute!(attributes, AddressAttribute::Local(IpAddr::V4(ip)) => *ip)
        };
        let ip = self
            .netns
            .netlink
            .dump(Message::GetAddress(AddressMessage::default()))?
            .into_iter()
            .find_map(own);
        let ip = ip.with_context(|| format!("{} has no IPv4 address", self.name))?;
        Ok(Address {
            mac: mac.context("the device has no MAC address")?,
            ip: ip.into(),
            port: ANY_PORT,
        })
    }

    /// What the host would lose with this device, if anything: its default route, or the way
    /// to one of `ssh_hosts`. A bridge, bond or VLAN on top of the device counts as the device.
    pub fn lifeline(
        &self,
        ssh_hosts: &[IpAddr],
        with_lowers: bool,
    ) -> Result<Option<&'static str>> {
        let mut stack = self.uppers();
        stack.push(self.clone());
        // What resets a VLAN's link resets that of the device below it.
        if with_lowers {
            for lower in self.lowers() {
                stack.extend(lower.uppers());
                stack.push(lower);
            }
        }
        let is_ours = |ifindex: u32| stack.iter().any(|device| device.ifindex == ifindex);
        let routes = self
            .netns
            .netlink
            .dump(Message::GetRoute(RouteMessage::default()))?;
        let is_default = |message: &&Message| match message {
            Message::NewRoute(route) => route.header.destination_prefix_length == 0,
            _ => false,
        };
        let mut default_devices = routes.iter().filter(is_default).flat_map(outgoing_devices);
        if default_devices.any(is_ours) {
            return Ok(Some("the default route"));
        }
        let mut toward_ssh = ssh_hosts
            .iter()
            .filter_map(|&host| Self::toward(&self.netns, host).ok());
        Ok(toward_ssh
            .any(|device| is_ours(device.ifindex))
            .then_some("the SSH session"))
    }

    /// Other people's programs and filters. Each runs ahead of our tc arms.
    pub fn others_ahead(&self) -> Result<Vec<String>> {
        let xdp = self
            .xdp_program()?
            .map(|(_, id)| format!("XDP program {}", id_and_name(id)));
        // A kernel that can't list TCX programs has none.
        let tcx = self
            .tcx_programs(Direction::Ingress)
            .unwrap_or_default()
            .into_iter()
            .map(|id| format!("TCX program {}", id_and_name(id)));
        let filters = self.filters(Direction::Ingress)?.into_iter();
        let filters =
            filters.map(|filter| format!("{} filter at priority {}", filter.kind, filter.priority));
        let mut all: Vec<String> = xdp.into_iter().chain(tcx).chain(filters).collect();
        all.dedup();
        Ok(all)
    }

    /// That of the hardware below it. `None` if that is on none, or on several.
    pub fn numa_node(&self) -> Option<u32> {
        // A virtio device sits one level below its PCI function.
        let files = ["device/numa_node", "device/../numa_node"];
        let node = |device: &Self| {
            files
                .iter()
                .find_map(|name| read_setting(device.sysfs_file(name)?)?.parse().ok())
        };
        self.hardware()
            .iter()
            .filter_map(node)
            .all_equal_value()
            .ok()
    }

    pub fn is_veth(&self) -> bool {
        self.driver().is_some_and(|driver| driver == "veth")
    }

    pub fn facts(&self) -> Result<Facts> {
        let or_none = |fact: Option<String>| fact.unwrap_or_else(|| "none".into());
        let mut facts = Facts::default();
        let is_loopback = self.link()?.header.link_layer_type == LinkLayerType::Loopback;
        let driver = self.driver().or(is_loopback.then(|| "loopback".into()));
        facts.set_if_some(fact::DRIVER, driver);
        facts.note("offloads", self.describe_offloads()?);
        // The rest says nothing about a link of our own making.
        if self.netns.is_private {
            return Ok(facts);
        }
        if let Some(underlay) = self.underlay()? {
            let way = underlay.layers.join(" over ");
            facts.note(
                "span starts",
                format!(
                    "at the lower device's tracepoint, so entry includes the way up through {way}"
                ),
            );
            let drivers: BTreeSet<String> =
                self.hardware().iter().filter_map(Self::driver).collect();
            if !underlay.is_elsewhere {
                facts.note("lower driver", Vec::from_iter(drivers).join(", "));
            }
        }
        let [receiving, transmitting] = self.queue_counts().map(|count| match count {
            0 => "?".into(),
            count => count.to_string(),
        });
        facts.note("queues", format!("{receiving} rx, {transmitting} tx"));
        let rings = self
            .ethtool()
            .rings()
            .map(|(rx, tx)| format!("{rx} rx, {tx} tx"));
        facts.note("ring sizes", or_none(rings.ok()));
        facts.note("IRQ affinity", or_none(self.irq_affinity()));
        facts.note(
            "NUMA node",
            or_none(self.numa_node().map(|node| node.to_string())),
        );
        Ok(facts)
    }

    pub(super) fn sysfs_names(&self, folder: &str) -> Vec<String> {
        let entries = self
            .sysfs_file(folder)
            .and_then(|path| fs::read_dir(path).ok())
            .into_iter()
            .flatten();
        entries
            .flatten()
            .map(|entry| entry.file_name().to_string_lossy().into_owned())
            .collect()
    }
}

/// Without CAP_SYS_ADMIN, the name can't be had.
fn id_and_name(id: u32) -> String {
    match LoadedProgram::with_id(id) {
        Ok(program) if !program.name.is_empty() => format!("{id} ({})", program.name),
        _ => id.to_string(),
    }
}

pub(super) fn outgoing_devices(message: &Message) -> Vec<u32> {
    let Message::NewRoute(route) = message else {
        return Vec::new();
    };
    let hops = attribute!(route.attributes, RouteAttribute::MultiPath(hops) => hops)
        .into_iter()
        .flatten();
    hops.map(|hop| hop.interface_index)
        .chain(attribute!(route.attributes, RouteAttribute::Oif(ifindex) => *ifindex))
        .collect()
}
