//! An object's programs as code for the bytecode passes, without a linker or a kernel.
//!
//! Where a linker would put a map's descriptor or a kfunc's id, this puts its symbol's index.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use libbpf_rs::btf::BtfKind;
use libbpf_rs::btf::types::Struct;
use libbpf_sys as k;
use object::{
    File, Object as _, ObjectSection, ObjectSymbol, RelocationTarget, SectionIndex, SectionKind,
    Symbol, SymbolIndex, SymbolKind,
};

use crate::Definition;
use crate::btf::{Btf, text};
use crate::bytecode::to_tc::KFUNC_TWINS;
use crate::bytecode::{Code, Encoded, Insn, Line, Refusal, Symbols};
use crate::definition::entry_sizes;
use crate::elf::btf_ext::BtfExt;
use crate::elf::{self, DAMAGED};
use crate::lines::{explain, source_line};

pub const INSN_BYTES: usize = size_of::<Insn>();
/// Each is four bytes.
const XDP_MD_FIELDS: [&str; 6] = [
    "data",
    "data_end",
    "data_meta",
    "ingress_ifindex",
    "rx_queue_index",
    "egress_ifindex",
];

/// A section, and a byte in it.
type Place = (usize, u64);

/// What a loader is to do to one instruction.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Relocation {
    /// The map or variable whose address it loads, and the instruction as the file has it.
    pub symbol: Option<(SymbolIndex, Insn)>,
    pub core: Option<[u32; 3]>,
}

pub struct Program {
    pub code: Code,
    /// The symbol of each of its functions.
    pub functions: Vec<SymbolIndex>,
}

pub struct Unlinked<'o> {
    pub file: File<'o>,
    pub btf: Option<Btf>,
    /// What `Op::relocation` counts in.
    pub relocations: Vec<Relocation>,
    ext: BtfExt,
    functions: BTreeMap<Place, SymbolIndex>,
    targets: BTreeMap<Place, SymbolIndex>,
}

impl<'o> Unlinked<'o> {
    pub fn new(bytes: &'o [u8]) -> Result<Self> {
        let file = elf::parse(bytes)?;
        let btf = elf::btf(bytes)?
            .map(Btf::parse)
            .transpose()
            .context("its BTF is damaged")?;
        let ext = match file.section_by_name(".BTF.ext") {
            Some(section) if btf.is_some() => BtfExt::parse(section.data()?)?,
            _ => BtfExt::default(),
        };
        let functions = file
            .symbols()
            .filter(|symbol| symbol.kind() == SymbolKind::Text);
        let functions = functions
            .filter_map(|symbol| {
                Some((
                    (symbol.section_index()?.0, symbol.address()),
                    symbol.index(),
                ))
            })
            .collect();
        let mut targets = BTreeMap::new();
        for section in file
            .sections()
            .filter(|section| section.kind() == SectionKind::Text)
        {
            for (offset, relocation) in section.relocations() {
                if let RelocationTarget::Symbol(symbol) = relocation.target() {
                    targets.insert((section.index().0, offset), symbol);
                }
            }
        }
        Ok(Self {
            file,
            btf,
            relocations: Vec::new(),
            ext,
            functions,
            targets,
        })
    }

    pub fn has_lines(&self) -> bool {
        !self.ext.lines.is_empty()
    }

    pub fn explain(&self, refusal: &Refusal) -> anyhow::Error {
        explain(refusal, self.btf.as_ref())
    }

    pub fn place(&self, line: Option<Line>) -> Option<String> {
        Some(source_line(line?, self.btf.as_ref()?)?.place())
    }

    /// A kfunc's skb twin that the object doesn't declare has the negated id of the XDP one.
    pub fn symbols(&self) -> Symbols {
        let mut symbols = Symbols::default();
        for symbol in self.file.symbols() {
            let (id, name) = (symbol.index().0 as i32, symbol.name().unwrap_or_default());
            if symbol.is_undefined() {
                let kfunc = without_flavour(name);
                symbols.kfuncs.insert(kfunc.into(), (0, id));
                let count = self.btf.as_ref().and_then(|btf| btf.parameter_count(name));
                let counts = count.map(|count| (kfunc.into(), count));
                symbols.kfunc_arguments.extend(counts);
            } else if let Some((definition, ..)) = self.map_definition(&symbol) {
                symbols.map_types.insert(id, definition.map_type);
                symbols.key_bytes.insert(id, definition.key_bytes);
            }
        }
        for (xdp, skb) in KFUNC_TWINS {
            if let Some(&(_, id)) = symbols.kfuncs.get(xdp) {
                symbols.kfuncs.entry(skb.into()).or_insert((0, -id));
            }
        }
        symbols
    }

    /// The field of its struct that a CO-RE relocation asks about.
    fn field_of(&self, [root, access, _]: [u32; 3]) -> Option<String> {
        let btf = self.btf.as_ref()?;
        let owner = Struct::try_from(btf.underlying(root.into())?).ok()?;
        let member = owner.get(btf.string(access).strip_prefix("0:")?.parse().ok()?)?;
        Some(text(member.name))
    }

