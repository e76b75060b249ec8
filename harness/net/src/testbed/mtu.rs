//! Changes an existing device's MTU, provided that every side effect can be undone.

use anyhow::{Context, Result, ensure};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::route::{RouteAttribute, RouteMessage, RouteMetric};

use super::netlink::attribute;
use super::{Device, DeviceChange, UndoStack};
use hookbench_record::model::Ip;

const IPV6_MIN_MTU: u32 = Ip::IPV6_MIN_MTU as u32;

impl Device {
    pub fn change_mtu(&self, mtu: u32, undo: &mut UndoStack) -> Result<()> {
        let was = self.mtu()?;
        if was == mtu {
            return Ok(());
        }
        // Changes are undone in reverse, and an upper device's MTU can't rise before its lower's.
        let mut affected = self.uppers();
        affected.reverse();
        affected.push(self.clone());
        for device in affected.iter().chain(&self.lowers()) {
            device
                .require_reversible_mtu(was, mtu)
                .with_context(|| format!("--mtu {mtu} couldn't be undone"))?;
        }

        for device in &affected {
            let own = device.mtu()?;
            // `addrconf_notify` resets the IPv6 MTU whenever the device's changes.
            if let Some(was) = device.ipv6_mtu().filter(|&ipv6| ipv6 != own) {
                device.record(DeviceChange::Ipv6Mtu { was, set: own }, undo)?;
            }
            // An upper device follows its lower's MTU down, but not back up.
            if device.ifindex != self.ifindex && own > mtu {
                device.record(DeviceChange::Mtu { was: own, set: mtu }, undo)?;
            }
        }
        self.apply(
            DeviceChange::Mtu { was, set: mtu },
            || self.set_mtu(mtu),
            undo,
        )
    }

    fn require_reversible_mtu(&self, was: u32, wanted: u32) -> Result<()> {
        let name = &self.name;
        ensure!(
            wanted >= IPV6_MIN_MTU || self.ipv6_mtu().is_none(),
            "below {IPV6_MIN_MTU} the kernel deletes the IPv6 addresses, routes and settings of {name}"
        );
        ensure!(
            wanted > was || !self.has_upper_in_another_namespace()?,
            "a device in another namespace sits on {name}, and would keep the lower MTU"
        );
        let is_overwritten = |own| own >= was.min(wanted) && own != was;
        ensure!(
            !self
                .routes()?
                .iter()
                .filter_map(ipv6_route_mtu)
                .any(is_overwritten),
            "the kernel would overwrite the MTU of an IPv6 route through {name}"
        );
        Ok(())
    }
}

fn ipv6_route_mtu(route: &RouteMessage) -> Option<u32> {
    if route.header.address_family != AddressFamily::Inet6 {
        return None;
    }
    let metrics = attribute!(route.attributes, RouteAttribute::Metrics(metrics) => metrics)?;
    attribute!(metrics, RouteMetric::Mtu(mtu) => *mtu)
}
