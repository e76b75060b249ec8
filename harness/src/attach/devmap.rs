//! Carries a devmap's entries between XDP and tc. The kernel ties the map itself to one of them.

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType};

use crate::sys::bpf::{self, options};
use crate::sys::loaded::kernel_name;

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

/// Gives the original's map what has changed in its copy. Any other kind of map is left alone.
pub fn copy_back(copy: &MapHandle, original: &MapHandle) -> Result<()> {
    if ![MapType::Devmap, MapType::DevmapHash].contains(&copy.map_type()) {
        return Ok(());
    }
    // Deleting first leaves room for the new keys.
    for key in original.keys().chain(copy.keys()).collect_vec() {
        let entry = copy.lookup(&key, MapFlags::ANY)?;
        match (entry, original.lookup(&key, MapFlags::ANY)?) {
            (Some(new), Some(old)) if new[..IFINDEX_BYTES] == old[..IFINDEX_BYTES] => {}
            (Some(new), _) => bpf::update(original, &key, &new)?,
            (None, Some(_)) => original.delete(&key)?,
            (None, None) => {}
        }
    }
    Ok(())
}
