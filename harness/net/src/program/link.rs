//! Chooses the linker that can read an object's map definitions.

use anyhow::Result;

use super::linked::{LinkOptions, Linked};
use super::{link_aya, link_libbpf};
use hookbench_rewrite::{Object, elf};

impl Linked {
    pub(super) fn new(object: &Object, options: &LinkOptions) -> Result<Self> {
        elf::refuse_calls_to_programs(&object.name, &object.bytes)?;
        if object.has_legacy_maps {
            link_aya::link(object, options)
        } else {
            link_libbpf::link(object, options)
        }
    }

    /// Links every program in one of hookbench's own objects.
    pub fn built_in(bytes: &[u8], map_sizes: &[(String, u32)]) -> Result<Self> {
        let object = Object::parse("built-in", bytes.to_vec())?;
        let options = LinkOptions {
            functions: object.entries.iter().map(|entry| &*entry.name).collect(),
            map_sizes,
            ..LinkOptions::default()
        };
        Self::new(&object, &options)
    }
}
