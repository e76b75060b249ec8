//! The links on which `check` runs one form of a program.
//!
//! ```text
//! sender hb-tx --- hb-rx  program  hb-out --- hb-far
//!                  hb-tun          hb-merged --- hb-segments
//! ```

use std::fs::File;

use anyhow::{Context, Result};

use super::offloads::GRO;
use super::topology::{REDIRECT, bring_up, veth_pair};
use super::{Device, Testbed};
use crate::sys;
use hookbench_record::model::{Ip, Offloads};
use hookbench_record::packets::Addresses;

/// The receiver may have the ifindex of a user's device, which these are too high for.
const TUN: (&str, u32) = ("hb-tun", 0x7000_0000);
/// check.bpf.c hard-codes the first one's ifindex.
const SEGMENTING: [(&str, u32); 2] = [("hb-merged", 0x7000_0001), ("hb-segments", 0x7000_0002)];

pub struct CheckBed {
    pub sender: Device,
    pub receiver: Device,
    pub second_port: Device,
    pub far_end: Device,
    testbed: Testbed,
}

impl CheckBed {
    /// The devices that a program can redirect to.
    pub fn targets(&self) -> [u32; 3] {
        [self.second_port.ifindex, self.receiver.ifindex, TUN.1]
    }

    pub fn new(ifindex: u32, mtu: u32, is_router: bool) -> Result<Self> {
        let mut testbed =
            Testbed::veth_for(Addresses::PRIVATE, ifindex, mtu, Offloads::Wire, false)?;
        let (receiver, sender) = (testbed.receiver.clone(), testbed.sender.take());
        let (receiver, sender) = receiver.zip(sender).context("the link lacks an end")?;
        if is_router {
            testbed.make_router(&[Ip::V4, Ip::V6], mtu, Offloads::Wire)?;
        } else {
            testbed.add_redirect_link(mtu, Offloads::Wire)?;
        }
        let bed = Self {
            second_port: Device::find(&receiver.netns, REDIRECT)?,
            far_end: testbed.far_ends[0].clone(),
            sender,
            receiver,
            testbed,
        };
        for device in [&bed.receiver, &bed.second_port, &bed.far_end] {
            send_as_on_a_wire(device)?;
        }
        Ok(bed)
    }

    /// The far end keeps its MTU, so it receives whatever a driver would be asked to transmit.
    pub fn set_second_mtu(&self, mtu: u32) -> Result<()> {
        self.second_port.set_mtu(mtu)
    }

    pub fn set_gro(&self, is_on: bool) -> Result<()> {
        if is_on {
            self.testbed.set_gro_flush_timeout()?;
        }
        self.receiver.set_feature(GRO, is_on)
    }

    /// Adds a link that segments GSO skbs, and returns the end that receives the segments.
    pub fn add_segmenting_link(&self) -> Result<Device> {
        let ends = SEGMENTING.map(|end| (&self.receiver.netns, end));
        let [merged, segments] = veth_pair(ends, self.receiver.mtu()?, Offloads::Wire)?;
        send_as_on_a_wire(&merged)?;
        Ok(segments)
    }

    pub fn add_tun(&self) -> Result<(Device, File)> {
        let netns = &self.receiver.netns;
        let file = netns.enter(|| sys::net::open_tun(TUN.0, TUN.1))?;
        let tun = Device::find(netns, TUN.0)?;
        tun.set_mtu(self.receiver.mtu()?)?;
        bring_up(&[&tun])?;
        Ok((tun, file))
    }
}

/// Makes it fill in checksums in software, and turns GRO off.
fn send_as_on_a_wire(device: &Device) -> Result<()> {
    device.set_feature("tx-checksum-ip-generic", false)?;
    device.set_feature(GRO, false)
}
