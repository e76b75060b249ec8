//! Makes the receiver of a private link a router.
//!
//! ```text
//! sender hb-tx --- hb-rx  router  hb-out --- hb-far  destination
//! ```

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result};

use super::topology::second_link;
use super::{Device, Testbed};
use hookbench_record::model::{Framing, Ip, Offloads};
use hookbench_record::packets::Addresses;

impl Testbed {
    /// Routes every address that isn't on the first link to the second, for each of `versions`.
    /// The first of those is the one that the first link has already.
    pub fn make_router(&mut self, versions: &[Ip], mtu: u32, offloads: Offloads) -> Result<()> {
        let router = self.receiver.clone().context("there is no receiver")?;
        let [port, far_end] = second_link(&router.netns, mtu, offloads)?;
        let macs = Addresses::second_link(Ip::V4);
        far_end.set(|link| link.address(macs.receiver.mac.into()))?;
        // An IPv6 router would announce that it has joined the group of all routers.
        port.set(|link| link.address(macs.sender.mac.into()).multicast(false))?;
        router.set(|link| link.multicast(false))?;
        if versions[1..].contains(&Ip::V6) {
            // That empties a device's table of neighbours, so it can't wait until IPv4 has its own.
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
                sender.route(everywhere(ip), Some(first.receiver.ip))?;
            }
            let second = Addresses::second_link(ip);
            port.connect(second.sender, second.receiver)?;
            far_end.connect(second.receiver, second.sender)?;
            port.route(everywhere(ip), Some(second.receiver.ip))?;
            far_end.route(everywhere(ip), Some(second.sender.ip))?;
            forward(&router, ip)?;
        }
        self.far_ends.push(far_end);
        self.second_port = Some(port);
        Ok(())
    }
}

fn everywhere(ip: Ip) -> (IpAddr, u8) {
    match ip {
        Ip::V4 => (Ipv4Addr::UNSPECIFIED.into(), 0),
        Ip::V6 => (Ipv6Addr::UNSPECIFIED.into(), 0),
    }
}

/// A new namespace inherits the host's reverse-path filter, which would drop a capture's sources.
/// ICMP redirects would be work that only some arms have.
fn forward(router: &Device, ip: Ip) -> Result<()> {
    let own = |name| format!("ipv4/conf/{}/{name}", router.name);
    let settings: &[(&str, &str)] = match ip {
        Ip::V4 => &[
            ("ipv4/conf/all/forwarding", "1"),
            ("ipv4/conf/all/rp_filter", "0"),
            (&own("rp_filter"), "0"),
            ("ipv4/conf/all/send_redirects", "0"),
            (&own("send_redirects"), "0"),
        ],
        Ip::V6 => &[("ipv6/conf/all/forwarding", "1")],
    };
    router.netns.enter(|| {
        for (name, value) in settings {
            std::fs::write(format!("/proc/sys/net/{name}"), value)
                .context("a router needs a writable /proc/sys")?;
        }
        Ok(())
    })
}
