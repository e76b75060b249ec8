//! The layout of a key, a value or a global, as its object's BTF describes it.

use std::collections::HashMap;
use std::sync::Arc;

use libbpf_sys as k;

use crate::sys::btf::{self, Btf};

/// BTF may refer to itself, and a real type nests far less deeply.
const DEEPEST: usize = 32;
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
    pub fn unknown(bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            bytes,
            kind: Kind::Unknown,
        })
    }
}

pub struct Types {
    btf: Option<Btf>,
    known: HashMap<u32, Option<Arc<Type>>>,
}

impl Types {
    pub fn new(btf: Option<&[u8]>) -> Self {
        Self {
            btf: btf.and_then(|bytes| Btf::parse(bytes).ok()),
            known: HashMap::new(),
        }
    }

    /// Of unknown kind where the BTF has no such type of that size.
    pub fn by_id(&mut self, id: u32, bytes: usize) -> Arc<Type> {
        let found = self.read(id, 0).filter(|found| found.bytes == bytes);
        found.unwrap_or_else(|| Type::unknown(bytes))
    }

    pub fn of_global(&mut self, name: &str, bytes: usize) -> Arc<Type> {
        let id = self
            .btf
            .as_ref()
            .and_then(|btf| btf.find(k::BTF_KIND_VAR, name));
        self.by_id(id.unwrap_or(0), bytes)
    }

    fn read(&mut self, id: u32, depth: usize) -> Option<Arc<Type>> {
        if depth > DEEPEST {
            return None;
        }
        if let Some(known) = self.known.get(&id) {
            return known.clone();
        }
        let found = self.read_afresh(id, depth + 1);
        self.known.insert(id, found.clone());
        found
    }

    fn name(&self, offset: u32) -> String {
        self.btf
            .as_ref()
            .map(|btf| btf.string(offset))
            .unwrap_or_default()
    }

    fn read_afresh(&mut self, id: u32, depth: usize) -> Option<Arc<Type>> {
        let words = self.btf.as_ref()?.words(id)?.to_vec();
        let (&[name, info, size], entries) = words.split_first_chunk()?;
        let bytes = size as usize;
        let integer = |bytes, is_network_order| Type {
            bytes,
            kind: Kind::Integer { is_network_order },
        };
        Some(Arc::new(match btf::kind(info) {
            k::BTF_KIND_INT => integer(bytes, false),
            k::BTF_KIND_PTR => integer(POINTER_BYTES, false),
            k::BTF_KIND_TYPEDEF if matches!(&*self.name(name), "__be16" | "__be32" | "__be64") => {
                integer(self.read(size, depth)?.bytes, true)
            }
            k::BTF_KIND_TYPEDEF..=k::BTF_KIND_RESTRICT | k::BTF_KIND_VAR | k::BTF_KIND_TYPE_TAG => {
                return self.read(size, depth);
            }
            k::BTF_KIND_ENUM => {
                let values = entries
                    .chunks_exact(2)
                    .map(|entry| (self.name(entry[0]), (entry[1] as i32).into()));
                Type {
                    bytes,
                    kind: Kind::Enum(values.collect()),
                }
            }
            k::BTF_KIND_ENUM64 => {
                let value = |entry: &[u32]| i64::from(entry[2]) << 32 | i64::from(entry[1]);
                let values = entries
                    .chunks_exact(3)
                    .map(|entry| (self.name(entry[0]), value(entry)));
                Type {
                    bytes,
                    kind: Kind::Enum(values.collect()),
                }
            }
            k::BTF_KIND_ARRAY => {
                let element = self.read(entries[0], depth)?;
                let length = entries[2] as usize;
                Type {
                    bytes: element.bytes.checked_mul(length)?,
                    kind: Kind::Array { element, length },
                }
            }
            k::BTF_KIND_STRUCT | k::BTF_KIND_UNION => {
                let has_bitfields = info >> 31 == 1;
                Type {
                    bytes,
                    kind: Kind::Fields(self.members(entries, has_bitfields, depth)),
                }
            }
            k::BTF_KIND_DATASEC => self.section(self.name(name), bytes, entries, depth)?,
            _ => Type {
                bytes,
                kind: Kind::Unknown,
            },
        }))
    }

    /// Leaves out a member whose type can't be read.
    fn members(&mut self, entries: &[u32], has_bitfields: bool, depth: usize) -> Vec<Field> {
        let mut fields = Vec::new();
        for &[name, id, offset] in entries.as_chunks().0 {
            let (bits, bit_offset) = if has_bitfields {
                (offset >> 24, offset & 0xff_ffff)
            } else {
                (0, offset)
            };
            if let Some(of) = self.read(id, depth) {
                let bits = (bits > 0).then_some(bits as usize);
                fields.push(Field {
                    name: self.name(name),
                    bit_offset: bit_offset as usize,
                    bits,
                    of,
                });
            }
        }
        fields
    }

    /// As bpftool dumps it: one field that bears the section's name, and holds the variables.
    fn section(
        &mut self,
        name: String,
        bytes: usize,
        entries: &[u32],
        depth: usize,
    ) -> Option<Type> {
        let mut variables = Vec::new();
        for &[id, offset, _] in entries.as_chunks().0 {
            let name = self.name(self.btf.as_ref()?.words(id)?[0]);
            if let Some(of) = self.read(id, depth) {
                variables.push(Field {
                    name,
                    bit_offset: 8 * offset as usize,
                    bits: None,
                    of,
                });
            }
        }
        let of = Arc::new(Type {
            bytes,
            kind: Kind::Fields(variables),
        });
        Some(Type {
            bytes,
            kind: Kind::Fields(vec![Field {
                name,
                bit_offset: 0,
                bits: None,
                of,
            }]),
        })
    }
}
