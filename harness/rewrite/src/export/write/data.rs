//! Carries over what isn't code: maps, globals, the licence and the kernel's symbols.

use anyhow::Result;
use libbpf_rs::btf::BtfKind;
use object::elf::{SHF_ALLOC, STB_WEAK};
use object::write::{SectionId, SymbolSection};
use object::{
    Object as _, ObjectSection, ObjectSymbol, RelocationTarget, SectionFlags, SectionIndex,
    SectionKind, SymbolFlags, SymbolKind,
};

use super::{ALIGNMENT, Writer, like};
use crate::bytecode::to_tc::KFUNC_TWINS;
use crate::unlinked::without_flavour;

impl Writer<'_> {
    /// Maps, globals and the licence. DWARF would describe code that is gone.
    pub(super) fn copy_data(&mut self) -> Result<Vec<(SectionIndex, SectionId)>> {
        let mut copied = Vec::new();
        for section in self.source.file.sections() {
            let is_loaded = matches!(section.flags(), SectionFlags::Elf { sh_flags } if sh_flags & u64::from(SHF_ALLOC) != 0);
            let kind = match section.kind() {
                SectionKind::UninitializedData => SectionKind::UninitializedData,
                SectionKind::Data | SectionKind::ReadOnlyData | SectionKind::ReadOnlyString => {
                    SectionKind::Data
                }
                _ => continue,
            };
            if !is_loaded || section.name()? == ".eh_frame" {
                continue;
            }
            let id = self
                .out
                .add_section(Vec::new(), section.name()?.into(), kind);
            // Loaders tell constants by the name, and the rest by these flags.
            self.out.section_mut(id).flags = section.flags();
            if kind.is_bss() {
                self.out
                    .append_section_bss(id, section.size().min(u32::MAX.into()), ALIGNMENT);
            } else {
                self.out.append_section_data(id, section.data()?, ALIGNMENT);
            }
            self.sections.insert(section.name()?.into(), id);
            copied.push((section.index(), id));
        }
        for original in self.source.file.symbols() {
            let Some(&(_, section)) = copied
                .iter()
                .find(|(index, _)| Some(*index) == original.section_index())
            else {
                continue;
            };
            let id = match original.kind() {
                SymbolKind::Section => self.out.section_symbol(section),
                _ => self.out.add_symbol(like(
                    &original,
                    SymbolKind::Data,
                    SymbolSection::Section(section),
                )?),
            };
            self.symbols.insert(original.index(), id);
        }
        Ok(copied)
    }

    /// All of them, as libbpf wants a symbol for each that the BTF declares.
    pub(super) fn copy_externs(&mut self) -> Result<()> {
        let externs = || {
            self.source
                .file
                .symbols()
                .filter(|symbol| symbol.is_undefined())
        };
        let is_declared =
            |name: &str| externs().any(|symbol| symbol.name().map(without_flavour) == Ok(name));
        for original in externs() {
            let mut copy = like(&original, SymbolKind::Unknown, SymbolSection::Undefined)?;
            let name = original.name()?;
            let twin = KFUNC_TWINS
                .iter()
                .find(|(xdp, skb)| *xdp == without_flavour(name) && !is_declared(skb));
            if let Some((xdp, skb)) = twin {
                let renamed = name.replacen(xdp, skb, 1);
                self.btf.rename(BtfKind::Func, name, &renamed)?;
                copy.name = renamed.into();
            }
            self.symbols
                .insert(original.index(), self.out.add_symbol(copy));
        }
        Ok(())
    }

    /// So that a kernel needn't have what only the programs that were left out called.
    pub(super) fn weaken_unused_externs(&mut self) {
        for original in self
            .source
            .file
            .symbols()
            .filter(|symbol| symbol.is_undefined())
        {
            if !self.used_externs.contains(&original.index().0)
                && let SymbolFlags::Elf { st_info, .. } =
                    &mut self.out.symbol_mut(self.symbols[&original.index()]).flags
            {
                *st_info = STB_WEAK << 4 | *st_info & 0xf;
            }
        }
    }

    /// They fill maps of maps and program arrays. A program that was left out leaves its slot empty.
    pub(super) fn copy_data_relocations(
        &mut self,
        sections: &[(SectionIndex, SectionId)],
    ) -> Result<()> {
        for &(index, section) in sections {
            for (offset, relocation) in self.source.file.section_by_index(index)?.relocations() {
                if let RelocationTarget::Symbol(target) = relocation.target()
                    && let Some(&symbol) = self.symbols.get(&target)
                {
                    self.add_relocation(section, offset, symbol, relocation.flags())?;
                }
            }
        }
        Ok(())
    }
}
