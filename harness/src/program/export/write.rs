//! Writes rewritten programs into a relocatable ELF file, with the data and the BTF of the original.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Context, Result};
use libbpf_sys as k;
use object::elf::{R_BPF_64_32, R_BPF_64_64, SHF_ALLOC, STB_WEAK};
use object::write::{self, SectionId, SymbolId, SymbolSection};
use object::{
    Architecture, BinaryFormat, Endianness, Object as _, ObjectSection, ObjectSymbol,
    RelocationFlags, RelocationTarget, SectionFlags, SectionIndex, SectionKind, SymbolFlags,
    SymbolIndex, SymbolKind, SymbolScope,
};

use crate::bytecode::op::{Op, Target};
use crate::bytecode::to_tc::KFUNC_TWINS;
use crate::bytecode::{Encoded, Function, Insn};
use crate::program::elf::DAMAGED;
use crate::program::elf::btf_ext::BtfExt;
use crate::program::unlinked::{INSN_BYTES, Program, Unlinked, without_flavour};
use crate::sys::btf::Btf;

const SUBPROGRAMS: &str = ".text";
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
    code_sections: BTreeMap<String, SectionId>,
    symbols: HashMap<SymbolIndex, SymbolId>,
    used_externs: BTreeSet<usize>,
    /// Each subprogram as it was first written, with its callees' symbols.
    written: HashMap<SymbolIndex, (Outline, Placed)>,
}

/// A function's ops, with the original's symbol in place of each index of a function.
type Outline = Vec<(Op, Option<SymbolIndex>)>;

