//! An undo log for writes to maps that a running program uses.

use std::collections::HashSet;

use anyhow::Result;
use libbpf_rs::{MapCore, MapHandle, MapType};

use super::ProgramConfig;
use super::linked::ExistingMaps;
use crate::sys::bpf::{self, FIRST_KEY};
use hookbench_rewrite::{Object, elf::Global};

/// Dropping it restores the previous values.
#[derive(Default)]
#[must_use]
pub struct MapUndoLog(Vec<(MapHandle, Entries)>);

/// Each key, with what it held.
type Entries = Vec<(Vec<u8>, Before)>;

enum Before {
    Absent,
    Value(Vec<u8>),
    Map(MapHandle),
}

impl MapUndoLog {
    /// Call before writing these keys.
    pub(super) fn save(&mut self, map: &MapHandle, keys: &[u8]) -> Result<()> {
        let holds_maps = super::maps::holds_maps(map);
        // An LPM lookup finds the longest match, which may be another key's value.
        let own_keys: Option<HashSet<Vec<u8>>> =
            (map.map_type() == MapType::LpmTrie).then(|| map.keys().collect());
        let mut entries = Vec::new();
        for key in keys.chunks((map.key_size() as usize).max(1)) {
            let before = if holds_maps {
                bpf::inner_map(map, key).map(Before::Map)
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

    /// Sets the globals that are in one of these sections.
    pub(super) fn set_globals(
        &mut self,
        object: &Object,
        config: &ProgramConfig,
        sections: &ExistingMaps,
    ) -> Result<()> {
        let current = |global: &Global| match sections.get(&global.section) {
            Some(map) => Ok(bpf::first_value(map)?[global.offset..][..global.size].into()),
            None => global.initial_value(&object.bytes),
        };
        for (section, offset, bytes) in config.globals_from(object, current)?.0 {
            if let Some(map) = sections.get(&section) {
                self.save(map, &FIRST_KEY)?;
                let mut value = bpf::first_value(map)?;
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

impl Drop for MapUndoLog {
    fn drop(&mut self) {
        for (map, entries) in self.0.iter().rev() {
            for (key, before) in entries.iter().rev() {
                // Errors are ignored: a key that the failed write never reached needs no undoing.
                let _ = match before {
                    Before::Absent => map.delete(key).map_err(Into::into),
                    Before::Value(value) => bpf::update(map, key, value),
                    Before::Map(inner) => bpf::update_fd(map, key, inner),
                };
            }
        }
    }
}
