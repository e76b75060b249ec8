//! Reads the symbols, sections and relocations of a BPF ELF file.

pub(crate) mod btf_ext;
mod normalize;
mod tail_calls;

pub(crate) use normalize::normalized;
pub use normalize::with_sections_renamed;
pub(crate) use tail_calls::slot_in_section_name;
pub use tail_calls::{TailCall, declared_tail_calls};

use anyhow::{Context, Result, bail};
use object::{
    File, Object as _, ObjectSection, ObjectSymbol, RelocationTarget, Section, SectionKind, Symbol,
    SymbolIndex, SymbolKind,
};

pub const DAMAGED: &str = "the ELF file is truncated or damaged";
/// The largest value size that `array_map_alloc_check` accepts.
const MAX_GLOBAL_BYTES: u64 = i32::MAX as u64;

pub(crate) fn parse(bytes: &[u8]) -> Result<File<'_>> {
    File::parse(bytes).ok().context(DAMAGED)
}

pub fn btf(bytes: &[u8]) -> Result<Option<&[u8]>> {
    Ok(section_data(&parse(bytes)?, ".BTF"))
}

pub(crate) fn section_data<'o>(file: &File<'o>, name: &str) -> Option<&'o [u8]> {
    file.section_by_name(name)?.data().ok()
}

pub(crate) fn section_of<'o, 'f>(file: &'f File<'o>, symbol: &Symbol) -> Option<Section<'o, 'f>> {
    file.section_by_index(symbol.section_index()?).ok()
}

pub(crate) fn section_name<'o>(file: &File<'o>, symbol: &Symbol) -> Option<&'o str> {
    section_of(file, symbol)?.name().ok()
}

pub(crate) fn is_code(section: &Section) -> bool {
    section.kind() == SectionKind::Text
}

/// Subprograms are in `.text`. Every other code section holds programs.
pub(crate) fn holds_programs(section: &Section) -> bool {
    is_code(section) && !section.name().is_ok_and(|name| name.starts_with(".text"))
}

pub(crate) fn functions<'o, 'f>(file: &'f File<'o>) -> impl Iterator<Item = Symbol<'o, 'f>> {
    file.symbols().filter(|s| s.kind() == SymbolKind::Text)
}

pub(crate) fn variables<'o, 'f>(file: &'f File<'o>) -> impl Iterator<Item = Symbol<'o, 'f>> {
    file.symbols().filter(|s| s.kind() == SymbolKind::Data)
}

/// Yields the offset and the target of each relocation.
pub(crate) fn relocations(section: &Section) -> impl Iterator<Item = (u64, SymbolIndex)> {
    let relocations = section.relocations();
    relocations.filter_map(|(offset, relocation)| match relocation.target() {
        RelocationTarget::Symbol(symbol) => Some((offset, symbol)),
        _ => None,
    })
}

/// A call's immediate counts instructions from the one after `base`.
pub(crate) fn call_target(base: u64, imm: i32) -> u64 {
    base.wrapping_add_signed((i64::from(imm) + 1) * 8)
}

#[derive(Debug, Clone)]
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
        let end = self.offset.checked_add(self.size);
        let end = end.filter(|&end| end as u64 <= section.size().min(MAX_GLOBAL_BYTES));
        let bytes = section.data()?.get(self.offset..end.context(DAMAGED)?);
        // A `.bss` has no bytes in the file.
        Ok(bytes.map_or_else(|| vec![0; self.size], Vec::from))
    }
}

pub fn globals(bytes: &[u8]) -> Result<Vec<Global>> {
    const PREFIXES: [&str; 3] = [".data", ".rodata", ".bss"];
    let file = parse(bytes)?;
    let is_data = |section: &&str| PREFIXES.iter().any(|prefix| section.starts_with(prefix));
    let globals = variables(&file).filter_map(|symbol| {
        Some(Global {
            name: symbol.name().ok()?.into(),
            section: section_name(&file, &symbol).filter(is_data)?.into(),
            offset: symbol.address() as usize,
            size: symbol.size() as usize,
        })
    });
    Ok(globals.collect())
}

/// The names of its externs: kfuncs, ksyms and Kconfig values.
pub fn undefined_symbols(bytes: &[u8]) -> Result<Vec<String>> {
    let file = parse(bytes)?;
    let externs = file.symbols().filter(Symbol::is_undefined);
    Ok(externs.flat_map(|s| s.name().map(String::from)).collect())
}

/// Fails if a function in a program's section is called as a subprogram. libbpf refuses that too,
/// but aya-obj silently links the call to another function.
pub fn refuse_calls_to_programs(name: &str, bytes: &[u8]) -> Result<()> {
    let file = parse(bytes)?;
    for section in file.sections().filter(is_code) {
        for (offset, symbol) in relocations(&section) {
            if let Some(called) = called_program(&file, symbol, section.data_range(offset, 8)?) {
                bail!(
                    "{name} calls {called}, which has a section of its own as a program does: a function that is called must have no SEC()"
                );
            }
        }
    }
    Ok(())
}

/// A call to a static function is relocated against the section, with the offset in the immediate.
fn called_program(file: &File, symbol: SymbolIndex, call: Option<&[u8]>) -> Option<String> {
    let symbol = file.symbol_by_index(symbol).ok()?;
    let section = section_of(file, &symbol).filter(holds_programs)?;
    let address = call_target(symbol.address(), i32::from_le_bytes(*call?.last_chunk()?));
    let is_callee = |f: &Symbol| (f.section(), f.address()) == (symbol.section(), address);
    match functions(file).find(is_callee).unwrap_or(symbol).name() {
        Ok(name) if !name.is_empty() => Some(name.into()),
        _ => Some(format!("a function in {}", section.name().ok()?)),
    }
}
