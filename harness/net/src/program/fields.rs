//! Takes a key, a value or a global apart by its BTF, and writes it as `--map` and `--set` read it.

use std::net::Ipv4Addr;
use std::ops::Range;

use itertools::Itertools;

use super::types::{Type, TypeKind};
use hookbench_rewrite::hex;

/// Longer strings of bytes are split, so that one that differs late is shown from there.
const MAX_FIELD_BYTES: usize = 32;

/// A scalar, or a short string of bytes.
pub struct Field<'t> {
    /// As in `inner.ports[2]`. Empty if the field is the whole.
    pub path: String,
    bits: Range<usize>,
    kind: &'t TypeKind,
}

impl Type {
    /// Of a union's members, those that cover something that the ones before them don't.
    pub fn fields(&self) -> Vec<Field<'_>> {
        let mut fields = Vec::new();
        self.add_fields(String::new(), 0..8 * self.bytes, &mut fields);
        fields
    }

    fn add_fields<'t>(&'t self, path: String, bits: Range<usize>, fields: &mut Vec<Field<'t>>) {
        let kind = match &self.kind {
            TypeKind::Members(members) => {
                let mut covered = bits.start;
                for member in members {
                    let start = bits.start + member.bit_offset;
                    let end = start + member.bits.unwrap_or(member.of.bytes.saturating_mul(8));
                    if start < end && covered < end && end <= bits.end {
                        let names = [&path, &member.name].into_iter();
                        let path = names.filter(|name| !name.is_empty()).join(".");
                        member.of.add_fields(path, start..end, fields);
                        covered = end;
                    }
                }
                return;
            }
            TypeKind::Array { element, .. } if element.bytes > 1 => {
                let size = 8 * element.bytes;
                for index in 0..bits.len() / size {
                    let start = bits.start + index * size;
                    element.add_fields(format!("{path}[{index}]"), start..start + size, fields);
                }
                return;
            }
            kind => kind,
        };
        let bytes = bits.len() / 8;
        if bytes <= MAX_FIELD_BYTES {
            return fields.push(Field { path, bits, kind });
        }
        for start in (0..bytes).step_by(MAX_FIELD_BYTES) {
            let end = bytes.min(start + MAX_FIELD_BYTES);
            fields.push(Field {
                path: format!("{path}[{start}..{end}]"),
                bits: bits.start + 8 * start..bits.start + 8 * end,
                kind,
            });
        }
    }
}

impl Field<'_> {
    pub fn byte_range(&self) -> Range<usize> {
        self.bits.start / 8..self.bits.end.div_ceil(8)
    }

    /// `whole` has the size of the type that the field is from.
    pub fn text(&self, whole: &[u8]) -> String {
        let bytes = &whole[self.byte_range()];
        let width = self.bits.len();
        if !(1..=64).contains(&width) {
            return format!("hex:{}", hex(bytes));
        }
        let bit = |at: usize| u64::from(whole[at / 8] >> (at % 8) & 1);
        let bits = self.bits.clone().rev();
        let number = bits.fold(0, |high, at| high << 1 | bit(at));
        let signed = (number << (64 - width)) as i64 >> (64 - width);
        match (self.kind, bytes) {
            (TypeKind::Signed, _) => signed.to_string(),
            (TypeKind::Enum(names), _) => {
                let is_it = |value: i64| value == signed || value == number as i64;
                let named = names.iter().find(|(_, value)| is_it(*value));
                named.map_or(number.to_string(), |(name, _)| name.clone())
            }
            (TypeKind::BigEndian, &[a, b, c, d]) if width == 32 => {
                Ipv4Addr::new(a, b, c, d).to_string()
            }
            (TypeKind::BigEndian, _) if width == 8 * bytes.len() => {
                format!("be{width}:{}", number.swap_bytes() >> (64 - width))
            }
            (TypeKind::Integer | TypeKind::BigEndian, _) => number.to_string(),
            _ => format!("hex:{}", hex(bytes)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::program::types::BtfMember;

    fn shown(of: &Type, bytes: &[u8]) -> String {
        let show = |field: &Field| format!("{}={}", field.path, field.text(bytes));
        of.fields().iter().map(show).join(" ")
    }

    #[test]
    fn each_kind_of_field_has_its_notation() {
        let integer = |bytes| Type::new(bytes, TypeKind::Integer);
        let array = |element: std::sync::Arc<Type>, length| {
            Type::new(element.bytes * length, TypeKind::Array { element, length })
        };
        let union = TypeKind::Members(vec![
            BtfMember::new("v4", 0, None, Type::new(4, TypeKind::BigEndian)),
            BtfMember::new("raw", 0, None, integer(4)),
        ]);
        let state = TypeKind::Enum(vec![("NEW".into(), 0), ("CLOSED".into(), 255)]);
        let members = TypeKind::Members(vec![
            BtfMember::new("", 0, None, Type::new(4, union)),
            BtfMember::new("port", 32, None, Type::new(2, TypeKind::BigEndian)),
            BtfMember::new("low", 48, Some(3), integer(1)),
            BtfMember::new("high", 51, Some(5), Type::new(1, TypeKind::Signed)),
            BtfMember::new("state", 56, None, Type::new(1, state)),
            BtfMember::new("counts", 64, None, array(integer(2), 2)),
            BtfMember::new("tag", 96, None, array(integer(1), 2)),
            BtfMember::new("outside", 112, None, integer(1)),
        ]);
        let bytes = [198, 18, 0, 1, 0, 80, 0xf5, 255, 1, 1, 2, 0, 0xab, 0xcd];
        assert_eq!(
            shown(&Type::new(14, members), &bytes),
            "v4=198.18.0.1 port=be16:80 low=5 high=-2 state=CLOSED counts[0]=257 counts[1]=2 tag=hex:abcd"
        );
    }

    #[test]
    fn bytes_without_btf_are_hex_in_pieces() {
        let expected = format!("[0..32]=hex:{} [32..33]=hex:07", "07".repeat(32));
        assert_eq!(shown(&Type::new(33, TypeKind::Unknown), &[7; 33]), expected);
    }
}
