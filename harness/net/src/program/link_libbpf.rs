//! Links with libbpf, stopping just before it would load the programs.

use std::cell::RefCell;
use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use libbpf_rs::{AsRawLibbpf, MapHandle, ObjectBuilder, OpenMap, OpenMapMut, OpenObject};
use libbpf_rs::{PrintLevel, ProgramType};
use libbpf_sys as k;

use super::linked::{self, LinkOptions, Linked, Map, MapDef, MapRef};
use super::types::Types;
use crate::{machine, sys::bpf};
use hookbench_record::model::Family;
use hookbench_rewrite::btf::Btf;
use hookbench_rewrite::bytecode::Encoded;
use hookbench_rewrite::definition::entry_sizes;
use hookbench_rewrite::object::ProgramRole;
use hookbench_rewrite::{Object, elf};

thread_local! {
    /// libbpf explains a failure only in its log.
    static WARNINGS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

/// Keeps libbpf off stderr.
pub fn capture_log() {
    libbpf_rs::set_print(Some((PrintLevel::Warn, |_, line| {
        WARNINGS.with_borrow_mut(|lines| lines.push(line.trim().replace("libbpf: ", "")));
    })));
}

fn explained(error: impl std::fmt::Display) -> anyhow::Error {
    let lines = WARNINGS.take();
    let bare = anyhow!("libbpf: {error:#}");
    match &lines[lines.len().saturating_sub(2)..] {
        [] => bare,
        _ if machine::is_out_of_files(&bare) => bare,
        last => anyhow!("libbpf: {}", last.join("; ").replace('\n', " ")),
    }
}

pub fn link(object: &Object, options: &LinkOptions) -> Result<Linked> {
    WARNINGS.take();
    // libbpf prefixes a data map's name with the object's, so a short one leaves the most room.
    let mut open = ObjectBuilder::default()
        .name("o")?
        .relaxed_maps(true)
        .open_memory(&object.bytes)
        .map_err(explained)?;
    configure(&mut open, object, options)?;
    // libbpf frees a map's inner template when it creates the map, so read the definitions first.
    let mut declared: Vec<Declared> = open.maps().map(|map| Declared::of(&map)).collect();
    let mut templates = Vec::new();
    for (mut map, declared) in open.maps_mut().zip(&mut declared) {
        if let Some(existing) = options.existing_map(&declared.name) {
            map.reuse_fd(existing.as_fd())?;
            declared.max_entries = map.max_entries();
        } else if let Some(inner) = &mut declared.inner {
            templates.extend(replace_template(&mut map, inner, object, options)?);
        }
    }
    let raw = open.as_libbpf_object().as_ptr();
    // SAFETY: the object is live and has been neither prepared nor loaded.
    if unsafe { k::bpf_object__prepare(raw) } != 0 {
        let error = std::io::Error::last_os_error();
        let has_failed = |map: &OpenMap| {
            let complaint = format!("map '{}': failed to create", map.name().display());
            WARNINGS.with_borrow(|lines| lines.iter().any(|line| line.contains(&complaint)))
        };
        return Err(match (error.raw_os_error(), open.maps().find(has_failed)) {
            (Some(libc::E2BIG | libc::ENOMEM), Some(map)) => {
                let (name, entries) = (source_name(&map), map.max_entries());
                anyhow!(
                    "the kernel has no room for map {name} with {entries} entries: give it fewer with --map-size {name}=N"
                )
            }
            _ => explained(error),
        });
    }

    let wanted = open.progs().filter(|program| program.autoload());
    let programs =
        wanted.map(|program| (program.name().to_string_lossy().into(), encoded(&program)));
    let mut maps = Vec::new();
    // SAFETY: the object is live, and so is its BTF if it has one.
    let btf = unsafe { Btf::bytes_at(k::bpf_object__btf(raw)) };
    let types = Types::new(btf.as_deref());
    let all = open.maps().zip(declared);
    for (map, declared) in all.filter(|(map, _)| map.autocreate()) {
        // SAFETY: the map belongs to the live object, and preparing has created it.
        let created = libbpf_rs::Map::new(unsafe { map.as_libbpf_object().as_ref() });
        maps.push(Map {
            def: declared.def(&types),
            name: declared.name,
            fd: bpf::fd(&created),
            handle: MapHandle::try_from(&created)?,
        });
    }
    Ok(Linked {
        loader: "libbpf",
        programs: programs.collect(),
        maps,
        btf,
        _owner: Some(open),
    })
}

/// A map's definition, whose types can be read once libbpf has finished the BTF.
struct Declared {
    /// Saved here, because `reuse_fd` replaces it with the kernel's name.
    name: String,
    map_type: u32,
    flags: u32,
    max_entries: u32,
    /// The key's and the value's BTF id and size.
    entry: [(u32, u32); 2],
    inner: Option<Box<Declared>>,
}

impl Declared {
    fn of(map: &OpenMap) -> Self {
        let raw = map.as_libbpf_object().as_ptr();
        // SAFETY: the map is live, and owns its inner template until it is created or changed.
        let (key_id, value_id, inner) = unsafe {
            (
                k::bpf_map__btf_key_type_id(raw),
                k::bpf_map__btf_value_type_id(raw),
                k::bpf_map__inner_map(raw).as_ref(),
            )
        };
        Self {
            name: source_name(map),
            map_type: map.map_type().into(),
            flags: map.map_flags(),
            max_entries: map.max_entries(),
            entry: [(key_id, map.key_size()), (value_id, map.value_size())],
            inner: inner.map(|inner| Self::of(&OpenMap::new(inner)).into()),
        }
    }

    fn def(&self, types: &Types) -> Arc<MapDef> {
        let [key, value] = self.entry.map(|(id, size)| types.by_id(id, size as usize));
        Arc::new(MapDef {
            map_type: self.map_type,
            flags: self.flags,
            max_entries: self.max_entries,
            key,
            value,
            special_fields: types.special_fields(self.entry[1].0),
            inner: self.inner.as_ref().map(|inner| inner.def(types)),
        })
    }
}

/// libbpf can't change a template in place, so one that must differ from the source's is made
/// here. It has to stay open until the outer map exists.
fn replace_template(
    outer: &mut OpenMapMut,
    inner: &mut Declared,
    object: &Object,
    options: &LinkOptions,
) -> Result<Option<MapHandle>> {
    let name = source_name(outer);
    let flags = options.flags_for(MapRef::InnerOf(&name), inner.map_type, inner.flags);
    let entries = options.entries_for(MapRef::InnerOf(&name), inner.map_type, inner.max_entries)?;
    if (flags, entries) == (inner.flags, inner.max_entries) {
        return Ok(None);
    }
    (inner.flags, inner.max_entries) = (flags, entries);
    let types = Types::new(elf::btf(&object.bytes)?);
    let template = inner.def(&types).create("", entries)?;
    outer.set_inner_map_fd(template.as_fd())?;
    Ok(Some(template))
}

fn source_name(map: &OpenMap) -> String {
    let name = map.name().to_string_lossy();
    name.strip_prefix("o.")
        .map_or_else(|| name.to_string(), |section| format!(".{section}"))
}

fn configure(open: &mut OpenObject, object: &Object, options: &LinkOptions) -> Result<()> {
    for mut program in open.progs_mut() {
        let name = program.name().to_string_lossy();
        program.set_autoload(options.functions.contains(&&*name));
        match object.entry(&name).map(|entry| entry.role) {
            Some(ProgramRole::Device(Family::Xdp)) => program.set_prog_type(ProgramType::Xdp),
            Some(ProgramRole::Device(Family::Tc)) => program.set_prog_type(ProgramType::SchedCls),
            _ => {}
        }
    }
    for mut map in open.maps_mut() {
        let name = source_name(&map);
        let map_type = u32::from(map.map_type());
        // A pinned map may be in use. Ours must be private and start empty.
        // SAFETY: the map is live, and a null path is how libbpf is told "no pin".
        unsafe { k::bpf_map__set_pin_path(map.as_libbpf_object().as_ptr(), std::ptr::null()) };
        if map_type == k::BPF_MAP_TYPE_STRUCT_OPS {
            map.set_autocreate(false)?;
        } else if let Some(data) = map.initial_value_mut() {
            options.set_globals(&name, data)?;
        } else {
            let [key, value] = entry_sizes(map_type, [map.key_size(), map.value_size()]);
            map.set_key_size(key)
                .and_then(|()| map.set_value_size(value))?;
            let entries = options.entries_for(MapRef::Named(&name), map_type, map.max_entries())?;
            map.set_max_entries(entries)
                .with_context(|| format!("sizing map {name}"))?;
            map.set_map_flags(options.flags_for(MapRef::Named(&name), map_type, map.map_flags()))?;
        }
    }
    Ok(())
}

fn encoded(program: &libbpf_rs::OpenProgram) -> Encoded {
    /// # Safety
    /// `start` is null, or points to `count` records that have the layout of `T`.
    unsafe fn records<'a, R, T>(start: *const R, count: u32) -> &'a [T] {
        const { assert!(size_of::<R>() == size_of::<T>()) };
        if start.is_null() {
            return &[];
        }
        // SAFETY: the caller guarantees the length and the layout.
        unsafe { std::slice::from_raw_parts(start.cast(), count as usize) }
    }
    let raw = program.as_libbpf_object().as_ptr();
    // SAFETY: the program is live, each array comes with its count, and `Insn` is `bpf_insn`.
    unsafe {
        let insns = records(k::bpf_program__insns(raw), program.insn_cnt() as u32);
        let (functions, lines) = (
            k::bpf_program__func_info(raw),
            k::bpf_program__line_info(raw),
        );
        let functions = records(functions, k::bpf_program__func_info_cnt(raw));
        let lines = records(lines, k::bpf_program__line_info_cnt(raw));
        linked::encoded(insns, functions, lines)
    }
}
