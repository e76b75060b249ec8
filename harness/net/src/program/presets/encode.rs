//! Lays a value out as its type wants it.

use anyhow::{Context, Result, bail, ensure};

use super::syntax::{self, Node};
use crate::program::types::{Field, Kind, Type};
use hookbench_rewrite::scalar;

/// Who wrote a value decides what a number in a `__be16` means.
#[derive(Clone, Copy, PartialEq)]
pub enum Author {
    /// The port or address itself.
    Person,
    /// Its bytes, read in host order.
    Bpftool,
}

/// A part of a key, a value or a global.
#[derive(Clone, Copy)]
pub struct Place<'t> {
    of: &'t Type,
    bit_offset: usize,
    /// Only for a bitfield.
    bits: Option<usize>,
}

impl<'t> Place<'t> {
    pub fn whole(of: &'t Type) -> Self {
        Self {
            of,
            bit_offset: 0,
            bits: None,
        }
    }

    fn of_field(self, field: &'t Field) -> Self {
        Self {
            of: &field.of,
            bit_offset: self.bit_offset + field.bit_offset,
            bits: field.bits,
        }
    }

    fn fields(self) -> &'t [Field] {
        match &self.of.kind {
            Kind::Fields(fields) => fields,
            _ => &[],
        }
    }

    /// As in C, the members of an anonymous struct or union count as their parent's.
    fn find(self, name: &str) -> Option<Self> {
        self.fields()
            .iter()
            .find_map(|field| match field.name.as_str() {
                "" => self.of_field(field).find(name),
                own => (own == name).then(|| self.of_field(field)),
            })
    }

    fn names(self) -> Vec<&'t str> {
        let of_field = |field: &'t Field| match field.name.as_str() {
            "" => self.of_field(field).names(),
            name => vec![name],
        };
        self.fields().iter().flat_map(of_field).collect()
    }

    fn field(self, name: &str) -> Result<Self> {
        match (self.find(name), &self.of.kind) {
            (Some(place), _) => Ok(place),
            (_, Kind::Fields(_)) => bail!(
                "there is no field named {name} (it has: {})",
                self.names().join(", ")
            ),
            (_, Kind::Unknown) => bail!(
                "the object has no BTF for it, so its fields have no names: compile with -g, or spell out its bytes"
            ),
            _ => bail!("it is no struct, so it has no field named {name}"),
        }
    }

    fn element(self, index: usize) -> Result<Self> {
        let Kind::Array { element, length } = &self.of.kind else {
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
        let mut place = self;
        let mut rest = path.trim();
        while !rest.is_empty() {
            if let Some((index, after)) = syntax::bracketed(rest) {
                let index = index
                    .parse()
                    .ok()
                    .with_context(|| format!("`{index}` is no index"))?;
                place = place.element(index)?;
                rest = after;
            } else {
                let name = rest.strip_prefix('.').unwrap_or(rest);
                let end = name.find(['.', '[']).unwrap_or(name.len());
                place = place.field(name[..end].trim())?;
                rest = &name[end..];
            }
        }
        Ok(place)
    }

    fn bytes(self, whole: &mut [u8]) -> Result<&mut [u8]> {
        let start = self.bit_offset / 8;
        whole
            .get_mut(start..start.saturating_add(self.of.bytes))
            .context("its BTF is damaged")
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

    /// Writes what a person typed. Fields and elements that it doesn't name stay as they are.
    pub fn put_text(self, text: &str, whole: &mut [u8]) -> Result<()> {
        let text = text.trim();
        if text.starts_with(['{', '[', '"']) {
            return self.put(&Node::parse(text)?, Author::Person, whole);
        }
        self.put_word(text, Author::Person, whole)
    }

    pub fn put(self, node: &Node, author: Author, whole: &mut [u8]) -> Result<()> {
        match node {
            Node::Word(word) => self.put_word(word, author, whole),
            Node::Quoted(text) => self.put_quoted(text, author, whole),
            Node::Fields(fields) => {
                let mut anonymous = self.fields().iter().filter(|field| field.name.is_empty());
                for (name, value) in fields {
                    let place = match name.as_ref() {
                        "" => {
                            self.of_field(anonymous.next().context("it has no anonymous member")?)
                        }
                        // A section's name has a dot, and is no path.
                        path => self.find(path).map_or_else(|| self.at(path), Ok)?,
                    };
                    place
                        .put(value, author, whole)
                        .with_context(|| format!("in {name}"))?;
                }
                Ok(())
            }
            // bpftool lists a section's variables, each in braces of its own.
            Node::List(items)
                if author == Author::Bpftool && matches!(self.of.kind, Kind::Fields(_)) =>
            {
                items
                    .iter()
                    .try_for_each(|item| self.put(item, author, whole))
            }
            Node::List(items) => {
                for (index, item) in items.iter().enumerate() {
                    self.element(index)?.put(item, author, whole)?;
                }
                Ok(())
            }
        }
    }

    /// bpftool quotes hex numbers, enums' names and single characters too.
    fn put_quoted(self, text: &str, author: Author, whole: &mut [u8]) -> Result<()> {
        let is_string = matches!(&self.of.kind, Kind::Array { element, .. } if element.bytes == 1);
        let is_character = text.len() == 1
            && self.of.bytes == 1
            && self.bits.is_none()
            && !matches!(self.of.kind, Kind::Enum(_));
        if !is_string && !is_character {
            return self.put_word(text, author, whole);
        }
        let room = self.of.bytes;
        self.bytes(whole)?.fill(0);
        let bytes = self.bytes(whole)?.get_mut(..text.len());
        bytes
            .with_context(|| format!("the string is longer than its {room} bytes"))?
            .copy_from_slice(text.as_bytes());
        Ok(())
    }

    fn put_word(self, word: &str, author: Author, whole: &mut [u8]) -> Result<()> {
        let number = match (scalar::number(word), &self.of.kind) {
            (None, Kind::Enum(values)) if !word.contains([':', ',', '.']) => {
                let Some((_, value)) = values.iter().find(|(name, _)| name == word) else {
                    let names: Vec<&str> = values.iter().map(|(name, _)| name.as_str()).collect();
                    bail!("{word} is not one of: {}", names.join(", "));
                };
                Some((*value).into())
            }
            (number, _) => number,
        };
        if let Some(bits) = self.bits {
            return self.put_bits(
                bits,
                number.with_context(|| format!("`{word}` is no number"))?,
                whole,
            );
        }
        let bytes = self.bytes(whole)?;
        match number {
            Some(number) => {
                bytes.copy_from_slice(&scalar::integer(number, bytes.len())?);
                if author == Author::Person && self.of.is_network_order() {
                    bytes.reverse();
                }
            }
            None => bytes.copy_from_slice(&scalar::encode(word, bytes.len())?),
        }
        Ok(())
    }
}

/// A whole key or value, as a person typed it.
pub fn whole(text: &str, of: &Type) -> Result<Vec<u8>> {
    let mut bytes = vec![0; of.bytes];
    put_whole(text, of, &mut bytes)?;
    Ok(bytes)
}

/// A lone number is in host order, whatever the type, so that it means the same with and without BTF.
pub fn put_whole(text: &str, of: &Type, bytes: &mut [u8]) -> Result<()> {
    match scalar::number(text.trim()) {
        Some(number) => bytes.copy_from_slice(&scalar::integer(number, bytes.len())?),
        None => Place::whole(of).put_text(text, bytes)?,
    }
    Ok(())
}

/// Whether [`put_whole`] gives this text other bytes than the type's order would.
pub fn goes_against_order(text: &str, of: &Type) -> bool {
    let number = scalar::number(text.trim()).filter(|_| of.is_network_order());
    let bytes = number.and_then(|number| scalar::integer(number, of.bytes).ok());
    bytes.is_some_and(|bytes| !bytes.iter().eq(bytes.iter().rev()))
}

/// Appends a whole key or value from a dump, where it is raw bytes or formatted by its BTF.
pub fn append_dumped(node: &Node, of: &Type, out: &mut Vec<u8>) -> Result<()> {
    let start = out.len();
    let as_byte = |item: &Node| match item {
        Node::Quoted(text) if text.len() == 4 => {
            u8::from_str_radix(text.strip_prefix("0x")?, 16).ok()
        }
        _ => None,
    };
    if let Node::List(items) = node {
        out.extend(items.iter().map_while(as_byte));
        if out.len() - start == items.len() {
            ensure!(
                items.len() == of.bytes,
                "it has {} bytes where {} are needed",
                items.len(),
                of.bytes
            );
            return Ok(());
        }
        out.truncate(start);
    }
    out.resize(start + of.bytes, 0);
    Place::whole(of).put(node, Author::Bpftool, &mut out[start..])
}
