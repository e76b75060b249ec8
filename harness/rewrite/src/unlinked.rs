//! Decodes an object's programs for the bytecode passes, without a loader or a kernel.
//!
//! Where a loader would put a map's descriptor or a kfunc's id, this puts the symbol's index.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, bail, ensure};
use libbpf_rs::btf::types::Struct;
use libbpf_sys as k;
use object::{
    File, Object as _, ObjectSection, ObjectSymbol, SectionIndex, Symbol, SymbolIndex, SymbolKind,
};

use crate::btf::{Btf, text};
use crate::bytecode::helpers::SKB_KFUNCS;
use crate::bytecode::op::{Relocation, xdp_md};
use crate::bytecode::{Bytecode, Encoded, Insn, LineInfo, ObjectSymbols, Refusal, intern};
use crate::definition::DeclaredMap;
use crate::elf::btf_ext::BtfExt;
use crate::elf::{self, DAMAGED, call_target};
use crate::lines::{explain, source_line};

pub(crate) const INSN_BYTES: usize = size_of::<Insn>();

pub(crate) struct UnlinkedProgram {
    pub code: Bytecode,
    /// The symbol of each function in `code`.
    pub functions: Vec<SymbolIndex>,
}

pub(crate) struct Unlinked<'o> {
    pub file: File<'o>,
    pub btf: Option<Btf>,
    pub ext: BtfExt,
    pub symbols: ObjectSymbols,
    /// The function that starts at each offset of a section.
    functions: HashMap<(SectionIndex, u64), SymbolIndex>,
    /// The target of the relocation at each offset of a section.
    targets: HashMap<(SectionIndex, u64), SymbolIndex>,
}

/// What an instruction refers to.
enum Reference {
    Function(SymbolIndex),
    Loader(Relocation),
}

impl<'o> Unlinked<'o> {
    pub fn new(bytes: &'o [u8]) -> Result<Self> {
        let file = elf::parse(bytes)?;
        let btf = elf::section_data(&file, ".BTF").map(Btf::parse);
        let btf = btf.transpose().context("its BTF is damaged")?;
        let ext = match file.section_by_name(".BTF.ext") {
            Some(section) if btf.is_some() => BtfExt::parse(section.data()?, Ok)?,
            _ => BtfExt::default(),
        };
        let functions = elf::functions(&file)
            .filter_map(|symbol| {
                Some(((symbol.section_index()?, symbol.address()), symbol.index()))
            })
            .collect();
        let mut targets = HashMap::new();
        for section in file.sections().filter(elf::is_code) {
            targets.extend(elf::relocations(&section).map(|(at, to)| ((section.index(), at), to)));
        }
        Ok(Self {
            symbols: symbols(&file, btf.as_ref()),
            file,
            btf,
            ext,
            functions,
            targets,
        })
    }

    pub fn explain(&self, refusal: Refusal) -> anyhow::Error {
        explain(&refusal, self.btf.as_ref())
    }

    /// As in " (my.c:12)", or nothing where the line isn't known.
    pub fn place(&self, line: Option<LineInfo>) -> String {
        let line = line
            .zip(self.btf.as_ref())
            .and_then(|(line, btf)| source_line(line, btf));
        line.map_or(String::new(), |line| format!(" ({})", line.place()))
    }

    /// Decodes the function `name` and all that it calls.
    pub fn program(&self, name: &str) -> Result<UnlinkedProgram> {
        let entry = elf::functions(&self.file).find(|symbol| symbol.name() == Ok(name));
        let entry = entry.with_context(|| format!("no program named {name}"))?;
        let mut functions = vec![entry.index()];
        let mut encoded = Encoded::default();
        let (mut calls, mut relocations) = (Vec::new(), BTreeMap::new());
        while let Some(&function) = functions.get(encoded.functions.len()) {
            for (at, reference) in self.append(function, &mut encoded)? {
                match reference {
                    Reference::Loader(relocation) => drop(relocations.insert(at, relocation)),
                    Reference::Function(callee) => calls.push((at, intern(&mut functions, callee))),
                }
            }
        }
        let starts = Vec::from_iter(encoded.functions.keys().copied());
        for (at, callee) in calls {
            encoded.insns[at].imm = starts[callee] as i32 - at as i32 - 1;
        }
        let mut code =
            Bytecode::decode_unlinked(&encoded, &relocations).map_err(|r| self.explain(r))?;
        ensure!(code.functions.len() == functions.len(), DAMAGED);
        for function in &mut code.functions {
            let known = self.btf.as_ref().zip(function.btf_type);
            function.is_global = known.is_some_and(|(btf, id)| btf.is_global_function(id));
        }
        Ok(UnlinkedProgram { code, functions })
    }

