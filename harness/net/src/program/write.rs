//! Writes many entries into one map, and says why one doesn't go in.

use std::ops::Range;
use std::slice::Chunks;
use std::thread;

use anyhow::{Result, anyhow};
use libbpf_rs::{MapCore, MapHandle, MapType};
use serde::{Deserialize, Serialize};

use crate::sys::{self, bpf};
use hookbench_base::threads::in_parallel;
use hookbench_rewrite::scalar;

/// Beyond this, filling a map takes long enough to plan for.
pub const MANY_ENTRIES: usize = 100_000;
/// With more threads, they would mostly wait for each other in the map's free list.
const MAX_THREADS: usize = 4;
const BYTES_AT_A_TIME: usize = 1 << 20;

/// Keys and values, each back to back.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Entries {
    pub keys: Vec<u8>,
    pub values: Vec<u8>,
    /// More than one only if they come from a per-CPU map.
    pub values_per_key: usize,
}

impl Entries {
    pub fn count(&self, value_bytes: usize) -> usize {
        self.values.len() / (value_bytes * self.values_per_key).max(1)
    }

    /// Its errors begin with a key in brackets, to follow the map's name.
    pub fn write_to(&self, map: &MapHandle) -> Result<()> {
        self.write_range(map, 0..self.count(map.value_size() as usize))
    }

    /// The same for entries whose keys all differ, so that their order doesn't matter.
    pub fn write_distinct_to(&self, map: &MapHandle) -> Result<()> {
        use MapType::*;
        let count = self.count(map.value_size() as usize);
        if count <= MANY_ENTRIES
            || !matches!(map.map_type(), Hash | PercpuHash | Array | PercpuArray)
        {
            return self.write_to(map);
        }
        let share = count.div_ceil(thread::available_parallelism()?.get().min(MAX_THREADS));
        let write = |first: usize| self.write_range(map, first..count.min(first + share));
        in_parallel((0..count).step_by(share), write)
            .into_iter()
            .collect()
    }

    pub fn write_range(&self, map: &MapHandle, range: Range<usize>) -> Result<()> {
        let key_bytes = map.key_size() as usize;
        let given_bytes = map.value_size() as usize * self.values_per_key;
        let stride = bpf::value_stride(map)?;
        let at_a_time = (BYTES_AT_A_TIME / stride).max(1);
        for first in range.clone().step_by(at_a_time) {
            let last = range.end.min(first + at_a_time);
            let keys = &self.keys[first * key_bytes..last * key_bytes];
            let given = &self.values[first * given_bytes..last * given_bytes];
            let values = values_for_kernel(map, given.chunks(given_bytes), stride);
            // The fallback serves map types without batch operations, and finds the entry that failed.
            if bpf::update_batch(map, keys, &values, last - first).is_err() {
                for (index, value) in values.chunks(stride).enumerate() {
                    let key = &keys[index * key_bytes..][..key_bytes];
                    bpf::update(map, key, value).map_err(|error| explain(error, map, key))?;
                }
            }
        }
        Ok(())
    }
}

/// A dump may come from a machine with another number of CPUs, so its values are cycled.
fn values_for_kernel(map: &MapHandle, of_each_key: Chunks<u8>, stride: usize) -> Vec<u8> {
    let (bytes, padded) = (map.value_size() as usize, bpf::padded_value_bytes(map));
    let mut values = vec![0; of_each_key.len() * stride];
    for (slots, given) in values.chunks_mut(stride).zip(of_each_key) {
        for (slot, value) in slots.chunks_mut(padded).zip(given.chunks(bytes).cycle()) {
            slot[..bytes].copy_from_slice(value);
        }
    }
    values
}

pub fn shown(key: &[u8]) -> String {
    match key.try_into() {
        Ok(index) => format!("[{}]", u32::from_ne_bytes(index)),
        Err(_) if key.is_empty() => "[]".into(),
        Err(_) => format!("[hex:{}]", scalar::hex(key)),
    }
}

pub fn is_full(map: &MapHandle) -> String {
    format!(
        "the map is full at {} entries: raise its max_entries, or give `run` or `check` --map-size",
        map.max_entries()
    )
}

pub fn explain(error: anyhow::Error, map: &MapHandle, key: &[u8]) -> anyhow::Error {
    use MapType::*;
    let entries = map.max_entries();
    let cause = match (sys::errno(&error), map.map_type()) {
        (_, Xskmap) => anyhow!("it holds AF_XDP sockets, and `run --receiver xsk` gives it ours"),
        (_, Sockmap | Sockhash | ReuseportSockarray | SkStorage) => {
            anyhow!("its entries belong to sockets, which no option can name")
        }
        (_, PerfEventArray | RingBuf) => anyhow!("it is for events, which hookbench reads itself"),
        (Some(libc::E2BIG), Array | PercpuArray | ArrayOfMaps | Devmap | Cpumap) => {
            let last = entries - 1;
            anyhow!("the map has {entries} entries, so its last key is {last}")
        }
        (Some(libc::E2BIG | libc::ENOSPC), _) => anyhow!(is_full(map)),
        (Some(libc::EINVAL), Devmap | DevmapHash) => {
            anyhow!("no device has that ifindex here: for `run` and `check`, give @redirect")
        }
        (Some(libc::EINVAL), LpmTrie) => anyhow!("the prefix is longer than the key"),
        (Some(libc::EPERM), _) => {
            anyhow!("the map is read-only by now: give its constants with --set")
        }
        (_, ProgArray) => anyhow!("it holds programs: give them with --tail-call"),
        _ => error,
    };
    cause.context(shown(key))
}
