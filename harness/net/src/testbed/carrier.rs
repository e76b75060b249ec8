//! Carrier state, and the operations that may reset a link.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use netlink_packet_route::link::{LinkAttribute, LinkFlags};

use super::Device;
use super::netlink::attribute;
use super::offloads::{HARDWARE_GRO, LRO};
use hookbench_base::signals;
use hookbench_record::model::Point;

/// Copper autonegotiation takes a few seconds. This must stay below a peer's 15 s timeout.
pub const CARRIER_TIMEOUT: Duration = Duration::from_secs(12);
/// Drivers that rebuild no rings for a program, an offload or an MTU. Any other is assumed to.
const NEVER_RESET: [&str; 4] = ["veth", "tun", "virtio_net", "netkit"];
/// Drivers that toggle LRO with a device command, and no reset.
const CHANGE_LRO_LIVE: [&str; 1] = ["vmxnet3"];

impl Device {
    /// `IFF_UP`, with or without a carrier.
    pub fn is_up(&self) -> Result<bool> {
        Ok(self.link()?.header.flags.contains(LinkFlags::Up))
    }

    /// `IFF_RUNNING` lags the carrier by up to a second (linkwatch), and the qdisc is activated
    /// with it.
    pub fn has_carrier(&self) -> Result<bool> {
        let flags = self.link()?.header.flags;
        Ok(flags.contains(LinkFlags::Running | LinkFlags::LowerUp))
    }

    pub fn carrier_changes(&self) -> Result<u32> {
        let count = attribute!(self.link()?.attributes, LinkAttribute::CarrierChanges(n) => *n);
        Ok(count.unwrap_or(0))
    }

    pub fn await_carrier(&self) -> Result<()> {
        let has_carrier = || {
            ensure!(self.is_up()?, "{} is down", self.name);
            Ok(self.has_carrier()?.then_some(()))
        };
        signals::wait_for(CARRIER_TIMEOUT, has_carrier)?
            .with_context(|| format!("{} has no carrier", self.name))
    }

    /// Whether its driver, or one below it, may take the link down to rebuild its rings.
    pub fn may_reset(&self) -> bool {
        let hardware = self.hardware();
        let mut drivers = hardware.iter().filter_map(Self::driver);
        drivers.any(|driver| !NEVER_RESET.contains(&driver.as_str()))
    }

    /// Whether attaching a program at `point` may reset the link. Call it with nothing of ours
    /// attached.
    pub fn may_be_reset_by(&self, point: Point) -> Result<bool> {
        match point {
            Point::ClsBpf | Point::Tcx => Ok(false),
            Point::NativeXdp => Ok(self.may_reset()),
            Point::GenericXdp => {
                for device in self.hardware() {
                    let is_live = CHANGE_LRO_LIVE.contains(&&*device.driver().unwrap_or_default());
                    let may_reset = !is_live && device.may_reset();
                    if may_reset && !device.active_among(&[LRO, HARDWARE_GRO])?.is_empty() {
                        return Ok(true);
                    }
                }
                Ok(false)
            }
        }
    }
}
