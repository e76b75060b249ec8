//! An object after relocation: its maps exist, and its programs are plain bytecode.

use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use libbpf_rs::MapHandle;
use libbpf_sys as k;
use nix::errno::Errno;

use super::live::{MapCopy, Snapshot};
use super::types::Type;
use crate::machine;
use crate::sys::bpf::{self, LoadOptions, Program, options};
use crate::sys::loaded::kernel_name;
use hookbench_base::error::list_of_available;
use hookbench_rewrite::btf::{Btf, SpecialField};
use hookbench_rewrite::bytecode::{Bytecode, Encoded, Function, Insn, LineInfo, Refusal};
use hookbench_rewrite::lines::explain;

const DEFAULT_ENTRIES: u32 = 1024;
const DEFAULT_RING_BYTES: u32 = 256 << 10;

/// A global's section, its offset there, and the bytes to put there.
pub type GlobalValue = (String, usize, Vec<u8>);
/// Maps that are loaded already, by their names in the source.
pub type ExistingMaps = BTreeMap<String, MapHandle>;
#[derive(Default)]
pub struct LinkOptions<'a> {
    /// The programs to relocate.
    pub functions: Vec<&'a str>,
    pub globals: Vec<GlobalValue>,
    pub map_sizes: &'a [(String, u32)],
    pub has_fixed_seeds: bool,
    /// Maps to reuse instead of creating them.
    pub existing: Option<&'a ExistingMaps>,
    /// Its maps keep the sizes and the flags that their loader gave them.
    pub live: Option<&'a Snapshot>,
}

/// A map of the object, or the template for the inner maps of one.
#[derive(Clone, Copy)]
pub enum MapRef<'a> {
    Named(&'a str),
    InnerOf(&'a str),
}

impl LinkOptions<'_> {
    pub fn existing_map(&self, name: &str) -> Option<&MapHandle> {
        let shared = || self.live?.maps.get(name)?.shared();
        self.existing?.get(name).or_else(shared)
    }

    /// The inner maps of one outer map differ at most in their sizes.
    fn live_inner_map(&self, outer: &str) -> Option<&MapCopy> {
        Some(&self.live?.maps.get(outer)?.inner_maps().first()?.copy)
    }

    /// Loaders usually size a map that the source leaves at 0.
    pub fn entries_for(&self, map: MapRef, map_type: u32, declared: u32) -> Result<u32> {
        let chosen = match map {
            MapRef::Named(name) => {
                let asked = self.map_sizes.iter().find(|(own, _)| own == name);
                let live = || self.live?.entries_for(name, declared);
                asked.map(|(_, entries)| *entries).or_else(live)
            }
            MapRef::InnerOf(outer) => self.live_inner_map(outer).map(|copy| copy.max_entries),
        };
        Ok(match (chosen, declared, map_type) {
            (Some(entries), ..) => entries,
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

    pub fn flags_for(&self, map: MapRef, map_type: u32, declared: u32) -> u32 {
        let live = match map {
            MapRef::Named(name) => self.live.and_then(|live| live.flags_for(name, declared)),
            MapRef::InnerOf(outer) => self
                .live_inner_map(outer)
                .map(|copy| copy.flags_for(declared)),
        };
        let declared = live.unwrap_or(declared);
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
            data.get_mut(*offset..offset + bytes.len())
                .with_context(|| format!("a variable lies outside {section}"))?
                .copy_from_slice(bytes);
        }
        Ok(())
    }
}

/// A map's definition, with the types of its key and value.
#[derive(Debug, PartialEq)]
pub struct MapDef {
    pub map_type: u32,
    pub flags: u32,
    pub max_entries: u32,
    pub key: Arc<Type>,
    pub value: Arc<Type>,
    /// In its value.
    pub special_fields: Vec<SpecialField>,
    /// For a map of maps: the inner maps' definition.
    pub inner: Option<Arc<MapDef>>,
}

impl MapDef {
    /// Creates an empty map. It has BTF only for its special fields.
    pub(super) fn create(&self, name: &str, entries: u32) -> Result<MapHandle> {
        let template = |inner: &Arc<Self>| inner.create("", inner.max_entries);
        let template = self.inner.as_ref().map(template).transpose()?;
        let [key, value] = [&self.key, &self.value].map(|of| of.bytes as u32);
        let has_fields = !self.special_fields.is_empty();
        let btf = has_fields.then(|| Btf::for_map([key, value], &self.special_fields));
        let (btf, ids) = btf.transpose()?.unzip();
        let [btf_key_type_id, btf_value_type_id] = ids.unwrap_or_default();
        let options = options!(bpf_map_create_opts {
            btf_fd: btf.as_ref().and_then(Btf::fd).map_or(0, |fd| bpf::fd(&fd)) as u32,
            btf_key_type_id: btf_key_type_id,
            btf_value_type_id: btf_value_type_id,
            map_flags: self.flags,
            inner_map_fd: template.as_ref().map_or(0, bpf::fd) as u32
        });
        let (kind, name) = (self.map_type.into(), Some(kernel_name(name)));
        let created = MapHandle::create(kind, name, key, value, entries, &options);
        created.map_err(|error| match Errno::last() {
            Errno::E2BIG | Errno::ENOMEM => anyhow!("the kernel has no room for {entries} entries"),
            _ => error.into(),
        })
    }
}

pub struct Map {
    /// Its name in the source, or that of its data section.
    pub name: String,
    /// The descriptor that the relocated bytecode refers to.
    pub fd: RawFd,
    pub handle: MapHandle,
    pub def: Arc<MapDef>,
}

impl Map {
    pub(super) fn named<'a>(maps: &'a [Self], name: &str) -> Result<&'a Self> {
        maps.iter().find(|map| map.name == name).with_context(|| {
            let names: Vec<&str> = maps.iter().map(|map| map.name.as_str()).collect();
            format!(
                "the program has no map named {name} {}",
                list_of_available(&names)
            )
        })
    }
}

