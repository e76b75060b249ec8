//! Writes each function, with its BTF type, line info and relocations.

use anyhow::{Context, Result};
use libbpf_sys as k;
use object::elf::{R_BPF_64_32, R_BPF_64_64};
use object::write::{SymbolId, SymbolSection};
use object::{
    Object as _, ObjectSymbol, RelocationFlags, SectionKind, SymbolIndex, SymbolKind, SymbolScope,
};

use super::{Fingerprint, OutputFunction, Writer, copy_symbol, new_symbol, relocation};
use crate::bytecode::op::{BranchTarget, Op, Relocation};
use crate::bytecode::{Encoded, Function, Insn};
use crate::unlinked::{INSN_BYTES, UnlinkedProgram};

impl Writer<'_> {
    /// A subprogram's rewrite depends on what its callers pass. So a program shares subprograms
    /// with earlier programs only if all of them came out the same, and otherwise gets copies.
    pub(super) fn add_program(&mut self, section: &str, program: &UnlinkedProgram) -> Result<()> {
        let UnlinkedProgram { code, functions } = program;
        let prints = Vec::from_iter(code.functions.iter().map(|f| fingerprint(f, functions)));
        let can_share = functions.iter().zip(&prints).skip(1).all(|(symbol, own)| {
            let first = self.written.get(symbol);
            first.is_none_or(|(first, _)| Some(first) == own.as_ref())
        });

        let encoded = code.encode().map_err(|r| self.source.explain(r))?;
        let entry = self.source.file.symbol_by_index(functions[0])?.name()?;
        let (mut outputs, mut to_fill) = (Vec::new(), Vec::new());
        for (index, (&start, print)) in encoded.functions.keys().zip(prints).enumerate() {
            let (function, original) = (&code.functions[index], functions.get(index).copied());
            let earlier = original.and_then(|symbol| self.written.get(&symbol));
            if let Some(&(_, shared)) = earlier.filter(|_| can_share) {
                outputs.push(shared);
                continue;
            }
            let original = original.filter(|_| earlier.is_none());
            let name = format!("{entry}_part{index}");
            let section = (index == 0).then_some(section);
            let output = self.declare(function, section, original, &name)?;
            if let Some(original) = original {
                self.symbols.insert(original, output.symbol);
                // A function that calls a shim has no fingerprint. An empty one matches nothing.
                let print = print.unwrap_or_default();
                self.written.insert(original, (print, output));
            }
            outputs.push(output);
            to_fill.push((function, start, output));
        }
        for (function, start, output) in to_fill {
            self.fill(function, &encoded, start, output, &outputs)?;
        }
        Ok(())
    }

    /// Reserves room for a function, and gives it the original's symbol or else `name`.
    fn declare(
        &mut self,
        function: &Function,
        program_section: Option<&str>,
        original: Option<SymbolIndex>,
        name: &str,
    ) -> Result<OutputFunction> {
        let section_name = program_section.unwrap_or(".text");
        let size = function.offsets(0)[function.ops.len()] * INSN_BYTES;
        let (section, offset) = self.append(section_name, SectionKind::Text, &vec![0; size]);
        let (kind, within) = (SymbolKind::Text, SymbolSection::Section(section));
        let mut symbol = match original {
            Some(index) => copy_symbol(&self.source.file.symbol_by_index(index)?, kind, within)?,
            None => new_symbol(name, kind, within),
        };
        // A copy of one of the program's own global functions is static.
        let is_added_global = function.is_global && function.btf_type.is_none();
        if is_added_global {
            symbol.scope = SymbolScope::Dynamic;
        }
        (symbol.value, symbol.size) = (offset, size as u64);

        // The kernel allows a tail call from a subprogram only if every function has a BTF type.
        let section_name = self.btf.add_string(section_name)?;
        // A mangled Rust symbol isn't a C identifier, as BTF requires.
        let name = String::from_utf8_lossy(&symbol.name);
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let context = (program_section.is_some() || is_added_global).then_some(c"__sk_buff");
        let id = match original.and(function.btf_type) {
            Some(id) => id,
            None => self.btf.add_function(&name, context)?,
        };
        let key = (section_name, offset as u32);
        self.ext.functions.insert(key, [id]);
        Ok(OutputFunction {
            section,
            section_name,
            offset,
            symbol: self.out.add_symbol(symbol),
        })
    }

    /// Writes the instructions, which begin at `start` in `encoded`, and their relocations.
    fn fill(
        &mut self,
        function: &Function,
        encoded: &Encoded,
        start: usize,
        output: OutputFunction,
        callees: &[OutputFunction],
    ) -> Result<()> {
        let offsets = function.offsets(0);
        let mut insns = encoded.insns[start..][..offsets[function.ops.len()]].to_vec();
        let has_lines = !self.source.ext.lines.is_empty();
        for (op, at) in function.ops.iter().zip(offsets) {
            let offset = output.offset + (at * INSN_BYTES) as u64;
            let key = (output.section_name, offset as u32);
            if let Some(&line) = encoded.lines.get(&(start + at)).filter(|_| has_lines) {
                self.ext.lines.insert(key, bytemuck::cast(line));
            }
            if let Some(Relocation::Core(core)) = op.relocation {
                self.ext.core.insert(key, core);
            }
            if let Some(symbol) = self.unlink(op, &mut insns[at], callees)? {
                let r_type = if op.is_call() {
                    R_BPF_64_32
                } else {
                    R_BPF_64_64
                };
                let relocation = relocation(offset, symbol, RelocationFlags::Elf { r_type });
                self.out.add_relocation(output.section, relocation)?;
            }
        }
        let bytes: &[u8] = bytemuck::cast_slice(&insns);
        let section = self.out.section_mut(output.section).data_mut();
        section[output.offset as usize..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    /// Puts `insn` in the form that clang emits. Returns the symbol to relocate it against, if any.
    fn unlink(
        &mut self,
        op: &Op,
        insn: &mut Insn,
        callees: &[OutputFunction],
    ) -> Result<Option<SymbolId>> {
        let original = if let BranchTarget::Function(index) = op.target {
            // A global function is referred to by its symbol, and a static one by section and offset.
            let callee = callees[index];
            let (symbol, offset) = match self.out.symbol(callee.symbol).is_local() {
                true => (self.out.section_symbol(callee.section), callee.offset),
                false => (callee.symbol, 0),
            };
            if op.is_call() {
                insn.imm = offset as i32 / INSN_BYTES as i32 - 1;
            } else {
                (insn.regs, insn.imm) = (insn.regs & 0xf, offset as i32);
            }
            return Ok(Some(symbol));
        } else if op.is_kfunc_call() {
            (insn.regs, insn.off, insn.imm) = ((k::BPF_PSEUDO_CALL as u8) << 4, 0, -1);
            SymbolIndex(op.imm.unsigned_abs() as usize)
        } else if let Some(Relocation::Symbol(symbol, original)) = op.relocation {
            *insn = original;
            symbol
        } else if op.is_wide() && op.src != 0 {
            (insn.regs, insn.imm) = (insn.regs & 0xf, 0);
            return self.runtime_symbol(op.imm).map(Some);
        } else {
            return Ok(None);
        };
        self.referenced.insert(original);
        self.symbols.get(&original).copied().map(Some).context(
            "an instruction refers to a symbol that is neither a map, a global nor the kernel's",
        )
    }
}

/// `None` if it calls a function that the rewrite added.
fn fingerprint(function: &Function, symbols: &[SymbolIndex]) -> Option<Fingerprint> {
    let of_op = |mut op: Op| {
        let BranchTarget::Function(callee) = op.target else {
            return Some((op, None));
        };
        (op.target, op.imm) = (BranchTarget::None, 0);
        Some((op, Some(*symbols.get(callee)?)))
    };
    function.ops.iter().copied().map(of_op).collect()
}
