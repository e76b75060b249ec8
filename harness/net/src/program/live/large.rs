//! Keeps the copies of a snapshot's large maps from one instance to the next.

use std::hash::{DefaultHasher, Hasher};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use libbpf_rs::MapHandle;

use super::Snapshot;
use crate::program::linked::{ExistingMaps, Map};
use crate::program::maps::why_unreadable;
use crate::sys::bpf;
use hookbench_base::threads::in_parallel;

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

    /// In each map that both have, and that can be read.
    pub fn has_same_entries(&self, other: &Self) -> Result<bool> {
        let (own, other) = (self.lock(), other.lock());
        let readable = own.iter().filter(|(_, map)| why_unreadable(map).is_none());
        for pair in readable.filter_map(|(name, map)| Some([map, other.get(name)?])) {
            let digests: Vec<u64> = in_parallel(pair, digest)
                .into_iter()
                .collect::<Result<_>>()?;
            if digests[0] != digests[1] {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// A hash of the entries that doesn't depend on their order.
fn digest(map: &MapHandle) -> Result<u64> {
    let mut sum = 0u64;
    bpf::read_batches(map, |key, value| {
        let mut hasher = DefaultHasher::new();
        hasher.write(key);
        hasher.write(value);
        sum = sum.wrapping_add(hasher.finish());
    })?;
    Ok(sum)
}
