//! Makes the receiver of a private link a router.
//!
//! ```text
//! sender hb-tx --- hb-rx  router  hb-out --- hb-far  destination
//! ```

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result};
use netlink_packet_route::link::LinkFlags;

use super::topology::{redirect_ifindex, second_link};
use super::{Device, Testbed};
use hookbench_record::model::{Framing, Ip, Offloads};
use hookbench_record::packets::Addresses;

impl Testbed {
    /// Adds the second link, and a default route through it for each of `versions`. The first link
    /// already has addresses of `versions[0]`.
    pub fn make_router(&mut self, versions: &[Ip], mtu: u32, offloads: Offloads) -> Result<()> {
        let router = self.receiver.clone().context("there is no receiver")?;
        let [port, far_end] = second_link(
            &router.netns,
            redirect_ifindex(router.ifindex),
            mtu,
            offloads,
        )?;
        let macs = Addresses::second_link(Ip::V4);
        far_end.set_mac(macs.receiver.mac)?;
        port.set_mac(macs.sender.mac)?;
        // An IPv6 router would send MLD reports for the all-routers group.
        port.set_flag(LinkFlags::Multicast, false)?;
        router.set_flag(LinkFlags::Multicast, false)?;
        if versions[1..].contains(&Ip::V6) {
            // Setting `IFF_NOARP` flushes a device's neighbours, so it must precede IPv4's entries.
            for device in [&router, &port, &far_end] {
                device.enable_ipv6()?;
            }
            router.add_neighbour(Addresses::PRIVATE.sender)?;
        }
        for (index, &ip) in versions.iter().enumerate() {
            let first = Addresses::private(Framing { ip, vlan: None });
            if index > 0 {
                router.connect(first.receiver, first.sender)?;
            } else if let Some(sender) = self.senders_port()? {
                sender.route(default_route(ip), Some(first.receiver.ip))?;
            }
            let second = Addresses::second_link(ip);
            port.connect(second.sender, second.receiver)?;
            far_end.connect(second.receiver, second.sender)?;
            port.route(default_route(ip), Some(second.receiver.ip))?;
            far_end.route(default_route(ip), Some(second.sender.ip))?;
            forward(&router, ip).context("a router needs a writable /proc/sys")?;
        }
        self.far_ends.push(far_end);
        self.second_port = Some(port);
        Ok(())
    }
}

fn default_route(ip: Ip) -> (IpAddr, u8) {
    match ip {
        Ip::V4 => (Ipv4Addr::UNSPECIFIED.into(), 0),
        Ip::V6 => (Ipv6Addr::UNSPECIFIED.into(), 0),
    }
}

/// A new namespace inherits the host's reverse-path filter, which would drop a capture's sources.
/// ICMP redirects would be work that only some arms have.
fn forward(router: &Device, ip: Ip) -> Result<()> {
    let set = |folder: &str, settings: &[_]| router.netns.set_sysctls(folder, settings);
    if ip == Ip::V6 {
        return set("ipv6/conf/all", &[("forwarding", "1")]);
    }
    let quiet = [("rp_filter", "0"), ("send_redirects", "0")];
    set("ipv4/conf/all", &[("forwarding", "1")])?;
    set("ipv4/conf/all", &quiet)?;
    set(&format!("ipv4/conf/{}", router.name), &quiet)
}
