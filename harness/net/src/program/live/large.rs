//! Keeps the copies of a snapshot's large maps from one instance to the next.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use libbpf_rs::MapHandle;

use super::Snapshot;
use crate::program::linked::{ExistingMaps, Map};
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

    pub fn has(&self, name: &str) -> bool {
        self.lock().contains_key(name)
    }

    /// A hash of a map's entries, which doesn't depend on their order. `None` if it has no such map.
    pub fn digest(&self, name: &str) -> Result<Option<u64>> {
        let maps = self.lock();
        let Some(map) = maps.get(name) else {
            return Ok(None);
        };
        let mut sum = 0u64;
        bpf::read_batches(map, |key, value| {
            let mut hasher = DefaultHasher::new();
            (key, value).hash(&mut hasher);
            sum = sum.wrapping_add(hasher.finish());
        })?;
        Ok(Some(sum))
    }
}