pub struct Linked {
    pub loader: &'static str,
    pub(super) programs: BTreeMap<String, Encoded>,
    pub maps: Vec<Map>,
    pub btf: Option<Vec<u8>>,
    /// libbpf's object owns the descriptors that the bytecode names.
    pub(super) _owner: Option<libbpf_rs::OpenObject>,
}

impl Linked {
    pub fn map(&self, name: &str) -> Result<&Map> {
        Map::named(&self.maps, name)
    }

    fn program(&self, name: &str) -> Result<&Encoded> {
        let program = self.programs.get(name);
        program.with_context(|| format!("no program named {name}"))
    }

    pub fn code(&self, name: &str) -> Result<Bytecode> {
        Bytecode::decode(self.program(name)?).map_err(|refusal| self.explain(&refusal))
    }

    /// One of our programs that has no subprograms, ready to be inlined into another.
    pub fn fragment(&self, name: &str) -> Result<Function> {
        let [function] = &self.code(name)?.functions[..] else {
            anyhow::bail!("the compiler left calls in {name}");
        };
        Ok(function.clone())
    }

    /// Loads one of our own programs as it is.
    pub fn load_unchanged(&self, name: &str, program_type: u32) -> Result<Program> {
        let load = LoadOptions {
            program_type,
            name,
            license: "Dual MIT/GPL",
            insns: bytemuck::cast_slice(&self.program(name)?.insns),
            ..LoadOptions::default()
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

/// Copies a relocated program from a linker. Each `func_info` record is `[insn_off, type_id]`, and
/// each `line_info` record is `[insn_off, file_name_off, line_off, line_col]`.
pub(super) fn encoded(insns: &[Insn], func_info: &[[u32; 2]], line_info: &[[u32; 4]]) -> Encoded {
    let function = |&[at, type_id]: &[u32; 2]| (at as usize, Some(type_id));
    let line = |&[at, file, text, line_col]: &[u32; 4]| {
        (
            at as usize,
            LineInfo {
                file,
                text,
                line_col,
            },
        )
    };
    Encoded {
        insns: insns.into(),
        functions: func_info.iter().map(function).collect(),
        lines: line_info.iter().map(line).collect(),
    }
}
