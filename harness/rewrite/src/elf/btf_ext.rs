//! The `.BTF.ext` section: each instruction's function type, source line and CO-RE relocation.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use super::DAMAGED;
use super::patch::Patch;

const MAGIC_AND_VERSION: u32 = 0x0001_eb9f;
const HEADER_BYTES: usize = 32;

/// Records by their section's name, as an offset in the BTF strings, and their byte in that section.
pub type Table<const WORDS: usize> = BTreeMap<(u32, u32), [u32; WORDS]>;

#[derive(Default)]
pub struct BtfExt {
    /// The function's type.
    pub functions: Table<1>,
    /// The file's name, the line's text, and its number and column.
    pub lines: Table<3>,
    /// The type, the access string and the kind.
    pub core: Table<3>,
}

impl BtfExt {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let bytes = Patch(bytes.into());
        Ok(Self {
            functions: read(&bytes, 0)?,
            lines: read(&bytes, 1)?,
            core: read(&bytes, 2)?,
        })
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let tables = [
            words_of(&self.functions),
            words_of(&self.lines),
            words_of(&self.core),
        ];
        let mut words = vec![MAGIC_AND_VERSION, HEADER_BYTES as u32];
        let mut offset = 0;
        for table in &tables {
            let bytes = 4 * table.len() as u32;
            words.extend([offset, bytes]);
            offset += bytes;
        }
        words.extend(tables.concat());
        words.into_iter().flat_map(u32::to_le_bytes).collect()
    }
}

/// An old header has no place for the third table.
fn read<const WORDS: usize>(bytes: &Patch, number: usize) -> Result<Table<WORDS>> {
    let word = |at: usize| bytes.get::<4>(at);
    let (header_bytes, field) = (word(4)?, 8 + 8 * number);
    let mut table = Table::new();
    if field >= header_bytes || word(field + 4)? == 0 {
        return Ok(table);
    }
    let start = header_bytes + word(field)?;
    let (end, record_bytes) = (start + word(field + 4)?, word(start)?);
    ensure!(record_bytes > 4 * WORDS, DAMAGED);
    let mut at = start + 4;
    while at < end {
        let (section, count) = (word(at)? as u32, word(at + 4)?);
        at += 8;
        for _ in 0..count {
            let mut record = [0; WORDS];
            for (index, place) in record.iter_mut().enumerate() {
                *place = word(at + 4 + 4 * index)? as u32;
            }
            table.insert((section, word(at)? as u32), record);
            at += record_bytes;
        }
    }
    Ok(table)
}

fn words_of<const WORDS: usize>(table: &Table<WORDS>) -> Vec<u32> {
    if table.is_empty() {
        return Vec::new();
    }
    let records: Vec<_> = table.iter().collect();
    let mut words = vec![4 + 4 * WORDS as u32];
    for in_section in records.chunk_by(|a, b| a.0.0 == b.0.0) {
        words.extend([in_section[0].0.0, in_section.len() as u32]);
        for ((_, offset), record) in in_section {
            words.push(*offset);
            words.extend(*record);
        }
    }
    words
}
