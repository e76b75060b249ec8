//! Writes into maps that are in use, so that it can be taken back.

use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result};
use libbpf_rs::{MapCore, MapHandle, MapType};

use super::Presets;
use super::linked::ExistingMaps;
use crate::sys::bpf::{self, FIRST_KEY};
use hookbench_rewrite::Object;

/// Dropping it puts back what was there.
#[derive(Default)]
#[must_use]
pub struct Written(Vec<(MapHandle, Entries)>);

/// By key.
type Entries = Vec<(Vec<u8>, Before)>;

enum Before {
    Absent,
    Value(Vec<u8>),
    Map(MapHandle),
}

impl Written {
    /// Before these keys are written.
    pub(super) fn note(&mut self, map: &MapHandle, keys: &[u8]) -> Result<()> {
        let holds_maps = matches!(map.map_type(), MapType::ArrayOfMaps | MapType::HashOfMaps);
        // A trie's lookup finds the longest match, and that may be another key's value.
        let own_keys: Option<std::collections::HashSet<Vec<u8>>> =
            (map.map_type() == MapType::LpmTrie).then(|| map.keys().collect());
        let mut entries = Vec::new();
        for key in keys.chunks((map.key_size() as usize).max(1)) {
            let before = if holds_maps {
                inner_map(map, key).map(Before::Map)
            } else if own_keys.as_ref().is_some_and(|own| !own.contains(key)) {
                None
            } else {
                bpf::lookup(map, key).ok().flatten().map(Before::Value)
            };
            entries.push((key.into(), before.unwrap_or(Before::Absent)));
        }
        self.0.push((MapHandle::try_from(map)?, entries));
        Ok(())
    }

    /// Those that lie in one of these sections.
    pub(super) fn set_globals(
        &mut self,
        object: &Object,
        presets: &Presets,
        sections: &ExistingMaps,
    ) -> Result<()> {
        let read = |map| bpf::lookup(map, &FIRST_KEY)?.context("a section of globals has no value");
        let globals =
            presets.globals_from(object, |global| match sections.get(&global.section) {
                Some(map) => Ok(read(map)?[global.offset..][..global.size].into()),
                None => global.initial_value(&object.bytes),
            })?;
        for (section, offset, bytes) in globals.values {
            if let Some(map) = sections.get(&section) {
                self.note(map, &FIRST_KEY)?;
                let mut value = read(map)?;
                value[offset..][..bytes.len()].copy_from_slice(&bytes);
                bpf::update(map, &FIRST_KEY, &value)?;
            }
        }
        Ok(())
    }

    pub fn keep(mut self) {
        self.0.clear();
    }
}

impl Drop for Written {
    fn drop(&mut self) {
        for (map, entries) in self.0.iter().rev() {
            for (key, before) in entries.iter().rev() {
                // A key that the failed write never reached is as it was.
                let _ = match before {
                    Before::Absent => map.delete(key).map_err(Into::into),
                    Before::Value(value) => bpf::update(map, key, value),
                    Before::Map(inner) => {
                        bpf::update(map, key, &inner.as_fd().as_raw_fd().to_ne_bytes())
                    }
                };
            }
        }
    }
}

/// The map that a map of maps holds at this key.
pub(super) fn inner_map(outer: &MapHandle, key: &[u8]) -> Option<MapHandle> {
    let id = bpf::lookup(outer, key).ok()??;
    MapHandle::from_map_id(bytemuck::pod_read_unaligned(&id)).ok()
}
