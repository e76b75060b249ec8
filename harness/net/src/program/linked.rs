//! An object after relocation: its maps exist, and its programs are plain bytecode.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;

use anyhow::{Context, Result};
use libbpf_rs::MapHandle;
use libbpf_sys as k;

use super::types::Type;
use crate::machine;
use crate::sys::bpf::{Load, Program, options};
use crate::sys::loaded::kernel_name;
use hookbench_rewrite::btf::Btf;
use hookbench_rewrite::bytecode::{Code, Encoded, Function, Refusal};
use hookbench_rewrite::lines::explain;

const DEFAULT_ENTRIES: u32 = 1024;
const DEFAULT_RING_BYTES: u32 = 256 << 10;

/// What a linker is asked for.
#[derive(Default)]
pub struct Request<'a> {
    /// The programs to relocate.
    pub functions: &'a [&'a str],
    /// Bytes to put in data sections: the section, an offset and the bytes.
    pub globals: Vec<(String, usize, Vec<u8>)>,
    pub map_sizes: &'a [(String, u32)],
    pub has_fixed_seeds: bool,
    /// Maps to use as they are, by the names in the source.
    pub existing: Option<&'a ExistingMaps>,
}

pub type ExistingMaps = BTreeMap<String, MapHandle>;

impl Request<'_> {
    pub fn existing_map(&self, name: &str) -> Option<&MapHandle> {
        self.existing?.get(name)
    }

    /// Loaders usually size a map that the source leaves at 0.
    pub fn entries_for(&self, map: &str, map_type: u32, declared: u32) -> Result<u32> {
        let asked = self.map_sizes.iter().find(|(name, _)| name == map);
        Ok(match (asked, declared, map_type) {
            (Some((_, entries)), ..) => *entries,
            (_, 1.., _) => declared,
            (.., k::BPF_MAP_TYPE_PERF_EVENT_ARRAY | k::BPF_MAP_TYPE_CPUMAP) => {
                libbpf_rs::num_possible_cpus()? as u32
            }
            (.., k::BPF_MAP_TYPE_RINGBUF | k::BPF_MAP_TYPE_USER_RINGBUF) => DEFAULT_RING_BYTES,
            (.., k::BPF_MAP_TYPE_SK_STORAGE | k::BPF_MAP_TYPE_TASK_STORAGE) => 0,
            (.., k::BPF_MAP_TYPE_INODE_STORAGE | k::BPF_MAP_TYPE_CGRP_STORAGE) => 0,
            _ => DEFAULT_ENTRIES,
        })
    }

    pub fn flags_for(&self, map_type: u32, declared: u32) -> u32 {
        let is_hashed = matches!(
            map_type,
            k::BPF_MAP_TYPE_HASH
                | k::BPF_MAP_TYPE_PERCPU_HASH
                | k::BPF_MAP_TYPE_LRU_HASH
                | k::BPF_MAP_TYPE_LRU_PERCPU_HASH
                | k::BPF_MAP_TYPE_HASH_OF_MAPS
        );
        if is_hashed && self.has_fixed_seeds {
            declared | k::BPF_F_ZERO_SEED
        } else {
            declared
        }
    }

    pub fn set_globals(&self, section: &str, data: &mut [u8]) -> Result<()> {
        for (_, offset, bytes) in self.globals.iter().filter(|(name, ..)| name == section) {
            let place = data.get_mut(*offset..offset + bytes.len());
            place
                .with_context(|| format!("a variable lies outside {section}"))?
                .copy_from_slice(bytes);
        }
        Ok(())
    }
}

pub fn too_large(map: &str, entries: u32) -> anyhow::Error {
    anyhow::anyhow!(
        "the kernel has no room for map {map} with {entries} entries: give it fewer with --map-size {map}=N"
    )
}

/// What a map is, as far as filling it goes.
#[derive(Debug, PartialEq)]
pub struct Shape {
    pub map_type: u32,
    pub flags: u32,
    pub max_entries: u32,
    pub key: Arc<Type>,
    pub value: Arc<Type>,
    /// That of the maps that it holds.
    pub inner: Option<Arc<Shape>>,
}

impl Shape {
    /// An empty map like this, without BTF. `inner` is one like those that it is to hold.
    pub(super) fn create_holding(
        &self,
        name: &str,
        entries: u32,
        inner: Option<&MapHandle>,
    ) -> Result<MapHandle> {
        let inner_map_fd = inner.map_or(0, |map| map.as_fd().as_raw_fd() as u32);
        let options = options!(bpf_map_create_opts {
            map_flags: self.flags,
            inner_map_fd: inner_map_fd
        });
        let [key, value] = [&self.key, &self.value].map(|of| of.bytes as u32);
        MapHandle::create(
            self.map_type.into(),
            Some(kernel_name(name)),
            key,
            value,
            entries,
            &options,
        )
        .map_err(
            |error| match std::io::Error::last_os_error().raw_os_error() {
                Some(libc::E2BIG | libc::ENOMEM) => {
                    anyhow::anyhow!("the kernel has no room for {entries} entries")
                }
                _ => error.into(),
            },
        )
    }

    pub(super) fn create(&self, entries: u32) -> Result<MapHandle> {
        self.create_holding("", entries, None)
    }
}

pub struct Map {
    /// As in the source, or the name of a data section.
    pub name: String,
    /// The descriptor by which the bytecode knows it.
    pub fd: RawFd,
    pub handle: MapHandle,
    pub shape: Arc<Shape>,
}

impl Map {
    pub(super) fn named<'a>(maps: &'a [Self], name: &str) -> Result<&'a Self> {
        maps.iter().find(|map| map.name == name).with_context(|| {
            let names: Vec<&str> = maps.iter().map(|map| map.name.as_str()).collect();
            format!(
                "the program has no map named {name} {}",
                hookbench_base::error::it_has(&names)
            )
        })
    }
}

pub struct Linked {
    pub loader: &'static str,
    pub programs: BTreeMap<String, Encoded>,
    pub maps: Vec<Map>,
    pub btf: Option<Vec<u8>>,
    /// libbpf's object owns the descriptors that the bytecode names.
    pub(super) _owner: Option<libbpf_rs::OpenObject>,
}

impl Linked {
    pub fn map(&self, name: &str) -> Result<&Map> {
        Map::named(&self.maps, name)
    }

    pub fn code(&self, name: &str) -> Result<Code> {
        let encoded = self
            .programs
            .get(name)
            .with_context(|| format!("no program named {name}"))?;
        Code::decode(encoded).map_err(|refusal| self.explain(&refusal))
    }

    /// A program of ours that calls no other function, ready to be spliced into another.
    pub fn fragment(&self, name: &str) -> Result<Function> {
        let [function] = &self.code(name)?.functions[..] else {
            anyhow::bail!("the compiler left calls in {name}");
        };
        Ok(function.clone())
    }

    /// Loads one of our own programs as it is.
    pub fn load_unchanged(&self, name: &str, program_type: u32) -> Result<Program> {
        let insns = &self
            .programs
            .get(name)
            .with_context(|| format!("no program named {name}"))?
            .insns;
        let insns = bytemuck::cast_slice(insns);
        let load = Load {
            program_type,
            name,
            license: "Dual MIT/GPL",
            insns,
            ..Load::default()
        };
        Program::load(&load)
            .with_context(|| format!("loading hookbench's {name} program"))
            .map_err(machine::with_likely_cause)
    }

    pub fn explain(&self, refusal: &Refusal) -> anyhow::Error {
        let btf = self.btf.as_ref().and_then(|bytes| Btf::parse(bytes).ok());
        explain(refusal, btf.as_ref())
    }
}
