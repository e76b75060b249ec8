//! Whether the maps in which a program looks packets up hold anything.

use anyhow::Result;
use libbpf_rs::{MapCore, MapHandle, MapType};

use super::{Instance, maps};
use crate::sys::bpf;
use hookbench_record::TableState;

/// An array that a byte of the packet can index may be a table. A smaller one holds settings or statistics.
const MIN_ARRAY_ENTRIES: u32 = 256;

pub struct Tables {
    maps: Vec<MapHandle>,
    were_filled: bool,
}

impl Tables {
    /// Looks at them before any traffic has. A running program's are as it uses them, whatever they hold.
    pub(super) fn of(instance: &Instance, is_live: bool) -> Result<Self> {
        let used = instance
            .linked
            .maps
            .iter()
            .filter(|map| instance.uses(map) && is_table(&map.handle));
        let maps = used.map(|map| MapHandle::try_from(&map.handle));
        let maps: Vec<_> = maps.collect::<Result<_, _>>()?;
        Ok(Self {
            were_filled: !maps.is_empty() && (is_live || any_has_entry(&maps)?),
            maps,
        })
    }

    /// `None` for a program that has none, or fills its own.
    pub(super) fn state(&self) -> Result<Option<TableState>> {
        if self.were_filled {
            return Ok(Some(TableState::Filled));
        }
        let are_empty = !self.maps.is_empty() && !any_has_entry(&self.maps)?;
        Ok(are_empty.then_some(TableState::Empty))
    }
}

fn is_table(map: &MapHandle) -> bool {
    let is_readable_array = !maps::is_keyed(map) && maps::why_unreadable(map).is_none();
    has_keys(map)
        || maps::holds_maps(map)
        || is_readable_array && map.max_entries() >= MIN_ARRAY_ENTRIES
}

fn has_keys(map: &MapHandle) -> bool {
    maps::is_keyed(map) || map.map_type() == MapType::HashOfMaps
}

/// Every index of an array exists, so there an entry is a value that isn't zero.
fn any_has_entry(maps: &[MapHandle]) -> Result<bool> {
    let (outer, maps): (Vec<_>, Vec<_>) = maps
        .iter()
        .partition(|map| map.map_type() == MapType::ArrayOfMaps);
    let inner = Vec::from_iter(
        outer
            .into_iter()
            .flat_map(maps::inner_maps)
            .filter(is_table),
    );
    let (keyed, arrays): (Vec<_>, Vec<_>) = maps
        .into_iter()
        .chain(&inner)
        .partition(|map| has_keys(map));
    let mut has_entry = keyed.iter().any(|map| map.keys().next().is_some());
    for array in arrays {
        if !has_entry {
            bpf::read_batches(array, |_, value| {
                has_entry |= value.iter().any(|&byte| byte != 0);
            })?;
        }
    }
    Ok(has_entry)
}