    /// Appends a function to `out`. Returns its references, by their offsets in `out`.
    fn append(&self, function: SymbolIndex, out: &mut Encoded) -> Result<Vec<(usize, Reference)>> {
        let symbol = self.file.symbol_by_index(function)?;
        let section = elf::section_of(&self.file, &symbol).context(DAMAGED)?;
        let bytes = section.data_range(symbol.address(), symbol.size())?;
        let bytes = bytes.filter(|b| b.len() >= INSN_BYTES).context(DAMAGED)?;
        let section_name = self.btf.as_ref().and_then(|btf| {
            let mut names = self.ext.functions.keys().map(|(name, _)| *name);
            names.find(|name| section.name() == Ok(&btf.string(*name)))
        });
        let key = |offset: u64| (section_name.unwrap_or(u32::MAX), offset as u32);
        let btf_type = self.ext.functions.get(&key(symbol.address()));
        out.functions
            .insert(out.insns.len(), btf_type.map(|[id]| *id));

        let mut references = Vec::new();
        let offsets = (0..).map(|index| symbol.address().wrapping_add(index * INSN_BYTES as u64));
        for (insn, offset) in bytes.chunks_exact(INSN_BYTES).zip(offsets) {
            let (at, mut insn) = (out.insns.len(), bytemuck::pod_read_unaligned(insn));
            if let Some(&line) = self.ext.lines.get(&key(offset)) {
                out.lines.insert(at, bytemuck::cast::<_, LineInfo>(line));
            }
            let reference = match self.ext.core.get(&key(offset)) {
                Some(&core) => self.resolve_core(core, &mut insn)?,
                None => self.resolve_symbol(section.index(), offset, &mut insn)?,
            };
            references.extend(reference.map(|reference| (at, reference)));
            out.insns.push(insn);
        }
        Ok(references)
    }

    fn resolve_symbol(
        &self,
        section: SectionIndex,
        offset: u64,
        insn: &mut Insn,
    ) -> Result<Option<Reference>> {
        let original @ Insn { code, imm, .. } = *insn;
        let is_call = u32::from(code) == k::BPF_JMP | k::BPF_CALL
            && u32::from(insn.regs >> 4) == k::BPF_PSEUDO_CALL;
        let function_at = |section, offset| {
            let function = (self.functions.get(&(section, offset)))
                .context("a call leads to no function: were its symbols stripped?")?;
            Ok(Some(Reference::Function(*function)))
        };
        let index = match self.targets.get(&(section, offset)) {
            Some(&index) => index,
            None if is_call => return function_at(section, call_target(offset, imm)),
            None => return Ok(None),
        };
        let symbol = self.file.symbol_by_index(index)?;
        let mut refer = |pseudo: u32, to: SymbolIndex| {
            insn.regs = (pseudo as u8) << 4 | original.regs & 0xf;
            insn.imm = to.0 as i32;
        };
        match elf::section_of(&self.file, &symbol).filter(elf::is_code) {
            Some(code) if is_call => function_at(code.index(), call_target(symbol.address(), imm)),
            Some(code) => {
                refer(k::BPF_PSEUDO_FUNC, index);
                let address = symbol.address().wrapping_add_signed(imm.into());
                function_at(code.index(), address)
            }
            None if is_call => {
                refer(k::BPF_PSEUDO_KFUNC_CALL, index);
                Ok(None)
            }
            None => {
                match self.map_at(symbol, imm) {
                    Some(map) => refer(k::BPF_PSEUDO_MAP_FD, map),
                    None => refer(k::BPF_PSEUDO_MAP_VALUE, index),
                }
                Ok(Some(Reference::Loader(Relocation::Symbol(index, original))))
            }
        }
    }

