//! The fields of a map's value that the kernel manages, which `btf_parse_fields()` finds by their types' names.

use anyhow::Result;
use libbpf_rs::btf::types::{Composite, MemberAttr};
use libbpf_rs::btf::{BtfKind, HasSize, TypeId};
use libbpf_rs::btf_type_match;

use super::{Btf, MAX_TYPE_DEPTH, text};

const STRUCTS: [&str; 7] = [
    "bpf_spin_lock",
    "bpf_res_spin_lock",
    "bpf_timer",
    "bpf_wq",
    "bpf_task_work",
    "bpf_list_head",
    "bpf_rb_root",
];

#[derive(Debug, Clone, PartialEq)]
pub struct SpecialField {
    /// That of its struct, or of a pointer's type tag.
    pub type_name: String,
    pub offset: u32,
    pub bytes: u32,
}

impl SpecialField {
    /// The others hold state that a lookup from user space leaves out.
    pub fn is_a_lock(&self) -> bool {
        self.type_name.ends_with("spin_lock")
    }
}

impl Btf {
    /// Of an array, it has only the first element's.
    pub fn special_fields(&self, value: u32) -> Vec<SpecialField> {
        self.special_fields_at(value.into(), 0, 0)
    }

    fn special_fields_at(&self, id: TypeId, offset: u32, depth: usize) -> Vec<SpecialField> {
        let Some(found) = self.underlying(id).filter(|_| depth < MAX_TYPE_DEPTH) else {
            return Vec::new();
        };
        let field = |type_name, bytes| SpecialField {
            type_name,
            offset,
            bytes,
        };
        let in_members = |whole: Composite| {
            let members = whole.iter().filter_map(|member| match member.attr {
                MemberAttr::Normal { offset: bits } => {
                    Some((member.ty, offset.checked_add(bits / 8)?))
                }
                MemberAttr::BitField { .. } => None,
            });
            Vec::from_iter(members.flat_map(|(id, at)| self.special_fields_at(id, at, depth + 1)))
        };
        btf_type_match!(match found {
            BtfKind::Composite(whole) => match text(whole.name()) {
                name if STRUCTS.contains(&&*name) => vec![field(name, whole.size() as u32)],
                _ => in_members(whole),
            },
            BtfKind::Array(array) => self.special_fields_at(array.ty(), offset, depth + 1),
            BtfKind::Ptr => {
                let tag = found.next_type().filter(|to| to.kind() == BtfKind::TypeTag);
                let name = tag
                    .map(|tag| text(tag.name()))
                    .filter(|name| name.contains("kptr"));
                Vec::from_iter(name.map(|name| field(name, size_of::<u64>() as u32)))
            }
            _ => Vec::new(),
        })
    }

    /// Loaded BTF for a map whose value has just these fields. Returns the key's and the value's ids too.
    pub fn for_map([key, value]: [u32; 2], fields: &[SpecialField]) -> Result<(Self, [u32; 2])> {
        let mut btf = Self::empty()?;
        let key = match key {
            // An array insists on that.
            4 => btf.add_int(),
            bytes => btf.add_opaque_struct("", bytes, &[])?,
        };
        let mut members = Vec::new();
        for field in fields {
            members.push((
                btf.add_opaque_struct(&field.type_name, field.bytes, &[])?,
                field.offset,
            ));
        }
        let value = btf.add_opaque_struct("", value, &members)?;
        btf.load()?;
        Ok((btf, [key, value].map(|id| id as u32)))
    }
}
