//! Edits an ELF file in place.

use anyhow::{Context, Result};

use super::DAMAGED;

// Offsets and sizes in ELF64's file header, section headers and symbols.
pub const E_MACHINE: usize = 0x12;
const E_SHOFF: usize = 0x28;
pub const E_SHSTRNDX: usize = 0x3e;
const SECTION_HEADER_BYTES: usize = 64;
const SH_OFFSET: usize = 24;
const SH_SIZE: usize = 32;
pub const SYMBOL_BYTES: usize = 24;
pub const ST_INFO: usize = 4;
pub const ST_SIZE: usize = 16;

/// Bounds-checked edits to little-endian fields of `N` bytes.
pub struct Patch(pub Vec<u8>);

impl Patch {
    pub fn get<const N: usize>(&self, at: usize) -> Result<usize> {
        let field = self.0.get(at..at.saturating_add(N)).context(DAMAGED)?;
        Ok(field
            .iter()
            .rev()
            .fold(0, |value, &byte| value << 8 | usize::from(byte)))
    }

    pub fn put<const N: usize>(&mut self, at: usize, value: usize) -> Result<()> {
        let field = self.0.get_mut(at..at.saturating_add(N)).context(DAMAGED)?;
        field.copy_from_slice(&value.to_le_bytes()[..N]);
        Ok(())
    }

    /// Where a section's header begins, with the offset of its name.
    pub fn header(&self, section: usize) -> Result<usize> {
        Ok(self
            .get::<8>(E_SHOFF)?
            .saturating_add(section * SECTION_HEADER_BYTES))
    }

    pub fn replace_section(&mut self, section: usize, data: &[u8]) -> Result<()> {
        let header = self.header(section)?;
        self.0.resize(self.0.len().next_multiple_of(8), 0);
        self.put::<8>(header.saturating_add(SH_OFFSET), self.0.len())?;
        self.put::<8>(header.saturating_add(SH_SIZE), data.len())?;
        self.0.extend(data);
        Ok(())
    }

    /// The function, line and CO-RE tables each hold a run of records per section.
    pub fn section_names_in_btf_ext(&self) -> Result<Vec<usize>> {
        let header_bytes = self.get::<4>(4)?;
        let mut names = Vec::new();
        for field in (8..header_bytes.min(32)).step_by(8) {
            let start = header_bytes + self.get::<4>(field)?;
            let mut at = start + 4;
            let end = start + self.get::<4>(field + 4)?;
            while at < end {
                names.push(at);
                at = (at + 8).saturating_add(self.get::<4>(start)? * self.get::<4>(at + 4)?);
            }
        }
        Ok(names)
    }
}
