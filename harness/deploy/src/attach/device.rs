//! Sees to it that a device shows none of the differences which attaching is to prevent.

use std::net::IpAddr;

use anyhow::{Result, bail};
use itertools::Itertools;

use hookbench_net::machine;
use hookbench_net::testbed::{Device, UndoStack};
use hookbench_record::model::HookDifference;
use hookbench_rewrite::export::Manifest;

/// Fails if the export would differ from its original there, whatever the offloads.
pub fn require_suitable(device: &Device, manifest: &Manifest) -> Result<()> {
    // What the device is says more than what it is connected to.
    for (&difference, cause) in manifest.differences.iter().rev() {
        if let Some(obstacle) = obstacle(device, manifest, difference)? {
            let what = difference.row().what;
            bail!("{obstacle}. The program {cause}, and at tc {what}");
        }
    }
    Ok(())
}

fn obstacle(
    device: &Device,
    manifest: &Manifest,
    difference: HookDifference,
) -> Result<Option<String>> {
    use HookDifference::*;
    let name = &device.name;
    if let Some(largest) = difference.largest_mtu()
        && let mtu = device.mtu()?
        && mtu > largest
    {
        return Ok(Some(format!("{name} has an MTU of {mtu}, over {largest}")));
    }
    Ok(match difference {
        NoEthernet if !device.is_ethernet()? => Some(format!("{name} is no Ethernet device")),
        RxQueue if device.is_stacked()? => Some(format!("{name} sits on another device")),
        NextXdp => {
            let mut targets = vec![device.clone()];
            if manifest.has(RedirectTarget) {
                targets.extend(device.veths_leading_out()?);
            }
            let about = |target: &Device| {
                let peer = target.peer_with_generic_xdp().transpose()?;
                Some(peer.map(|peer| {
                    format!(
                        "{peer}, the peer of {}, has a generic XDP program",
                        target.name
                    )
                }))
            };
            targets.iter().find_map(about).transpose()?
        }
        Gso => device.source_of_gso()?,
        LocalTunnel => (device.local_tunnel()?)
            .map(|tunnel| format!("the tunnel {tunnel} may send to {name} directly")),
        VlanTags => (device.sender_of_mixed_tags()?).map(|vlan| {
            format!(
                "{name} gets the tags of {vlan} in the frame for broadcasts, and stripped otherwise"
            )
        }),
        _ => None,
    })
}

/// By ethtool's names. It is all that a device needs on which GRO only merges.
pub fn needs_off(manifest: &Manifest) -> Vec<&'static str> {
    let differences = manifest.differences.keys();
    let names = differences.flat_map(|row| row.offloads());
    names.copied().unique().collect()
}

pub fn needs_off_on(device: &Device, manifest: &Manifest) -> Result<Vec<&'static str>> {
    use HookDifference::{Gro, GroHandlers};
    if manifest.has(GroHandlers) && !manifest.has(Gro) && device.gro_may_alter_packets()? {
        return Ok(Gro.offloads().into());
    }
    Ok(needs_off(manifest))
}

/// Turns off the merging that the export can't have. Returns the features that were on.
pub fn disable_gro(
    device: &Device,
    needs_off: &[&'static str],
    is_forced: bool,
    undo: &mut UndoStack,
) -> Result<Vec<&'static str>> {
    let active = device.merging_among(needs_off)?;
    if !is_forced && device.is_reset_by_changing(&active)? {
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
                return Err(error.context(format!(
                    "the export needs {name} off, and only --force attaches it without that"
                )));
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
