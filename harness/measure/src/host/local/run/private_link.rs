//! Builds the private link that a case of `run` asks for.

use std::path::Path;

use anyhow::Result;

use crate::plan::RunWork;
use crate::probe::maps;
use hookbench_net::program::Linked;
use hookbench_net::testbed::Testbed;
use hookbench_net::traffic::flows;
use hookbench_record::model::{Framing, Ip, JobSettings, Link, Offloads, Transport};
use hookbench_record::packets::Addresses;

pub fn private_testbed(work: &RunWork) -> Result<Testbed> {
    let common = &work.common;
    let (mtu, ifindex) = (common.mtu as u32, work.config.receiver_ifindex());
    let versions = versions_of_ip(common);
    let addresses = Addresses::private(Framing {
        ip: versions[0],
        ..common.framing
    });
    let mut testbed = match common.link {
        Link::Veth => {
            let offloads = common.offloads.unwrap_or(Offloads::Wire);
            Testbed::veth_for(addresses, ifindex, mtu, offloads, common.traffic.is_xsk())?
        }
        Link::Tap => Testbed::tap(addresses, ifindex, mtu, common.sends_gso)?,
        Link::Lo => Testbed::loopback(common.framing.ip, mtu)?,
        Link::Dev => anyhow::bail!("the job names no device"),
    };
    if common.flows > Some(1) {
        let is_tcp = common.traffic.transport() == Transport::Tcp;
        let network = flows::network(common.framing.ip);
        testbed.add_sources(network, addresses.sender.ip, is_tcp)?;
    }
    if let Some(id) = addresses.vlan {
        let linked = Linked::built_in(hookbench_programs::VLAN, &[])?;
        maps::write(&linked, "vlan_id", 0, &u32::from(id))?;
        let load = |name| linked.load_unchanged(name, libbpf_sys::BPF_PROG_TYPE_SCHED_CLS);
        testbed.add_vlan(&load("tag")?, &load("untag")?)?;
    }
    let is_merging = common.offloads == Some(Offloads::Gro);
    if is_merging && common.traffic.is_capture() {
        testbed.set_gro_flush_timeout()?;
    }
    // The second link segments again what GRO merged, so that all arms count the same frames.
    let second_links_offloads = if is_merging {
        Offloads::Wire
    } else {
        Offloads::Tso
    };
    if common.forwards {
        testbed.make_router(&versions, mtu, second_links_offloads)?;
    } else if work.may_redirect() {
        testbed.add_redirect_link(mtu.min(u16::MAX.into()), second_links_offloads)?;
    }
    Ok(testbed)
}

/// A router forwards both IP versions of a capture. IPv6 comes first, as enabling it flushes the
/// neighbour table.
fn versions_of_ip(common: &JobSettings) -> Vec<Ip> {
    let can_have_both = common.mtu >= Ip::IPV6_MIN_MTU && Path::new("/proc/sys/net/ipv6").exists();
    if common.forwards && common.traffic.is_capture() && can_have_both {
        vec![Ip::V6, Ip::V4]
    } else {
        vec![common.framing.ip]
    }
}
