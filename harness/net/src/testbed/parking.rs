//! Keeps XDP programs attached to spare devices that stay down.
//!
//! The kernel waits for RCU whenever a program enters or leaves its XDP dispatcher, which would take
//! longer than a window. A parked program never leaves it. Native mode keeps the machine-wide generic
//! XDP key off, so the other arms pay nothing for this.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::Result;
use netlink_packet_route::link::LinkAttribute;

use super::netlink::link_message;
use super::topology::add_veth;
use super::{Device, Netns};
use crate::sys::bpf::Program;

#[derive(Default)]
pub struct Parking {
    links: Vec<OwnedFd>,
    /// How many of the first links hold a program that is still wanted.
    in_use: usize,
    netns: Option<Arc<Netns>>,
}

impl Parking {
    pub fn park(&mut self, program: &Program) -> Result<()> {
        match self.links.get(self.in_use) {
            Some(link) => program.take_over(link)?,
            None => {
                let link = self.new_device()?.link_native_xdp(program)?;
                self.links.push(link);
            }
        }
        self.in_use += 1;
        Ok(())
    }

    /// Each program stays until another takes its place, since that waits for RCU once and not twice.
    pub fn release_all(&mut self) {
        self.in_use = 0;
    }

    fn new_device(&mut self) -> Result<Device> {
        let netns = match &mut self.netns {
            Some(netns) => netns,
            none => none.insert(Netns::private()?),
        };
        let [name, peer] = ["a", "b"].map(|end| format!("hb-{}{end}", self.links.len()));
        let named = |name: &str| link_message(0, [LinkAttribute::IfName(name.into())]);
        add_veth(netns, named(&name), named(&peer))?;
        Device::find(netns, &name)
    }
}
