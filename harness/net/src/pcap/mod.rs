//! Streams the packets of a pcap or pcapng file as Ethernet frames, and writes such files.
//!
//! The frames are those that an ingress program would have been given. A capture with nothing but
//! outbound packets was taken at their sender, so there they are what its peer would have been given.

mod metadata;
mod reader;
mod stats;
#[cfg(test)]
mod tests;
mod writer;

use std::io::{self, BufRead};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use hookbench_base::files::{self, FileKind};
use hookbench_base::signals;
use hookbench_record::packets::{self, Addresses, ETHER_TYPE_AT, ETHERNET_BYTES, VLAN_TAG_BYTES};
use metadata::CapturePoint;
use reader::{CaptureReader, RawPacket, linktype};
pub use stats::CaptureStats;
pub use writer::{OutputFrame, write, write_by_interface};

pub const CAPTURE: FileKind = FileKind {
    name: "a capture",
    matches: |path| Capture::open(path, 0).is_ok(),
};

pub struct Capture {
    reader: CaptureReader,
    /// `None` if it can be read only once.
    file: Option<PathBuf>,
    mtu: usize,
    pub tally: CaptureStats,
}

impl Capture {
    pub fn open(path: &Path, mtu: usize) -> Result<Self> {
        let capture = Self::new(files::open(path)?, mtu);
        Ok(Self {
            file: path.is_file().then(|| path.into()),
            ..capture.with_context(|| path.display().to_string())?
        })
    }

    /// Starts again at the first packet, and keeps the choice of direction.
    pub fn rewind(&mut self) -> Result<()> {
        let file = self.file.as_ref().context("the capture is no file")?;
        let uses_outbound = self.tally.uses_outbound;
        *self = Self::open(file, self.mtu)?;
        self.tally.uses_outbound = uses_outbound;
        Ok(())
    }

    pub fn new(input: Box<dyn BufRead + Send>, mtu: usize) -> Result<Self> {
        let reader = CaptureReader::new(input)?.context(
            "it is not a pcap or pcapng capture, plain or gzipped, or its header is cut short",
        )?;
        Ok(Self {
            reader,
            file: None,
            mtu,
            tally: CaptureStats::default(),
        })
    }

    /// Reads a whole file, to report on it before any time is spent measuring.
    pub fn survey(path: &Path, mtu: usize) -> Result<CaptureStats> {
        let mut capture = Self::open(path, mtu)?;
        let name = || path.display().to_string();
        while capture.next_frame().with_context(name)?.is_some() {
            signals::check()?;
        }
        capture.tally.require_frames(path)?;
        Ok(capture.tally)
    }

    pub fn next_frame(&mut self) -> Result<Option<Vec<u8>>> {
        let frame = self.next_usable_frame()?;
        if self.tally.has_skipped_all_as_outbound() && self.file.is_some() {
            self.tally.uses_outbound = true;
            self.rewind()?;
            return self.next_usable_frame();
        }
        Ok(frame)
    }

    fn next_usable_frame(&mut self) -> Result<Option<Vec<u8>>> {
        while !self.tally.is_cut_short {
            match self.reader.next_packet() {
                Ok(Some(packet)) => {
                    if let Some(frame) = self.frame(packet) {
                        return Ok(Some(frame));
                    }
                    signals::check()?;
                }
                Ok(None) => break,
                // A capture ends like this when tcpdump is killed or the disk fills.
                Err(error) if is_truncation(&error) => self.tally.is_cut_short = true,
                Err(error) => {
                    signals::check()?;
                    let read = self.tally.read;
                    bail!("the capture is damaged after packet {read}: {error}")
                }
            }
        }
        Ok(None)
    }

