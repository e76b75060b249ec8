//! Streams the packets of a pcap or pcapng file as Ethernet frames, and writes such a file.

mod ng;

use std::io::BufRead;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use pcap_file::DataLink;
use pcap_file::pcap::{PcapPacket, PcapReader, PcapWriter};
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption,
};
use pcap_file::pcapng::blocks::opt_common::CommonOption;

use hookbench_base::files::{self, FileKind};
use hookbench_record::model::Verdict;
use hookbench_record::packets::{self, Addresses, ETHER_TYPE_AT, ETHERNET_BYTES, VLAN_TAG_BYTES};

type Input = Box<dyn BufRead + Send>;

enum Reader {
    Pcap(PcapReader<Input>),
    PcapNg(ng::Reader),
}

struct Packet {
    link: DataLink,
    /// As many as were captured.
    bytes: Vec<u8>,
    /// On the wire.
    length: usize,
}

/// What has been done with the packets read so far.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Tally {
    pub read: u64,
    pub used: u64,
    given_header: u64,
    padded: u64,
    oversized: u64,
    runts: u64,
    other_link: u64,
    is_cut_short: bool,
    /// Of the frames that were used or oversized, and of the latter alone.
    bytes: u64,
    oversized_bytes: u64,
    /// The least that lets every frame through.
    pub needed_mtu: usize,
}

pub struct Capture {
    reader: Reader,
    mtu: usize,
    pub tally: Tally,
}

impl Capture {
    pub fn open(path: &Path, mtu: usize) -> Result<Self> {
        Self::new(files::open(path)?, mtu).with_context(|| path.display().to_string())
    }

    pub fn new(mut input: Input, mtu: usize) -> Result<Self> {
        let is_pcapng = input.fill_buf()?.starts_with(&ng::SECTION.to_be_bytes());
        let reader = if is_pcapng {
            ng::Reader::new(input).ok().map(Reader::PcapNg)
        } else {
            PcapReader::new(input).ok().map(Reader::Pcap)
        };
        let reader =
            reader.context("it is not a pcap or pcapng capture, or its header is cut short")?;
        Ok(Self {
            reader,
            mtu,
            tally: Tally::default(),
        })
    }

    /// Reads a whole file, to report on it before any time is spent measuring.
    pub fn survey(path: &Path, mtu: usize) -> Result<Tally> {
        let mut capture = Self::open(path, mtu)?;
        while capture
            .next_frame()
            .with_context(|| path.display().to_string())?
            .is_some()
        {
            hookbench_base::signals::check()?;
        }
        capture.tally.require_frames(path)?;
        Ok(capture.tally)
    }

    pub fn next_frame(&mut self) -> Result<Option<Vec<u8>>> {
        while !self.tally.is_cut_short {
            let packet = match self.next_packet() {
                Ok(Some(packet)) => packet,
                Ok(None) => break,
                // As a capture ends when tcpdump is killed or the disk fills.
                Err(error) if ends_early(&error) => {
                    self.tally.is_cut_short = true;
                    break;
                }
                Err(error) => {
                    hookbench_base::signals::check()?;
                    bail!(
                        "the capture is damaged after packet {}: {error}",
                        self.tally.read
                    )
                }
            };
            self.tally.read += 1;
            if let Some(frame) = self.frame(packet) {
                self.tally.used += 1;
                return Ok(Some(frame));
            }
        }
        Ok(None)
    }

    fn next_packet(&mut self) -> Result<Option<Packet>> {
        match &mut self.reader {
            Reader::Pcap(reader) => {
                let link = reader.header().datalink;
                let packet = reader.next_raw_packet().transpose()?;
                Ok(packet.map(|packet| Packet {
                    link,
                    length: packet.orig_len as usize,
                    bytes: packet.data.into_owned(),
                }))
            }
            Reader::PcapNg(reader) => reader.next_packet(),
        }
    }

