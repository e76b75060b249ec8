//! Builds the `Scope` that tells the marker and the frame counter which packets to count.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use hookbench_programs::layout::{Filter, Scope, Watched};

use hookbench_net::testbed::Device;
use hookbench_record::model::{PacketFilter, Side};

pub fn of(devices: &[(Side, &Device)], filter: PacketFilter) -> Result<Scope> {
    let mut scope = Scope {
        filter: as_fields(filter),
        ..Scope::default()
    };
    for (side, device) in devices {
        scope.watched[*side as usize] = watched(device)?;
    }
    Ok(scope)
}

/// On loopback one device has both sides: packets to `port` are the receiver's, and all others the
/// sender's.
pub fn sharing_a_device(mut scope: Scope, port: u16) -> Scope {
    scope.watched[Side::Sender as usize] = scope.watched[Side::Receiver as usize];
    scope.watched[Side::Receiver as usize].port = port.into();
    scope
}

fn watched(device: &Device) -> Result<Watched> {
    let mut watched = Watched {
        ifindex: device.ifindex,
        netns_inode: device.netns.inode,
        ..Watched::default()
    };
    let Some(underlay) = device.underlay()? else {
        return Ok(watched);
    };
    let max = watched.lowers.len();
    ensure!(
        underlay.ifindexes.len() <= max,
        "{} receives through over {max} devices",
        device.name
    );
    watched.lowers[..underlay.ifindexes.len()].copy_from_slice(&underlay.ifindexes);
    if !underlay.is_elsewhere {
        watched.lowers_inode = device.netns.inode;
    }
    watched.vlan_id = underlay.vlan_id.unwrap_or_default();
    watched.mac = underlay.mac.unwrap_or_default();
    Ok(watched)
}

/// A field of zeros matches everything.
fn as_fields(filter: PacketFilter) -> Filter {
    let address = match filter.host {
        Some(IpAddr::V4(address)) => address.to_ipv6_mapped().octets(),
        Some(IpAddr::V6(address)) => address.octets(),
        None => [0; 16],
    };
    Filter {
        address,
        port: filter.port.unwrap_or(0),
        protocol: filter.protocol.unwrap_or(0).into(),
    }
}
