//! Changes an existing device's MTU, where all that follows from that can be undone.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rtnetlink::packet_route::route::{RouteAttribute, RouteMessage, RouteMetric};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage as Message};

use super::change::Change;
use super::device::attribute;
use super::existing::outgoing_devices;
use super::{Device, UndoStack};
use hookbench_base::files::read_setting;
use hookbench_record::model::Ip;

const LEAST_FOR_IPV6: u32 = Ip::LEAST_MTU_FOR_V6 as u32;

impl Device {
    pub fn change_mtu(&self, mtu: u32, undo: &mut UndoStack) -> Result<()> {
        let was = self.mtu()?;
        if was == mtu {
            return Ok(());
        }
        // The undoing goes in reverse, and an upper device can't grow before the one below it.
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
            // Every change of the MTU sets IPv6's own to it.
            if let Some(for_ipv6) = device.ipv6_mtu().filter(|&for_ipv6| for_ipv6 != own) {
                device.expect(
                    Change::Ipv6Mtu {
                        was: for_ipv6,
                        set: own,
                    },
                    undo,
                )?;
            }
            // An upper device follows an MTU down, and not up again.
            if device.ifindex != self.ifindex && own > mtu {
                device.expect(
                    Change::Mtu {
                        was: own,
                        set: Some(mtu),
                    },
                    undo,
                )?;
            }
        }
        self.make(
            Change::Mtu {
                was,
                set: Some(mtu),
            },
            || self.set(|link| link.mtu(mtu)),
            undo,
        )
    }

    fn require_reversible_mtu(&self, was: u32, wanted: u32) -> Result<()> {
        let name = &self.name;
        ensure!(
            wanted >= LEAST_FOR_IPV6 || self.ipv6_mtu().is_none(),
            "below {LEAST_FOR_IPV6} the kernel deletes the IPv6 addresses, routes and settings of {name}"
        );
        ensure!(
            wanted > was || !self.has_upper_in_another_namespace()?,
            "a device in another namespace sits on {name}, and would keep the lower MTU"
        );
        for route in self
            .netns
            .netlink
            .dump(Message::GetRoute(RouteMessage::default()))?
        {
            let is_overwritten =
                ipv6_route_mtu(&route).is_some_and(|own| own >= was.min(wanted) && own != was);
            ensure!(
                !is_overwritten || !outgoing_devices(&route).contains(&self.ifindex),
                "the kernel would overwrite the MTU of an IPv6 route through {name}"
            );
        }
        Ok(())
    }

    /// `None` if the device has no IPv6 state, not even the setting that disables it.
    pub(super) fn ipv6_mtu(&self) -> Option<u32> {
        read_setting(self.ipv6_mtu_file())?.parse().ok()
    }

    pub(super) fn ipv6_mtu_file(&self) -> PathBuf {
        format!("/proc/sys/net/ipv6/conf/{}/mtu", self.name).into()
    }
}

fn ipv6_route_mtu(message: &Message) -> Option<u32> {
    let Message::NewRoute(route) = message else {
        return None;
    };
    if route.header.address_family != AddressFamily::Inet6 {
        return None;
    }
    let metrics = attribute!(route.attributes, RouteAttribute::Metrics(metrics) => metrics)?;
    attribute!(metrics, RouteMetric::Mtu(mtu) => *mtu)
}
