//! The layout of a key, a value or a global, as its object's BTF describes it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use libbpf_rs::btf::types::{Composite, DataSec, IntEncoding, MemberAttr};
use libbpf_rs::btf::{BtfKind, BtfType, HasSize, TypeId};
use libbpf_rs::btf_type_match;

use hookbench_rewrite::btf::{Btf, MAX_TYPE_DEPTH, SpecialField, text};

const POINTER_BYTES: usize = 8;

#[derive(Debug, PartialEq)]
pub struct Type {
    pub bytes: usize,
    pub kind: TypeKind,
}

#[derive(Debug, PartialEq)]
pub enum TypeKind {
    Integer,
    Signed,
    /// One of the typedefs `__be16`, `__be32` and `__be64`.
    BigEndian,
    Enum(Vec<(String, i64)>),
    Array {
        element: Arc<Type>,
        length: usize,
    },
    /// A struct or a union.
    Members(Vec<BtfMember>),
    /// There is no BTF for it.
    Unknown,
}

#[derive(Debug, PartialEq)]
pub struct BtfMember {
    /// Empty for an anonymous struct or union.
    pub name: String,
    pub bit_offset: usize,
    /// Only for a bitfield.
    pub bits: Option<usize>,
    pub of: Arc<Type>,
}

impl Type {
    pub fn new(bytes: usize, kind: TypeKind) -> Arc<Self> {
        Arc::new(Self { bytes, kind })
    }
}

impl BtfMember {
    pub fn new(name: &str, bit_offset: usize, bits: Option<usize>, of: Arc<Type>) -> Self {
        Self {
            name: name.into(),
            bit_offset,
            bits,
            of,
        }
    }
}

/// Converts an object's BTF to [`Type`]s.
pub struct Types {
    btf: Option<Btf>,
    cache: RefCell<HashMap<TypeId, Option<Arc<Type>>>>,
}

impl Types {
    pub fn new(btf: Option<&[u8]>) -> Self {
        Self {
            btf: btf.and_then(|bytes| Btf::parse(bytes).ok()),
            cache: RefCell::default(),
        }
    }

    /// The kind is `Unknown` unless the BTF has that type with that size.
    pub fn by_id(&self, id: u32, bytes: usize) -> Arc<Type> {
        let found = self.read(id.into(), 0).filter(|found| found.bytes == bytes);
        found.unwrap_or_else(|| Type::new(bytes, TypeKind::Unknown))
    }

    pub fn special_fields(&self, id: u32) -> Vec<SpecialField> {
        self.btf
            .as_ref()
            .map_or(Vec::new(), |btf| btf.special_fields(id))
    }

    pub fn of_global(&self, name: &str, bytes: usize) -> Arc<Type> {
        let id = self.btf.iter().find_map(|btf| btf.find(BtfKind::Var, name));
        self.by_id(id.map_or(0, u32::from), bytes)
    }

    fn read(&self, id: TypeId, depth: usize) -> Option<Arc<Type>> {
        if depth > MAX_TYPE_DEPTH {
            return None;
        }
        if let Some(known) = self.cache.borrow().get(&id) {
            return known.clone();
        }
        let found = self.convert(self.btf.as_ref()?.get(id)?, depth + 1);
        self.cache.borrow_mut().insert(id, found.clone());
        found
    }

    fn convert(&self, found: BtfType, depth: usize) -> Option<Arc<Type>> {
        if found.is_mod() || matches!(found.kind(), BtfKind::Typedef | BtfKind::Var) {
            let target = self.read(found.next_type()?.type_id(), depth)?;
            return Some(match (found.kind(), &*text(found.name())) {
                (BtfKind::Typedef, "__be16" | "__be32" | "__be64") => {
                    Type::new(target.bytes, TypeKind::BigEndian)
                }
                _ => target,
            });
        }
        let (bytes, kind) = btf_type_match!(match found {
            BtfKind::Int(int) => match int.encoding {
                IntEncoding::Signed => (int.size(), TypeKind::Signed),
                _ => (int.size(), TypeKind::Integer),
            },
            BtfKind::Ptr => (POINTER_BYTES, TypeKind::Integer),
            BtfKind::Enum(names) => {
                // Older compilers don't mark an enum as signed, so every one is read as if it were.
                let values = names.iter().map(|v| (text(v.name), v.value as i32 as i64));
                (names.size(), TypeKind::Enum(values.collect()))
            }
            BtfKind::Enum64(names) => {
                let values = names.iter().map(|v| (text(v.name), v.value as i64));
                (names.size(), TypeKind::Enum(values.collect()))
            }
            BtfKind::Array(array) => {
                let (element, length) = (self.read(array.ty(), depth)?, array.capacity());
                let bytes = element.bytes.checked_mul(length)?;
                (bytes, TypeKind::Array { element, length })
            }
            BtfKind::Composite(whole) => {
                let members = self.members(&whole, depth);
                (whole.size(), TypeKind::Members(members))
            }
            BtfKind::DataSec(section) => (section.size(), self.section(&section, depth)?),
            BtfKind::Float(float) => (float.size(), TypeKind::Unknown),
            _ => (0, TypeKind::Unknown),
        });
        Some(Type::new(bytes, kind))
    }

    /// Leaves out a member whose type can't be read.
    fn members(&self, whole: &Composite, depth: usize) -> Vec<BtfMember> {
        let members = whole.iter().filter_map(|member| {
            let (offset, bits) = match member.attr {
                MemberAttr::Normal { offset } => (offset, None),
                MemberAttr::BitField { offset, size } => (offset, Some(size.into())),
            };
            let of = self.read(member.ty, depth)?;
            Some(BtfMember::new(
                &text(member.name),
                offset as usize,
                bits,
                of,
            ))
        });
        members.collect()
    }

    /// As bpftool dumps it: one member, named after the section, that holds the variables.
    fn section(&self, section: &DataSec, depth: usize) -> Option<TypeKind> {
        let mut variables = Vec::new();
        for variable in section.iter() {
            let name = text(self.btf.as_ref()?.get(variable.ty)?.name());
            if let Some(of) = self.read(variable.ty, depth) {
                variables.push(BtfMember::new(
                    &name,
                    8 * variable.offset as usize,
                    None,
                    of,
                ));
            }
        }
        let of = Type::new(section.size(), TypeKind::Members(variables));
        let only = BtfMember::new(&text(section.name()), 0, None, of);
        Some(TypeKind::Members(vec![only]))
    }
}
