//! Writes rewritten programs into a relocatable ELF file, with the data and the BTF of the original.

mod code;
mod data;
mod own;

use std::collections::{BTreeMap, BTreeSet, HashMap};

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
use crate::unlinked::{Program, Unlinked};

const ALIGNMENT: u64 = 8;

/// A function in the new file.
#[derive(Clone, Copy)]
struct Placed {
    section: SectionId,
    /// The section's name in the BTF strings.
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
    sections: BTreeMap<String, SectionId>,
    own_symbols: BTreeMap<i32, SymbolId>,
    symbols: HashMap<SymbolIndex, SymbolId>,
    used_externs: BTreeSet<usize>,
    /// Each subprogram as it was first written, with its callees' symbols.
    written: HashMap<SymbolIndex, (Outline, Placed)>,
}

/// A function's ops, with the original's symbol in place of each index of a function.
type Outline = Vec<(Op, Option<SymbolIndex>)>;

/// Each program comes with the name of its section.
pub fn object(
    source: &Unlinked,
    programs: &[(&str, Program)],
    manifest: &Manifest,
) -> Result<Vec<u8>> {
    let mut btf = match &source.btf {
        Some(btf) => Btf::parse(&btf.to_bytes())?,
        None => Btf::empty()?,
    };
    // The verifier knows a global function's context argument by this name.
    btf.rename(BtfKind::Struct, "xdp_md", "__sk_buff")?;
    let mut writer = Writer {
        source,
        out: write::Object::new(BinaryFormat::Elf, Architecture::Bpf, Endianness::Little),
        btf,
        ext: BtfExt::default(),
        manifest,
        sections: BTreeMap::new(),
        own_symbols: BTreeMap::new(),
        symbols: HashMap::new(),
        used_externs: BTreeSet::new(),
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
    /// BPF keeps a relocation's addend in the bytes that it applies to.
    fn add_relocation(
        &mut self,
        section: SectionId,
        offset: u64,
        symbol: SymbolId,
        flags: RelocationFlags,
    ) -> Result<()> {
        let relocation = write::Relocation {
            offset,
            symbol,
            addend: 0,
            flags,
        };
        Ok(self.out.add_relocation(section, relocation)?)
    }
}

fn symbol(name: &str, kind: SymbolKind, section: SymbolSection) -> write::Symbol {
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

/// With the same name, binding, type and visibility.
fn like(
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
        scope: if original.is_local() {
            SymbolScope::Compilation
        } else {
            SymbolScope::Dynamic
        },
        flags: SymbolFlags::Elf { st_info, st_other },
        ..symbol(original.name()?, kind, section)
    })
}