    /// If the symbol is a map: also its number of entries, and its way of pinning.
    pub fn map_definition(&self, symbol: &Symbol) -> Option<(Definition, u32, u32)> {
        let section = self.file.section_by_index(symbol.section_index()?).ok()?;
        let [map_type, key, value, entries, pinning] =
            match section.name().ok()?.split('/').next()? {
                _ if symbol.kind() == SymbolKind::Section => return None,
                ".maps" => {
                    let (btf, name) = (self.btf.as_ref()?, symbol.name().ok()?);
                    let number = |field| btf.map_field(name, field);
                    let size =
                        |field, typed| number(field).or_else(|| btf.map_type_size(name, typed));
                    // A map of maps or of programs holds descriptors, and need not say so.
                    let holds = btf.member_offset(BtfKind::Var, name, "values").map(|_| 4);
                    [
                        number("type")?,
                        size("key_size", "key").unwrap_or(0),
                        size("value_size", "value").or(holds).unwrap_or(0),
                        number("max_entries").unwrap_or(0),
                        number("pinning").unwrap_or(0),
                    ]
                }
                // iproute2's and aya's definitions go on with flags, an id and the pinning.
                "maps" => {
                    let bytes = section.data_range(symbol.address(), symbol.size()).ok()??;
                    let word =
                        |index: usize| Some(u32::from_le_bytes(*bytes.as_chunks().0.get(index)?));
                    let pinning = word(6).filter(|way| (1..=2).contains(way));
                    [word(0)?, word(1)?, word(2)?, word(3)?, pinning.unwrap_or(0)]
                }
                _ => return None,
            };
        let [key_bytes, value_bytes] = entry_sizes(map_type, [key, value]);
        let definition = Definition {
            map_type,
            key_bytes,
            value_bytes,
        };
        Some((definition, entries, pinning))
    }

    /// The function of that name, and all that it calls.
    pub fn program(&mut self, name: &str) -> Result<Program> {
        let is_named =
            |symbol: &Symbol| symbol.kind() == SymbolKind::Text && symbol.name() == Ok(name);
        let entry = self
            .file
            .symbols()
            .find(is_named)
            .with_context(|| format!("no program named {name}"))?;
        let mut functions = vec![entry.index()];
        let mut starts = Vec::new();
        let mut encoded = Encoded::default();
        let mut calls = Vec::new();
        let mut relocations = BTreeMap::new();
        while let Some(&function) = functions.get(starts.len()) {
            starts.push(encoded.insns.len());
            for (at, reference) in self.append(function, &mut encoded)? {
                match reference {
                    Reference::Loader(relocation) => drop(relocations.insert(at, relocation)),
                    Reference::Function(callee) => {
                        let known = functions.iter().position(|known| *known == callee);
                        calls.push((at, known.unwrap_or(functions.len())));
                        functions.extend(known.is_none().then_some(callee));
                    }
                }
            }
        }
        for (at, callee) in calls {
            encoded.insns[at].imm = starts[callee] as i32 - at as i32 - 1;
        }
        let mut code = Code::decode(&encoded).map_err(|refusal| self.explain(&refusal))?;
        ensure!(code.functions.len() == functions.len(), DAMAGED);
        let mut at = 0;
        for op in code
            .functions
            .iter_mut()
            .flat_map(|function| &mut function.ops)
        {
            if let Some(relocation) = relocations.get(&at) {
                let known = self
                    .relocations
                    .iter()
                    .position(|known| known == relocation);
                op.relocation = Some(known.unwrap_or(self.relocations.len()) as u32);
                self.relocations
                    .extend(known.is_none().then_some(relocation));
            }
            at += 1 + usize::from(op.is_wide());
        }
        Ok(Program { code, functions })
    }

    /// Returns what its instructions refer to, by their places in `encoded`.
    fn append(
        &self,
        function: SymbolIndex,
        encoded: &mut Encoded,
    ) -> Result<Vec<(usize, Reference)>> {
        let symbol = self.file.symbol_by_index(function)?;
        let section = self
            .file
            .section_by_index(symbol.section_index().context(DAMAGED)?)?;
        let bytes = section
            .data_range(symbol.address(), symbol.size())?
            .filter(|bytes| bytes.len() >= INSN_BYTES)
            .context(DAMAGED)?;
        let name = self.btf.as_ref().and_then(|btf| {
            let mut names = self.ext.functions.keys().map(|(name, _)| *name);
            names.find(|name| section.name() == Ok(&btf.string(*name)))
        });
        let mut references = Vec::new();
        for (index, insn) in bytes.chunks_exact(INSN_BYTES).enumerate() {
            let mut insn: Insn = bytemuck::pod_read_unaligned(insn);
            let (at, offset) = (
                encoded.insns.len(),
                symbol.address() + (index * INSN_BYTES) as u64,
            );
            let key = (name.unwrap_or(u32::MAX), offset as u32);
            if index == 0 {
                encoded
                    .functions
                    .insert(at, self.ext.functions.get(&key).map(|[id]| *id));
            }
            if let Some(&[file, text, line_col]) = self.ext.lines.get(&key) {
                encoded.lines.insert(
                    at,
                    Line {
                        file,
                        text,
                        line_col,
                    },
                );
            }
            let reference = match self.ext.core.get(&key) {
                Some(&core) => self.by_core(core, &mut insn)?,
                None => self.by_symbol((section.index().0, offset), &mut insn)?,
            };
            references.extend(reference.map(|reference| (at, reference)));
            encoded.insns.push(insn);
        }
        Ok(references)
    }

