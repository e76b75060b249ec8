//! Describes an existing device, and what a run on it would put at risk.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Result, ensure};
use itertools::Itertools;
use netlink_packet_route::link::LinkLayerType;

use super::Device;
use super::addresses::output_devices;
use super::change::Direction;
use crate::sys::loaded::LoadedProgram;
use hookbench_base::files::read_setting;
use hookbench_record::model::{Fact, Facts};

impl Device {
    pub fn is_ethernet(&self) -> Result<bool> {
        let kind = self.link()?.header.link_layer_type;
        Ok([LinkLayerType::Ether, LinkLayerType::Loopback].contains(&kind))
    }

    pub fn require_usable(&self) -> Result<()> {
        let name = &self.name;
        ensure!(self.is_ethernet()?, "{name} is not an Ethernet device");
        ensure!(self.is_up()?, "{name} is down");
        Ok(())
    }

    /// What the host would lose with this device, if anything: its default route, or its route to
    /// one of `ssh_hosts`. Upper devices (a bridge, bond or VLAN) count as the device.
    pub fn lifeline(
        &self,
        ssh_hosts: &[IpAddr],
        with_lowers: bool,
    ) -> Result<Option<&'static str>> {
        let mut stack = self.uppers();
        stack.push(self.clone());
        // Resetting a VLAN's link resets its lower device's, and so that of every other upper.
        if with_lowers {
            for lower in self.lowers() {
                stack.extend(lower.uppers());
                stack.push(lower);
            }
        }
        let is_ours = |ifindex: u32| stack.iter().any(|device| device.ifindex == ifindex);
        let mut routes = self.netlink().routes()?;
        routes.retain(|route| route.header.destination_prefix_length == 0);
        if routes.iter().flat_map(output_devices).any(is_ours) {
            return Ok(Some("the default route"));
        }
        let is_behind = |&host| Self::toward(&self.netns, host).is_ok_and(|to| is_ours(to.ifindex));
        Ok(ssh_hosts.iter().any(is_behind).then_some("the SSH session"))
    }

    /// The programs and filters that are attached already. Each runs ahead of our tc arms.
    pub fn programs_ahead(&self) -> Result<Vec<String>> {
        let mut all = Vec::new();
        if let Some((_, id)) = self.xdp_program()? {
            all.push(format!("XDP program {}", id_and_name(id)));
        }
        // The query fails on a kernel without TCX.
        for id in self.tcx_programs(Direction::Ingress).unwrap_or_default() {
            all.push(format!("TCX program {}", id_and_name(id)));
        }
        for filter in self.filters(Direction::Ingress)? {
            all.push(format!(
                "{} filter at priority {}",
                filter.kind, filter.priority
            ));
        }
        all.dedup();
        Ok(all)
    }

    /// The NUMA node of the underlying hardware. `None` if that has none, or spans several.
    pub fn numa_node(&self) -> Option<u32> {
        let node = |device: Self| read_setting(device.pci_file("numa_node")?)?.parse().ok();
        let mut nodes = self.hardware().into_iter().filter_map(node);
        nodes.all_equal_value().ok()
    }

    pub fn is_veth(&self) -> bool {
        self.driver().is_some_and(|driver| driver == "veth")
    }

    pub fn facts(&self) -> Result<Facts> {
        let or_none = |fact: Option<String>| fact.unwrap_or_else(|| "none".into());
        let mut facts = Facts::default();
        let is_loopback = self.link()?.header.link_layer_type == LinkLayerType::Loopback;
        let driver = self.driver().or(is_loopback.then(|| "loopback".into()));
        facts.set_if_some(Fact::Driver, driver);
        facts.set("offloads", self.describe_offloads()?);
        // The rest says nothing about a link of our own making.
        if self.netns.is_private {
            return Ok(facts);
        }
        if let Some(underlay) = self.underlay()? {
            let way = underlay.layers.join(" over ");
            facts.set(
                "span starts",
                format!(
                    "at the lower device's tracepoint, so entry includes the way up through {way}"
                ),
            );
            let drivers: BTreeSet<String> =
                self.hardware().iter().filter_map(Self::driver).collect();
            if !underlay.is_elsewhere {
                facts.set("lower driver", Vec::from_iter(drivers).join(", "));
            }
        }
        let [receiving, transmitting] = self.queue_counts().map(|count| match count {
            0 => "?".into(),
            count => count.to_string(),
        });
        facts.set("queues", format!("{receiving} rx, {transmitting} tx"));
        let rings = self
            .ethtool()
            .rings()
            .map(|(rx, tx)| format!("{rx} rx, {tx} tx"));
        facts.set("ring sizes", or_none(rings.ok()));
        facts.set("IRQ affinity", or_none(self.irq_affinity()));
        facts.set(
            "NUMA node",
            or_none(self.numa_node().map(|node| node.to_string())),
        );
        Ok(facts)
    }
}

/// Looking up the name needs CAP_SYS_ADMIN.
fn id_and_name(id: u32) -> String {
    match LoadedProgram::with_id(id) {
        Ok(program) if !program.name.is_empty() => format!("{id} ({})", program.name),
        _ => id.to_string(),
    }
}
