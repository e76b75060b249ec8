//! The trait through which the sending loop hands frames to the kernel, and its implementations for UDP
//! sockets, packet sockets and taps.

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use anyhow::Result;

use super::FlowSpec;
use super::flow::lock;
use super::flows::FlowHeaders;
use super::socket::{packet_socket, try_io};
use crate::sys;
use crate::testbed::Device;
use hookbench_record::model::Transport;
use hookbench_record::packets::{
    self, PAYLOAD_AT, TIMESTAMP_BYTES, UDP_CHECKSUM_AT, UDP_HEADER_AT,
};

pub const VNET_HEADER_BYTES: usize = 10;

/// The timestamps of one batch's frames.
#[derive(Debug, Clone, Copy)]
pub struct Stamps {
    pub(super) first: u64,
    pub(super) step: f64,
}

impl Stamps {
    pub(super) fn of(self, frame: usize) -> [u8; TIMESTAMP_BYTES] {
        (self.first + (frame as f64 * self.step) as u64).to_ne_bytes()
    }
}

pub trait FrameSource: Send {
    /// Hands up to `count` frames to the kernel, and returns how many it took.
    fn send(&mut self, count: usize, stamps: Option<Stamps>) -> Result<usize>;

    /// Goes to this index in its repeating sequence of frames, if they differ.
    fn seek(&mut self, _frame: u64) -> Result<()> {
        Ok(())
    }

    /// Waits for the frames in flight. Returns the completions, where the kernel reports them.
    fn finish(&mut self) -> Result<Option<u64>> {
        Ok(None)
    }
}

/// A source that outlives the threads to which it is lent, one after another.
pub struct KeptSource(Arc<Mutex<Box<dyn FrameSource>>>);

impl KeptSource {
    pub fn new(source: Box<dyn FrameSource>) -> Self {
        Self(Arc::new(Mutex::new(source)))
    }

    pub fn lend(&self) -> Box<dyn FrameSource> {
        Box::new(Self(self.0.clone()))
    }
}

impl FrameSource for KeptSource {
    fn send(&mut self, count: usize, stamps: Option<Stamps>) -> Result<usize> {
        lock(&self.0).send(count, stamps)
    }

    fn seek(&mut self, frame: u64) -> Result<()> {
        lock(&self.0).seek(frame)
    }

    fn finish(&mut self) -> Result<Option<u64>> {
        lock(&self.0).finish()
    }
}

/// A copy of `frame` to send. A timestamp would invalidate its UDP checksum, so a stamped frame gets
/// zero, which over IPv4 means none.
pub(super) fn template(frame: &[u8], stamped: bool) -> Vec<u8> {
    let mut frame = frame.to_vec();
    if stamped {
        frame[UDP_CHECKSUM_AT..PAYLOAD_AT].fill(0);
    }
    frame
}

/// Turns `message` into the next frame: writes the next flow's headers, or only the timestamp at `at`.
fn stamp(
    message: &mut [u8],
    at: usize,
    headers: &mut Option<FlowHeaders>,
    stamp: [u8; TIMESTAMP_BYTES],
) {
    let (at, bytes) = match headers {
        Some(headers) => (0, headers.next(stamp)),
        None => (at, &stamp[..]),
    };
    message[at..][..bytes.len()].copy_from_slice(bytes);
}

/// One message, sent many times per `sendmmsg`.
pub struct Sendmmsg {
    socket: OwnedFd,
    messages: Vec<Vec<u8>>,
    stamp_at: usize,
    /// Only if the frames differ in more than their timestamps.
    headers: Option<FlowHeaders>,
}

impl Sendmmsg {
    /// `message` is a payload for a connected UDP socket, or with `headers` a frame for a packet socket.
    pub fn new(socket: OwnedFd, message: &[u8], headers: Option<FlowHeaders>) -> Self {
        Self {
            socket,
            messages: vec![message.to_vec()],
            stamp_at: 0,
            headers,
        }
    }

    /// Sends `frame` on a packet socket that bypasses the qdisc.
    pub fn packet(device: &Device, frame: &[u8], stamped: bool) -> Result<Self> {
        let socket = packet_socket(device, true)?;
        Ok(Self {
            stamp_at: PAYLOAD_AT,
            ..Self::new(socket, &template(frame, stamped), None)
        })
    }
}

impl FrameSource for Sendmmsg {
    fn send(&mut self, count: usize, stamps: Option<Stamps>) -> Result<usize> {
        if self.messages.len() < count {
            self.messages.resize(count, self.messages[0].clone());
        }
        if let Some(stamps) = stamps {
            for (index, message) in self.messages[..count].iter_mut().enumerate() {
                stamp(message, self.stamp_at, &mut self.headers, stamps.of(index));
            }
        }
        let sent = sys::net::send_batch(&self.socket, &self.messages[..count]);
        let sent = try_io(sent, "sendmmsg")?.unwrap_or(0);
        if let Some(headers) = &mut self.headers {
            headers.unsend(count - sent);
        }
        Ok(sent)
    }

    fn seek(&mut self, frame: u64) -> Result<()> {
        self.headers.iter_mut().for_each(|next| next.seek(frame));
        Ok(())
    }
}

/// Writes to a tap as vhost-net or QEMU would. A frame above the MTU goes as TCP GSO.
pub(super) struct Tap {
    file: File,
    message: Vec<u8>,
    is_stamped: bool,
    headers: Option<FlowHeaders>,
}

impl Tap {
    pub fn new(file: File, spec: &FlowSpec) -> Result<Self> {
        let size = spec.frame_bytes()?;
        if !spec.case.common().sends_gso {
            let frame = spec.addresses.frame(Transport::Udp, size);
            return Ok(Self {
                file,
                message: template(&frame, true),
                is_stamped: true,
                headers: spec.headers(&spec.addresses, &frame),
            });
        }
        const NEEDS_CSUM_AND_GSO_TCPV4: [u8; 2] = [1, 1];
        const TCP_CHECKSUM_OFFSET: usize = 16;
        let mut frame = spec.addresses.frame(Transport::Tcp, size);
        let partial = packets::partial_checksum(&frame);
        frame[UDP_HEADER_AT + TCP_CHECKSUM_OFFSET..][..2].copy_from_slice(&partial);
        let headers = Transport::Tcp.header_bytes();
        let segment = spec.case.mtu + packets::ETHERNET_BYTES - headers;
        let fields = [headers, segment, UDP_HEADER_AT, TCP_CHECKSUM_OFFSET]
            .map(|field| (field as u16).to_ne_bytes());
        let message = [&NEEDS_CSUM_AND_GSO_TCPV4[..], fields.as_flattened(), &frame].concat();
        Ok(Self {
            file,
            message,
            is_stamped: false,
            headers: None,
        })
    }
}

impl FrameSource for Tap {
    fn seek(&mut self, frame: u64) -> Result<()> {
        self.headers.iter_mut().for_each(|next| next.seek(frame));
        Ok(())
    }

    fn send(&mut self, count: usize, stamps: Option<Stamps>) -> Result<usize> {
        for index in 0..count {
            if let Some(stamps) = stamps.filter(|_| self.is_stamped) {
                let time = stamps.of(index);
                stamp(&mut self.message, PAYLOAD_AT, &mut self.headers, time);
            }
            if try_io(self.file.write(&self.message), "writing to the tap")?.is_none() {
                return Ok(index);
            }
        }
        Ok(count)
    }
}
