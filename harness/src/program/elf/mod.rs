//! The parts of an ELF file that neither linker tells us about.

pub mod btf_ext;
mod modern;
mod patch;
mod tail_calls;

pub use modern::{modernised, with_sections_renamed};
pub use tail_calls::{TailCall, declared_tail_calls, slot_in_section_name};

use anyhow::{Context, Result};
use object::{
    File, Object as _, ObjectSection, ObjectSymbol, RelocationTarget, SectionKind, SymbolKind,
};

pub const DAMAGED: &str = "the ELF file is truncated or damaged";
/// The kernel takes no larger value in an array.
const MOST_GLOBAL_BYTES: u64 = i32::MAX as u64;

pub fn parse(bytes: &[u8]) -> Result<File<'_>> {
    File::parse(bytes).ok().context(DAMAGED)
}

pub fn btf(bytes: &[u8]) -> Result<Option<&[u8]>> {
    Ok(parse(bytes)?
        .section_by_name(".BTF")
        .and_then(|section| section.data().ok()))
}

pub struct Global {
    pub name: String,
    pub section: String,
    pub offset: usize,
    pub size: usize,
}

impl Global {
    pub fn initial_value(&self, object: &[u8]) -> Result<Vec<u8>> {
        let file = parse(object)?;
        let section = file.section_by_name(&self.section).context(DAMAGED)?;
        let end = self
            .offset
            .checked_add(self.size)
            .filter(|&end| end as u64 <= section.size().min(MOST_GLOBAL_BYTES));
        let range = self.offset..end.context(DAMAGED)?;
        // A `.bss` has no bytes in the file.
        Ok(section
            .data()?
            .get(range)
            .map_or_else(|| vec![0; self.size], Vec::from))
    }
}

pub fn globals(bytes: &[u8]) -> Result<Vec<Global>> {
    let file = parse(bytes)?;
    let variables = file
        .symbols()
        .filter(|symbol| symbol.kind() == SymbolKind::Data);
    let globals = variables.filter_map(|symbol| {
        let section = file
            .section_by_index(symbol.section_index()?)
            .ok()?
            .name()
            .ok()?;
        [".data", ".rodata", ".bss"]
            .iter()
            .find(|prefix| section.starts_with(**prefix))?;
        let offset = symbol.address() as usize;
        let size = symbol.size() as usize;
        Some(Global {
            name: symbol.name().ok()?.into(),
            section: section.into(),
            offset,
            size,
        })
    });
    Ok(globals.collect())
}

/// Kfuncs, and whatever else the kernel is to supply.
pub fn undefined_symbols(bytes: &[u8]) -> Result<Vec<String>> {
    let file = parse(bytes)?;
    let undefined = file.symbols().filter(|symbol| symbol.is_undefined());
    Ok(undefined
        .filter_map(|symbol| Some(symbol.name().ok()?.to_string()))
        .collect())
}

/// A function in a program's section that some code calls, as if it were a subprogram.
pub fn called_program(bytes: &[u8]) -> Result<Option<String>> {
    let file = parse(bytes)?;
    let code = file
        .sections()
        .filter(|section| section.kind() == SectionKind::Text);
    let mut relocations = code.flat_map(|section| section.relocations());
    Ok(relocations.find_map(|(_, relocation)| {
        let RelocationTarget::Symbol(index) = relocation.target() else {
            return None;
        };
        let symbol = file.symbol_by_index(index).ok()?;
        let section = file.section_by_index(symbol.section_index()?).ok()?;
        let holds_programs =
            section.kind() == SectionKind::Text && !section.name().ok()?.starts_with(".text");
        holds_programs.then(|| symbol.name().unwrap_or_default().to_string())
    }))
}
