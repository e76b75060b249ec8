//! What someone who loads an export must know about its maps.

use std::collections::{BTreeMap, BTreeSet};

use libbpf_sys as k;
use object::ObjectSymbol;

use crate::bytecode::usage::Usage;
use crate::program::Object;
use crate::program::unlinked::Unlinked;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Pinning {
    None,
    /// `LIBBPF_PIN_BY_NAME`
    ByName,
    /// The source asks for a way that libbpf doesn't know, and the export for none.
    Dropped,
}

/// One that is declared with BTF.
pub struct DeclaredMap {
    pub name: String,
    pub map_type: u32,
    pub max_entries: u32,
    pub pinning: Pinning,
    /// Whether one of the exported programs refers to it.
    pub is_used: bool,
    /// Of a program array, the slots that are tail-called. `None` stands for an index that varies.
    pub called_slots: BTreeSet<Option<u32>>,
}

impl DeclaredMap {
    pub fn is_program_array(&self) -> bool {
        self.map_type == k::BPF_MAP_TYPE_PROG_ARRAY
    }

    /// A map that can hold programs belongs for good to the type of the first program that uses it.
    pub fn serves_one_hook(&self) -> bool {
        self.is_program_array()
            || [k::BPF_MAP_TYPE_DEVMAP, k::BPF_MAP_TYPE_DEVMAP_HASH].contains(&self.map_type)
    }

    pub fn carries_events(&self) -> bool {
        [k::BPF_MAP_TYPE_PERF_EVENT_ARRAY, k::BPF_MAP_TYPE_RINGBUF].contains(&self.map_type)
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
        self.max_entries == 0 && !needs_none.contains(&self.map_type)
    }
}

pub(super) fn declared(
    source: &Unlinked,
    object: &Object,
    map_names: &BTreeMap<String, Vec<String>>,
    usage: &Usage,
) -> Vec<DeclaredMap> {
    let Some(btf) = &source.btf else {
        return Vec::new();
    };
    let mut maps = Vec::new();
    for symbol in source.btf_maps() {
        let (id, name) = (symbol.index().0 as i32, symbol.name().unwrap_or_default());
        let field = |field| btf.map_field(name, field).unwrap_or(0);
        let is_used = map_names.values().flatten().any(|used| used == name);
        let calls = usage.tail_calls.iter();
        let calls = calls.filter(|call| call.map.map_or(is_used, |map| map == id));
        maps.push(DeclaredMap {
            name: name.into(),
            map_type: field("type"),
            max_entries: field("max_entries"),
            pinning: match field("pinning") {
                0 if object.dropped_pins.iter().any(|map| map == name) => Pinning::Dropped,
                0 => Pinning::None,
                _ => Pinning::ByName,
            },
            is_used,
            called_slots: calls.map(|call| call.index).collect(),
        });
    }
    maps
}