/// Each program comes with the name of its section.
pub fn object(source: &Unlinked, programs: &[(&str, Program)]) -> Result<Vec<u8>> {
    let mut btf = match &source.btf {
        Some(btf) => Btf::parse(&btf.to_bytes())?,
        None => Btf::empty()?,
    };
    // The verifier knows a global function's context argument by this name.
    btf.rename(k::BTF_KIND_STRUCT, "xdp_md", "__sk_buff")?;
    let mut writer = Writer {
        source,
        out: write::Object::new(BinaryFormat::Elf, Architecture::Bpf, Endianness::Little),
        btf,
        ext: BtfExt::default(),
        code_sections: BTreeMap::new(),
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
    for (name, bytes) in [
        (".BTF", writer.btf.to_bytes()),
        (".BTF.ext", writer.ext.to_bytes()),
    ] {
        let section = writer
            .out
            .add_section(Vec::new(), name.into(), SectionKind::Other);
        writer.out.append_section_data(section, &bytes, 4);
    }
    Ok(writer.out.write()?)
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

impl Writer<'_> {
    /// Maps, globals and the licence. DWARF would describe code that is gone.
    fn copy_data(&mut self) -> Result<Vec<(SectionIndex, SectionId)>> {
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
    fn copy_externs(&mut self) -> Result<()> {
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
                self.btf.rename(k::BTF_KIND_FUNC, name, &renamed)?;
                copy.name = renamed.into();
            }
            self.symbols
                .insert(original.index(), self.out.add_symbol(copy));
        }
        Ok(())
    }

    /// So that a kernel needn't have what only the programs that were left out called.
    fn weaken_unused_externs(&mut self) {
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
    fn copy_data_relocations(&mut self, sections: &[(SectionIndex, SectionId)]) -> Result<()> {
        for &(index, section) in sections {
            for (offset, relocation) in self.source.file.section_by_index(index)?.relocations() {
                if let RelocationTarget::Symbol(target) = relocation.target()
                    && let Some(&symbol) = self.symbols.get(&target)
                {
                    let flags = relocation.flags();
                    self.out.add_relocation(
                        section,
                        write::Relocation {
                            offset,
                            symbol,
                            addend: 0,
                            flags,
                        },
                    )?;
                }
            }
        }
        Ok(())
    }

    /// The rewrite of a subprogram depends on what its callers pass. So a program shares those
    /// that an earlier one wrote only if all of its own are the same, and else gets copies.
    fn add_program(&mut self, section: &str, program: &Program) -> Result<()> {
        let functions = &program.code.functions;
        let outlines: Vec<Option<Outline>> = functions
            .iter()
            .map(|function| outline(function, &program.functions))
            .collect();
        let subprograms = || program.functions.iter().zip(&outlines).skip(1);
        let can_share = subprograms().all(|(symbol, own)| {
            self.written
                .get(symbol)
                .is_none_or(|(first, _)| Some(first) == own.as_ref())
        });

        let encoded = program
            .code
            .encode()
            .map_err(|refusal| self.source.explain(&refusal))?;
        let mut bounds: Vec<usize> = encoded.functions.keys().copied().collect();
        bounds.push(encoded.insns.len());
        let entry = self
            .source
            .file
            .symbol_by_index(program.functions[0])?
            .name()?;
        let mut placed = Vec::new();
        let mut new = Vec::new();
        for (index, function) in functions.iter().enumerate() {
            let original = program.functions.get(index).copied();
            let earlier = original
                .and_then(|symbol| self.written.get(&symbol))
                .map(|(_, place)| *place);
            if let (Some(place), true) = (earlier, can_share) {
                placed.push(place);
                continue;
            }
            let original = original.filter(|_| earlier.is_none());
            let section = if index == 0 { section } else { SUBPROGRAMS };
            let place = self.place(
                section,
                bounds[index + 1] - bounds[index],
                original,
                &format!("{entry}_part{index}"),
            )?;
            self.add_type(
                place,
                function.btf_type.filter(|_| original.is_some()),
                index == 0,
            )?;
            if let Some(original) = original {
                self.symbols.insert(original, place.symbol);
                // One that calls a shim has no outline, and an empty one equals none.
                self.written.insert(
                    original,
                    (outlines[index].clone().unwrap_or_default(), place),
                );
            }
            placed.push(place);
            new.push(index);
        }
        for index in new {
            self.fill(
                &functions[index],
                &encoded,
                bounds[index],
                placed[index],
                &placed,
            )?;
        }
        Ok(())
    }

    /// Makes room for a function, and gives it the original's symbol or else `name`.
    fn place(
        &mut self,
        section_name: &str,
        insns: usize,
        original: Option<SymbolIndex>,
        name: &str,
    ) -> Result<Placed> {
        let section = *self
            .code_sections
            .entry(section_name.into())
            .or_insert_with(|| {
                self.out
                    .add_section(Vec::new(), section_name.into(), SectionKind::Text)
            });
        let size = insns * INSN_BYTES;
        let offset = self
            .out
            .append_section_data(section, &vec![0; size], ALIGNMENT);
        let within = SymbolSection::Section(section);
        let named = match original {
            Some(index) => like(
                &self.source.file.symbol_by_index(index)?,
                SymbolKind::Text,
                within,
            )?,
            None => symbol(name, SymbolKind::Text, within),
        };
        let symbol = self.out.add_symbol(write::Symbol {
            value: offset,
            size: size as u64,
            ..named
        });
        Ok(Placed {
            section,
            section_name: self.btf.add_string(section_name)?,
            offset,
            symbol,
        })
    }

    /// The kernel takes a tail call from a subprogram only where every function has a type.
    fn add_type(&mut self, place: Placed, own: Option<u32>, is_entry: bool) -> Result<()> {
        let name = String::from_utf8_lossy(&self.out.symbol(place.symbol).name);
        // A Rust symbol is no C identifier.
        let name = name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        let id = match own {
            Some(id) => id,
            None if is_entry => self.btf.add_program(&name, "__sk_buff")?,
            None => self.btf.add_static_function(&name)?,
        };
        self.ext
            .functions
            .insert((place.section_name, place.offset as u32), [id]);
        Ok(())
    }

    /// Writes the instructions, which begin at `start` in `encoded`, and their relocations.
    fn fill(
        &mut self,
        function: &Function,
        encoded: &Encoded,
        start: usize,
        place: Placed,
        callees: &[Placed],
    ) -> Result<()> {
        let mut insns: Vec<Insn> = Vec::new();
        for op in &function.ops {
            let (at, offset) = (
                start + insns.len(),
                place.offset + (insns.len() * INSN_BYTES) as u64,
            );
            let key = (place.section_name, offset as u32);
            let mut insn = encoded.insns[at];
            if let Some(line) = encoded.lines.get(&at).filter(|_| self.source.has_lines()) {
                self.ext
                    .lines
                    .insert(key, [line.file, line.text, line.line_col]);
            }
            let relocation = op
                .relocation
                .map(|index| self.source.relocations[index as usize])
                .unwrap_or_default();
            self.ext
                .core
                .extend(relocation.core.map(|core| (key, core)));
            let target = if let Target::Function(callee) = op.target {
                Some(self.refer_to_function(callees[callee], &mut insn, op.is_call()))
            } else if op.is_kfunc_call() {
                insn = Insn {
                    regs: (k::BPF_PSEUDO_CALL as u8) << 4,
                    off: 0,
                    imm: -1,
                    ..insn
                };
                Some(self.refer_to(SymbolIndex(op.imm.unsigned_abs() as usize))?)
            } else if let Some((symbol, original)) = relocation.symbol {
                insn = original;
                Some(self.refer_to(symbol)?)
            } else {
                None
            };
            if let Some(symbol) = target {
                let flags = RelocationFlags::Elf {
                    r_type: if op.is_call() {
                        R_BPF_64_32
                    } else {
                        R_BPF_64_64
                    },
                };
                self.out.add_relocation(
                    place.section,
                    write::Relocation {
                        offset,
                        symbol,
                        addend: 0,
                        flags,
                    },
                )?;
            }
            insns.push(insn);
            insns.extend(op.is_wide().then(|| encoded.insns[at + 1]));
        }
        let bytes: &[u8] = bytemuck::cast_slice(&insns);
        self.out.section_mut(place.section).data_mut()[place.offset as usize..][..bytes.len()]
            .copy_from_slice(bytes);
        Ok(())
    }

    fn refer_to(&mut self, original: SymbolIndex) -> Result<SymbolId> {
        self.used_externs.insert(original.0);
        self.symbols.get(&original).copied().context(
            "an instruction refers to a symbol that is neither a map, a global nor the kernel's",
        )
    }

    /// As clang does: a global function by its symbol, and a static one by its offset in the section.
    fn refer_to_function(&mut self, callee: Placed, insn: &mut Insn, is_call: bool) -> SymbolId {
        let (symbol, offset) = if self.out.symbol(callee.symbol).is_local() {
            (
                self.out.section_symbol(callee.section),
                callee.offset as i32,
            )
        } else {
            (callee.symbol, 0)
        };
        if is_call {
            insn.imm = offset / INSN_BYTES as i32 - 1;
        } else {
            (insn.regs, insn.imm) = (insn.regs & 0xf, offset);
        }
        symbol
    }
}

/// `None` if it calls a function that the rewrite added.
fn outline(function: &Function, symbols: &[SymbolIndex]) -> Option<Outline> {
    let of_op = |op: &Op| match op.target {
        Target::Function(index) => Some((
            Op {
                target: Target::None,
                imm: 0,
                ..*op
            },
            Some(*symbols.get(index)?),
        )),
        _ => Some((*op, None)),
    };
    function.ops.iter().map(of_op).collect()
}
