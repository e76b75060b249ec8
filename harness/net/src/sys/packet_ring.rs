//! A packet socket's transmit ring, the one way to send a small frame that isn't linear.
//!
//! `tpacket_fill_skb` copies as many bytes as the `virtio_net_hdr` calls the header, and makes
//! fragments of the rest.

use std::mem::offset_of;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use libc::{TP_STATUS_SEND_REQUEST, tpacket2_hdr};
use nix::sys::socket::{MsgFlags, send, setsockopt, sockopt};
use nix::sys::time::TimeVal;

use super::{Mapping, set_option};

/// A multiple of every page size.
const SLOT_BYTES: usize = 1 << 16;
const VNET_HEADER_AT: usize = libc::TPACKET2_HDRLEN - size_of::<libc::sockaddr_ll>();
const VNET_HEADER_BYTES: usize = 10;
/// The offset of `hdr_len` in `virtio_net_hdr`.
const LINEAR_BYTES_AT: usize = 2;

/// A `PACKET_TX_RING` of one frame.
pub struct PacketRing {
    slot: Mapping,
    socket: OwnedFd,
}

impl PacketRing {
    pub fn new(socket: OwnedFd) -> Result<Self> {
        let version = libc::tpacket_versions::TPACKET_V2 as i32;
        set_option(&socket, libc::SOL_PACKET, libc::PACKET_VERSION, &version)?;
        set_option(&socket, libc::SOL_PACKET, libc::PACKET_VNET_HDR, &1)?;
        setsockopt(&socket, sockopt::SendTimeout, &TimeVal::new(1, 0))?;
        let ring = libc::tpacket_req {
            tp_block_size: SLOT_BYTES as u32,
            tp_block_nr: 1,
            tp_frame_size: SLOT_BYTES as u32,
            tp_frame_nr: 1,
        };
        set_option(&socket, libc::SOL_PACKET, libc::PACKET_TX_RING, &ring)?;
        Ok(Self {
            slot: Mapping::of(&socket, SLOT_BYTES)?,
            socket,
        })
    }

    /// Returns once the kernel has freed the skb.
    pub fn send(&self, frame: &[u8], linear_bytes: usize) -> Result<()> {
        let mut header = [0; VNET_HEADER_BYTES];
        header[LINEAR_BYTES_AT..][..2].copy_from_slice(&(linear_bytes as u16).to_ne_bytes());
        let content = [&header, frame].concat();
        self.slot.write(VNET_HEADER_AT, &content);
        let set = |field, value: u32| self.slot.write(field, &value.to_ne_bytes());
        set(offset_of!(tpacket2_hdr, tp_len), content.len() as u32);
        set(offset_of!(tpacket2_hdr, tp_status), TP_STATUS_SEND_REQUEST);
        send(self.socket.as_raw_fd(), &[], MsgFlags::empty())
            .context("sending from a packet socket's ring")?;
        Ok(())
    }
}
