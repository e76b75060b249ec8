//! Takes over an existing device for one case, and describes any testbed.

use std::net::IpAddr;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::health::{self, Warning};
use crate::machine::{self, Cpus};
use crate::packets::Address;
use crate::record::{Facts, Side};
use crate::testbed::{Device, Held, Netns, Testbed};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Locator {
    Named(String),
    Toward(IpAddr),
}

/// One end of a link that isn't ours.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Site {
    pub device: Locator,
    pub side: Side,
    /// Only where the user asked for one.
    pub mtu: Option<u32>,
    pub force: bool,
    /// The address by which we reach the peer's sshd.
    pub ssh_server: Option<IpAddr>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Description {
    pub facts: Facts,
    pub warnings: Vec<String>,
    /// An existing device's, if it has one.
    pub address: Option<Address>,
    pub mtu: u32,
    pub has_knob: bool,
}

impl Site {
    /// Locks the device, undoes a killed run, and arranges for `held` to restore it.
    pub fn claim(&self, held: &mut Held) -> Result<(Device, Vec<Warning>)> {
        let netns = Netns::current()?;
        let mut device = match &self.device {
            Locator::Named(name) => Device::find(&netns, name)?,
            Locator::Toward(address) => Device::toward(&netns, *address)?,
        };
        let repaired = device.claim()?;
        device.require_usable()?;
        device.guard_features(held)?;
        self.mtu.map_or(Ok(()), |mtu| device.change_mtu(mtu, held))?;
        let others = device.others_ahead()?;
        let warnings = [
            (repaired > 0).then_some(Warning::Repaired),
            (!others.is_empty()).then_some(Warning::Shadowed(others)),
        ];
        Ok((device, warnings.into_iter().flatten().collect()))
    }

    /// Refuses a program that could cut the host off.
    pub fn permit(&self, device: &Device, program: &str, harm: Option<&str>) -> Result<()> {
        let Some(harm) = harm.filter(|_| !self.force) else { return Ok(()) };
        let ssh_client = machine::ssh_session().map(|[client, _]| client);
        let ssh_hosts: Vec<IpAddr> = ssh_client.into_iter().chain(self.ssh_server).collect();
        if let Some(lifeline) = device.lifeline(&ssh_hosts)? {
            bail!(
                "{program} {harm}, and {} carries {lifeline}: use another device, or --force",
                device.name
            );
        }
        Ok(())
    }
}

pub fn describe(testbed: &Testbed, cpus: Cpus, found: &[Warning]) -> Result<Description> {
    let Some((side, device)) = testbed.ends().next() else { bail!("the testbed has no device") };
    let mut facts = device.facts()?;
    let pinning = match side {
        _ if device.netns.is_private => {
            format!("sender on CPU {}, receiver on CPU {}", cpus.sender, cpus.receiver)
        }
        Side::Receiver => format!("receiver on CPU {}", cpus.receiver),
        Side::Sender => format!("sender on CPU {}", cpus.sender),
    };
    facts.insert("pinning".into(), pinning);
    Ok(Description {
        facts,
        warnings: found
            .iter()
            .chain(&health::of_device(device, cpus))
            .map(Warning::to_string)
            .collect(),
        address: device.address().ok().filter(|_| !device.netns.is_private),
        mtu: device.mtu()?,
        has_knob: device.has_knob(),
    })
}
