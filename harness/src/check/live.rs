//! Sends the packets over a live link, one at a time, and sees what becomes of each.
//!
//! A test run stops at the verdict. It can't show that the stack ignores a frame whose
//! `skb->protocol` is stale, or where a redirect goes.

use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use nix::sys::socket::{self, MsgFlags};

use super::subject::{Difference, Outcome, compare_outcomes};
use super::{Check, LARGEST_MTU};
use crate::model::{Family, Form, Offloads, Point};
use crate::program::{Instance, Selection, Variant};
use crate::sys;
use crate::testbed::{Device, Testbed, UndoStack};

/// Room for a header that the program adds to the largest frame.
const MTU: usize = LARGEST_MTU + 256;

/// Where a packet ended up.
#[derive(Debug, Clone, PartialEq)]
pub enum Fate {
    Delivered,
    Returned(Vec<u8>),
    Redirected(Vec<u8>),
    /// Dropped by the program, or by the stack.
    Nowhere,
}

impl Fate {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Delivered => "delivered",
            Self::Returned(_) => "returned",
            Self::Redirected(_) => "redirected",
            Self::Nowhere => "arrived nowhere",
        }
    }

    fn as_outcome(&self) -> Outcome {
        let frame = match self {
            Self::Returned(frame) | Self::Redirected(frame) => frame.clone(),
            Self::Delivered | Self::Nowhere => Vec::new(),
        };
        Outcome {
            has_new_tag: false,
            verdict: self.name(),
            frame,
        }
    }
}

/// Of the original, the other form and the control.
pub fn compare_fates(fates: &[Fate; 3]) -> Option<Difference> {
    let [what, original, other] = compare_outcomes(&fates.each_ref().map(Fate::as_outcome))?;
    let what = if fates[0].name() == fates[1].name() {
        what
    } else {
        "what becomes of it".into()
    };
    Some([format!("{what}, on a live link"), original, other])
}

/// One form of the program at its hook, on a link of its own. Fields drop in order.
pub struct LiveLink {
    _attached: UndoStack,
    _instance: Instance,
    outlet: OwnedFd,
    at_sender: OwnedFd,
    at_far_end: OwnedFd,
    receiver: Device,
    _testbed: Testbed,
}

impl LiveLink {
    pub fn new(check: &Check, selection: &Selection, form: Form) -> Result<Self> {
        let mut testbed = Testbed::veth(MTU as u32, Offloads::Wire, false)?;
        testbed.add_redirect_link(MTU as u32, Offloads::Tso)?;
        let receiver = testbed.receiver.clone().context("there is no receiver")?;
        let sender = testbed.sender.as_ref().context("there is no sender")?;
        let instance = Instance::new(selection, form, &check.presets, &receiver.netns)?;
        let program = instance.load(Variant::default())?;
        let mut attached = UndoStack::default();
        let point = match form.family() {
            Family::Xdp => Point::GenericXdp,
            Family::Tc => {
                receiver.ensure_clsact(&mut attached)?;
                Point::ClsBpf
            }
        };
        receiver.attach(point, &program, &mut attached)?;
        Ok(Self {
            _attached: attached,
            _instance: instance,
            outlet: outlet(sender)?,
            at_sender: listen(sender)?,
            at_far_end: listen(&testbed.far_ends[0])?,
            receiver,
            _testbed: testbed,
        })
    }

    /// The caller stays on one CPU, so the kernel is done with the frame when the send returns.
    /// `is_sent_on` is whether a test run bounced it. If not, what comes back is the stack's reply.
    pub fn send(&self, frame: &[u8], is_sent_on: bool) -> Result<Fate> {
        let delivered_before = self.receiver.netns.ip_deliveries()?;
        socket::send(self.outlet.as_raw_fd(), frame, MsgFlags::empty())
            .context("sending a frame")?;
        let is_delivered = self.receiver.netns.ip_deliveries()? > delivered_before;
        Ok(
            match (
                first_waiting(&self.at_far_end),
                first_waiting(&self.at_sender),
            ) {
                _ if is_delivered => Fate::Delivered,
                (Some(frame), _) => Fate::Redirected(frame),
                (None, Some(frame)) if is_sent_on => Fate::Returned(frame),
                _ => Fate::Nowhere,
            },
        )
    }
}

/// Told the true protocol, the sender would find the transport header, and veth would pass that on
/// as no NIC does. At tc, a frame then couldn't be cut short of it.
fn outlet(device: &Device) -> Result<OwnedFd> {
    const LOCAL_EXPERIMENTAL: u16 = 0x88b5;
    device
        .netns
        .enter(|| sys::net::packet_socket(device.ifindex, LOCAL_EXPERIMENTAL))
}

/// A socket for every frame that arrives at the device.
fn listen(device: &Device) -> Result<OwnedFd> {
    let open = || sys::net::packet_socket(device.ifindex, libc::ETH_P_ALL as u16);
    let socket = device.netns.enter(open)?;
    sys::set_option(&socket, libc::SOL_PACKET, libc::PACKET_IGNORE_OUTGOING, &1)?;
    Ok(socket)
}

/// Empties the socket.
fn first_waiting(socket: &OwnedFd) -> Option<Vec<u8>> {
    let mut buffer = vec![0; 2 * MTU];
    let mut first = None;
    while let Ok(length) = socket::recv(socket.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT) {
        first.get_or_insert_with(|| buffer[..length].to_vec());
    }
    first
}
