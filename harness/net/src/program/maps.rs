//! Reads a program's maps back, for comparing and for saving.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use libbpf_rs::{MapCore, MapHandle, MapType};
use serde::{Deserialize, Serialize};

use super::linked::Map;
use super::types::{BtfMember, Type, TypeKind};
use crate::sys::bpf;
use hookbench_rewrite::declared::SCRATCH_MAP;

/// Larger arrays aren't read back.
const MAX_ENTRIES_READ: usize = 1 << 20;

pub type KeysByMap = BTreeMap<String, BTreeSet<Vec<u8>>>;

/// A program's maps, as far as they can be read back.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Dump {
    pub maps: BTreeMap<String, Contents>,
    /// The others, each with the reason.
    pub unread: BTreeMap<String, String>,
}

/// A map's entries, omitting an array's all-zero values. A per-CPU map's values are concatenated.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Contents {
    pub is_per_cpu: bool,
    pub value_bytes: usize,
    key_bytes: usize,
    entry_bytes: usize,
    /// Each key followed by its value, sorted by key. Flat, because a map may have millions.
    bytes: Vec<u8>,
}

/// How to read the entries of a map, or a global.
pub struct Layout {
    pub key: Arc<Type>,
    pub value: Arc<Type>,
    pub is_per_cpu: bool,
    pub is_array: bool,
}

impl Layout {
    pub fn of(map: &Map) -> Self {
        Self {
            key: map.def.key.clone(),
            value: map.def.value.clone(),
            is_per_cpu: map.handle.map_type().is_percpu(),
            is_array: !is_keyed(&map.handle),
        }
    }
}

impl Contents {
    pub fn entries(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let entries = self.bytes.chunks(self.entry_bytes);
        entries.map(|entry| entry.split_at(self.key_bytes))
    }

    pub fn keys(&self) -> impl Iterator<Item = &[u8]> {
        self.entries().map(|(key, _)| key)
    }

    /// For a data section: this range of its value, as if it were a section of its own.
    pub fn part(&self, range: Range<usize>) -> Self {
        let entries = self.entries().map(|(key, all)| (key, &all[range.clone()]));
        let set = entries.filter(|(_, value)| value.iter().any(|&byte| byte != 0));
        Self {
            value_bytes: range.len(),
            entry_bytes: self.key_bytes + range.len(),
            bytes: set.flat_map(|(key, value)| [key, value].concat()).collect(),
            ..*self
        }
    }

    pub fn get(&self, wanted: &[u8]) -> Option<&[u8]> {
        let (mut low, mut high) = (0, self.bytes.len() / self.entry_bytes);
        while low < high {
            let middle = low.midpoint(high);
            let (key, value) = self.bytes[middle * self.entry_bytes..][..self.entry_bytes]
                .split_at(self.key_bytes);
            match key.cmp(wanted) {
                std::cmp::Ordering::Less => low = middle + 1,
                std::cmp::Ordering::Equal => return Some(value),
                std::cmp::Ordering::Greater => high = middle,
            }
        }
        None
    }
}

/// The maps that can't be read back, each with the reason.
pub fn unreadable(maps: &[Map]) -> BTreeMap<String, String> {
    let with_reason = |map: &Map| Some((map.name.clone(), why_unreadable(&map.handle)?));
    maps.iter().filter_map(with_reason).collect()
}

/// Omits constants, which no program can change, and the rewrite's scratch map.
pub fn readable(maps: &[Map]) -> impl Iterator<Item = &Map> {
    let is_constant = |map: &Map| map.name.starts_with(".rodata") || map.name == ".kconfig";
    maps.iter()
        .filter(|map| map.name != SCRATCH_MAP)
        .filter(move |map| !is_constant(map) && why_unreadable(&map.handle).is_none())
}

/// Of a map that `only` names, it reads just those keys.
pub fn dump(maps: &[Map], only: &KeysByMap) -> Result<Dump> {
    let read = |map: &Map| read(&map.handle, only.get(&map.name));
    let contents = readable(maps).map(|map| Ok((map.name.clone(), read(map)?)));
    Ok(Dump {
        maps: contents.collect::<Result<_>>()?,
        unread: unreadable(maps),
    })
}

/// The variables of a data section, each with its bytes. `None` for another map, or without BTF.
pub fn globals(map: &Map) -> Option<Vec<(&BtfMember, Range<usize>)>> {
    let TypeKind::Members(sections) = &map.def.value.kind else {
        return None;
    };
    let section = sections.first().filter(|only| only.name.starts_with('.'))?;
    let TypeKind::Members(variables) = &section.of.kind else {
        return None;
    };
    let with_bytes = variables.iter().map(|variable| {
        let start = variable.bit_offset / 8;
        (variable, start..start + variable.of.bytes)
    });
    let size = map.handle.value_size() as usize;
    Some(with_bytes.filter(|(_, bytes)| bytes.end <= size).collect())
}

/// The first few keys of each of its inner maps.
pub fn inner_keys(map: &Map, of_each: usize) -> impl Iterator<Item = Vec<u8>> {
    inner_maps(&map.handle).flat_map(move |inner| Vec::from_iter(inner.keys().take(of_each)))
}

/// Those that have keys. There are none unless this is a map of maps.
pub(super) fn inner_maps(map: &MapHandle) -> impl Iterator<Item = MapHandle> {
    let keys = holds_maps(map).then(|| map.keys()).into_iter().flatten();
    keys.filter_map(|key| bpf::inner_map(map, &key))
        .filter(|inner| inner.key_size() > 0)
}

pub(super) fn holds_maps(map: &MapHandle) -> bool {
    matches!(map.map_type(), MapType::ArrayOfMaps | MapType::HashOfMaps)
}

pub(super) fn is_keyed(map: &MapHandle) -> bool {
    map.map_type().is_hash_map() || map.map_type() == MapType::LpmTrie
}

pub(super) fn why_unreadable(map: &MapHandle) -> Option<String> {
    match map.map_type() {
        MapType::Array | MapType::PercpuArray => {
            let is_too_large = map.max_entries() as usize > MAX_ENTRIES_READ;
            is_too_large.then(|| format!("an array of over {MAX_ENTRIES_READ} entries"))
        }
        _ if is_keyed(map) => None,
        other => Some(format!("of type {other:?}")),
    }
}

fn read(map: &MapHandle, only: Option<&BTreeSet<Vec<u8>>>) -> Result<Contents> {
    let is_keyed = is_keyed(map);
    let is_per_cpu = map.map_type().is_percpu();
    let key_bytes = map.key_size() as usize;
    let value_bytes = map.value_size() as usize;
    let padded = bpf::padded_value_bytes(map);
    let copies = bpf::value_stride(map)? / padded;
    let mut bytes = Vec::new();
    let mut add = |key: &[u8], values: &[u8]| {
        if is_keyed || values.iter().any(|&byte| byte != 0) {
            bytes.extend(key);
            for value in values.chunks(padded) {
                bytes.extend(&value[..value_bytes]);
            }
        }
    };
    match only {
        None => bpf::read_batches(map, add)?,
        Some(keys) => {
            for key in keys {
                bpf::lookup(map, key)?.inspect(|values| add(key, values));
            }
        }
    }
    let entry_bytes = key_bytes + copies * value_bytes;
    let mut entries: Vec<&[u8]> = bytes.chunks(entry_bytes).collect();
    entries.sort_unstable();
    Ok(Contents {
        is_per_cpu,
        value_bytes,
        key_bytes,
        entry_bytes,
        bytes: entries.concat(),
    })
}
