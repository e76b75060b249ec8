//! Frames from a UDP socket, an AF_PACKET socket or a tap's file.

use std::fs::File;
use std::io::Write;
use std::net::UdpSocket;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};

use super::Spec;
use super::datagram::{Source, Stamps};
use super::flow::attempt;
use super::flows::Heads;
use crate::sys;
use crate::testbed::Device;
use hookbench_record::model::Transport;
use hookbench_record::packets::{self, PAYLOAD_AT, STAMP_BYTES, UDP_CHECKSUM_AT, UDP_HEADER_AT};

pub const VNET_HEADER_BYTES: usize = 10;

pub fn packet_socket(device: &Device, bypass_qdisc: bool) -> Result<OwnedFd> {
    let socket = device
        .netns
        .enter(|| sys::net::packet_socket(device.ifindex, 0))?;
    let bypass = i32::from(bypass_qdisc);
    sys::set_option(
        &socket,
        libc::SOL_PACKET,
        libc::PACKET_QDISC_BYPASS,
        &bypass,
    )
    .context("PACKET_QDISC_BYPASS")?;
    Ok(socket)
}

/// A frame whose payload will change. Over IPv4, a UDP checksum of zero means none.
pub fn without_checksum(frame: &[u8]) -> Vec<u8> {
    [&frame[..UDP_CHECKSUM_AT], &[0, 0], &frame[PAYLOAD_AT..]].concat()
}

/// Makes `message` the next frame: by its whole head if there are heads, or else by its stamp.
fn stamp(message: &mut [u8], stamp_at: usize, heads: Option<&mut Heads>, stamp: [u8; STAMP_BYTES]) {
    let (at, bytes) = match heads {
        Some(heads) => (0, heads.next(stamp)),
        None => (stamp_at, &stamp[..]),
    };
    message[at..][..bytes.len()].copy_from_slice(bytes);
}

/// One message, sent many times per `sendmmsg`.
pub struct Batches {
    socket: OwnedFd,
    messages: Vec<Vec<u8>>,
    stamp_at: usize,
    /// Where the frames differ in more than their stamps.
    heads: Option<Heads>,
}

impl Batches {
    /// The socket is connected, and the kernel makes the headers.
    pub fn udp(socket: UdpSocket, payload: &[u8]) -> Self {
        Self {
            socket: socket.into(),
            messages: vec![payload.to_vec()],
            stamp_at: 0,
            heads: None,
        }
    }

    pub fn packet(device: &Device, frame: &[u8], stamped: bool) -> Result<Self> {
        let frame = if stamped {
            without_checksum(frame)
        } else {
            frame.to_vec()
        };
        Ok(Self {
            socket: packet_socket(device, true)?,
            messages: vec![frame],
            stamp_at: PAYLOAD_AT,
            heads: None,
        })
    }

    /// A UDP socket has one source port, so these go through AF_PACKET, and past tc egress.
    pub fn of_flows(device: &Device, frame: &[u8], heads: Heads) -> Result<Self> {
        Ok(Self {
            socket: packet_socket(device, false)?,
            messages: vec![frame.to_vec()],
            stamp_at: 0,
            heads: Some(heads),
        })
    }
}

impl Source for Batches {
    fn send(&mut self, count: usize, stamps: Option<Stamps>) -> Result<usize> {
        if self.messages.len() < count {
            self.messages.resize(count, self.messages[0].clone());
        }
        if let Some(stamps) = stamps {
            for (index, message) in self.messages[..count].iter_mut().enumerate() {
                stamp(
                    message,
                    self.stamp_at,
                    self.heads.as_mut(),
                    stamps.of(index),
                );
            }
        }
        let sent = attempt(
            sys::net::send_batch(&self.socket, &self.messages[..count]),
            "sendmmsg",
        )?
        .unwrap_or(0);
        if let Some(heads) = &mut self.heads {
            heads.unsend(count - sent);
        }
        Ok(sent)
    }

    fn seek(&mut self, frame: u64) -> Result<()> {
        self.heads.iter_mut().for_each(|heads| heads.seek(frame));
        Ok(())
    }
}

/// Writes to a tap as a guest's backend would. A frame above the MTU goes as TCP GSO.
pub struct Tap {
    file: File,
    message: Vec<u8>,
    is_stamped: bool,
    heads: Option<Heads>,
}

impl Tap {
    pub fn new(file: File, spec: &Spec) -> Result<Self> {
        let size = spec.frame_bytes()?;
        if !spec.case.common().sends_gso {
            let frame = spec.addresses.frame(Transport::Udp, size);
            let message = without_checksum(&frame);
            return Ok(Self {
                file,
                message,
                is_stamped: true,
                heads: spec.heads(&spec.addresses, &frame),
            });
        }
        const NEEDS_CSUM_AND_GSO_TCPV4: [u8; 2] = [1, 1];
        const TCP_CHECKSUM_OFFSET: usize = 16;
        let mut frame = spec.addresses.frame(Transport::Tcp, size);
        let partial = packets::pseudo_header_sum(&frame);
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
            heads: None,
        })
    }
}

impl Source for Tap {
    fn seek(&mut self, frame: u64) -> Result<()> {
        self.heads.iter_mut().for_each(|heads| heads.seek(frame));
        Ok(())
    }

    fn send(&mut self, count: usize, stamps: Option<Stamps>) -> Result<usize> {
        for index in 0..count {
            if self.is_stamped
                && let Some(stamps) = stamps
            {
                stamp(
                    &mut self.message,
                    PAYLOAD_AT,
                    self.heads.as_mut(),
                    stamps.of(index),
                );
            }
            if attempt(self.file.write(&self.message), "writing to the tap")?.is_none() {
                return Ok(index);
            }
        }
        Ok(count)
    }
}