    /// Converts a packet to a full-length Ethernet frame, or skips it, and counts which.
    fn frame(&mut self, packet: RawPacket) -> Option<Vec<u8>> {
        let (tally, metadata) = (&mut self.tally, packet.metadata);
        let packet_type = packet_type(&packet);
        let is_outbound = metadata.is_outbound || packet_type == Some(libc::PACKET_OUTGOING);
        tally.read += 1;
        match metadata.point {
            _ if is_outbound && !tally.uses_outbound => return skip(&mut tally.outbound),
            CapturePoint::Exit => return skip(&mut tally.at_exit),
            CapturePoint::LaterEntry => return skip(&mut tally.at_later_entry),
            CapturePoint::Input if metadata.has_link_error => return skip(&mut tally.link_errors),
            CapturePoint::Input => {}
        }
        // The snap length may have cut off some or all of the FCS already.
        let mut bytes = packet.bytes;
        let length = packet.wire_length.max(bytes.len());
        let length = length.saturating_sub(metadata.fcs_bytes);
        bytes.truncate(length);
        let missing = length - bytes.len();
        let ip_type = |at: usize| match bytes.get(at)? >> 4 {
            6 => Some(&[0x86, 0xdd][..]),
            _ => Some(&[8, 0][..]),
        };
        // For a link type other than Ethernet: its header's length, and the EtherType.
        let foreign = match metadata.linktype {
            linktype::ETHERNET => None,
            linktype::LINUX_SLL => Some((16, bytes.get(14..16))),
            linktype::LINUX_SLL2 => Some((20, bytes.get(..2))),
            linktype::RAW | linktype::IPV4 | linktype::IPV6 => Some((0, ip_type(0))),
            linktype::NULL | linktype::LOOP => Some((4, ip_type(4))),
            _ => return skip(&mut tally.other_link),
        };
        let mut frame = match foreign {
            None if bytes.len() >= ETHERNET_BYTES => bytes,
            Some((header, Some(ether_type))) if bytes.len() >= header => {
                let to = destination(packet_type, ether_type, &bytes[header..]);
                [
                    &to,
                    &Addresses::PRIVATE.sender.mac,
                    ether_type,
                    &bytes[header..],
                ]
                .concat()
            }
            _ => return skip(&mut tally.runts),
        };
        let is_tagged = packets::be16(&frame, ETHER_TYPE_AT) == libc::ETH_P_8021Q as u16;
        let tag = if is_tagged { VLAN_TAG_BYTES } else { 0 };
        let on_wire = frame.len() + missing;
        let needed_mtu = on_wire.saturating_sub(ETHERNET_BYTES + tag);
        tally.bytes += on_wire as u64;
        tally.needed_mtu = tally.needed_mtu.max(needed_mtu);
        if needed_mtu > self.mtu {
            tally.oversized_bytes += on_wire as u64;
            return skip(&mut tally.oversized);
        }
        frame.resize(on_wire, 0);
        if packets::is_a_runt(&frame) {
            return skip(&mut tally.cut_tags);
        }
        tally.used += 1;
        tally.had_fcs += u64::from(metadata.fcs_bytes > 0);
        tally.given_header += u64::from(metadata.linktype != linktype::ETHERNET);
        tally.padded += u64::from(missing > 0);
        Some(frame)
    }
}

/// A Linux cooked header has `sll_pkttype`: in its first 16 bits, or as byte 10 of version 2.
fn packet_type(packet: &RawPacket) -> Option<u8> {
    match packet.metadata.linktype {
        linktype::LINUX_SLL => packet.bytes.get(1).copied(),
        linktype::LINUX_SLL2 => packet.bytes.get(10).copied(),
        _ => None,
    }
}

/// The MAC for a packet that was captured without one. A group's is that of RFC 1112 or RFC 2464.
fn destination(packet_type: Option<u8>, ether_type: &[u8], packet: &[u8]) -> [u8; 6] {
    match (
        packet_type,
        ether_type,
        packet.get(16..20),
        packet.get(24..40),
    ) {
        (Some(libc::PACKET_BROADCAST), ..) | (_, [8, 0], Some([255, 255, 255, 255]), _) => {
            [0xff; 6]
        }
        (_, [8, 0], Some(&[224..=239, b, c, d]), _) => [1, 0, 0x5e, b & 0x7f, c, d],
        (_, [0x86, 0xdd], _, Some(&[0xff, .., a, b, c, d])) => [0x33, 0x33, a, b, c, d],
        _ => Addresses::PRIVATE.receiver.mac,
    }
}

fn skip(count: &mut u64) -> Option<Vec<u8>> {
    *count += 1;
    None
}

fn is_truncation(error: &anyhow::Error) -> bool {
    error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::UnexpectedEof)
}
