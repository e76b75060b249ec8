//! Fills a program's maps: from a snapshot, and then with the user's entries.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use libbpf_rs::{MapCore, MapHandle, MapType};

use super::config::compile::{Compiled, EntryBatch, Inner, Step};
use super::config::{ConfigNotes, ProgramConfig};
use super::linked::{ExistingMaps, Linked, Map, MapDef};
use super::live::{Contents, InnerMap, MapCopy, Snapshot};
use super::lru::LruEntries;
use super::undo_log::MapUndoLog;
use super::write::{explain, shown};
use crate::sys::loaded::{kernel_name, map_id};
use crate::sys::{self, bpf};
use hookbench_base::error::usage;
use hookbench_base::signals;

/// Enough keys for a devmap or an xskmap that is indexed by port, by queue or by ifindex.
const USUAL_KEYS: u32 = 256;

/// Fills all but the `existing` maps. A devmap's ifindexes are those of the calling thread's namespace.
pub(super) fn fill_new(
    maps: &[Map],
    config: &ProgramConfig,
    existing: &ExistingMaps,
) -> Result<ConfigNotes> {
    for (name, _) in config.map_sizes.iter().filter(|_| !config.may_lack_names) {
        Map::named(maps, name).map_err(usage)?;
    }
    let compiled = compiled_for(maps, config)?;
    let mut filler = Filler::new(maps, config, None);
    for map in maps {
        signals::check()?;
        let (name, handle) = (&map.name, &map.handle);
        if existing.contains_key(name) {
            continue;
        } else if let Some(copy) = config.live_map(name) {
            let restored = filler.restore(name, copy, handle, &map.def);
            restored.map_err(|error| usage(format!("--maps-from: {name}{error:#}")))?;
        } else if let Some(ifindex) = config.redirect_ifindex.filter(|_| !config.fills(name))
            && let MapType::Devmap | MapType::DevmapHash = handle.map_type()
        {
            let pointed = point_at(handle, usual_keys(handle), ifindex);
            pointed.map_err(|error| anyhow!("{name}{error:#}"))?;
        }
    }
    filler.finish(&compiled, |name| !existing.contains_key(name))
}

/// Fills the `existing` maps, saves what it overwrites, and reuses the inner maps that are in place.
pub(super) fn fill_existing(
    maps: &[Map],
    config: &ProgramConfig,
    existing: &ExistingMaps,
    log: &mut MapUndoLog,
) -> Result<ConfigNotes> {
    let compiled = compiled_for(maps, config)?;
    Filler::new(maps, config, Some(log)).finish(&compiled, |name| existing.contains_key(name))
}

fn compiled_for(maps: &[Map], config: &ProgramConfig) -> Result<Arc<Compiled>> {
    let defs = maps.iter().map(|map| (map.name.clone(), map.def.clone()));
    config.compiled_for(defs.collect())
}

fn is_same(one: &MapHandle, other: &MapHandle) -> bool {
    map_id(one).ok() == map_id(other).ok()
}

fn usual_keys(map: &MapHandle) -> std::ops::Range<u32> {
    0..map.max_entries().min(USUAL_KEYS)
}

impl Linked {
    pub fn xskmaps(&self) -> impl Iterator<Item = &Map> {
        let all = self.maps.iter();
        all.filter(|map| map.handle.map_type() == MapType::Xskmap)
    }

    /// Puts an AF_XDP socket into the program's xskmaps.
    pub fn deliver_to(&self, socket: impl AsFd) -> Result<()> {
        for Map { name, handle, .. } in self.xskmaps() {
            for key in usual_keys(handle) {
                bpf::update_fd(handle, &key.to_ne_bytes(), &socket)
                    .with_context(|| format!("putting the receiver's socket in {name}"))?;
            }
        }
        Ok(())
    }
}

/// Its errors begin with a key in brackets, to follow the map's name.
struct Filler<'m> {
    maps: &'m [Map],
    config: &'m ProgramConfig,
    /// By the outer map's name and key.
    inner_maps: HashMap<(String, Vec<u8>), MapHandle>,
    log: Option<&'m mut MapUndoLog>,
    in_lru_maps: LruEntries<'m>,
}

impl<'m> Filler<'m> {
    fn new(maps: &'m [Map], config: &'m ProgramConfig, log: Option<&'m mut MapUndoLog>) -> Self {
        Self {
            maps,
            config,
            inner_maps: HashMap::new(),
            log,
            in_lru_maps: LruEntries::default(),
        }
    }

