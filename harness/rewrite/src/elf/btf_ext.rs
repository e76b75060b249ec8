//! Reads and writes `.BTF.ext`: func info, line info and CO-RE relocations.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::DAMAGED;

const MAGIC_AND_VERSION: u32 = 0x0001_eb9f;
const HEADER_BYTES: u32 = 32;

/// Keyed by the section's name, as a BTF string offset, and the instruction's byte offset there.
pub type InfoTable<const WORDS: usize> = BTreeMap<(u32, u32), [u32; WORDS]>;

#[derive(Default)]
pub struct BtfExt {
    /// `bpf_func_info`: the type id.
    pub functions: InfoTable<1>,
    /// `bpf_line_info`: the file name, the line's text, and its number and column.
    pub lines: InfoTable<3>,
    /// `bpf_core_relo`: the type id, the access string and the kind.
    pub core: InfoTable<3>,
}

impl BtfExt {
    /// Each section name is passed through `rename`.
    pub fn parse(bytes: &[u8], mut rename: impl FnMut(u32) -> Result<u32>) -> Result<Self> {
        Ok(Self {
            functions: read(bytes, 0, &mut rename)?,
            lines: read(bytes, 1, &mut rename)?,
            core: read(bytes, 2, &mut rename)?,
        })
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut header = vec![MAGIC_AND_VERSION, HEADER_BYTES];
        let mut body = Vec::new();
        for table in [
            words(&self.functions),
            words(&self.lines),
            words(&self.core),
        ] {
            header.extend([4 * body.len() as u32, 4 * table.len() as u32]);
            body.extend(table);
        }
        bytemuck::cast_slice(&[header, body].concat()).to_vec()
    }
}

fn read<const WORDS: usize>(
    bytes: &[u8],
    index: usize,
    mut rename: impl FnMut(u32) -> Result<u32>,
) -> Result<InfoTable<WORDS>> {
    let slice = |at: usize, length| bytes.get(at..at + length).context(DAMAGED);
    let word = |at| slice(at, 4).map(|word| bytemuck::pod_read_unaligned::<u32>(word) as usize);
    let (header_bytes, field) = (word(4)?, 8 + 8 * index);
    let mut table = InfoTable::new();
    // An old header ends before the CO-RE table's offset and length.
    if field >= header_bytes || word(field + 4)? == 0 {
        return Ok(table);
    }
    let start = header_bytes + word(field)?;
    let (end, record_bytes) = (start + word(field + 4)?, word(start)?);
    ensure!(record_bytes > 4 * WORDS, DAMAGED);
    let mut at = start + 4;
    while at < end {
        let (section, count) = (rename(word(at)? as u32)?, word(at + 4)?);
        at += 8;
        for _ in 0..count {
            let record = bytemuck::pod_read_unaligned(slice(at + 4, 4 * WORDS)?);
            table.insert((section, word(at)? as u32), record);
            at += record_bytes;
        }
    }
    Ok(table)
}

fn words<const WORDS: usize>(table: &InfoTable<WORDS>) -> Vec<u32> {
    if table.is_empty() {
        return Vec::new();
    }
    let mut words = vec![4 + 4 * WORDS as u32];
    for records in table.iter().collect_vec().chunk_by(|a, b| a.0.0 == b.0.0) {
        words.extend([records[0].0.0, records.len() as u32]);
        for ((_, offset), record) in records {
            words.push(*offset);
            words.extend(*record);
        }
    }
    words
}
