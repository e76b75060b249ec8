//! The layout of a key, a value or a global, as its object's BTF describes it.

use std::collections::HashMap;
use std::sync::Arc;

use libbpf_rs::btf::types::{Composite, DataSec, MemberAttr};
use libbpf_rs::btf::{BtfKind, BtfType, HasSize, TypeId};
use libbpf_rs::btf_type_match;

use hookbench_rewrite::btf::{Btf, DEEPEST, text};

const POINTER_BYTES: usize = 8;

#[derive(Debug, PartialEq)]
pub struct Type {
    pub bytes: usize,
    pub kind: Kind,
}

#[derive(Debug, PartialEq)]
pub enum Kind {
    /// Network order is known from the typedefs `__be16`, `__be32` and `__be64`.
    Integer {
        is_network_order: bool,
    },
    Enum(Vec<(String, i64)>),
    Array {
        element: Arc<Type>,
        length: usize,
    },
    /// A struct or a union.
    Fields(Vec<Field>),
    /// There is no BTF for it.
    Unknown,
}

#[derive(Debug, PartialEq)]
pub struct Field {
    /// Empty for an anonymous struct or union.
    pub name: String,
    pub bit_offset: usize,
    /// Only for a bitfield.
    pub bits: Option<usize>,
    pub of: Arc<Type>,
}

impl Type {
    pub fn is_network_order(&self) -> bool {
        matches!(
            self.kind,
            Kind::Integer {
                is_network_order: true
            }
        )
    }

    pub fn unknown(bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            bytes,
            kind: Kind::Unknown,
        })
    }
}

pub struct Types {
    btf: Option<Btf>,
    known: Known,
}

type Known = HashMap<TypeId, Option<Arc<Type>>>;

impl Types {
    pub fn new(btf: Option<&[u8]>) -> Self {
        Self {
            btf: btf.and_then(|bytes| Btf::parse(bytes).ok()),
            known: HashMap::new(),
        }
    }

    /// Of unknown kind where the BTF has no such type of that size.
    pub fn by_id(&mut self, id: u32, bytes: usize) -> Arc<Type> {
        let found = self.btf.as_ref().and_then(|btf| {
            let known = &mut self.known;
            Reader { btf, known }.read(id.into(), 0)
        });
        found
            .filter(|found| found.bytes == bytes)
            .unwrap_or_else(|| Type::unknown(bytes))
    }

    pub fn of_global(&mut self, name: &str, bytes: usize) -> Arc<Type> {
        let id = self
            .btf
            .as_ref()
            .and_then(|btf| btf.find(BtfKind::Var, name));
        self.by_id(id.map_or(0, u32::from), bytes)
    }
}

struct Reader<'a> {
    btf: &'a Btf,
    known: &'a mut Known,
}

impl Reader<'_> {
    fn read(&mut self, id: TypeId, depth: usize) -> Option<Arc<Type>> {
        if depth > DEEPEST {
            return None;
        }
        if let Some(known) = self.known.get(&id) {
            return known.clone();
        }
        let found = self.read_afresh(self.btf.get(id)?, depth + 1);
        self.known.insert(id, found.clone());
        found
    }

    fn read_afresh(&mut self, found: BtfType, depth: usize) -> Option<Arc<Type>> {
        if found.is_mod() || matches!(found.kind(), BtfKind::Typedef | BtfKind::Var) {
            let target = self.read(found.next_type()?.type_id(), depth)?;
            let is_network_order = found.kind() == BtfKind::Typedef
                && matches!(&*text(found.name()), "__be16" | "__be32" | "__be64");
            if !is_network_order {
                return Some(target);
            }
            let (bytes, kind) = (target.bytes, Kind::Integer { is_network_order });
            return Some(Arc::new(Type { bytes, kind }));
        }
        let integer = Kind::Integer {
            is_network_order: false,
        };
        let (bytes, kind) = btf_type_match!(match found {
            BtfKind::Int(int) => (int.size(), integer),
            BtfKind::Ptr => (POINTER_BYTES, integer),
            BtfKind::Enum(names) => {
                // Older compilers don't mark an enum as signed, so every one is read as if it were.
                let values = names
                    .iter()
                    .map(|one| (text(one.name), (one.value as i32).into()));
                (names.size(), Kind::Enum(values.collect()))
            }
            BtfKind::Enum64(names) => {
                let values = names.iter().map(|one| (text(one.name), one.value as i64));
                (names.size(), Kind::Enum(values.collect()))
            }
            BtfKind::Array(array) => {
                let (element, length) = (self.read(array.ty(), depth)?, array.capacity());
                let bytes = element.bytes.checked_mul(length)?;
                (bytes, Kind::Array { element, length })
            }
            BtfKind::Composite(whole) => {
                let fields = self.members(&whole, depth);
                (whole.size(), Kind::Fields(fields))
            }
            BtfKind::DataSec(section) => (section.size(), self.section(&section, depth)?),
            BtfKind::Float(float) => (float.size(), Kind::Unknown),
            _ => (0, Kind::Unknown),
        });
        Some(Arc::new(Type { bytes, kind }))
    }

    /// Leaves out a member whose type can't be read.
    fn members(&mut self, whole: &Composite, depth: usize) -> Vec<Field> {
        let fields = whole.iter().filter_map(|member| {
            let (bit_offset, bits) = match member.attr {
                MemberAttr::Normal { offset } => (offset, None),
                MemberAttr::BitField { offset, size } => (offset, Some(size.into())),
            };
            Some(Field {
                name: text(member.name),
                bit_offset: bit_offset as usize,
                bits,
                of: self.read(member.ty, depth)?,
            })
        });
        fields.collect()
    }

    /// As bpftool dumps it: one field that bears the section's name, and holds the variables.
    fn section(&mut self, section: &DataSec, depth: usize) -> Option<Kind> {
        let mut variables = Vec::new();
        for variable in section.iter() {
            let name = text(self.btf.get(variable.ty)?.name());
            if let Some(of) = self.read(variable.ty, depth) {
                variables.push(Field {
                    name,
                    bit_offset: 8 * variable.offset as usize,
                    bits: None,
                    of,
                });
            }
        }
        let of = Arc::new(Type {
            bytes: section.size(),
            kind: Kind::Fields(variables),
        });
        Some(Kind::Fields(vec![Field {
            name: text(section.name()),
            bit_offset: 0,
            bits: None,
            of,
        }]))
    }
}
