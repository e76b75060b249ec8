//! Writes a user's entries into maps, and reads maps back for comparison.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType};
use serde::{Deserialize, Serialize};

use super::linked::Map;
use super::presets::{MapEntry, Presets};
use crate::error::usage;

/// Enough devmap keys for one that is indexed by port number or by ifindex.
const DEVMAP_KEYS: u32 = 256;
/// Maps with more entries than this aren't read back.
pub const MAX_ENTRIES_READ: usize = 1 << 20;

/// The kernel looks a devmap's ifindexes up in the calling thread's namespace.
pub(super) fn fill(maps: &[Map], presets: &Presets) -> Result<()> {
    for (name, _) in &presets.map_sizes {
        Map::named(maps, name).map_err(usage)?;
    }
    for entry in &presets.entries {
        let map = &Map::named(maps, &entry.map).map_err(usage)?.handle;
        put(map, entry, presets)
            .map_err(|e| usage(format!("{}[{}]: {e:#}", entry.map, entry.key)))?;
    }
    let Some(ifindex) = presets.redirect_ifindex else {
        return Ok(());
    };
    for map in maps {
        let is_devmap = matches!(map.handle.map_type(), MapType::Devmap | MapType::DevmapHash);
        let is_left_empty = presets.entries.iter().all(|entry| entry.map != map.name);
        if is_devmap && is_left_empty {
            point_at(&map.handle, ifindex)
                .with_context(|| format!("filling devmap {}", map.name))?;
        }
    }
    Ok(())
}

fn put(map: &MapHandle, entry: &MapEntry, presets: &Presets) -> Result<()> {
    let key = presets
        .encode(&entry.key, map.key_size() as usize)
        .context("the key")?;
    let values = entry
        .values
        .iter()
        .map(|value| presets.encode(value, map.value_size() as usize));
    let values: Vec<Vec<u8>> = values.collect::<Result<_>>().context("the value")?;
    let first = values.first().context("the entry has no value")?;
    if !map.map_type().is_percpu() {
        return Ok(map.update(&key, first, MapFlags::ANY)?);
    }
    // A dump may come from a machine with another number of CPUs.
    let per_cpu: Vec<_> = values
        .iter()
        .cycle()
        .take(libbpf_rs::num_possible_cpus()?)
        .cloned()
        .collect();
    Ok(map.update_percpu(&key, &per_cpu, MapFlags::ANY)?)
}

fn point_at(devmap: &MapHandle, ifindex: u32) -> Result<()> {
    let mut value = ifindex.to_ne_bytes().to_vec();
    value.resize(devmap.value_size() as usize, 0);
    for key in 0..devmap.max_entries().min(DEVMAP_KEYS) {
        devmap.update(&key.to_ne_bytes(), &value, MapFlags::ANY)?;
    }
    Ok(())
}

/// A program's maps, as far as they can be read back.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Dump {
    pub maps: BTreeMap<String, Contents>,
    /// The others, each with the reason.
    pub unread: BTreeMap<String, String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Contents {
    pub is_per_cpu: bool,
    pub value_bytes: usize,
    /// By key, and without an array's zeros. A per-CPU map's values are joined.
    pub entries: Vec<(Vec<u8>, Vec<u8>)>,
}

/// The maps that can't be read back, each with the reason.
pub fn unreadable(maps: &[Map]) -> BTreeMap<String, String> {
    let with_reason = |map: &Map| Some((map.name.clone(), why_unreadable(&map.handle)?));
    maps.iter().filter_map(with_reason).collect()
}

/// Constants are left out: no program can change them.
pub fn dump(maps: &[Map]) -> Result<Dump> {
    let mut dump = Dump {
        unread: unreadable(maps),
        ..Dump::default()
    };
    for map in maps {
        let is_constant = map.name.starts_with(".rodata") || map.name == ".kconfig";
        if is_constant || dump.unread.contains_key(&map.name) {
            continue;
        }
        let contents = Contents {
            is_per_cpu: map.handle.map_type().is_percpu(),
            value_bytes: map.handle.value_size() as usize,
            entries: read(&map.handle)?.into_iter().collect(),
        };
        dump.maps.insert(map.name.clone(), contents);
    }
    Ok(dump)
}

fn is_keyed(map: &MapHandle) -> bool {
    use MapType::*;
    matches!(
        map.map_type(),
        Hash | PercpuHash | LruHash | LruPercpuHash | LpmTrie
    )
}

fn why_unreadable(map: &MapHandle) -> Option<String> {
    match map.map_type() {
        MapType::Array | MapType::PercpuArray => {
            let is_too_large = map.max_entries() as usize > MAX_ENTRIES_READ;
            is_too_large.then(|| format!("an array of over {MAX_ENTRIES_READ} entries"))
        }
        _ if is_keyed(map) => None,
        other => Some(format!("of type {other:?}")),
    }
}

fn read(map: &MapHandle) -> Result<BTreeMap<Vec<u8>, Vec<u8>>> {
    let is_keyed = is_keyed(map);
    let mut entries = BTreeMap::new();
    for key in map.keys() {
        let value = if map.map_type().is_percpu() {
            map.lookup_percpu(&key, MapFlags::ANY)?
                .map(|values| values.concat())
        } else {
            map.lookup(&key, MapFlags::ANY)?
        };
        if let Some(value) = value
            && (is_keyed || value.iter().any(|&byte| byte != 0))
        {
            entries.insert(key, value);
        }
    }
    Ok(entries)
}
