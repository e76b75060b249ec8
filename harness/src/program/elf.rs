//! The parts of an ELF file that neither linker tells us about.

use anyhow::{Context, Result};
use object::{File, Object as _, ObjectSection, ObjectSymbol, RelocationTarget, SymbolKind};

use crate::sys::btf::Btf;

pub const DAMAGED: &str = "the ELF file is truncated or damaged";

// Offsets and sizes in ELF64's file header and section headers.
const E_SHOFF: usize = 0x28;
const E_SHSTRNDX: usize = 0x3e;
const SECTION_HEADER_BYTES: usize = 64;
const SH_OFFSET: usize = 24;
const SH_SIZE: usize = 32;

pub fn parse(bytes: &[u8]) -> Result<File<'_>> {
    File::parse(bytes).ok().context(DAMAGED)
}

pub struct Global {
    pub name: String,
    pub section: String,
    pub offset: usize,
    pub size: usize,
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

/// A function in a program array.
#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct TailCall {
    pub map: String,
    pub index: u32,
    pub function: String,
}

/// The entries that the source gives its program arrays with `.values = { ... }`.
pub fn declared_tail_calls(bytes: &[u8]) -> Result<Vec<TailCall>> {
    let file = parse(bytes)?;
    let (Some(maps), Some(btf)) = (file.section_by_name(".maps"), file.section_by_name(".BTF"))
    else {
        return Ok(Vec::new());
    };
    let btf = Btf::parse(btf.data()?)?;
    let slots = maps.relocations().filter_map(|(offset, relocation)| {
        let RelocationTarget::Symbol(target) = relocation.target() else {
            return None;
        };
        let function = file
            .symbol_by_index(target)
            .ok()
            .filter(|s| s.kind() == SymbolKind::Text)?;
        let in_maps = file
            .symbols()
            .filter(|symbol| symbol.section_index() == Some(maps.index()));
        let map = in_maps.filter(|s| s.kind() == SymbolKind::Data && s.address() <= offset);
        let map = map.max_by_key(|symbol| symbol.address())?;
        let values = btf.member_offset(libbpf_sys::BTF_KIND_VAR, map.name().ok()?, "values")?;
        let index = (offset - map.address()).checked_sub(values)? / 8;
        let map = map.name().ok()?.into();
        let function = function.name().ok()?.into();
        Some(TailCall {
            map,
            index: index as u32,
            function,
        })
    });
    Ok(slots.collect())
}

/// A copy in which each of `sections` is called `classifier/N`.
///
/// aya-obj refuses section names that it doesn't know, `tc` among them. The program type
/// that it infers is never used. `.BTF.ext` refers to sections by name, so it follows.
pub fn with_sections_renamed(bytes: &[u8], sections: &[&str]) -> Result<Vec<u8>> {
    let file = parse(bytes)?;
    let mut out = Patch(bytes.to_vec());
    let table = out.get::<8>(E_SHOFF)?;
    let header = |index: usize| table.saturating_add(index * SECTION_HEADER_BYTES);
    let new_name = |name: &str| {
        sections
            .iter()
            .position(|known| *known == name)
            .map(|n| format!("classifier/{n}"))
    };

    let names_index = out.get::<2>(E_SHSTRNDX)?;
    let mut names = file
        .section_by_index(object::SectionIndex(names_index))?
        .data()?
        .to_vec();
    for section in file.sections() {
        if let Some(name) = new_name(section.name()?) {
            out.put::<4>(header(section.index().0), names.len())?;
            names.extend(name.bytes().chain([0]));
        }
    }
    out.replace_section(header(names_index), &names)?;

    if let (Some(types), Some(ext)) = (
        file.section_by_name(".BTF"),
        file.section_by_name(".BTF.ext"),
    ) {
        let mut btf = Btf::parse(types.data()?)?;
        let mut tables = Patch(ext.data()?.to_vec());
        for at in tables.section_names_in_btf_ext()? {
            if let Some(name) = new_name(&btf.string(tables.get::<4>(at)? as u32)) {
                tables.put::<4>(at, btf.add_string(&name)? as usize)?;
            }
        }
        out.replace_section(header(types.index().0), &btf.to_bytes())?;
        out.replace_section(header(ext.index().0), &tables.0)?;
    }
    Ok(out.0)
}

/// Bounds-checked edits to little-endian fields of `N` bytes.
struct Patch(Vec<u8>);

impl Patch {
    fn get<const N: usize>(&self, at: usize) -> Result<usize> {
        let field = self.0.get(at..at.saturating_add(N)).context(DAMAGED)?;
        Ok(field
            .iter()
            .rev()
            .fold(0, |value, &byte| value << 8 | usize::from(byte)))
    }

    fn put<const N: usize>(&mut self, at: usize, value: usize) -> Result<()> {
        let field = self.0.get_mut(at..at.saturating_add(N)).context(DAMAGED)?;
        field.copy_from_slice(&value.to_le_bytes()[..N]);
        Ok(())
    }

    fn replace_section(&mut self, header: usize, data: &[u8]) -> Result<()> {
        self.0.resize(self.0.len().next_multiple_of(8), 0);
        self.put::<8>(header.saturating_add(SH_OFFSET), self.0.len())?;
        self.put::<8>(header.saturating_add(SH_SIZE), data.len())?;
        self.0.extend(data);
        Ok(())
    }

    /// The function, line and CO-RE tables each hold a run of records per section.
    fn section_names_in_btf_ext(&self) -> Result<Vec<usize>> {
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
