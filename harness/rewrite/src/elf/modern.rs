//! Brings an object into the form that the linkers expect.

use anyhow::Result;
use object::elf::{EM_BPF, EM_NONE, STB_GLOBAL, STT_FUNC, STT_OBJECT};
use object::{Object as _, ObjectSection, ObjectSymbol, SectionKind, SymbolKind};

use super::parse;
use super::patch::{E_MACHINE, E_SHSTRNDX, Patch, ST_INFO, ST_SIZE, SYMBOL_BYTES};
use crate::btf::Btf;

/// The only way of pinning that libbpf knows.
const PIN_BY_NAME: u32 = 1;

/// The same object as a current clang would have written it for libbpf, and the maps that this unpins.
pub fn modernised(bytes: &[u8]) -> Result<(Vec<u8>, Vec<String>)> {
    let file = parse(bytes)?;
    let mut out = Patch(bytes.to_vec());
    if !file.is_64() || !file.is_little_endian() {
        return Ok((out.0, Vec::new()));
    }
    // LLVM wrote this until BPF had a number.
    if out.get::<2>(E_MACHINE)? == usize::from(EM_NONE) {
        out.put::<2>(E_MACHINE, EM_BPF.into())?;
    }
    complete_symbols(&file, &mut out)?;
    let unpinned = forget_pinning(&file, &mut out)?;
    Ok((out.0, unpinned))
}

/// Up to clang 7, a symbol has no type and no size, and reaches to the next. And Cilium makes its
/// programs static, which libbpf refuses.
fn complete_symbols(file: &object::File, out: &mut Patch) -> Result<()> {
    let Some((table, _)) = file
        .section_by_name(".symtab")
        .and_then(|section| section.file_range())
    else {
        return Ok(());
    };
    let is_label =
        |name: &str| name.is_empty() || name.starts_with("LBB") || name.starts_with(".L");
    let mut symbols = Vec::new();
    for symbol in file.symbols() {
        if let Some(section) = symbol.section_index()
            && symbol.kind() != SymbolKind::Section
            && !is_label(symbol.name().unwrap_or_default())
        {
            symbols.push((section.0, symbol.address(), symbol));
        }
    }
    symbols.sort_by_key(|&(section, address, _)| (section, address));

    for in_section in symbols.chunk_by(|a, b| a.0 == b.0) {
        let section = file.section_by_index(object::SectionIndex(in_section[0].0))?;
        let is_code = section.kind() == SectionKind::Text;
        let holds_programs = is_code && !section.name()?.starts_with(".text");
        // Beside symbols that have a type, one without is a label in assembly.
        let is_old = in_section
            .iter()
            .all(|(.., symbol)| symbol.kind() == SymbolKind::Unknown);
        for (_, address, symbol) in in_section {
            let at = (table as usize).saturating_add(symbol.index().0 * SYMBOL_BYTES);
            let mut info = out.get::<1>(at.saturating_add(ST_INFO))? as u8;
            if is_old {
                let next =
                    in_section.get(in_section.partition_point(|(_, other, _)| other <= address));
                let end = next.map_or(section.size(), |(_, next, _)| *next);
                out.put::<8>(at + ST_SIZE, end.saturating_sub(*address) as usize)?;
                info |= if is_code { STT_FUNC } else { STT_OBJECT };
            }
            if holds_programs && info == STT_FUNC {
                info |= STB_GLOBAL << 4;
            }
            out.put::<1>(at + ST_INFO, info.into())?;
        }
    }
    Ok(())
}

/// The linkers refuse a way of pinning that they don't know, such as Cilium's. Returns the maps that had one.
fn forget_pinning(file: &object::File, out: &mut Patch) -> Result<Vec<String>> {
    let mut unpinned = Vec::new();
    let (Some(maps), Some(types)) = (file.section_by_name(".maps"), file.section_by_name(".BTF"))
    else {
        return Ok(unpinned);
    };
    let Ok(mut btf) = Btf::parse(types.data()?) else {
        return Ok(unpinned);
    };
    for symbol in file
        .symbols()
        .filter(|symbol| symbol.section_index() == Some(maps.index()))
    {
        let name = symbol.name()?;
        let is_unknown = btf
            .map_field(name, "pinning")
            .is_some_and(|way| way > PIN_BY_NAME);
        if is_unknown && btf.zero_map_field(name, "pinning")? {
            unpinned.push(name.into());
        }
    }
    if !unpinned.is_empty() {
        out.replace_section(types.index().0, &btf.to_bytes())?;
    }
    Ok(unpinned)
}

/// A copy in which each of `sections` is called `classifier/N`.
///
/// aya-obj refuses section names that it doesn't know, `tc` among them. The program type
/// that it infers is never used. `.BTF.ext` refers to sections by name, so it follows.
pub fn with_sections_renamed(bytes: &[u8], sections: &[&str]) -> Result<Vec<u8>> {
    let file = parse(bytes)?;
    let mut out = Patch(bytes.to_vec());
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
            out.put::<4>(out.header(section.index().0)?, names.len())?;
            names.extend(name.bytes().chain([0]));
        }
    }
    out.replace_section(names_index, &names)?;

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
        out.replace_section(types.index().0, &btf.to_bytes())?;
        out.replace_section(ext.index().0, &tables.0)?;
    }
    Ok(out.0)
}
