//! Hands an object to the linker that can read its maps.

use anyhow::Result;

use super::linked::{Linked, Request};
use super::{link_aya, link_libbpf};
use hookbench_rewrite::{Object, elf};

impl Linked {
    pub(super) fn new(object: &Object, request: &Request) -> Result<Self> {
        elf::refuse_calls_to_programs(&object.name, &object.bytes)?;
        if object.has_legacy_maps {
            link_aya::link(object, request)
        } else {
            link_libbpf::link(object, request)
        }
    }

    /// Every program of one of our own objects.
    pub fn built_in(bytes: &[u8], map_sizes: &[(String, u32)]) -> Result<Self> {
        let object = Object::parse("built-in", bytes.to_vec())?;
        let functions: Vec<&str> = object
            .entries
            .iter()
            .map(|entry| entry.name.as_str())
            .collect();
        Self::new(
            &object,
            &Request {
                functions: &functions,
                map_sizes,
                ..Request::default()
            },
        )
    }
}
