//! Carries a devmap's entries between XDP and tc. The kernel ties the map itself to one of them.

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType};

use hookbench_net::sys::bpf::{self, options};
use hookbench_net::sys::loaded::kernel_name;

/// A program's id may follow.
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

pub fn is_one(map: &MapHandle) -> bool {
    [MapType::Devmap, MapType::DevmapHash].contains(&map.map_type())
}

/// Gives the original's map, and `base`, the entries in which `copy` differs from `base`. So what has
/// changed only in the original's stays.
pub fn copy_back(copy: &MapHandle, base: &MapHandle, original: &MapHandle) -> Result<()> {
    // Deleting first leaves room for the new keys.
    for key in base.keys().chain(copy.keys()).collect_vec() {
        let entry = copy.lookup(&key, MapFlags::ANY)?;
        if entry == base.lookup(&key, MapFlags::ANY)? {
            continue;
        }
        for map in [original, base] {
            match &entry {
                Some(entry) => bpf::update(map, &key, entry)?,
                None if map.lookup(&key, MapFlags::ANY)?.is_some() => map.delete(&key)?,
                None => {}
            }
        }
    }
    Ok(())
}
