//! Writes rewritten programs to a relocatable ELF file, with the original's data and BTF.

mod code;
mod data;
mod runtime;

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use libbpf_rs::btf::BtfKind;
use object::write::{self, SectionId, SymbolId, SymbolSection};
use object::{
    Architecture, BinaryFormat, Endianness, ObjectSymbol, RelocationFlags, SectionKind,
    SymbolFlags, SymbolIndex, SymbolKind, SymbolScope,
};

use super::manifest::{self, Manifest};
use crate::btf::Btf;
use crate::bytecode::op::Op;
use crate::elf::DAMAGED;
use crate::elf::btf_ext::BtfExt;
use crate::unlinked::{Unlinked, UnlinkedProgram};

const ALIGNMENT: u64 = 8;

/// A function in the new file.
#[derive(Clone, Copy)]
struct OutputFunction {
    section: SectionId,
    /// The section's name, as a BTF string offset.
    section_name: u32,
    offset: u64,
    symbol: SymbolId,
}

struct Writer<'w> {
    source: &'w Unlinked<'w>,
    out: write::Object<'static>,
    btf: Btf,
    ext: BtfExt,
    manifest: &'w Manifest,
    sections: HashMap<String, SectionId>,
    /// The new symbol for each symbol of the original.
    symbols: HashMap<SymbolIndex, SymbolId>,
    /// The new symbols for the map and the constants of `export.h`.
    runtime_symbols: HashMap<i32, SymbolId>,
    referenced: HashSet<SymbolIndex>,
    /// The first copy of each subprogram.
    written: HashMap<SymbolIndex, (Fingerprint, OutputFunction)>,
}

/// A function's ops in a form that compares across programs: callees are named by their symbols.
type Fingerprint = Vec<(Op, Option<SymbolIndex>)>;

/// Each program comes with the name of its section.
pub fn object(
    source: &Unlinked,
    programs: &[(&str, UnlinkedProgram)],
    manifest: &Manifest,
) -> Result<Vec<u8>> {
    let btf = source.btf.as_ref().map(Btf::to_bytes);
    let mut btf = btf.map_or_else(Btf::empty, |bytes| Btf::parse(&bytes))?;
    // The verifier recognises a global function's context argument by its struct's name.
    btf.rename(BtfKind::Struct, "xdp_md", "__sk_buff")?;
    let mut writer = Writer {
        source,
        out: write::Object::new(BinaryFormat::Elf, Architecture::Bpf, Endianness::Little),
        btf,
        ext: BtfExt::default(),
        manifest,
        sections: HashMap::new(),
        symbols: HashMap::new(),
        runtime_symbols: HashMap::new(),
        referenced: HashSet::new(),
        written: HashMap::new(),
    };
    let data_sections = writer.copy_data()?;
    writer.copy_externs()?;
    for (section, program) in programs {
        writer.add_program(section, program)?;
    }
    writer.copy_data_relocations(&data_sections)?;
    writer.weaken_unused_externs();
    let string_table = SectionKind::Elf(object::elf::SHT_STRTAB);
    for (name, kind, bytes) in [
        (".BTF", SectionKind::Other, writer.btf.to_bytes()),
        (".BTF.ext", SectionKind::Other, writer.ext.to_bytes()),
        (manifest::SECTION, string_table, manifest.to_bytes()?),
    ] {
        let section = writer.out.add_section(Vec::new(), name.into(), kind);
        writer.out.append_section_data(section, &bytes, 4);
    }
    Ok(writer.out.write()?)
}

impl Writer<'_> {
    /// Appends to a section, which is created on first use. Returns it and the bytes' offset.
    fn append(&mut self, name: &str, kind: SectionKind, bytes: &[u8]) -> (SectionId, u64) {
        let create = || self.out.add_section(Vec::new(), name.into(), kind);
        let id = *self.sections.entry(name.into()).or_insert_with(create);
        (id, self.out.append_section_data(id, bytes, ALIGNMENT))
    }
}

/// BPF keeps a relocation's addend in the bytes that it applies to.
fn relocation(offset: u64, symbol: SymbolId, flags: RelocationFlags) -> write::Relocation {
    write::Relocation {
        offset,
        symbol,
        addend: 0,
        flags,
    }
}

fn new_symbol(name: &str, kind: SymbolKind, section: SymbolSection) -> write::Symbol {
    write::Symbol {
        name: name.replace('\0', "").into(),
        value: 0,
        size: 0,
        kind,
        scope: SymbolScope::Compilation,
        weak: false,
        section,
        flags: SymbolFlags::None,
    }
}

/// Keeps the name, value, size, binding, type and visibility.
fn copy_symbol(
    original: &object::Symbol,
    kind: SymbolKind,
    section: SymbolSection,
) -> Result<write::Symbol> {
    let SymbolFlags::Elf { st_info, st_other } = original.flags() else {
        anyhow::bail!(DAMAGED);
    };
    Ok(write::Symbol {
        value: original.address(),
        size: original.size(),
        scope: match original.is_local() {
            true => SymbolScope::Compilation,
            false => SymbolScope::Dynamic,
        },
        flags: SymbolFlags::Elf { st_info, st_other },
        ..new_symbol(original.name()?, kind, section)
    })
}
