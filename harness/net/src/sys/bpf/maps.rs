//! The commands for maps.

use std::os::fd::AsFd;

use anyhow::{Context, Result};
use libbpf_rs::{MapCore, MapHandle, MapType};
use libbpf_sys as k;

use super::{fd, options};
use crate::sys::{Mapping, check_errno};

/// The key of an array's first entry.
pub const FIRST_KEY: [u8; 4] = 0u32.to_ne_bytes();

/// Creates a map whose one entry has the key [`FIRST_KEY`].
pub fn one_entry_map(kind: MapType, value_bytes: usize) -> Result<MapHandle> {
    one_entry_map_with(kind, value_bytes, 0)
}

/// Creates an array of one value, and maps that value into memory.
pub fn mapped_value(value_bytes: usize) -> Result<(MapHandle, Mapping)> {
    let map = one_entry_map_with(MapType::Array, value_bytes, k::BPF_F_MMAPABLE)?;
    Mapping::of(&map, value_bytes).map(|memory| (map, memory))
}

fn one_entry_map_with(kind: MapType, value_bytes: usize, flags: u32) -> Result<MapHandle> {
    let options = options!(bpf_map_create_opts { map_flags: flags });
    let (key, value) = (FIRST_KEY.len() as u32, value_bytes as u32);
    let map = MapHandle::create(kind, Some("hookbench"), key, value, 1, &options);
    Ok(map?)
}

/// Writes many entries in one call. `keys` and `values` hold `count` each, as the kernel lays them out.
pub fn update_batch(map: &MapHandle, keys: &[u8], values: &[u8], count: usize) -> Result<()> {
    assert!(
        keys.len() == count * map.key_size() as usize && values.len() == count * value_stride(map)?
    );
    let (keys, values) = (keys.as_ptr().cast(), values.as_ptr().cast());
    let (mut count, options) = (count as u32, options!(bpf_map_batch_opts {}));
    // SAFETY: both buffers have just been checked to hold `count` entries.
    let returned = unsafe { k::bpf_map_update_batch(fd(map), keys, values, &mut count, &options) };
    check_errno("BPF_MAP_UPDATE_BATCH", returned).map(drop)
}

/// A Bloom filter, a queue and a stack have no keys, and the kernel then insists on a null pointer.
fn key_pointer(key: &[u8]) -> *const std::ffi::c_void {
    key.first()
        .map_or(std::ptr::null(), |_| key.as_ptr().cast())
}

/// Writes one entry. Unlike libbpf-rs, this keeps the errno and takes a per-CPU map's values flat.
pub fn update(map: &MapHandle, key: &[u8], value: &[u8]) -> Result<()> {
    assert!(key.len() == map.key_size() as usize && value.len() == value_stride(map)?);
    let (key, value) = (key_pointer(key), value.as_ptr().cast());
    // SAFETY: both buffers have just been checked to hold an entry.
    let returned = unsafe { k::bpf_map_update_elem(fd(map), key, value, 0) };
    check_errno("BPF_MAP_UPDATE_ELEM", returned).map(drop)
}

/// Puts a program into a program array, or a map into a map of maps.
pub fn update_fd(map: &MapHandle, key: &[u8], object: impl AsFd) -> Result<()> {
    let is_fit = key.len() == map.key_size() as usize && value_stride(map)? == size_of::<i32>();
    anyhow::ensure!(is_fit, "the map has the wrong size of key or value");
    update(map, key, &fd(&object).to_ne_bytes())
}

/// The value of one entry, as [`update`] takes it.
pub fn lookup(map: &MapHandle, key: &[u8]) -> Result<Option<Vec<u8>>> {
    assert!(key.len() == map.key_size() as usize);
    let mut value = vec![0; value_stride(map)?];
    let (key, out) = (key_pointer(key), value.as_mut_ptr().cast());
    // SAFETY: both buffers have the size of an entry.
    let returned = unsafe { k::bpf_map_lookup_elem(fd(map), key, out) };
    if returned == -libc::ENOENT {
        return Ok(None);
    }
    check_errno("BPF_MAP_LOOKUP_ELEM", returned).map(|_| Some(value))
}

/// The map that a map of maps holds at this key.
pub fn inner_map(outer: &MapHandle, key: &[u8]) -> Option<MapHandle> {
    let id = lookup(outer, key).ok()??;
    MapHandle::from_map_id(bytemuck::pod_read_unaligned(&id)).ok()
}