    fn by_symbol(&self, place: Place, insn: &mut Insn) -> Result<Option<Reference>> {
        let original = *insn;
        let is_call = u32::from(insn.code) == k::BPF_JMP | k::BPF_CALL
            && u32::from(insn.regs >> 4) == k::BPF_PSEUDO_CALL;
        let called_from = |start: u64| {
            start.wrapping_add_signed((i64::from(original.imm) + 1) * INSN_BYTES as i64)
        };
        let function_at = |place: Place| {
            let function = self
                .functions
                .get(&place)
                .context("a call leads to no function: were its symbols stripped?")?;
            Ok(Some(Reference::Function(*function)))
        };
        let Some(&index) = self.targets.get(&place) else {
            return if is_call {
                function_at((place.0, called_from(place.1)))
            } else {
                Ok(None)
            };
        };
        let symbol = self.file.symbol_by_index(index)?;
        let mut refer = |kind: u32| {
            insn.regs = (kind as u8) << 4 | original.regs & 0xf;
            insn.imm = index.0 as i32;
        };
        let is_code = |section: &SectionIndex| {
            self.file
                .section_by_index(*section)
                .is_ok_and(|section| section.kind() == SectionKind::Text)
        };
        match symbol.section_index().filter(is_code) {
            Some(section) if is_call => {
                return function_at((section.0, called_from(symbol.address())));
            }
            Some(section) => {
                refer(k::BPF_PSEUDO_FUNC);
                return function_at((
                    section.0,
                    symbol.address().wrapping_add_signed(original.imm.into()),
                ));
            }
            None if is_call => {
                refer(k::BPF_PSEUDO_KFUNC_CALL);
                return Ok(None);
            }
            None => match self.map_at(&symbol, original.imm) {
                Some(map) => {
                    refer(k::BPF_PSEUDO_MAP_FD);
                    insn.imm = map.0 as i32;
                }
                None => refer(k::BPF_PSEUDO_MAP_VALUE),
            },
        }
        Ok(Some(Reference::Loader(Relocation {
            symbol: Some((index, original)),
            core: None,
        })))
    }

    /// A static map is known by its section and an offset.
    fn map_at(&self, symbol: &Symbol, offset: i32) -> Option<SymbolIndex> {
        if symbol.kind() != SymbolKind::Section {
            return self.map_definition(symbol).map(|_| symbol.index());
        }
        let is_it = |map: &Symbol| {
            map.kind() == SymbolKind::Data
                && map.section_index() == symbol.section_index()
                && map.address() == offset as u64
        };
        let map = self.file.symbols().find(is_it)?;
        self.map_definition(&map).map(|_| map.index())
    }

    /// `xdp_md` is the same on every kernel, so a relocation on it is settled here. The others are the loader's.
    fn by_core(&self, core: [u32; 3], insn: &mut Insn) -> Result<Option<Reference>> {
        let [root, _, kind] = core;
        let btf = self.btf.as_ref().context(DAMAGED)?;
        let is_on_context = btf
            .underlying(root.into())
            .is_some_and(|found| without_flavour(&text(found.name())) == "xdp_md");
        if !is_on_context {
            return Ok(Some(Reference::Loader(Relocation {
                symbol: None,
                core: Some(core),
            })));
        }
        let name = self.field_of(core);
        let field = XDP_MD_FIELDS
            .iter()
            .position(|known| name.as_deref() == Some(known));
        let answer = match (kind, field, name) {
            (k::BPF_CORE_FIELD_BYTE_OFFSET, Some(field), _) => 4 * field,
            (k::BPF_CORE_FIELD_BYTE_OFFSET, None, Some(name)) => {
                bail!("tc has no counterpart to the xdp_md field {name}")
            }
            (k::BPF_CORE_FIELD_BYTE_SIZE, Some(_), _) => 4,
            (k::BPF_CORE_FIELD_EXISTS, ..) => field.is_some().into(),
            (k::BPF_CORE_TYPE_EXISTS, ..) => 1,
            (k::BPF_CORE_TYPE_SIZE, ..) => 4 * XDP_MD_FIELDS.len(),
            _ => bail!("it has a CO-RE relocation of kind {kind} on xdp_md, which tc doesn't have"),
        };
        match u32::from(insn.code & 0x07) {
            k::BPF_ALU | k::BPF_ALU64 | k::BPF_LD => insn.imm = answer as i32,
            _ => insn.off = answer as i16,
        }
        Ok(None)
    }
}

enum Reference {
    Function(SymbolIndex),
    Loader(Relocation),
}

/// A triple underscore starts a CO-RE flavour, which the kernel's name lacks.
pub fn without_flavour(name: &str) -> &str {
    name.split("___").next().unwrap_or_default()
}
