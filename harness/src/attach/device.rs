//! Sees to it that a device shows none of the differences which attaching is to prevent.

use std::net::IpAddr;

use anyhow::{Result, bail};
use itertools::Itertools;

use crate::machine;
use crate::model::HookDifference;
use crate::program::export::Manifest;
use crate::testbed::{Device, UndoStack};

/// Fails if the export would differ from its original there, whatever the offloads.
pub fn admit(device: &Device, manifest: &Manifest) -> Result<()> {
    let name = &device.name;
    for (&difference, cause) in &manifest.differences {
        let mtu = device.mtu()?;
        let obstacle = match difference.largest_mtu() {
            Some(largest) if mtu > largest => format!("{name} has an MTU of {mtu}, over {largest}"),
            _ if difference == HookDifference::NoEthernet && !device.is_ethernet()? => {
                format!("{name} is no Ethernet device")
            }
            _ => continue,
        };
        let what = difference.row().what;
        bail!("{obstacle}. The program {cause}, and at tc {what}");
    }
    Ok(())
}

/// By ethtool's names.
pub fn needs_off(manifest: &Manifest) -> Vec<&'static str> {
    let differences = manifest.differences.keys();
    let names = differences.flat_map(|row| row.offloads());
    names.copied().unique().collect()
}

/// Turns off the merging that the export can't have. Returns the features that were on.
pub fn stop_merging(
    device: &Device,
    manifest: &Manifest,
    is_forced: bool,
    undo: &mut UndoStack,
) -> Result<Vec<&'static str>> {
    let active = device.merging_among(&needs_off(manifest))?;
    if !is_forced && device.is_reset_by_changing(&active) {
        let session = machine::ssh_session().map(|session| session.client);
        let ssh_hosts: Vec<IpAddr> = session.into_iter().collect();
        if let Some(lifeline) = device.lifeline(&ssh_hosts, true)? {
            bail!(
                "turning off {} may reset the link, and {} carries {lifeline}: give --force to risk that",
                active.join(" and "),
                device.name
            );
        }
    }
    for name in &active {
        match device.turn_off_merging(name, undo) {
            Err(error) if !is_forced => {
                return Err(error.context(format!("the export needs {name} off")));
            }
            _ => {}
        }
    }
    let still_on = device.merging_among(&active)?;
    Ok(active
        .into_iter()
        .filter(|name| !still_on.contains(name))
        .collect())
}
