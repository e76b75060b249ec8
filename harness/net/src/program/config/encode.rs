//! Encodes a value according to its BTF type.

use anyhow::{Context, Result, bail, ensure};

use super::syntax::{self, Literal};
use crate::program::types::{BtfMember, Type, TypeKind};
use hookbench_rewrite::scalar;

/// Decides what a number means in a `__be16`, `__be32` or `__be64`.
#[derive(Clone, Copy, PartialEq)]
pub enum Notation {
    /// The port or address itself, which is converted to network order.
    User,
    /// The stored bytes, read as a host-order integer.
    Bpftool,
}

/// A key, a value or a global, or a member or element of one.
#[derive(Clone, Copy)]
pub struct Lvalue<'t> {
    of: &'t Type,
    bit_offset: usize,
    /// Only for a bitfield.
    bits: Option<usize>,
}

impl<'t> Lvalue<'t> {
    pub fn whole(of: &'t Type) -> Self {
        Self {
            of,
            bit_offset: 0,
            bits: None,
        }
    }

    fn of_field(self, field: &'t BtfMember) -> Self {
        Self {
            of: &field.of,
            bit_offset: self.bit_offset + field.bit_offset,
            bits: field.bits,
        }
    }

    fn fields(self) -> &'t [BtfMember] {
        match &self.of.kind {
            TypeKind::Members(fields) => fields,
            _ => &[],
        }
    }

    /// As in C, the members of an anonymous struct or union count as their parent's.
    fn find(self, name: &str) -> Option<Self> {
        let in_field = |field: &'t BtfMember| match field.name.as_str() {
            "" => self.of_field(field).find(name),
            own => (own == name).then(|| self.of_field(field)),
        };
        self.fields().iter().find_map(in_field)
    }

    fn names(self) -> Vec<&'t str> {
        let of_field = |field: &'t BtfMember| match field.name.as_str() {
            "" => self.of_field(field).names(),
            name => vec![name],
        };
        self.fields().iter().flat_map(of_field).collect()
    }

    fn field(self, name: &str) -> Result<Self> {
        match (self.find(name), &self.of.kind) {
            (Some(part), _) => Ok(part),
            (_, TypeKind::Members(_)) => bail!(
                "there is no field named {name} (it has: {})",
                self.names().join(", ")
            ),
            (_, TypeKind::Unknown) => bail!(
                "the object has no BTF for it, so its fields have no names: compile with -g, or spell out its bytes"
            ),
            _ => bail!("it is no struct, so it has no field named {name}"),
        }
    }

    fn element(self, index: usize) -> Result<Self> {
        let TypeKind::Array { element, length } = &self.of.kind else {
            bail!("it is no array");
        };
        ensure!(index < *length, "the array has only {length} elements");
        Ok(Self {
            of: element,
            bit_offset: self.bit_offset + 8 * index * element.bytes,
            bits: None,
        })
    }

    /// Follows a path such as `inner.ports[2]`.
    pub fn at(self, path: &str) -> Result<Self> {
        let mut part = self;
        let mut rest = path.trim();
        while !rest.is_empty() {
            if let Some((index, after)) = syntax::bracketed(rest) {
                let parsed = index.parse().ok();
                part = part.element(parsed.with_context(|| format!("`{index}` is no index"))?)?;
                rest = after;
            } else {
                let name = rest.strip_prefix('.').unwrap_or(rest);
                let end = name.find(['.', '[']).unwrap_or(name.len());
                part = part.field(name[..end].trim())?;
                rest = &name[end..];
            }
        }
        Ok(part)
    }

    fn bytes(self, whole: &mut [u8]) -> Result<&mut [u8]> {
        let start = self.bit_offset / 8;
        let range = start..start.saturating_add(self.of.bytes);
        whole.get_mut(range).context("its BTF is damaged")
    }

    fn put_bits(self, bits: usize, number: i128, whole: &mut [u8]) -> Result<()> {
        scalar::require_fit(number, bits)?;
        for bit in 0..bits {
            let at = self.bit_offset + bit;
            let byte = whole.get_mut(at / 8).context("its BTF is damaged")?;
            let is_set = (number >> bit.min(127)) & 1 == 1;
            *byte = *byte & !(1 << (at % 8)) | u8::from(is_set) << (at % 8);
        }
        Ok(())
    }

    /// Writes a value in the user's notation. Members and elements that it doesn't name are left
    /// alone.
    pub fn put_text(self, text: &str, whole: &mut [u8]) -> Result<()> {
        let text = text.trim();
        if text.starts_with(['{', '[', '"']) {
            return self.put(&Literal::parse(text)?, Notation::User, whole);
        }
        self.put_word(text, Notation::User, whole)
    }

    pub fn put(self, node: &Literal, notation: Notation, whole: &mut [u8]) -> Result<()> {
        match node {
            Literal::Word(word) => self.put_word(word, notation, whole)?,
            Literal::Quoted(text) => self.put_quoted(text, notation, whole)?,
            Literal::Fields(fields) => {
                let mut anonymous = self.fields().iter().filter(|field| field.name.is_empty());
                for (name, value) in fields {
                    let part = match name.as_ref() {
                        "" => {
                            self.of_field(anonymous.next().context("it has no anonymous member")?)
                        }
                        // A section's name contains a dot, but isn't a path.
                        path => self.find(path).map_or_else(|| self.at(path), Ok)?,
                    };
                    let put = part.put(value, notation, whole);
                    put.with_context(|| format!("in {name}"))?;
                }
            }
            Literal::List(items) => {
                for (index, item) in items.iter().enumerate() {
                    let part = match (notation, &self.of.kind) {
                        // bpftool lists a section's variables, each in its own braces.
                        (Notation::Bpftool, TypeKind::Members(_)) => self,
                        _ => self.element(index)?,
                    };
                    part.put(item, notation, whole)?;
                }
            }
        }
        Ok(())
    }

    /// bpftool quotes hex numbers, enums' names and single characters too.
    fn put_quoted(self, text: &str, notation: Notation, whole: &mut [u8]) -> Result<()> {
        let is_string =
            matches!(&self.of.kind, TypeKind::Array { element, .. } if element.bytes == 1);
        let is_character = text.len() == 1
            && self.of.bytes == 1
            && self.bits.is_none()
            && !matches!(self.of.kind, TypeKind::Enum(_));
        if !is_string && !is_character {
            return self.put_word(text, notation, whole);
        }
        let (bytes, room) = (self.bytes(whole)?, self.of.bytes);
        ensure!(
            text.len() <= room,
            "the string is longer than its {room} bytes"
        );
        bytes.fill(0);
        bytes[..text.len()].copy_from_slice(text.as_bytes());
        Ok(())
    }

    fn put_word(self, word: &str, notation: Notation, whole: &mut [u8]) -> Result<()> {
        let number = match (scalar::number(word), &self.of.kind) {
            (None, TypeKind::Enum(values)) if !word.contains([':', ',', '.']) => {
                let Some((_, value)) = values.iter().find(|(name, _)| name == word) else {
                    let names: Vec<&str> = values.iter().map(|(name, _)| name.as_str()).collect();
                    bail!("{word} is not one of: {}", names.join(", "));
                };
                Some((*value).into())
            }
            (number, _) => number,
        };
        if let Some(bits) = self.bits {
            let number = number.with_context(|| format!("`{word}` is no number"))?;
            return self.put_bits(bits, number, whole);
        }
        let bytes = self.bytes(whole)?;
        match number {
            Some(number) => {
                bytes.copy_from_slice(&scalar::integer(number, bytes.len())?);
                if notation == Notation::User && self.of.kind == TypeKind::BigEndian {
                    bytes.reverse();
                }
            }
            None => bytes.copy_from_slice(&scalar::encode(word, bytes.len())?),
        }
        Ok(())
    }
}

