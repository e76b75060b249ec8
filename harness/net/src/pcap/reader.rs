//! Parses pcap and pcapng, as draft-ietf-opsawg-pcap and draft-ietf-opsawg-pcapng define them.
//!
//! The pcap-file crate rejects a file in which a comment or an interface name isn't UTF-8, even when
//! it is asked for raw blocks.

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Context, Result, bail, ensure};

use super::metadata::{EPB_FLAGS, EPB_VERDICT, Metadata};

/// The `LINKTYPE_` values.
pub mod linktype {
    pub const NULL: usize = 0;
    pub const ETHERNET: usize = 1;
    pub const RAW: usize = 101;
    pub const LOOP: usize = 108;
    pub const LINUX_SLL: usize = 113;
    pub const IPV4: usize = 228;
    pub const IPV6: usize = 229;
    pub const LINUX_SLL2: usize = 276;
}

/// For time stamps in microseconds, and in nanoseconds.
const PCAP_MAGICS: [u32; 2] = [0xa1b2_c3d4, 0xa1b2_3c4d];
const SECTION: u32 = 0x0a0d_0d0a;
const INTERFACE: u32 = 1;
const OBSOLETE_PACKET: u32 = 2;
const SIMPLE_PACKET: u32 = 3;
const ENHANCED_PACKET: u32 = 6;
const BYTE_ORDER_MARK: u32 = 0x1a2b_3c4d;
/// A block's type, and its length at both ends.
const MIN_BLOCK: usize = 12;
/// As in libpcap.
const MAX_BLOCK: usize = 16 << 20;

pub struct RawPacket {
    pub metadata: Metadata,
    /// The captured part.
    pub bytes: Vec<u8>,
    /// With the FCS, if the capture has that.
    pub wire_length: usize,
}

pub struct CaptureReader {
    input: BufReader<Box<dyn BufRead + Send>>,
    is_big_endian: bool,
    /// That of the whole file. `None` for pcapng.
    pcap_metadata: Option<Metadata>,
    /// Each interface in the current pcapng section, with its snap length.
    interfaces: Vec<(Metadata, usize)>,
    /// The devices on which xdpdump has traced a program, in that section.
    traced: HashSet<String>,
}

impl CaptureReader {
    /// `None` if the input doesn't start with a valid header.
    pub fn new(input: Box<dyn BufRead + Send>) -> Result<Option<Self>> {
        let mut reader = Self {
            input: BufReader::with_capacity(1 << 18, input),
            is_big_endian: false,
            pcap_metadata: None,
            interfaces: Vec::new(),
            traced: HashSet::new(),
        };
        let is_valid = if reader.input.fill_buf()?.starts_with(&SECTION.to_be_bytes()) {
            reader.next_block().is_ok()
        } else {
            reader.read_pcap_header().is_ok()
        };
        Ok(is_valid.then_some(reader))
    }

    fn read_pcap_header(&mut self) -> Result<()> {
        let header = self.read(24)?;
        self.is_big_endian = header[0] == PCAP_MAGICS[0].to_be_bytes()[0];
        ensure!(PCAP_MAGICS.contains(&(self.number(&header, 0, 4)? as u32)));
        self.pcap_metadata = Some(Metadata::of_pcap(self.number(&header, 20, 4)?));
        Ok(())
    }