    fn frame(&mut self, packet: Packet) -> Option<Vec<u8>> {
        let Packet {
            link,
            bytes,
            length,
        } = packet;
        let ip_type = |at: usize| {
            bytes.get(at).map(|first| {
                if first >> 4 == 6 {
                    &[0x86, 0xdd][..]
                } else {
                    &[8, 0]
                }
            })
        };
        // The length of a header that isn't Ethernet's, and the EtherType that it implies.
        let foreign = match link {
            DataLink::ETHERNET => None,
            DataLink::LINUX_SLL => Some((16, bytes.get(14..16))),
            DataLink::LINUX_SLL2 => Some((20, bytes.get(..2))),
            DataLink::RAW | DataLink::IPV4 | DataLink::IPV6 => Some((0, ip_type(0))),
            DataLink::NULL | DataLink::LOOP => Some((4, ip_type(4))),
            _ => return count(&mut self.tally.other_link),
        };
        let mut frame = match foreign {
            None if bytes.len() >= ETHERNET_BYTES => bytes.to_vec(),
            Some((header, Some(ether_type))) if bytes.len() >= header => {
                let Addresses {
                    sender, receiver, ..
                } = Addresses::PRIVATE;
                [&receiver.mac, &sender.mac, ether_type, &bytes[header..]].concat()
            }
            _ => return count(&mut self.tally.runts),
        };
        let missing = length.saturating_sub(bytes.len());
        let is_tagged = packets::be16(&frame, ETHER_TYPE_AT) == libc::ETH_P_8021Q as u16;
        let tag = if is_tagged { VLAN_TAG_BYTES } else { 0 };
        let on_wire = frame.len() + missing;
        let needed_mtu = on_wire.saturating_sub(ETHERNET_BYTES + tag);
        self.tally.bytes += on_wire as u64;
        self.tally.needed_mtu = self.tally.needed_mtu.max(needed_mtu);
        if needed_mtu > self.mtu {
            self.tally.oversized_bytes += on_wire as u64;
            return count(&mut self.tally.oversized);
        }
        self.tally.given_header += u64::from(foreign.is_some());
        self.tally.padded += u64::from(missing > 0);
        frame.resize(frame.len() + missing, 0);
        Some(frame)
    }
}

fn count(skipped: &mut u64) -> Option<Vec<u8>> {
    *skipped += 1;
    None
}

fn ends_early(error: &anyhow::Error) -> bool {
    let mut causes = error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<std::io::Error>());
    causes.any(|cause| cause.kind() == std::io::ErrorKind::UnexpectedEof)
}

impl Tally {
    pub fn share_of_bytes_oversized(&self) -> f64 {
        self.oversized_bytes as f64 / self.bytes.max(1) as f64
    }

    pub fn require_frames(&self, path: &Path) -> Result<()> {
        ensure!(
            self.used > 0,
            "{} has no usable frame: {self}",
            path.display()
        );
        Ok(())
    }
}

impl std::fmt::Display for Tally {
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
        out.write_str(if self.is_cut_short {
            "; the file is cut short in mid-packet"
        } else {
            ""
        })
    }
}

/// A pcap file of Ethernet frames, with no time stamps.
pub const CAPTURE: FileKind = FileKind {
    name: "a capture",
    is_one: |path| Capture::open(path, 0).is_ok(),
};

pub fn write(frames: &[Vec<u8>]) -> Result<Vec<u8>> {
    let mut writer = PcapWriter::new(Vec::new())?;
    for frame in frames {
        let packet = PcapPacket::new(Default::default(), frame.len() as u32, frame.as_slice());
        writer.write_packet(&packet?)?;
    }
    Ok(writer.into_inner())
}

/// A frame as it left a program.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct LeftFrame {
    pub verdict: Verdict,
    pub length: usize,
    /// Only the start of a long one.
    pub bytes: Vec<u8>,
}

/// A pcapng file with an interface for each name, and each frame's verdict as its comment.
pub fn write_by_interface(interfaces: &[(String, Vec<LeftFrame>)]) -> Result<Vec<u8>> {
    /// Some readers refuse a file whose interfaces don't all state the same one.
    const SNAP_LENGTH: u32 = 1 << 18;
    let mut writer = PcapNgWriter::new(Vec::new())?;
    for (name, _) in interfaces {
        let mut interface = InterfaceDescriptionBlock::new(DataLink::ETHERNET, SNAP_LENGTH);
        interface
            .options
            .push(InterfaceDescriptionOption::IfName(name.into()));
        writer.write_pcapng_block(interface)?;
    }
    for (id, (_, frames)) in interfaces.iter().enumerate() {
        for frame in frames {
            writer.write_pcapng_block(EnhancedPacketBlock {
                interface_id: id as u32,
                original_len: frame.length as u32,
                data: frame.bytes.as_slice().into(),
                options: vec![EnhancedPacketOption::Common(CommonOption::Comment(
                    frame.verdict.to_string().into(),
                ))],
                ..EnhancedPacketBlock::default()
            })?;
        }
    }
    Ok(writer.into_inner())
}
