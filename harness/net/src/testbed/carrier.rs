//! Whether a link is up, and what takes it down for a moment.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rtnetlink::packet_route::link::{LinkAttribute, LinkFlags};

use super::Device;
use super::device::attribute;
use hookbench_base::signals;
use hookbench_record::model::Point;

/// Copper takes some seconds to negotiate. A peer gives up on us after fifteen.
pub const CARRIER_PATIENCE: Duration = Duration::from_secs(12);
/// These rebuild no rings for a program, an offload or an MTU. Any other driver is taken to.
const NEVER_RESET: [&str; 4] = ["veth", "tun", "virtio_net", "netkit"];
/// These change LRO with a command to the device.
const CHANGE_LRO_LIVE: [&str; 1] = ["vmxnet3"];

impl Device {
    /// Whether it has been set up, with or without a carrier.
    pub fn is_up(&self) -> Result<bool> {
        Ok(self.link()?.header.flags.contains(LinkFlags::Up))
    }

    /// `Running` follows the carrier by up to a second, and the qdisc follows `Running`.
    pub fn has_carrier(&self) -> Result<bool> {
        Ok(self
            .link()?
            .header
            .flags
            .contains(LinkFlags::Running | LinkFlags::LowerUp))
    }

    pub fn carrier_changes(&self) -> Result<u32> {
        let link = self.link()?;
        Ok(
            attribute!(link.attributes, LinkAttribute::CarrierChanges(count) => *count)
                .unwrap_or(0),
        )
    }

    pub fn await_carrier(&self) -> Result<()> {
        let has_carrier = || {
            ensure!(self.is_up()?, "{} is down", self.name);
            Ok(self.has_carrier()?.then_some(()))
        };
        signals::wait_for(CARRIER_PATIENCE, has_carrier)?
            .with_context(|| format!("{} has no carrier", self.name))
    }

    /// Whether its driver, or one below it, may take the link down to rebuild its rings.
    pub fn may_reset(&self) -> bool {
        let mut drivers = self
            .hardware()
            .into_iter()
            .filter_map(|device| device.driver());
        drivers.any(|driver| !NEVER_RESET.contains(&driver.as_str()))
    }

    /// Whether attaching a program here may do so. Ask with nothing of ours attached.
    pub fn may_be_reset_by(&self, point: Point) -> Result<bool> {
        match point {
            Point::ClsBpf | Point::Tcx => Ok(false),
            Point::NativeXdp => Ok(self.may_reset()),
            Point::GenericXdp => {
                for device in self.hardware() {
                    let is_live = device
                        .driver()
                        .is_some_and(|driver| CHANGE_LRO_LIVE.contains(&driver.as_str()));
                    if !is_live && device.may_reset() && device.merges_in_hardware()? {
                        return Ok(true);
                    }
                }
                Ok(false)
            }
        }
    }
}
