//! Builds the private link that a case of `run` asks for.

use anyhow::Result;

use crate::model::{Link, Offloads, TapPath, Transport};
use crate::packets::Addresses;
use crate::plan::RunWork;
use crate::program::Linked;
use crate::sys::bpf;
use crate::sys::net::TapOptions;
use crate::testbed::Testbed;
use crate::traffic::flows;

pub fn private_testbed(work: &RunWork) -> Result<Testbed> {
    let case = work.any_case();
    let mtu = case.mtu as u32;
    let addresses = Addresses::private(case.framing());
    let mut testbed = match case.link {
        Link::Veth => {
            let offloads = case.offloads.unwrap_or(Offloads::Wire);
            Testbed::veth_for(addresses, mtu, offloads, case.traffic.is_xsk())?
        }
        Link::Tap => {
            let options = TapOptions {
                limit_sndbuf: case.tap_path == Some(TapPath::Slow),
                vnet_header: case.sends_gso(),
            };
            Testbed::tap(addresses, mtu, options)?
        }
        Link::Dev => anyhow::bail!("the job names no device"),
    };
    if case.flows > Some(1) {
        let is_tcp = case.traffic.transport() == Transport::Tcp;
        testbed.add_sources(
            flows::network(case.framing().ip),
            addresses.sender.ip,
            is_tcp,
        )?;
    }
    if let Some(id) = addresses.vlan {
        let linked = Linked::built_in(hookbench_programs::VLAN, &[])?;
        bpf::update(
            &linked.map("vlan_id")?.handle,
            &bpf::FIRST_KEY,
            &u32::from(id).to_ne_bytes(),
        )?;
        let load = |name| linked.load_unchanged(name, libbpf_sys::BPF_PROG_TYPE_SCHED_CLS);
        testbed.add_vlan(&load("tag")?, &load("untag")?)?;
    }
    let is_merging = case.offloads == Some(Offloads::Gro);
    if is_merging && case.traffic.is_capture() {
        testbed.let_gro_wait()?;
    }
    if work.may_redirect() {
        // What GRO merged leaves as the frames that it came as, so that all arms count alike.
        testbed.add_redirect_link(if is_merging {
            Offloads::Wire
        } else {
            Offloads::Tso
        })?;
    }
    Ok(testbed)
}
