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
