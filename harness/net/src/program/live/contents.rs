//! Reads one live map, without changing it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use libbpf_rs::{MapCore, MapHandle, MapType};
use libbpf_sys as k;
use serde::{Deserialize, Serialize};

use super::identity::MemberOffsets;
use super::matching::{definition, require_same_definition};
use super::sparse;
use crate::program::config::compile::MAX_BYTES;
use crate::program::linked::MapDef;
use crate::program::write::{Entries, MANY_ENTRIES};
use crate::sys::bpf;
use crate::sys::loaded::map_id;
use hookbench_base::signals;
use hookbench_rewrite::MapDefinition;
use hookbench_rewrite::btf::{Btf, SpecialField};
use hookbench_rewrite::facts::CodeFacts;

/// The flags by which a loader changes what a map costs, or what fits it.
const LOADERS_FLAGS: u32 = k::BPF_F_NO_PREALLOC | k::BPF_F_NO_COMMON_LRU | k::BPF_F_INNER_MAP;
/// In `bpf_devmap_val` and `bpf_cpumap_val`, a program's id may follow the first member.
const PROGRAM_AT: usize = size_of::<u32>();

#[derive(Debug, Serialize, Deserialize)]
pub struct MapCopy {
    definition: MapDefinition,
    layout: MemberOffsets,
    pub max_entries: u32,
    flags: u32,
    pub contents: Contents,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Contents {
    /// Without an array's zeros. Values that are the same on every CPU are kept once.
    Entries(Vec<Entries>),
    /// A devmap's keys. Its devices are in another namespace, so the second link stands for them all.
    Devices {
        keys: Vec<u32>,
        is_keyed_by_ifindex: bool,
    },
    Maps(Vec<InnerMap>),
    /// A Bloom filter can't be read back, so the instances look into the live one.
    Shared(#[serde(skip)] Option<MapHandle>),
    /// A program array's slots are among the snapshot's tail calls.
    Programs,
    /// It holds events or belongs to sockets, or the command line fills it.
    NotTaken,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct InnerMap {
    /// Each key of the outer map that leads to it.
    pub keys: Vec<Vec<u8>>,
    /// As the kernel has it.
    pub name: String,
    pub id: u32,
    pub copy: MapCopy,
}

pub struct Reader {
    /// Of the programs that are to run.
    pub facts: CodeFacts,
    /// Of the keys and values that have been read.
    pub bytes: usize,
}

impl Reader {
    /// A map that can't be copied is an error, unless the user gives it entries: it `is_given`.
    pub fn read(&mut self, map: &MapHandle, is_given: bool) -> Result<MapCopy> {
        use MapType::*;
        let contents = match map.map_type() {
            Hash | PercpuHash | LruHash | LruPercpuHash | LpmTrie | Array | PercpuArray => {
                let special = special_fields(map)?;
                // The state of any field but a lock, such as a timer, is the kernel's.
                let managed = special.iter().find(|field| !field.is_a_lock());
                let is_sparse = sparse::suits(map, &special)?;
                match (
                    self.entries(map, is_sparse)?,
                    managed.map(|field| &field.type_name),
                ) {
                    (all, Some(_)) if is_given && has_any(&all) => Contents::NotTaken,
                    (all, Some(field)) if has_any(&all) => bail!(
                        "its values have a {field}, whose state can't be read. Give it an entry with --map, to start from that alone"
                    ),
                    (all, _) => Contents::Entries(all),
                }
            }
            ArrayOfMaps | HashOfMaps => self.inner_maps(map, is_given)?,
            ProgArray => Contents::Programs,
            PerfEventArray | RingBuf | UserRingBuf | StackTrace | SkStorage | Xskmap => {
                Contents::NotTaken
            }
            Devmap | DevmapHash | Cpumap => match targets(map, self.facts.broadcasts) {
                Err(_) if is_given => Contents::NotTaken,
                targets => targets?,
            },
            BloomFilter | Queue | Stack if is_given => Contents::NotTaken,
            BloomFilter if !self.facts.adds_to_a_bloom_filter => {
                Contents::Shared(Some(map.try_into()?))
            }
            Queue | Stack if bpf::lookup(map, &[])?.is_none() => Contents::Entries(Vec::new()),
            BloomFilter => bail!(
                "a Bloom filter can't be read back, and the program may add to it. Give its values with --map 'MAP[]=VALUE'"
            ),
            Queue | Stack => bail!(
                "reading its values would take them from the running program. Give them with --map 'MAP[]=VALUE'"
            ),
            other => bail!("a map of the type {other:?} can't be copied"),
        };
        Ok(MapCopy {
            definition: definition(map),
            layout: MemberOffsets::of_live(map)?,
            max_entries: map.max_entries(),
            flags: map.info()?.info.map_flags,
            contents,
        })
    }

    fn entries(&mut self, map: &MapHandle, is_sparse: bool) -> Result<Vec<Entries>> {
        let is_array = matches!(map.map_type(), MapType::Array | MapType::PercpuArray);
        let (bytes, padded) = (map.value_size() as usize, bpf::padded_value_bytes(map));
        let [mut uniform, mut by_cpu] =
            [1, bpf::value_stride(map)? / padded].map(|values_per_key| Entries {
                values_per_key,
                ..Entries::default()
            });
        let add = |key: &[u8], values: &[u8]| {
            let mut values = values.chunks(padded).map(|value| &value[..bytes]);
            let to = match values.clone().all_equal_value() {
                Ok(value) if is_array && value.iter().all(|&byte| byte == 0) => return,
                _ if self.bytes > MAX_BYTES => return,
                Ok(_) => &mut uniform,
                Err(_) => &mut by_cpu,
            };
            self.bytes += key.len() + bytes * to.values_per_key;
            to.keys.extend(key);
            for value in values.by_ref().take(to.values_per_key) {
                to.values.extend(value);
            }
        };
        match is_sparse {
            true => sparse::read(map, add)?,
            false => bpf::read_batches(map, add)?,
        }
        ensure!(
            self.bytes <= MAX_BYTES,
            "the entries are over the limit of {} GiB",
            MAX_BYTES >> 30
        );
        Ok(vec![uniform, by_cpu])
    }

    fn inner_maps(&mut self, outer: &MapHandle, is_given: bool) -> Result<Contents> {
        let mut by_id = BTreeMap::new();
        for key in outer.keys() {
            signals::check()?;
            let Some(inner) = bpf::inner_map(outer, &key) else {
                continue;
            };
            let id = map_id(&inner)?;
            let known = match by_id.entry(id) {
                Entry::Occupied(known) => known.into_mut(),
                new => new.or_insert(InnerMap {
                    keys: Vec::new(),
                    name: inner.name().to_string_lossy().into(),
                    id,
                    copy: self.read(&inner, is_given)?,
                }),
            };
            known.keys.push(key);
        }
        Ok(Contents::Maps(by_id.into_values().collect()))
    }
}

fn has_any(all: &[Entries]) -> bool {
    all.iter().any(|entries| !entries.values.is_empty())
}

fn special_fields(map: &MapHandle) -> Result<Vec<SpecialField>> {
    let info = map.info()?.info;
    let fields = Btf::with_id(info.btf_id).map(|btf| btf.special_fields(info.btf_value_type_id));
    Ok(fields.unwrap_or_default())
}

/// The entries of a devmap or a cpumap.
fn targets(map: &MapHandle, may_broadcast: bool) -> Result<Contents> {
    let mut entries = Vec::new();
    for key in map.keys() {
        if let Some(value) = bpf::lookup(map, &key)? {
            let key: u32 = bytemuck::pod_read_unaligned(&key);
            ensure!(
                value[PROGRAM_AT..].iter().all(|&byte| byte == 0),
                "its entry {key} runs a program, which can't be copied. Give its entries with --map to go without"
            );
            entries.push((key, value));
        }
    }
    let keys = entries.iter().map(|(key, _)| *key);
    if map.map_type() == MapType::Cpumap {
        return Ok(Contents::Entries(vec![Entries {
            keys: keys.flat_map(u32::to_ne_bytes).collect(),
            values: entries.into_iter().flat_map(|(_, value)| value).collect(),
            values_per_key: 1,
        }]));
    }
    ensure!(
        !may_broadcast || entries.is_empty(),
        "the program may broadcast, and the second link can't stand for several devices. Give its entries with --map"
    );
    let is_its_key = |(key, value): &(u32, Vec<u8>)| value.starts_with(&key.to_ne_bytes());
    Ok(Contents::Devices {
        keys: keys.collect(),
        is_keyed_by_ifindex: !entries.is_empty() && entries.iter().all(is_its_key),
    })
}

impl MapCopy {
    /// Each key with its values.
    pub fn entries(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let all = match &self.contents {
            Contents::Entries(all) => &all[..],
            _ => &[],
        };
        all.iter().flat_map(|of| {
            let value_bytes = self.definition.value_bytes as usize * of.values_per_key;
            let keys = of.keys.chunks(self.definition.key_bytes as usize);
            keys.zip(of.values.chunks(value_bytes))
        })
    }

    pub fn inner_maps(&self) -> &[InnerMap] {
        match &self.contents {
            Contents::Maps(all) => all,
            _ => &[],
        }
    }

    /// The flags for a new map that is to hold this copy.
    pub fn flags_for(&self, declared: u32) -> u32 {
        declared & !LOADERS_FLAGS | self.flags & LOADERS_FLAGS
    }

    /// Another object may declare a map of the same name differently.
    pub fn require_fit(&self, def: &MapDef) -> Result<()> {
        let own = MapDefinition {
            map_type: def.map_type,
            key_bytes: def.key.bytes as u32,
            value_bytes: def.value.bytes as u32,
        };
        require_same_definition(own, self.definition)?;
        self.layout
            .require_same(&MemberOffsets::of(&def.key, &def.value))
    }

    /// The live map, if the instances are to use that.
    pub fn shared(&self) -> Option<&MapHandle> {
        match &self.contents {
            Contents::Shared(handle) => handle.as_ref(),
            _ => None,
        }
    }

    /// Allocating a preallocated per-CPU map's values takes longer than filling them.
    pub fn is_slow_to_make(&self) -> bool {
        let is_per_cpu = MapType::from(self.definition.map_type).is_percpu();
        let is_preallocated = self.flags & k::BPF_F_NO_PREALLOC == 0;
        let allocated = if is_per_cpu && is_preallocated {
            self.max_entries
        } else {
            0
        };
        self.entry_count().max(allocated as usize) > MANY_ENTRIES
    }

    /// With those of its inner maps.
    pub fn entry_count(&self) -> usize {
        let value_bytes = self.definition.value_bytes as usize;
        let count = |of: &Entries| of.count(value_bytes);
        match &self.contents {
            Contents::Entries(all) => all.iter().map(count).sum(),
            Contents::Devices { keys, .. } => keys.len(),
            Contents::Maps(all) => all.iter().map(|inner| inner.copy.entry_count()).sum(),
            Contents::Shared(_) | Contents::Programs | Contents::NotTaken => 0,
        }
    }
}
