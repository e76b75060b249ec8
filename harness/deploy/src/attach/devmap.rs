//! Copies a devmap's entries between XDP and tc. `bpf_prog_map_compatible()` forbids sharing the map.

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType};

use hookbench_net::sys::bpf::{self, options};
use hookbench_net::sys::loaded::kernel_name;

/// In `struct bpf_devmap_val`, a program id may follow the ifindex.
const IFINDEX_BYTES: usize = 4;

pub fn copy(name: &str, live: &MapHandle, is_forced: bool) -> Result<MapHandle> {
    let copy = MapHandle::create(
        live.map_type(),
        Some(kernel_name(name)),
        live.key_size(),
        live.value_size(),
        live.max_entries(),
        &options!(bpf_map_create_opts {}),
    )?;
    for key in live.keys() {
        let Some(mut entry) = live.lookup(&key, MapFlags::ANY)? else {
            continue;
        };
        let slot = format!("{name}[{}]", bytemuck::pod_read_unaligned::<u32>(&key));
        ensure!(
            is_forced || entry[IFINDEX_BYTES..].iter().all(|&byte| byte == 0),
            "{slot} has a program, which tc can't run. --force takes the entry without it"
        );
        entry[IFINDEX_BYTES..].fill(0);
        bpf::update(&copy, &key, &entry).with_context(|| format!("copying {slot}"))?;
    }
    Ok(copy)
}

pub fn is_devmap(map: &MapHandle) -> bool {
    [MapType::Devmap, MapType::DevmapHash].contains(&map.map_type())
}

/// A three-way merge: applies the changes from `snapshot` to `copy` to the original's map, whose own
/// changes stay. `snapshot` is updated too, so that a repeat does nothing.
pub fn copy_back(copy: &MapHandle, snapshot: &MapHandle, original: &MapHandle) -> Result<()> {
    // Deleting first leaves room for the new keys.
    for key in snapshot.keys().chain(copy.keys()).collect_vec() {
        let entry = copy.lookup(&key, MapFlags::ANY)?;
        if entry == snapshot.lookup(&key, MapFlags::ANY)? {
            continue;
        }
        for map in [original, snapshot] {
            match &entry {
                Some(entry) => bpf::update(map, &key, entry)?,
                None if map.lookup(&key, MapFlags::ANY)?.is_some() => map.delete(&key)?,
                None => {}
            }
        }
    }
    Ok(())
}