    fn restore(
        &mut self,
        name: &str,
        copy: &'m MapCopy,
        to: &MapHandle,
        def: &MapDef,
    ) -> Result<()> {
        copy.require_fit(def)
            .map_err(|error| anyhow!(": {error}"))?;
        match &copy.contents {
            Contents::Entries(all) => all.iter().try_for_each(|entries| {
                entries.write_distinct_to(to)?;
                self.in_lru_maps.note(name, to, entries)
            }),
            Contents::Devices {
                keys,
                is_keyed_by_ifindex,
            } => self.config.redirect_ifindex.map_or(Ok(()), |ifindex| {
                let is_full = keys.len() == to.max_entries() as usize;
                let is_array = to.map_type() == MapType::Devmap;
                let has_room = if is_array {
                    ifindex < to.max_entries()
                } else {
                    !is_full
                };
                let own = (*is_keyed_by_ifindex && has_room).then_some(ifindex);
                point_at(to, keys.iter().copied().chain(own), ifindex)
            }),
            Contents::Maps(all) => {
                // The source may have put maps where the running program no longer has any.
                for key in to.keys().collect_vec() {
                    if bpf::lookup(to, &key)?.is_some() {
                        to.delete(&key)?;
                    }
                }
                let template = def.inner.as_ref().context(": it holds no maps")?;
                for inner in all {
                    let handle = self.restore_inner(name, inner, all, template);
                    let first = shown(&inner.keys[0]);
                    let handle = handle.map_err(|error| anyhow!("{first}{error:#}"))?;
                    for key in &inner.keys {
                        self.put_map(name, key, (&handle).try_into()?)?;
                    }
                }
                Ok(())
            }
            Contents::Shared(_) | Contents::Programs | Contents::NotTaken => Ok(()),
        }
    }

    /// An inner map may be one that the object declares, and that the program or an option names too.
    fn restore_inner(
        &mut self,
        name: &str,
        inner: &'m InnerMap,
        all: &[InnerMap],
        template: &MapDef,
    ) -> Result<MapHandle> {
        let live: &Snapshot = self
            .config
            .live
            .as_deref()
            .context(": there is no snapshot")?;
        let taken = live.names.get(&inner.id);
        if let Some(map) = taken.and_then(|name| Map::named(self.maps, name).ok()) {
            return Ok((&map.handle).try_into()?);
        }
        if let Some(shared) = inner.copy.shared() {
            return Ok(shared.try_into()?);
        }
        let is_only_one = all.iter().filter(|one| one.name == inner.name).count() == 1;
        let is_it = |map: &&Map| {
            kernel_name(&map.name) == inner.name
                && !live.maps.contains_key(&map.name)
                && map.def.max_entries == inner.copy.max_entries
        };
        let handle = match self.maps.iter().filter(is_it).exactly_one() {
            Ok(declared) if is_only_one => (&declared.handle).try_into()?,
            _ => (template.create("", inner.copy.max_entries))
                .map_err(|error| anyhow!(": {error}"))?,
        };
        self.restore(name, &inner.copy, &handle, template)?;
        Ok(handle)
    }

    /// Adds the user's entries.
    fn finish(
        mut self,
        compiled: &'m Compiled,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<ConfigNotes> {
        for step in &compiled.steps {
            signals::check()?;
            let (name, done) = match step {
                Step::Entries(batch) if is_wanted(&batch.map) => (&batch.map, self.put(batch)),
                Step::Inner { map, keys, inner } if is_wanted(map) => {
                    (map, self.put_maps(map, keys, inner))
                }
                _ => continue,
            };
            done.map_err(|error| usage(format!("{name}{error:#}")))?;
        }
        self.in_lru_maps.put_back_evicted()?;
        Ok(compiled.remarks.clone())
    }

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
            self.put_map(name, key, handle.with_context(|| shown(key))?)?;
        }
        Ok(())
    }

    fn put_map(&mut self, name: &str, key: &[u8], inner: MapHandle) -> Result<()> {
        let outer = &Map::named(self.maps, name)?.handle;
        match bpf::update_fd(outer, key, &inner) {
            Err(error) if sys::errno(&error) == Some(libc::EINVAL) => bail!(
                "{}: that map isn't of the kind that was declared; an array must have the declared size",
                shown(key)
            ),
            updated => updated.map_err(|error| explain(error, outer, key))?,
        }
        self.inner_maps.insert((name.into(), key.into()), inner);
        Ok(())
    }

    fn put(&mut self, batch: &'m EntryBatch) -> Result<()> {
        let mut map = &Map::named(self.maps, &batch.map)?.handle;
        if let Some(outer) = &batch.outer {
            let slot = (batch.map.clone(), outer.clone());
            if !self.inner_maps.contains_key(&slot) {
                match bpf::inner_map(map, outer).filter(|_| self.log.is_some()) {
                    Some(live) => drop(self.inner_maps.insert(slot.clone(), live)),
                    None => self.put_maps(&batch.map, outer, &Inner::New(None))?,
                }
            }
            map = &self.inner_maps[&slot];
        }
        if let Some(log) = &mut self.log {
            log.save(map, &batch.entries.keys)?;
        }
        let is_live = |live: &Arc<Snapshot>| live.shared_maps().any(|one| is_same(one, map));
        ensure!(
            !self.config.live.as_ref().is_some_and(is_live),
            ": that is the running program's Bloom filter. Give the values by the filter's own name, to get a new one"
        );
        let outer_key = batch.outer.as_deref().map(shown).unwrap_or_default();
        let written = batch.entries.write_to(map);
        written.map_err(|error| anyhow!("{outer_key}{error:#}"))?;
        self.in_lru_maps.note(&batch.map, map, &batch.entries)
    }
}

/// Points these keys of a devmap at a device.
fn point_at(devmap: &MapHandle, keys: impl IntoIterator<Item = u32>, ifindex: u32) -> Result<()> {
    let mut value = ifindex.to_ne_bytes().to_vec();
    value.resize(devmap.value_size() as usize, 0);
    for key in keys.into_iter().map(u32::to_ne_bytes) {
        bpf::update(devmap, &key, &value).map_err(|error| explain(error, devmap, &key))?;
    }
    Ok(())
}
