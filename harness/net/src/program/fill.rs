//! Writes a user's entries into a program's maps.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result, anyhow, ensure};
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType};

use super::linked::{ExistingMaps, Map};
use super::presets::compile::{Batch, Inner, Step};
use super::presets::{Presets, Remarks};
use super::written::{self, Written};
use crate::sys::{self, bpf};
use hookbench_base::error::usage;
use hookbench_base::signals;
use hookbench_rewrite::scalar;

/// Enough devmap keys for one that is indexed by port number or by ifindex.
const DEVMAP_KEYS: u32 = 256;
const BYTES_AT_A_TIME: usize = 1 << 20;

/// Leaves the `existing` ones alone. The kernel looks a devmap's ifindexes up in the calling thread's namespace.
pub(super) fn fill(maps: &[Map], presets: &Presets, existing: &ExistingMaps) -> Result<Remarks> {
    if !presets.may_lack_names {
        for (name, _) in &presets.map_sizes {
            Map::named(maps, name).map_err(usage)?;
        }
    }
    let mut filler = Filler::new(maps, None);
    let remarks = filler.put_all(presets, |name| !existing.contains_key(name))?;

    if let Some(ifindex) = presets.redirect_ifindex {
        for map in maps {
            let is_devmap = matches!(map.handle.map_type(), MapType::Devmap | MapType::DevmapHash);
            if is_devmap && !presets.fills(&map.name) {
                point_at(&map.handle, ifindex)
                    .with_context(|| format!("filling devmap {}", map.name))?;
            }
        }
    }
    Ok(remarks)
}

/// Fills only the `existing` ones, and notes in `written` what was there before.
pub(super) fn fill_existing(
    maps: &[Map],
    presets: &Presets,
    existing: &ExistingMaps,
    written: &mut Written,
) -> Result<()> {
    let mut filler = Filler::new(maps, Some(written));
    filler
        .put_all(presets, |name| existing.contains_key(name))
        .map(drop)
}

/// Its errors begin with a key in brackets, to follow the map's name.
struct Filler<'m> {
    maps: &'m [Map],
    /// By the outer map's name and key.
    inner_maps: HashMap<(String, Vec<u8>), MapHandle>,
    written: Option<&'m mut Written>,
}

impl<'m> Filler<'m> {
    fn new(maps: &'m [Map], written: Option<&'m mut Written>) -> Self {
        Self {
            maps,
            inner_maps: HashMap::new(),
            written,
        }
    }

    fn put_all(&mut self, presets: &Presets, is_wanted: impl Fn(&str) -> bool) -> Result<Remarks> {
        let shapes = self.maps.iter();
        let shapes = shapes.map(|map| (map.name.clone(), map.shape.clone()));
        let compiled = presets.compiled_for(shapes.collect())?;
        for step in &compiled.steps {
            signals::check()?;
            let (name, done) = match step {
                Step::Entries(batch) if is_wanted(&batch.map) => {
                    (&batch.map, self.put_entries(batch))
                }
                Step::Inner { map, keys, inner } if is_wanted(map) => {
                    (map, self.put_maps(map, keys, inner))
                }
                _ => continue,
            };
            done.map_err(|error| usage(format!("{name}{error:#}")))?;
        }
        Ok(compiled.remarks.clone())
    }

    fn note(&mut self, map: &MapHandle, keys: &[u8]) -> Result<()> {
        let written = self.written.as_mut();
        written.map_or(Ok(()), |written| written.note(map, keys))
    }

    fn put_maps(&mut self, name: &str, keys: &[u8], inner: &Inner) -> Result<()> {
        let outer = Map::named(self.maps, name)?;
        let template = outer.shape.inner.as_ref().context("it holds no maps")?;
        self.note(&outer.handle, keys)?;
        for key in keys.chunks(outer.shape.key.bytes) {
            let handle = match inner {
                Inner::New(entries) => template.create(entries.unwrap_or(template.max_entries)),
                Inner::Named(other) => {
                    Ok(MapHandle::try_from(&Map::named(self.maps, other)?.handle)?)
                }
            };
            let handle = handle.with_context(|| shown(key))?;
            match bpf::update(
                &outer.handle,
                key,
                &handle.as_fd().as_raw_fd().to_ne_bytes(),
            ) {
                Err(error) if sys::errno(&error) == Some(libc::EINVAL) => {
                    return Err(anyhow!("that map isn't of the kind that was declared; an array must have the declared size").context(shown(key)));
                }
                updated => updated.map_err(|error| explain(error, &outer.handle, key))?,
            }
            self.inner_maps.insert((name.into(), key.into()), handle);
        }
        Ok(())
    }

    fn put_entries(&mut self, batch: &Batch) -> Result<()> {
        let map = &Map::named(self.maps, &batch.map)?.handle;
        let Some(outer) = &batch.outer else {
            self.note(map, &batch.keys)?;
            return write(map, batch);
        };
        let place = (batch.map.clone(), outer.clone());
        if !self.inner_maps.contains_key(&place) {
            match written::inner_map(map, outer).filter(|_| self.written.is_some()) {
                Some(live) => drop(self.inner_maps.insert(place.clone(), live)),
                None => self.put_maps(&batch.map, outer, &Inner::New(None))?,
            }
        }
        if let Some(written) = &mut self.written {
            written.note(&self.inner_maps[&place], &batch.keys)?;
        }
        write(&self.inner_maps[&place], batch).map_err(|error| anyhow!("{}{error:#}", shown(outer)))
    }
}

fn write(map: &MapHandle, batch: &Batch) -> Result<()> {
    let key_bytes = map.key_size() as usize;
    let given_bytes = map.value_size() as usize * batch.values_per_key;
    let stride = bpf::value_stride(map)?;
    let count = batch.values.len() / given_bytes.max(1);
    // Any other kind refuses the first entry too many.
    let evicts = matches!(map.map_type(), MapType::LruHash | MapType::LruPercpuHash);
    ensure!(
        !evicts || count <= map.max_entries() as usize,
        ": {}",
        is_full(map)
    );

    let at_a_time = (BYTES_AT_A_TIME / stride).max(1);
    for first in (0..count).step_by(at_a_time) {
        let last = count.min(first + at_a_time);
        let keys = &batch.keys[first * key_bytes..last * key_bytes];
        let given = batch.values[first * given_bytes..last * given_bytes].chunks(given_bytes);
        let mut values = Vec::new();
        for value in given {
            append_value(map, value, stride, &mut values);
        }
        // One at a time serves the kinds that take no batch, and finds the entry that failed.
        if bpf::update_batch(map, keys, &values, last - first).is_err() {
            for (index, value) in values.chunks(stride).enumerate() {
                let key = &keys[index * key_bytes..][..key_bytes];
                bpf::update(map, key, value).map_err(|error| explain(error, map, key))?;
            }
        }
    }
    Ok(())
}

/// A dump may come from a machine with another number of CPUs, so its values go round.
fn append_value(map: &MapHandle, given: &[u8], stride: usize, out: &mut Vec<u8>) {
    let end = out.len() + stride;
    for value in given.chunks(map.value_size() as usize).cycle() {
        if out.len() == end {
            return;
        }
        out.extend(value);
        if map.map_type().is_percpu() {
            out.resize(out.len().next_multiple_of(8), 0);
        }
    }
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
            anyhow!(
                "the map has {entries} entries, so its last key is {}",
                entries - 1
            )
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
