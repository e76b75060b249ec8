//! The packets of a pcapng file, as draft-ietf-opsawg-pcapng lays it out.
//!
//! No option is read. pcap-file, which reads the classic format here, refuses a file in which a
//! comment or a name isn't UTF-8.

use std::io::{BufRead, Read};

use anyhow::{Context, Result, bail, ensure};
use pcap_file::DataLink;

use super::{Input, Packet};

pub const SECTION: u32 = 0x0a0d_0d0a;
const INTERFACE: u32 = 1;
const OBSOLETE_PACKET: u32 = 2;
const SIMPLE_PACKET: u32 = 3;
const ENHANCED_PACKET: u32 = 6;
const BYTE_ORDER_MARK: u32 = 0x1a2b_3c4d;
/// Its type, and its length at both ends.
const SMALLEST_BLOCK: usize = 12;
/// As in libpcap.
const LARGEST_BLOCK: usize = 16 << 20;

pub struct Reader {
    input: Input,
    is_big_endian: bool,
    /// Those of the current section.
    interfaces: Vec<Interface>,
}

struct Interface {
    link: DataLink,
    snap_length: usize,
}

impl Reader {
    pub fn new(input: Input) -> Result<Self> {
        let mut reader = Self {
            input,
            is_big_endian: false,
            interfaces: Vec::new(),
        };
        reader.next_block()?;
        Ok(reader)
    }

    pub fn next_packet(&mut self) -> Result<Option<Packet>> {
        while !self.input.fill_buf()?.is_empty() {
            let (kind, body) = self.next_block()?;
            let word = |at| self.number(&body, at, 4);
            let (interface, length, captured, data_at) = match kind {
                ENHANCED_PACKET => (word(0)?, word(16)?, word(12)?, 20),
                OBSOLETE_PACKET => (self.number(&body, 0, 2)?, word(16)?, word(12)?, 20),
                SIMPLE_PACKET => (
                    0,
                    word(0)?,
                    self.interface(0)?.snap_length.min(body.len() - 4),
                    4,
                ),
                INTERFACE => {
                    let link = (self.number(&body, 0, 2)? as u32).into();
                    // Zero is no limit.
                    let snap_length = Some(word(4)?)
                        .filter(|&bytes| bytes > 0)
                        .unwrap_or(usize::MAX);
                    self.interfaces.push(Interface { link, snap_length });
                    continue;
                }
                _ => continue,
            };
            let bytes = body.get(data_at..data_at + captured.min(length));
            return Ok(Some(Packet {
                link: self.interface(interface)?.link,
                bytes: bytes.context("a packet is longer than its block")?.into(),
                length,
            }));
        }
        Ok(None)
    }

    fn interface(&self, number: usize) -> Result<&Interface> {
        self.interfaces.get(number).context("an unknown interface")
    }

    /// Its type, and what lies between its two lengths.
    fn next_block(&mut self) -> Result<(u32, Vec<u8>)> {
        let mut block = vec![0; SMALLEST_BLOCK];
        self.input.read_exact(&mut block)?;
        let kind = self.number(&block, 0, 4)? as u32;
        if kind == SECTION {
            self.interfaces.clear();
            self.is_big_endian = match &block[8..] {
                mark if mark == BYTE_ORDER_MARK.to_be_bytes() => true,
                mark if mark == BYTE_ORDER_MARK.to_le_bytes() => false,
                _ => bail!("a section has no byte order mark"),
            };
        }
        let length = self.number(&block, 4, 4)?;
        ensure!(
            (SMALLEST_BLOCK..=LARGEST_BLOCK).contains(&length),
            "a block claims {length} bytes"
        );
        block.resize(length, 0);
        self.input.read_exact(&mut block[SMALLEST_BLOCK..])?;
        ensure!(
            self.number(&block, length - 4, 4)? == length,
            "a block's two lengths differ"
        );
        Ok((kind, block[8..length - 4].to_vec()))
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