    /// A static map is relocated against its section, with an addend.
    fn map_at(&self, symbol: Symbol, addend: i32) -> Option<SymbolIndex> {
        let is_it =
            |map: &Symbol| (map.section(), map.address()) == (symbol.section(), addend as u64);
        let index = match symbol.kind() {
            SymbolKind::Section => elf::variables(&self.file).find(is_it)?.index(),
            _ => symbol.index(),
        };
        (self.symbols.map_types.contains_key(&(index.0 as i32))).then_some(index)
    }

    /// `xdp_md` is the same on every kernel, so a CO-RE relocation on it is resolved here. All
    /// others are left to the loader.
    fn resolve_core(&self, core: [u32; 3], insn: &mut Insn) -> Result<Option<Reference>> {
        let [root, access, kind] = core;
        let btf = self.btf.as_ref().context(DAMAGED)?;
        let root = btf.underlying(root.into());
        let Some(root) = root.filter(|root| without_flavour(&text(root.name())) == "xdp_md") else {
            return Ok(Some(Reference::Loader(Relocation::Core(core))));
        };
        let access = btf.string(access);
        let index = access.strip_prefix("0:").and_then(|i| i.parse().ok());
        let name = index.and_then(|i| Some(text(Struct::try_from(root).ok()?.get(i)?.name)));
        let fields = || xdp_md::FIELDS.split(' ');
        let field = fields().position(|known| name.as_deref() == Some(known));
        let value = match (kind, field, name) {
            (k::BPF_CORE_FIELD_BYTE_OFFSET, Some(field), _) => 4 * field,
            (k::BPF_CORE_FIELD_BYTE_OFFSET, None, Some(name)) => {
                bail!("tc has no counterpart to the xdp_md field {name}")
            }
            (k::BPF_CORE_FIELD_BYTE_SIZE, Some(_), _) => 4,
            (k::BPF_CORE_FIELD_EXISTS, ..) => field.is_some().into(),
            (k::BPF_CORE_TYPE_EXISTS, ..) => 1,
            (k::BPF_CORE_TYPE_SIZE, ..) => 4 * fields().count(),
            _ => bail!("it has a CO-RE relocation of kind {kind} on xdp_md, which tc doesn't have"),
        };
        match u32::from(insn.code & 0x07) {
            k::BPF_ALU | k::BPF_ALU64 | k::BPF_LD => insn.imm = value as i32,
            _ => insn.off = value as i16,
        }
        Ok(None)
    }
}

fn symbols(file: &File, btf: Option<&Btf>) -> ObjectSymbols {
    let mut out = ObjectSymbols::default();
    for map in DeclaredMap::all(file, btf) {
        out.map_types.insert(map.symbol, map.definition.map_type);
        out.key_bytes.insert(map.symbol, map.definition.key_bytes);
    }
    for symbol in file.symbols().filter(Symbol::is_undefined) {
        let name = symbol.name().unwrap_or_default();
        let kfunc = without_flavour(name);
        out.kfuncs
            .insert(kfunc.into(), (0, symbol.index().0 as i32));
        if let Some(count) = btf.and_then(|btf| btf.parameter_count(name)) {
            out.kfunc_arguments.insert(kfunc.into(), count);
        }
    }
    // An skb kfunc that the object doesn't declare gets the negated id of the XDP one.
    for (xdp, skb) in SKB_KFUNCS {
        if let Some(&(_, id)) = out.kfuncs.get(xdp) {
            out.kfuncs.entry(skb.into()).or_insert((0, -id));
        }
    }
    out
}

/// Strips a CO-RE flavour, which begins at a triple underscore, to get the kernel's name.
pub fn without_flavour(name: &str) -> &str {
    name.split("___").next().unwrap_or_default()
}