    pub fn next_packet(&mut self) -> Result<Option<RawPacket>> {
        while !self.input.fill_buf()?.is_empty() {
            if let Some(metadata) = self.pcap_metadata {
                let header = self.read(16)?;
                return Ok(Some(RawPacket {
                    metadata,
                    bytes: self.read(self.number(&header, 8, 4)?)?,
                    wire_length: self.number(&header, 12, 4)?,
                }));
            }
            let (kind, body) = self.next_block()?;
            let word = |at| self.number(&body, at, 4);
            let (interface, wire_length, captured, data_at) = match kind {
                ENHANCED_PACKET => (word(0)?, word(16)?, Some(word(12)?), 20),
                OBSOLETE_PACKET => (self.number(&body, 0, 2)?, word(16)?, Some(word(12)?), 20),
                SIMPLE_PACKET => (0, word(0)?, None, 4),
                INTERFACE => {
                    self.add_interface(&body)?;
                    continue;
                }
                _ => continue,
            };
            let interface = self.interfaces.get(interface);
            let &(mut metadata, snap_length) = interface.context("an unknown interface")?;
            // A simple packet block has no options.
            let options_at = captured.map_or(body.len(), |bytes| data_at + bytes);
            let captured = captured.unwrap_or(snap_length.min(body.len() - data_at));
            let bytes = body.get(data_at..data_at + captured.min(wire_length));
            let bytes = bytes.context("a packet is longer than its block")?.into();
            for (code, value) in self.options(&body, options_at)? {
                match code {
                    EPB_FLAGS => metadata.add_flags(self.number(value, 0, 4)?),
                    EPB_VERDICT => metadata.add_verdict(value),
                    _ => {}
                }
            }
            return Ok(Some(RawPacket {
                metadata,
                bytes,
                wire_length,
            }));
        }
        Ok(None)
    }

    fn add_interface(&mut self, body: &[u8]) -> Result<()> {
        let mut metadata = Metadata {
            linktype: self.number(body, 0, 2)?,
            ..Metadata::default()
        };
        let snap_length = match self.number(body, 4, 4)? {
            0 => MAX_BLOCK,
            limit => limit,
        };
        for (code, value) in self.options(body, 8)? {
            metadata.add_interface_option(code, value, &mut self.traced);
        }
        self.interfaces.push((metadata, snap_length));
        Ok(())
    }

    /// The code and the value of each option that follows the first `at` bytes of a block's body.
    fn options<'b>(&self, body: &'b [u8], mut at: usize) -> Result<Vec<(usize, &'b [u8])>> {
        const END_OF_OPTIONS: usize = 0;
        let mut options = Vec::new();
        loop {
            at = at.next_multiple_of(4);
            if at >= body.len() || self.number(body, at, 2)? == END_OF_OPTIONS {
                return Ok(options);
            }
            let end = at + 4 + self.number(body, at + 2, 2)?;
            let value = body.get(at + 4..end);
            let value = value.context("an option is longer than its block")?;
            options.push((self.number(body, at, 2)?, value));
            at = end;
        }
    }

    /// A pcapng block's type and body.
    fn next_block(&mut self) -> Result<(u32, Vec<u8>)> {
        let mut block = self.read(MIN_BLOCK)?;
        let kind = self.number(&block, 0, 4)? as u32;
        if kind == SECTION {
            self.interfaces.clear();
            self.traced.clear();
            self.is_big_endian = match &block[8..] {
                mark if mark == BYTE_ORDER_MARK.to_be_bytes() => true,
                mark if mark == BYTE_ORDER_MARK.to_le_bytes() => false,
                _ => bail!("a section has no byte order mark"),
            };
        }
        let length = self.number(&block, 4, 4)?;
        let is_plausible = (MIN_BLOCK..=MAX_BLOCK).contains(&length);
        ensure!(is_plausible, "a block claims {length} bytes");
        block.resize(length, 0);
        self.input.read_exact(&mut block[MIN_BLOCK..])?;
        let trailer = self.number(&block, length - 4, 4)?;
        ensure!(trailer == length, "a block's two lengths differ");
        Ok((kind, block[8..length - 4].to_vec()))
    }

    /// An absurd length is reported as the end of the file, and nothing is allocated for it.
    fn read(&mut self, length: usize) -> io::Result<Vec<u8>> {
        if length > MAX_BLOCK {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let mut bytes = vec![0; length];
        self.input.read_exact(&mut bytes).map(|()| bytes)
    }

    fn number(&self, bytes: &[u8], at: usize, width: usize) -> Result<usize> {
        let field = bytes.get(at..at + width).context("a block is too short")?;
        let shift_in = |number, byte: &u8| number << 8 | usize::from(*byte);
        Ok(if self.is_big_endian {
            field.iter().fold(0, shift_in)
        } else {
            field.iter().rev().fold(0, shift_in)
        })
    }
}
