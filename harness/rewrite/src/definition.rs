//! What two maps must have in common for a program to use either.

use std::fmt;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Definition {
    pub map_type: u32,
    pub key_bytes: u32,
    pub value_bytes: u32,
}

impl fmt::Display for Definition {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let kind = libbpf_rs::MapType::from(self.map_type);
        let (key, value) = (self.key_bytes, self.value_bytes);
        write!(
            out,
            "{kind:?} with keys of {key} bytes and values of {value}"
        )
    }
}

/// The key's and the value's size. bpf2go's users leave them out of a perf event array.
pub fn entry_sizes(map_type: u32, declared: [u32; 2]) -> [u32; 2] {
    if map_type == libbpf_sys::BPF_MAP_TYPE_PERF_EVENT_ARRAY {
        [4, 4]
    } else {
        declared
    }
}
