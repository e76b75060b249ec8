//! Streams the packets of a pcap or pcapng file as Ethernet frames, and writes such files.

mod reader;
mod writer;

use std::io::{self, BufRead};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use hookbench_base::files::{self, FileKind};
use hookbench_base::signals;
use hookbench_record::packets::{self, Addresses, ETHER_TYPE_AT, ETHERNET_BYTES, VLAN_TAG_BYTES};
use reader::{CaptureReader, RawPacket, linktype};
pub use writer::{OutputFrame, write, write_by_interface};

pub const CAPTURE: FileKind = FileKind {
    name: "a capture",
    matches: |path| Capture::open(path, 0).is_ok(),
};

/// What has been done with the packets read so far.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct CaptureStats {
    pub read: u64,
    pub used: u64,
    given_header: u64,
    padded: u64,
    oversized: u64,
    runts: u64,
    other_link: u64,
    is_cut_short: bool,
    /// The wire length of the used and the oversized frames together.
    bytes: u64,
    oversized_bytes: u64,
    /// The smallest MTU that every frame fits.
    pub needed_mtu: usize,
}

pub struct Capture {
    reader: CaptureReader,
    mtu: usize,
    pub tally: CaptureStats,
}

impl Capture {
    pub fn open(path: &Path, mtu: usize) -> Result<Self> {
        Self::new(files::open(path)?, mtu).with_context(|| path.display().to_string())
    }

    pub fn new(input: Box<dyn BufRead + Send>, mtu: usize) -> Result<Self> {
        let reader = CaptureReader::new(input)?.context(
            "it is not a pcap or pcapng capture, plain or gzipped, or its header is cut short",
        )?;
        Ok(Self {
            reader,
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
        while !self.tally.is_cut_short {
            match self.reader.next_packet() {
                Ok(Some(packet)) => {
                    if let Some(frame) = self.frame(packet) {
                        return Ok(Some(frame));
                    }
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
        let (tally, bytes) = (&mut self.tally, packet.bytes);
        tally.read += 1;
        let missing = packet.wire_length.saturating_sub(bytes.len());
        let ip_type = |at: usize| match bytes.get(at)? >> 4 {
            6 => Some(&[0x86, 0xdd][..]),
            _ => Some(&[8, 0][..]),
        };
        // For a link type other than Ethernet: its header's length, and the EtherType.
        let foreign = match packet.linktype {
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
                let (to, from) = (Addresses::PRIVATE.receiver, Addresses::PRIVATE.sender);
                [&to.mac, &from.mac, ether_type, &bytes[header..]].concat()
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
        tally.used += 1;
        tally.given_header += u64::from(packet.linktype != linktype::ETHERNET);
        tally.padded += u64::from(missing > 0);
        frame.resize(on_wire, 0);
        Some(frame)
    }
}

fn skip(count: &mut u64) -> Option<Vec<u8>> {
    *count += 1;
    None
}

fn is_truncation(error: &anyhow::Error) -> bool {
    error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::UnexpectedEof)
}

impl CaptureStats {
    pub fn share_of_bytes_oversized(&self) -> f64 {
        self.oversized_bytes as f64 / self.bytes.max(1) as f64
    }

    pub fn require_frames(&self, path: &Path) -> Result<()> {
        let path = path.display();
        ensure!(self.used > 0, "{path} has no usable frame: {self}");
        Ok(())
    }
}

impl std::fmt::Display for CaptureStats {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{} of {} packets used", self.used, self.read)?;
        let notes = [
            (self.given_header, "given an Ethernet header"),
            (
                self.padded,
                "truncated by the capture and padded with zeros",
            ),
            (self.oversized, "skipped as oversized for the MTU"),
            (self.runts, "skipped as shorter than a link header"),
            (self.other_link, "skipped as neither Ethernet nor IP"),
        ];
        for (count, what) in notes.into_iter().filter(|(count, _)| *count > 0) {
            write!(out, "; {count} {what}")?;
        }
        if self.is_cut_short {
            out.write_str("; the file is cut short in mid-packet")?;
        }
        Ok(())
    }
}
