//! Tells whether the replies of two-way traffic got through the program to the sender's stack.
//!
//! The IP layer's `InDelivers` shows that, but is slow to read on a machine with many CPUs. Without
//! replies, a single flow stops after a retransmission or two. So once the counter has shown replies
//! under an attachment, a flow that keeps sending is proof enough.

use anyhow::Result;

use crate::host::Attachment;
use hookbench_net::testbed::Device;

/// After a window with replies and this many packets, the next one needn't read the counter.
const ENOUGH_PACKETS: u64 = 16;
/// A window with fewer packets means that the flow has stalled.
const MORE_THAN_RETRANSMISSIONS: u64 = 4;

#[derive(Default)]
pub struct Replies {
    confirmed_under: Vec<Option<Attachment>>,
    /// `InDelivers` at the window's start, if it was read.
    delivered: Option<u64>,
}

impl Replies {
    pub fn open_window(&mut self, sender: &Device, attached: Option<Attachment>) -> Result<()> {
        let is_in_doubt = !self.confirmed_under.contains(&attached);
        self.delivered = is_in_doubt.then(|| delivered(sender)).transpose()?;
        Ok(())
    }

    /// Returns whether replies arrived. `packets_of_one_flow` is how many reached the receiver, or 0 if
    /// that says nothing about replies.
    pub fn close_window(
        &mut self,
        sender: &Device,
        attached: Option<Attachment>,
        packets_of_one_flow: u64,
    ) -> Result<bool> {
        let have_arrived = match self.delivered {
            Some(before) => delivered(sender)? > before,
            None => packets_of_one_flow >= MORE_THAN_RETRANSMISSIONS,
        };
        self.confirmed_under.retain(|&other| other != attached);
        if have_arrived && packets_of_one_flow >= ENOUGH_PACKETS {
            self.confirmed_under.push(attached);
        }
        Ok(have_arrived)
    }
}

fn delivered(sender: &Device) -> Result<u64> {
    Ok(sender.socket_netns().ip_counters()?.delivered)
}
