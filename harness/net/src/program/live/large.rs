//! Keeps the copies of a snapshot's large maps from one instance to the next.

use std::hash::{DefaultHasher, Hasher};
use std::panic::resume_unwind;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use itertools::{EitherOrBoth, Itertools};
use libbpf_rs::{MapCore, MapHandle};

use super::Snapshot;
use crate::program::linked::{ExistingMaps, Map};
use crate::program::maps::{KeysByMap, why_unreadable};
use crate::sys::bpf;

/// The kernel takes about 0.35 s to fill a map with a million entries, and 0.25 s to read them. So
/// the instances that are given one of these use the large maps of the first among them.
#[derive(Debug, Clone, Default)]
pub struct LargeMaps(Arc<Mutex<ExistingMaps>>);

impl LargeMaps {
    fn lock(&self) -> MutexGuard<'_, ExistingMaps> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds the maps that it has so far.
    pub(in crate::program) fn lend_to(&self, existing: &mut ExistingMaps) -> Result<()> {
        for (name, map) in self.lock().iter() {
            existing.insert(name.clone(), map.try_into()?);
        }
        Ok(())
    }

    /// Call this once `maps` have been filled.
    pub(in crate::program) fn keep_from(&self, maps: &[Map], live: &Snapshot) -> Result<()> {
        let large = live.large_maps();
        for map in maps.iter().filter(|map| large.contains(&*map.name)) {
            let handle = MapHandle::try_from(&map.handle)?;
            self.lock().insert(map.name.clone(), handle);
        }
        Ok(())
    }

    pub fn names(&self) -> Vec<String> {
        self.lock().keys().cloned().collect()
    }

    /// For each map that both have and that can be read: the keys whose entries aren't the same.
    pub fn differing_keys(&self, other: &Self) -> Result<KeysByMap> {
        let (own, other) = (self.lock(), other.lock());
        let mut all = KeysByMap::new();
        for (name, own) in own.iter().filter(|(_, map)| why_unreadable(map).is_none()) {
            let Some(other) = other.get(name) else {
                continue;
            };
            let [own, other] = std::thread::scope(|scope| {
                let threads = [own, other].map(|map| scope.spawn(|| HashedEntries::of(map)));
                threads.map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
            });
            let (own, other) = (own?, other?);
            let pairs = own.iter().merge_join_by(other.iter(), |a, b| a.0.cmp(&b.0));
            let unpaired = pairs
                .filter(|pair| !pair.is_both())
                .map(EitherOrBoth::into_left);
            let keys = unpaired.map(|(_, key)| key.to_vec()).unique();
            all.insert(name.clone(), keys.collect());
        }
        Ok(all)
    }
}

/// A map's keys, and a hash of each entry in place of its value, which may be large.
struct HashedEntries {
    keys: Vec<u8>,
    key_bytes: usize,
    /// Sorted, each with the index of its key.
    hashes: Vec<([u32; 2], u32)>,
}

impl HashedEntries {
    fn of(map: &MapHandle) -> Result<Self> {
        let (mut keys, mut hashes) = (Vec::new(), Vec::new());
        bpf::read_batches(map, |key, value| {
            let mut hasher = DefaultHasher::new();
            hasher.write(key);
            hasher.write(value);
            hashes.push((bytemuck::cast(hasher.finish()), hashes.len() as u32));
            keys.extend(key);
        })?;
        hashes.sort_unstable();
        Ok(Self {
            keys,
            key_bytes: map.key_size() as usize,
            hashes,
        })
    }

    fn iter(&self) -> impl Iterator<Item = ([u32; 2], &[u8])> {
        let key = |index: u32| &self.keys[index as usize * self.key_bytes..][..self.key_bytes];
        self.hashes
            .iter()
            .map(move |&(hash, index)| (hash, key(index)))
    }
}
