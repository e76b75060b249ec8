//! An AF_XDP socket that receives the test traffic.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};

use anyhow::Result;

use super::{UNUSED_RING_ENTRIES, bind};
use crate::sys::xsk::{CHUNK_BYTES, CountingSocket, Descriptor, Ring, Socket, Umem};
use crate::testbed::Device;
use hookbench_record::model::{Framing, Ip, Transport};
use hookbench_record::packets;

/// The kernel puts a received frame this far into its chunk.
const XDP_PACKET_HEADROOM: usize = 256;
pub const MAX_RECEIVED_FRAME: usize = CHUNK_BYTES - XDP_PACKET_HEADROOM;

/// Takes UDP frames from the first queue of a device, once an xskmap holds its socket.
pub struct XskReceiver {
    socket: Arc<CountingSocket>,
    umem: Umem,
    ring: Ring<Descriptor>,
    fill: Ring<u64>,
    _completions: Ring<u64>,
    framing: Framing,
}

impl XskReceiver {
    pub fn new(device: &Device, framing: Framing) -> Result<Self> {
        const CHUNKS: u32 = 1024;
        let socket = device.netns.enter(Socket::new)?;
        let umem = socket.register_umem(CHUNKS as usize, 0)?;
        let ring = socket.rx_ring(CHUNKS)?;
        let mut fill = socket.fill_ring(2 * CHUNKS)?;
        let _completions = socket.completion_ring(UNUSED_RING_ENTRIES)?;
        fill.produce((0..u64::from(CHUNKS)).map(|chunk| chunk * CHUNK_BYTES as u64));
        let socket = CountingSocket::new(socket, CHUNKS)?;
        bind(&socket.socket, (device, 0), libc::XDP_COPY, None)?;
        Ok(Self {
            socket: socket.into(),
            umem,
            ring,
            fill,
            _completions,
            framing,
        })
    }

    /// It doesn't keep the socket open, and so bound to its queue.
    pub fn socket(&self) -> Weak<CountingSocket> {
        Arc::downgrade(&self.socket)
    }

    /// Gives each waiting frame's payload and source to `handle`.
    pub fn receive(&mut self, buffer: &mut [u8], handle: impl Fn(&[u8], SocketAddr)) {
        self.ring.consume(|Descriptor { addr, len, .. }| {
            let frame = &mut buffer[..len as usize];
            self.umem.read(addr as usize, frame);
            self.fill.produce(std::iter::once(addr));
            let framing = self.framing;
            let payload_at = framing.payload_at(Transport::Udp);
            if let Some((headers, payload)) = frame.split_at_checked(payload_at) {
                let octet = |at: usize| headers[framing.source_address_at() + at];
                let ip = match framing.ip {
                    Ip::V4 => IpAddr::from(std::array::from_fn::<u8, 4, _>(octet)),
                    Ip::V6 => IpAddr::from(std::array::from_fn::<u8, 16, _>(octet)),
                };
                let port = packets::be16(headers, framing.transport_at());
                handle(payload, (ip, port).into());
            }
        });
    }
}

impl AsFd for XskReceiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.socket.as_fd()
    }
}
