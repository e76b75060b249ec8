//! Patches an object so that libbpf and aya-obj accept it.

use anyhow::{Context, Result};
use object::elf::{self, EM_BPF, EM_NONE, STB_GLOBAL, STT_FUNC, STT_OBJECT};
use object::{File, LittleEndian as LE, Object as _, ObjectSection, ObjectSymbol, Pod, SymbolKind};

use super::btf_ext::BtfExt;
use super::{DAMAGED, holds_programs, is_code, parse, section_name, section_of};
use crate::btf::Btf;

/// `LIBBPF_PIN_BY_NAME`, the highest `pinning` value that libbpf knows.
const PIN_BY_NAME: u32 = 1;

/// A copy of a little-endian ELF64 file, with bounds-checked access to its structs.
struct ElfEditor(Vec<u8>);

impl ElfEditor {
    fn entry<T: Pod>(&mut self, table_offset: u64, index: usize) -> Result<&mut T> {
        let offset = (table_offset as usize).saturating_add(index * size_of::<T>());
        let entry = object::from_bytes_mut(self.0.get_mut(offset..).context(DAMAGED)?);
        Ok(entry.ok().context(DAMAGED)?.0)
    }

    fn header(&mut self) -> Result<&mut elf::FileHeader64<LE>> {
        self.entry(0, 0)
    }

    fn section_header(&mut self, index: usize) -> Result<&mut elf::SectionHeader64<LE>> {
        let table_offset = self.header()?.e_shoff.get(LE);
        self.entry(table_offset, index)
    }

    /// Appends `data` to the file, and points the section at it.
    fn replace_section(&mut self, index: usize, data: &[u8]) -> Result<()> {
        let offset = self.0.len().next_multiple_of(8);
        let header = self.section_header(index)?;
        header.sh_offset.set(LE, offset as u64);
        header.sh_size.set(LE, data.len() as u64);
        self.0.resize(offset, 0);
        self.0.extend(data);
        Ok(())
    }
}

/// Returns the object as a current clang would write it for libbpf, and the maps that this unpins.
pub fn normalized(bytes: &[u8]) -> Result<(Vec<u8>, Vec<String>)> {
    let file = parse(bytes)?;
    let mut out = ElfEditor(bytes.to_vec());
    if !file.is_64() || !file.is_little_endian() {
        return Ok((out.0, Vec::new()));
    }
    // LLVM wrote EM_NONE until BPF was assigned a machine number.
    if out.header()?.e_machine.get(LE) == EM_NONE {
        out.header()?.e_machine.set(LE, EM_BPF);
    }
    complete_symbols(&file, &mut out)?;
    let unpinned = clear_unknown_pinning(&file, &mut out)?;
    Ok((out.0, unpinned))
}

/// Up to clang 7, a symbol has no type or size, and extends to the next one. Cilium's programs are
/// static, which libbpf refuses.
fn complete_symbols(file: &File, out: &mut ElfEditor) -> Result<()> {
    let Some((table, _)) = file.section_by_name(".symtab").and_then(|s| s.file_range()) else {
        return Ok(());
    };
    let is_label =
        |name: &str| name.is_empty() || name.starts_with("LBB") || name.starts_with(".L");
    let mut symbols = Vec::from_iter(file.symbols().filter(|symbol| {
        symbol.section_index().is_some()
            && symbol.kind() != SymbolKind::Section
            && !is_label(symbol.name().unwrap_or_default())
    }));
    symbols.sort_by_key(|symbol| (symbol.section_index().map(|s| s.0), symbol.address()));

    for siblings in symbols.chunk_by(|a, b| a.section() == b.section()) {
        let section = section_of(file, &siblings[0]).context(DAMAGED)?;
        let has_code = is_code(&section);
        // Among typed symbols, an untyped one is an assembly label.
        let is_old = siblings.iter().all(|s| s.kind() == SymbolKind::Unknown);
        for symbol in siblings {
            let entry: &mut elf::Sym64<LE> = out.entry(table, symbol.index().0)?;
            if is_old {
                let start = symbol.address();
                let next = siblings.get(siblings.partition_point(|s| s.address() <= start));
                let end = next.map_or(section.size(), |next| next.address());
                entry.st_size.set(LE, end.saturating_sub(start));
                entry.st_info |= if has_code { STT_FUNC } else { STT_OBJECT };
            }
            if holds_programs(&section) && entry.st_info == STT_FUNC {
                entry.st_info |= STB_GLOBAL << 4;
            }
        }
    }
    Ok(())
}

/// Both loaders refuse an unknown `pinning` value, such as Cilium's. Returns the maps that had one.
fn clear_unknown_pinning(file: &File, out: &mut ElfEditor) -> Result<Vec<String>> {
    let mut unpinned = Vec::new();
    let (Some(section), Some(mut btf)) = (file.section_by_name(".BTF"), Btf::of_file(file)) else {
        return Ok(unpinned);
    };
    let is_map = |symbol: &object::Symbol| section_name(file, symbol) == Some(".maps");
    for symbol in file.symbols().filter(is_map) {
        let name = symbol.name()?;
        if btf.map_field(name, "pinning") > Some(PIN_BY_NAME) {
            btf.zero_map_field(name, "pinning")?;
            unpinned.push(name.into());
        }
    }
    if !unpinned.is_empty() {
        out.replace_section(section.index().0, &btf.to_bytes())?;
    }
    Ok(unpinned)
}

/// Returns a copy in which each of `sections` is named `classifier/N`.
///
/// aya-obj refuses section names that it doesn't know, including `tc`. The program type that it
/// infers is never used. `.BTF.ext` refers to sections by name, so it is updated too.
pub fn with_sections_renamed(bytes: &[u8], sections: &[&str]) -> Result<Vec<u8>> {
    let file = parse(bytes)?;
    let mut out = ElfEditor(bytes.to_vec());
    let new_name = |name: &str| {
        let index = sections.iter().position(|known| *known == name)?;
        Some(format!("classifier/{index}"))
    };

    let shstrtab = object::SectionIndex(out.header()?.e_shstrndx.get(LE).into());
    let mut names = file.section_by_index(shstrtab)?.data()?.to_vec();
    for section in file.sections() {
        if let Some(name) = new_name(section.name()?) {
            let header = out.section_header(section.index().0)?;
            header.sh_name.set(LE, names.len() as u32);
            names.extend(name.bytes().chain([0]));
        }
    }
    out.replace_section(shstrtab.0, &names)?;

    if let [Some(types), Some(ext)] = [".BTF", ".BTF.ext"].map(|name| file.section_by_name(name)) {
        let mut btf = Btf::parse(types.data()?)?;
        let tables = BtfExt::parse(ext.data()?, |old| {
            new_name(&btf.string(old)).map_or(Ok(old), |new| btf.add_string(&new))
        })?;
        out.replace_section(types.index().0, &btf.to_bytes())?;
        out.replace_section(ext.index().0, &tables.to_bytes())?;
    }
    Ok(out.0)
}
