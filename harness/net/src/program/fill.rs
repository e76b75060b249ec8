//! Writes a user's entries into a program's maps.

use std::collections::HashMap;
use std::slice::Chunks;

use anyhow::{Context, Result, anyhow, bail, ensure};
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType};

use super::config::compile::{EntryBatch, Inner, Step};
use super::config::{ConfigNotes, ProgramConfig};
use super::linked::{ExistingMaps, Map};
use super::undo_log::{self, MapUndoLog};
use crate::sys::{self, bpf};
use hookbench_base::error::usage;
use hookbench_base::signals;
use hookbench_rewrite::scalar;

/// Enough devmap keys for one that is indexed by port number or by ifindex.
const DEVMAP_KEYS: u32 = 256;
const BYTES_AT_A_TIME: usize = 1 << 20;

/// Fills all but the `existing` maps. A devmap's ifindexes are those of the calling thread's namespace.
pub(super) fn fill_new(
    maps: &[Map],
    config: &ProgramConfig,
    existing: &ExistingMaps,
) -> Result<ConfigNotes> {
    for (name, _) in config.map_sizes.iter().filter(|_| !config.may_lack_names) {
        Map::named(maps, name).map_err(usage)?;
    }
    let remarks = fill(maps, config, None, |name| !existing.contains_key(name))?;
    for map in maps.iter().filter(|map| !config.fills(&map.name)) {
        if let Some(ifindex) = config.redirect_ifindex
            && let MapType::Devmap | MapType::DevmapHash = map.handle.map_type()
        {
            point_at(&map.handle, ifindex).context(format!("filling devmap {}", map.name))?;
        }
    }
    Ok(remarks)
}

/// With a `log`, saves what it overwrites, and reuses the inner maps that are in place.
pub(super) fn fill(
    maps: &[Map],
    config: &ProgramConfig,
    log: Option<&mut MapUndoLog>,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<ConfigNotes> {
    let defs = maps.iter().map(|map| (map.name.clone(), map.def.clone()));
    let compiled = config.compiled_for(defs.collect())?;
    let mut filler = Filler {
        maps,
        inner_maps: HashMap::new(),
        log,
    };
    for step in &compiled.steps {
        signals::check()?;
        let (name, done) = match step {
            Step::Entries(batch) if is_wanted(&batch.map) => (&batch.map, filler.put(batch)),
            Step::Inner { map, keys, inner } if is_wanted(map) => {
                (map, filler.put_maps(map, keys, inner))
            }
            _ => continue,
        };
        done.map_err(|error| usage(format!("{name}{error:#}")))?;
    }
    Ok(compiled.remarks.clone())
}

/// Its errors begin with a key in brackets, to follow the map's name.
struct Filler<'m> {
    maps: &'m [Map],
    /// By the outer map's name and key.
    inner_maps: HashMap<(String, Vec<u8>), MapHandle>,
    log: Option<&'m mut MapUndoLog>,
}

impl Filler<'_> {
    fn put_maps(&mut self, name: &str, keys: &[u8], inner: &Inner) -> Result<()> {
        let outer = Map::named(self.maps, name)?;
        let template = outer.def.inner.as_ref().context("it holds no maps")?;
        if let Some(log) = &mut self.log {
            log.save(&outer.handle, keys)?;
        }
        for key in keys.chunks(outer.def.key.bytes) {
            let handle = match inner {
                Inner::New(entries) => template.create("", entries.unwrap_or(template.max_entries)),
                Inner::Named(name) => Ok((&Map::named(self.maps, name)?.handle).try_into()?),
            };
            let handle = handle.with_context(|| shown(key))?;
            match bpf::update_fd(&outer.handle, key, &handle) {
                Err(error) if sys::errno(&error) == Some(libc::EINVAL) => bail!(
                    "{}: that map isn't of the kind that was declared; an array must have the declared size",
                    shown(key)
                ),
                updated => updated.map_err(|error| explain(error, &outer.handle, key))?,
            }
            self.inner_maps.insert((name.into(), key.into()), handle);
        }
        Ok(())
    }

    fn put(&mut self, batch: &EntryBatch) -> Result<()> {
        let mut map = &Map::named(self.maps, &batch.map)?.handle;
        if let Some(outer) = &batch.outer {
            let slot = (batch.map.clone(), outer.clone());
            if !self.inner_maps.contains_key(&slot) {
                match undo_log::inner_map(map, outer).filter(|_| self.log.is_some()) {
                    Some(live) => drop(self.inner_maps.insert(slot.clone(), live)),
                    None => self.put_maps(&batch.map, outer, &Inner::New(None))?,
                }
            }
            map = &self.inner_maps[&slot];
        }
        if let Some(log) = &mut self.log {
            log.save(map, &batch.keys)?;
        }
        let outer_key = batch.outer.as_deref().map(shown).unwrap_or_default();
        write(map, batch).map_err(|error| anyhow!("{outer_key}{error:#}"))
    }
}

