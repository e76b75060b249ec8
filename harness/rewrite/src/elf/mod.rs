//! The parts of an ELF file that neither linker tells us about.

pub mod btf_ext;
mod modern;
mod patch;
mod tail_calls;

pub use modern::{modernised, with_sections_renamed};
pub use tail_calls::{TailCall, declared_tail_calls, slot_in_section_name};

use anyhow::{Context, Result, bail};
use object::{
    File, Object as _, ObjectSection, ObjectSymbol, RelocationTarget, SectionKind, SymbolIndex,
    SymbolKind,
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

#[derive(Debug)]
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

/// Fails if some code calls a function in a program's section, as if it were a subprogram.
/// libbpf refuses that too, but aya-obj points the call at another function.
pub fn refuse_calls_to_programs(name: &str, bytes: &[u8]) -> Result<()> {
    let file = parse(bytes)?;
    for section in file.sections() {
        if section.kind() != SectionKind::Text {
            continue;
        }
        for (offset, relocation) in section.relocations() {
            if let RelocationTarget::Symbol(symbol) = relocation.target()
                && let Some(called) = called_program(&file, symbol, section.data_range(offset, 8)?)
            {
                bail!(
                    "{name} calls {called}, which has a section of its own as a program does: a function that is called must have no SEC()"
                );
            }
        }
    }
    Ok(())
}

/// A static function is called by its section's symbol, with its place in the instruction.
fn called_program(file: &File, symbol: SymbolIndex, call: Option<&[u8]>) -> Option<String> {
    let symbol = file.symbol_by_index(symbol).ok()?;
    let section = file.section_by_index(symbol.section_index()?).ok()?;
    let section_name = section.name().ok()?;
    if section.kind() != SectionKind::Text || section_name.starts_with(".text") {
        return None;
    }
    let distance = i64::from(i32::from_le_bytes(*call?.last_chunk()?));
    let address = symbol.address().wrapping_add_signed((distance + 1) * 8);
    let mut functions = file.symbols().filter(|other| {
        other.kind() == SymbolKind::Text && other.section_index() == symbol.section_index()
    });
    let function = functions.find(|function| function.address() == address);
    Some(match function.unwrap_or(symbol).name() {
        Ok(name) if !name.is_empty() => name.into(),
        _ => format!("a function in {section_name}"),
    })
}
