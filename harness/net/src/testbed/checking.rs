//! The links on which `check` runs one form of a program.
//!
//! ```text
//! sender hb-tx --- hb-rx  program  hb-out --- hb-far
//!                  hb-tun          hb-merged --- hb-segments
//! ```

use std::fs::File;

use anyhow::{Context, Result};

use super::topology::{REDIRECT, bring_up, veth_pair};
use super::{Device, REDIRECT_IFINDEX, Testbed};
use crate::sys;
use hookbench_record::model::{Ip, Offloads};

const TUN: (&str, u32) = ("hb-tun", 14);
/// check.bpf.c has the first one's index too.
const SEGMENTING: [(&str, u32); 2] = [("hb-merged", 16), ("hb-segments", 17)];

pub struct CheckBed {
    pub sender: Device,
    pub receiver: Device,
    pub second_port: Device,
    pub far_end: Device,
    testbed: Testbed,
}

impl CheckBed {
    /// The devices that a program can redirect to.
    pub const TARGETS: [u32; 3] = [REDIRECT_IFINDEX, super::topology::RECEIVER.1, TUN.1];

    pub fn new(mtu: u32, is_router: bool) -> Result<Self> {
        let mut testbed = Testbed::veth(mtu, Offloads::Wire, false)?;
        let (receiver, sender) = (testbed.receiver.clone(), testbed.sender.take());
        let (receiver, sender) = receiver.zip(sender).context("the link lacks an end")?;
        if is_router {
            testbed.make_router(&[Ip::V4, Ip::V6], mtu, Offloads::Wire)?;
        } else {
            testbed.add_redirect_link(mtu, Offloads::Wire)?;
        }
        let bed = Self {
            second_port: Device::find(&receiver.netns, REDIRECT.0)?,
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

    /// The far end keeps its own, and so shows what a driver would be handed.
    pub fn set_second_mtu(&self, mtu: u32) -> Result<()> {
        self.second_port.set(|link| link.mtu(mtu))
    }

    pub fn set_gro(&self, is_on: bool) -> Result<()> {
        if is_on {
            self.testbed.let_gro_wait()?;
        }
        self.receiver
            .set_features(|feature| (feature == "rx-gro").then_some(is_on))
    }

    /// Returns the end at which a merged skb comes out as its segments.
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
        let mtu = self.receiver.mtu()?;
        tun.set(|link| link.mtu(mtu))?;
        bring_up(&[&tun])?;
        Ok((tun, file))
    }
}

/// With its checksums filled in, and not merged again.
fn send_as_on_a_wire(device: &Device) -> Result<()> {
    let is_unwanted = |feature: &str| ["tx-checksum-ip-generic", "rx-gro"].contains(&feature);
    device.set_features(|feature| is_unwanted(feature).then_some(false))
}
