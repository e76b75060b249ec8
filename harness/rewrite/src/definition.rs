//! Reads map definitions, from BTF or from a legacy `maps` section.

use std::collections::BTreeSet;
use std::fmt;

use libbpf_rs::btf::BtfKind;
use libbpf_sys as k;
use object::{File, Object as _, ObjectSection, ObjectSymbol, Symbol, SymbolKind};

use crate::btf::Btf;
use crate::elf::{self, Global};

/// What two maps must have in common for a program to use either.
#[derive(Debug, Clone, Copy, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct MapDefinition {
    pub map_type: u32,
    pub key_bytes: u32,
    pub value_bytes: u32,
}

impl fmt::Display for MapDefinition {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let kind = libbpf_rs::MapType::from(self.map_type);
        let (key, value) = (self.key_bytes, self.value_bytes);
        write!(f, "{kind:?} with keys of {key} bytes and values of {value}")
    }
}

/// The key size and value size. Programs for bpf2go omit them from a perf event array.
pub fn entry_sizes(map_type: u32, declared: [u32; 2]) -> [u32; 2] {
    match map_type {
        k::BPF_MAP_TYPE_PERF_EVENT_ARRAY => [4, 4],
        _ => declared,
    }
}

/// A map, or a section of global variables.
#[derive(Debug, Default)]
pub struct DeclaredMap {
    /// The name in the source, or the section's name.
    pub name: String,
    pub definition: MapDefinition,
    pub max_entries: u32,
    pub flags: u32,
    pub is_pinned_by_name: bool,
    /// The programs that refer to it.
    pub users: BTreeSet<String>,
    /// The text of each source line that refers to it.
    pub lines: BTreeSet<String>,
    /// In a data section, the variables that a loader or the program can change.
    pub globals: Vec<Global>,
    /// The index of a map's symbol, which unlinked code has in place of a descriptor.
    pub(crate) symbol: i32,
    pub(crate) iproute2_id: Option<u32>,
}

impl DeclaredMap {
    /// The file's maps, without its data sections.
    pub(crate) fn all(file: &File, btf: Option<&Btf>) -> Vec<Self> {
        let symbols = file.symbols().filter(|s| s.kind() != SymbolKind::Section);
        symbols.flat_map(|s| Self::read(file, btf, &s)).collect()
    }

    fn read(file: &File, btf: Option<&Btf>, symbol: &Symbol) -> Option<Self> {
        let (name, section) = (symbol.name().ok()?, elf::section_of(file, symbol)?);
        let kind = section.name().ok()?.split('/').next()?;
        let [map_type, key, value, entries, flags, id, pinning] = match kind {
            ".maps" => btf_fields(btf?, name),
            "maps" => legacy_fields(section.data_range(symbol.address(), symbol.size()).ok()??)?,
            _ => return None,
        };
        let [key_bytes, value_bytes] =
            entry_sizes(map_type?, [key.unwrap_or(0), value.unwrap_or(0)]);
        Some(Self {
            name: name.into(),
            definition: MapDefinition {
                map_type: map_type?,
                key_bytes,
                value_bytes,
            },
            max_entries: entries.unwrap_or(0),
            flags: flags.unwrap_or(0),
            is_pinned_by_name: pinning > Some(0),
            symbol: symbol.index().0 as i32,
            iproute2_id: id,
            ..Self::default()
        })
    }

    pub fn is_program_array(&self) -> bool {
        self.definition.map_type == k::BPF_MAP_TYPE_PROG_ARRAY
    }

    pub fn is_devmap(&self) -> bool {
        [k::BPF_MAP_TYPE_DEVMAP, k::BPF_MAP_TYPE_DEVMAP_HASH].contains(&self.definition.map_type)
    }

    pub fn is_data_section(&self) -> bool {
        !self.globals.is_empty()
    }

    pub fn is_constant(&self) -> bool {
        self.is_data_section() && self.name.starts_with(".rodata")
    }

    /// Whether a loader must give it a size.
    pub fn lacks_size(&self) -> bool {
        let needs_none = [
            k::BPF_MAP_TYPE_PERF_EVENT_ARRAY,
            k::BPF_MAP_TYPE_SK_STORAGE,
            k::BPF_MAP_TYPE_TASK_STORAGE,
            k::BPF_MAP_TYPE_INODE_STORAGE,
            k::BPF_MAP_TYPE_CGRP_STORAGE,
        ];
        self.max_entries == 0 && !needs_none.contains(&self.definition.map_type)
    }
}

/// The type, key size, value size, `max_entries`, flags, iproute2's id and the pinning.
type MapFields = [Option<u32>; 7];

fn btf_fields(btf: &Btf, map: &str) -> MapFields {
    let number = |field| btf.map_field(map, field);
    let size = |field, typed| number(field).or_else(|| btf.map_type_size(map, typed));
    // A map of maps or a prog array holds descriptors, and need not give their size.
    let descriptor = btf.member_offset(BtfKind::Var, map, "values").map(|_| 4);
    let key = size("key_size", "key");
    let value = size("value_size", "value").or(descriptor);
    let [map_type, entries, flags, id, pinning] =
        ["type", "max_entries", "map_flags", "id", "pinning"].map(number);
    [map_type, key, value, entries, flags, id, pinning]
}

/// All legacy layouts share four words. iproute2's and aya's continue with flags, id and pinning.
fn legacy_fields(bytes: &[u8]) -> Option<MapFields> {
    let word = |index: usize| Some(u32::from_le_bytes(*bytes.as_chunks().0.get(index)?));
    let pinning = word(6).filter(|mode| (1..=2).contains(mode));
    Some([
        word(0),
        word(1),
        word(2),
        Some(word(3)?),
        word(4),
        word(5),
        pinning,
    ])
}