/// The value of an array's first entry, as a vector.
pub fn first_value<T: bytemuck::Pod>(map: &MapHandle) -> Result<Vec<T>> {
    let bytes = lookup(map, &FIRST_KEY)?.context("the array has no value")?;
    Ok(bytemuck::pod_collect_to_vec(&bytes))
}

/// Zeroes the value of an array that has one entry.
pub fn clear(map: &MapHandle) -> Result<()> {
    update(map, &FIRST_KEY, &vec![0; value_stride(map)?])
}

/// Calls `each` with every key and value of a hash map, an array or an LPM trie.
pub fn read_batches(map: &MapHandle, mut each: impl FnMut(&[u8], &[u8])) -> Result<()> {
    const BATCH_BYTES: usize = 1 << 20;
    /// A hash map returns whole buckets only, and fails if one doesn't fit.
    const MIN_BATCH: usize = 64;
    let room = (BATCH_BYTES / (map.key_size() as usize + value_stride(map)?)).max(MIN_BATCH);
    let mut batches = Batches::new(map, room.min(map.max_entries() as usize))?;
    while batches.read(&mut each)? {}
    Ok(())
}

/// The same for up to `count` entries of an array, from the index `first` on.
pub fn read_range(
    map: &MapHandle,
    first: u32,
    count: u32,
    each: impl FnMut(&[u8], &[u8]),
) -> Result<()> {
    assert_eq!(map.key_size() as usize, FIRST_KEY.len());
    let mut batches = Batches::new(map, count as usize)?;
    if let Some(before) = first.checked_sub(1) {
        batches.cursor[..FIRST_KEY.len()].copy_from_slice(&before.to_ne_bytes());
        batches.has_begun = true;
    }
    batches.read(each).map(drop)
}

struct Batches<'m> {
    map: &'m MapHandle,
    room: usize,
    value_bytes: usize,
    keys: Vec<u8>,
    values: Vec<u8>,
    /// The key or the bucket's number after which the next batch begins.
    cursor: Vec<u8>,
    has_begun: bool,
}

impl<'m> Batches<'m> {
    fn new(map: &'m MapHandle, room: usize) -> Result<Self> {
        let (key_bytes, value_bytes) = (map.key_size() as usize, value_stride(map)?);
        Ok(Self {
            map,
            room,
            value_bytes,
            keys: vec![0; room * key_bytes],
            values: vec![0; room * value_bytes],
            cursor: vec![0; key_bytes.max(size_of::<u64>())],
            has_begun: false,
        })
    }

    /// Calls `each` with the entries of the next batch. Returns whether there may be more.
    fn read(&mut self, mut each: impl FnMut(&[u8], &[u8])) -> Result<bool> {
        let (mut count, options) = (self.room as u32, options!(bpf_map_batch_opts {}));
        let to = self.cursor.as_mut_ptr().cast();
        let from = if self.has_begun {
            to
        } else {
            std::ptr::null_mut()
        };
        let (keys, values) = (
            self.keys.as_mut_ptr().cast(),
            self.values.as_mut_ptr().cast(),
        );
        // SAFETY: the buffers have room for `count` entries, and the cursor for a key or a bucket's number.
        let returned = unsafe {
            k::bpf_map_lookup_batch(fd(self.map), from, to, keys, values, &mut count, &options)
        };
        let is_last = returned == -libc::ENOENT;
        if !is_last {
            check_errno("BPF_MAP_LOOKUP_BATCH", returned)?;
        }
        self.has_begun = true;
        let keys = self.keys.chunks(self.map.key_size() as usize);
        for (key, value) in keys
            .zip(self.values.chunks(self.value_bytes))
            .take(count as usize)
        {
            each(key, value);
        }
        Ok(!is_last)
    }
}

/// A per-CPU map has a value for each possible CPU.
pub fn value_stride(map: &MapHandle) -> Result<usize> {
    Ok(match map.map_type().is_percpu() {
        true => padded_value_bytes(map) * libbpf_rs::num_possible_cpus()?,
        false => padded_value_bytes(map),
    })
}

/// Each CPU's value in a per-CPU map is padded to 8 bytes.
pub fn padded_value_bytes(map: &MapHandle) -> usize {
    let alignment = if map.map_type().is_percpu() { 8 } else { 1 };
    (map.value_size() as usize).next_multiple_of(alignment)
}
