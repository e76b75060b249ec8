//! Places each function, with its type, lines and relocations.

use anyhow::{Context, Result};
use libbpf_sys as k;
use object::elf::{R_BPF_64_32, R_BPF_64_64};
use object::write::{self, SymbolId, SymbolSection};
use object::{Object as _, ObjectSymbol, RelocationFlags, SectionKind, SymbolIndex, SymbolKind};

use super::{ALIGNMENT, Outline, Placed, Writer, like, symbol};
use crate::bytecode::op::{Op, Target};
use crate::bytecode::{Encoded, Function, Insn};
use crate::unlinked::{INSN_BYTES, Program};

const SUBPROGRAMS: &str = ".text";

impl Writer<'_> {
    /// The rewrite of a subprogram depends on what its callers pass. So a program shares those
    /// that an earlier one wrote only if all of its own are the same, and else gets copies.
    pub(super) fn add_program(&mut self, section: &str, program: &Program) -> Result<()> {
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
        let section = *self.sections.entry(section_name.into()).or_insert_with(|| {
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
            } else if op.is_wide() && op.src != 0 {
                (insn.regs, insn.imm) = (op.dst, 0);
                Some(self.own_symbol(op.imm)?)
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
                self.add_relocation(place.section, offset, symbol, flags)?;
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