/// Encodes a whole key or value in the user's notation.
pub fn whole(text: &str, of: &Type) -> Result<Vec<u8>> {
    let mut bytes = vec![0; of.bytes];
    put_whole(text, of, &mut bytes)?;
    Ok(bytes)
}

/// A bare number is in host order whatever the type, so that it means the same with and without
/// BTF.
pub fn put_whole(text: &str, of: &Type, bytes: &mut [u8]) -> Result<()> {
    match scalar::number(text.trim()) {
        Some(number) => bytes.copy_from_slice(&scalar::integer(number, bytes.len())?),
        None => Lvalue::whole(of).put_text(text, bytes)?,
    }
    Ok(())
}

/// Whether [`put_whole`] writes a host-order number where the type is big-endian, and that matters.
pub fn is_wrong_byte_order(text: &str, of: &Type) -> bool {
    let number = scalar::number(text.trim()).filter(|_| of.kind == TypeKind::BigEndian);
    let bytes = number.and_then(|number| scalar::integer(number, of.bytes).ok());
    bytes.is_some_and(|bytes| !bytes.iter().eq(bytes.iter().rev()))
}

/// Appends a whole key or value from a dump, where it is raw bytes or formatted by its BTF.
pub fn append_dumped(node: &Literal, of: &Type, out: &mut Vec<u8>) -> Result<()> {
    let start = out.len();
    let as_byte = |item: &Literal| match item {
        Literal::Quoted(text) if text.len() == 4 => {
            u8::from_str_radix(text.strip_prefix("0x")?, 16).ok()
        }
        _ => None,
    };
    if let Literal::List(items) = node {
        out.extend(items.iter().map_while(as_byte));
        if out.len() - start == items.len() {
            let (has, needed) = (items.len(), of.bytes);
            ensure!(
                has == needed,
                "it has {has} bytes where {needed} are needed"
            );
            return Ok(());
        }
        out.truncate(start);
    }
    out.resize(start + of.bytes, 0);
    Lvalue::whole(of).put(node, Notation::Bpftool, &mut out[start..])
}
