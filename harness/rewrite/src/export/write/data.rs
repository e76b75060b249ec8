//! Copies everything but code: maps, globals, the licence and externs.

use std::collections::HashMap;

use anyhow::Result;
use libbpf_rs::btf::BtfKind;
use object::elf::{SHF_ALLOC, STB_WEAK};
use object::write::{SectionId, SymbolSection};
use object::{
    Object as _, ObjectSection, ObjectSymbol, RelocationTarget, SectionFlags, SectionIndex,
    SectionKind, Symbol, SymbolFlags, SymbolKind,
};

use super::{ALIGNMENT, Writer, copy_symbol, relocation};
use crate::bytecode::helpers::SKB_KFUNCS;
use crate::unlinked::without_flavour;

/// The new section for each data section of the original.
type SectionMap = HashMap<SectionIndex, SectionId>;

impl Writer<'_> {
    /// Copies maps, globals and the licence. DWARF is dropped, as it describes the old code.
    pub(super) fn copy_data(&mut self) -> Result<SectionMap> {
        use SectionKind::{Data, ReadOnlyData, ReadOnlyString, UninitializedData};
        let mut copied = SectionMap::new();
        for section in self.source.file.sections() {
            let is_loaded = matches!(section.flags(), SectionFlags::Elf { sh_flags } if sh_flags & u64::from(SHF_ALLOC) != 0);
            let kind = match section.kind() {
                UninitializedData => UninitializedData,
                Data | ReadOnlyData | ReadOnlyString => Data,
                _ => continue,
            };
            if !is_loaded || section.name()? == ".eh_frame" {
                continue;
            }
            let name = section.name()?;
            let id = self.out.add_section(Vec::new(), name.into(), kind);
            // Loaders recognise constants by the section's name, and all else by these flags.
            self.out.section_mut(id).flags = section.flags();
            if kind.is_bss() {
                let size = section.size().min(u32::MAX.into());
                self.out.append_section_bss(id, size, ALIGNMENT);
            } else {
                self.out.append_section_data(id, section.data()?, ALIGNMENT);
            }
            self.sections.insert(name.into(), id);
            copied.insert(section.index(), id);
        }
        for original in self.source.file.symbols() {
            let Some(&section) = original.section_index().and_then(|s| copied.get(&s)) else {
                continue;
            };
            let copy = copy_symbol(&original, SymbolKind::Data, SymbolSection::Section(section));
            let id = match original.kind() {
                SymbolKind::Section => self.out.section_symbol(section),
                _ => self.out.add_symbol(copy?),
            };
            self.symbols.insert(original.index(), id);
        }
        Ok(copied)
    }

    /// Copies unused ones too, since libbpf wants a symbol for every extern in the BTF.
    pub(super) fn copy_externs(&mut self) -> Result<()> {
        let externs = || self.source.file.symbols().filter(Symbol::is_undefined);
        let is_declared = |name| externs().any(|s| s.name().map(without_flavour) == Ok(name));
        for original in externs() {
            let mut copy = copy_symbol(&original, SymbolKind::Unknown, SymbolSection::Undefined)?;
            let name = original.name()?;
            let pair = SKB_KFUNCS
                .iter()
                .find(|(xdp, _)| *xdp == without_flavour(name));
            if let Some((xdp, skb)) = pair.filter(|(_, skb)| !is_declared(skb)) {
                let renamed = name.replacen(xdp, skb, 1);
                self.btf.rename(BtfKind::Func, name, &renamed)?;
                copy.name = renamed.into();
            }
            let id = self.out.add_symbol(copy);
            self.symbols.insert(original.index(), id);
        }
        Ok(())
    }

    /// The kernel then need not have the externs that only left-out programs used.
    pub(super) fn weaken_unused_externs(&mut self) {
        let externs = self.source.file.symbols().filter(Symbol::is_undefined);
        for unused in externs.filter(|symbol| !self.referenced.contains(&symbol.index())) {
            let symbol = self.out.symbol_mut(self.symbols[&unused.index()]);
            if let SymbolFlags::Elf { st_info, .. } = &mut symbol.flags {
                *st_info = STB_WEAK << 4 | *st_info & 0xf;
            }
        }
    }

    /// These initialise maps of maps and prog arrays. A left-out program's slot stays empty.
    pub(super) fn copy_data_relocations(&mut self, sections: &SectionMap) -> Result<()> {
        for (&index, &section) in sections {
            for (offset, original) in self.source.file.section_by_index(index)?.relocations() {
                if let RelocationTarget::Symbol(target) = original.target()
                    && let Some(&symbol) = self.symbols.get(&target)
                {
                    let copy = relocation(offset, symbol, original.flags());
                    self.out.add_relocation(section, copy)?;
                }
            }
        }
        Ok(())
    }
}
