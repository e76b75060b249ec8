//! Sees to it that an LRU map holds all that was written to it. Any other type fails on the first entry
//! too many, but this one evicts, and does so while it still has room.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use anyhow::Result;
use libbpf_rs::{MapCore, MapHandle, MapType};
use libbpf_sys as k;

use super::write::{Entries, MANY_ENTRIES, is_full};
use crate::sys::{bpf, loaded::map_id};
use hookbench_base::error::{ensure_usage, usage};

/// `LOCAL_FREE_TARGET`: a CPU takes this many free nodes at a time, and evicts to get them.
const BATCH: usize = 128;
/// One is enough, unless this thread moves to a CPU that has no free nodes.
const MAX_ROUNDS: usize = 4;

/// By the map's id.
#[derive(Default)]
pub struct LruEntries<'e>(BTreeMap<u32, Written<'e>>);

struct Written<'e> {
    name: String,
    map: MapHandle,
    batches: Vec<&'e Entries>,
}

impl<'e> LruEntries<'e> {
    /// It ignores other maps.
    pub fn note(&mut self, name: &str, map: &MapHandle, entries: &'e Entries) -> Result<()> {
        if matches!(map.map_type(), MapType::LruHash | MapType::LruPercpuHash) {
            let written = match self.0.entry(map_id(map)?) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(Written {
                    name: name.into(),
                    map: map.try_into()?,
                    batches: Vec::new(),
                }),
            };
            written.batches.push(entries);
        }
        Ok(())
    }

    pub fn put_back_evicted(&self) -> Result<()> {
        self.0.values().try_for_each(Written::put_back_evicted)
    }
}

impl Written<'_> {
    fn put_back_evicted(&self) -> Result<()> {
        let (name, map) = (&self.name, &self.map);
        let (room, cpus) = (map.max_entries() as usize, libbpf_rs::num_possible_cpus()?);
        let all = self.batches.iter().flat_map(|&batch| {
            let keys = batch.keys.chunks(map.key_size() as usize).enumerate();
            keys.map(move |(index, key)| (batch, index, key))
        });
        let count = all.clone().count();
        if map.info()?.info.map_flags & k::BPF_F_NO_COMMON_LRU != 0 {
            ensure_usage!(
                count <= room / cpus,
                "{name}: with BPF_F_NO_COMMON_LRU, a CPU has only its share of the {room} entries. \
                 To fit {count}, give `run` or `check` --map-size {name}={}",
                count * cpus
            );
            return Ok(());
        }
        if count + BATCH * cpus <= room {
            return Ok(());
        }
        // The oldest go first.
        for _ in 0..MAX_ROUNDS {
            let oldest = all.clone().take(MANY_ENTRIES);
            let is_evicted = |key| matches!(bpf::lookup(map, key), Ok(None));
            let evicted = Vec::from_iter(oldest.filter(|&(.., key)| is_evicted(key)));
            if evicted.is_empty() {
                return Ok(());
            }
            if count > room && map.keys().count() + evicted.len() > room {
                break;
            }
            for (batch, index, _) in evicted {
                batch.write_range(map, index..index + 1)?;
            }
        }
        Err(usage(format!("{name}: {}", is_full(map))))
    }
}