fn write(map: &MapHandle, batch: &EntryBatch) -> Result<()> {
    let key_bytes = map.key_size() as usize;
    let given_bytes = map.value_size() as usize * batch.values_per_key;
    let stride = bpf::value_stride(map)?;
    let count = batch.values.len() / given_bytes.max(1);
    // An LRU map would silently evict. Any other type fails on the first entry too many.
    let evicts = matches!(map.map_type(), MapType::LruHash | MapType::LruPercpuHash);
    let fits = count <= map.max_entries() as usize;
    ensure!(fits || !evicts, ": {}", is_full(map));

    let at_a_time = (BYTES_AT_A_TIME / stride).max(1);
    for first in (0..count).step_by(at_a_time) {
        let last = count.min(first + at_a_time);
        let keys = &batch.keys[first * key_bytes..last * key_bytes];
        let given = &batch.values[first * given_bytes..last * given_bytes];
        let values = values_for_kernel(map, given.chunks(given_bytes), stride);
        // The fallback serves map types without batch operations, and finds the entry that failed.
        if bpf::update_batch(map, keys, &values, last - first).is_err() {
            for (index, value) in values.chunks(stride).enumerate() {
                let key = &keys[index * key_bytes..][..key_bytes];
                bpf::update(map, key, value).map_err(|error| explain(error, map, key))?;
            }
        }
    }
    Ok(())
}

/// A dump may come from a machine with another number of CPUs, so its values are cycled.
fn values_for_kernel(map: &MapHandle, of_each_key: Chunks<u8>, stride: usize) -> Vec<u8> {
    let bytes = map.value_size() as usize;
    let padded = match map.map_type().is_percpu() {
        true => bytes.next_multiple_of(8),
        false => bytes,
    };
    let mut values = vec![0; of_each_key.len() * stride];
    for (slots, given) in values.chunks_mut(stride).zip(of_each_key) {
        for (slot, value) in slots.chunks_mut(padded).zip(given.chunks(bytes).cycle()) {
            slot[..bytes].copy_from_slice(value);
        }
    }
    values
}

fn shown(key: &[u8]) -> String {
    match key.try_into() {
        Ok(index) => format!("[{}]", u32::from_ne_bytes(index)),
        Err(_) => format!("[hex:{}]", scalar::hex(key)),
    }
}

fn is_full(map: &MapHandle) -> String {
    format!(
        "the map is full at {} entries: raise its max_entries, or give `run` or `check` --map-size",
        map.max_entries()
    )
}

fn explain(error: anyhow::Error, map: &MapHandle, key: &[u8]) -> anyhow::Error {
    use MapType::*;
    let entries = map.max_entries();
    let cause = match (sys::errno(&error), map.map_type()) {
        (Some(libc::E2BIG), Array | PercpuArray | ArrayOfMaps | Devmap | Cpumap | Xskmap) => {
            let last = entries - 1;
            anyhow!("the map has {entries} entries, so its last key is {last}")
        }
        (Some(libc::E2BIG | libc::ENOSPC), _) => anyhow!(is_full(map)),
        (Some(libc::EINVAL), Devmap | DevmapHash) => {
            anyhow!("no device has that ifindex here: for `run` and `check`, give @redirect")
        }
        (Some(libc::EINVAL), LpmTrie) => anyhow!("the prefix is longer than the key"),
        (Some(libc::EPERM), _) => {
            anyhow!("the map is read-only by now: give its constants with --set")
        }
        (_, ProgArray) => anyhow!("it holds programs: give them with --tail-call"),
        _ => error,
    };
    cause.context(shown(key))
}

fn point_at(devmap: &MapHandle, ifindex: u32) -> Result<()> {
    let mut value = ifindex.to_ne_bytes().to_vec();
    value.resize(devmap.value_size() as usize, 0);
    for key in 0..devmap.max_entries().min(DEVMAP_KEYS) {
        devmap.update(&key.to_ne_bytes(), &value, MapFlags::ANY)?;
    }
    Ok(())
}
