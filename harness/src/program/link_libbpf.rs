//! Links with libbpf, stopping just before it would load the programs.

use std::cell::RefCell;
use std::ffi::CString;
use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result, anyhow};
use libbpf_rs::{AsRawLibbpf, MapHandle, ObjectBuilder, OpenObject, PrintLevel, ProgramType};
use libbpf_sys as k;

use super::Object;
use super::linked::{Linked, Map, Request, entry_sizes};
use super::object::Role;
use crate::bytecode::{Encoded, Insn, Line};
use crate::model::Family;
use crate::sys::btf::Btf;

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
    match &lines[lines.len().saturating_sub(2)..] {
        [] => anyhow!("libbpf: {error}"),
        last => anyhow!("libbpf: {}", last.join("; ").replace('\n', " ")),
    }
}

pub fn knows_section(section: &str) -> bool {
    let (Ok(name), mut kind, mut attach) = (CString::new(section), 0, 0) else {
        return false;
    };
    // SAFETY: the name is a C string and both results are writable.
    unsafe { k::libbpf_prog_type_by_name(name.as_ptr(), &mut kind, &mut attach) == 0 }
}

pub fn link(object: &Object, request: &Request) -> Result<Linked> {
    WARNINGS.take();
    // Data maps are named after the object: this leaves the most of the section's name.
    let mut open = ObjectBuilder::default()
        .name("o")?
        .open_memory(&object.bytes)
        .map_err(explained)?;
    configure(&mut open, object, request)?;
    let raw = open.as_libbpf_object().as_ptr();
    // SAFETY: the object is live and has been neither prepared nor loaded.
    if unsafe { k::bpf_object__prepare(raw) } != 0 {
        return Err(explained(std::io::Error::last_os_error()));
    }

    let wanted = open.progs().filter(|program| program.autoload());
    let programs =
        wanted.map(|program| (program.name().to_string_lossy().into(), encoded(&program)));
    let mut maps = Vec::new();
    for map in open.maps().filter(|map| map.autocreate()) {
        // SAFETY: the map belongs to the live object, and preparing has created it.
        let created = libbpf_rs::Map::new(unsafe { map.as_libbpf_object().as_ref() });
        let fd = created.as_fd().as_raw_fd();
        let handle = MapHandle::try_from(&created)?;
        maps.push(Map {
            name: source_name(&map),
            fd,
            handle,
        });
    }
    // SAFETY: the object is live, and so is its BTF if it has one.
    let btf = unsafe { Btf::bytes_at(k::bpf_object__btf(raw)) };
    Ok(Linked {
        loader: "libbpf",
        programs: programs.collect(),
        maps,
        btf,
        _owner: Some(open),
    })
}

fn source_name(map: &libbpf_rs::OpenMap) -> String {
    let name = map.name().to_string_lossy();
    name.strip_prefix("o.")
        .map_or_else(|| name.to_string(), |section| format!(".{section}"))
}

fn configure(open: &mut OpenObject, object: &Object, request: &Request) -> Result<()> {
    for mut program in open.progs_mut() {
        let name = program.name().to_string_lossy();
        program.set_autoload(request.functions.contains(&&*name));
        match object.entry(&name).map(|entry| entry.role) {
            Some(Role::Device(Family::Xdp)) => program.set_prog_type(ProgramType::Xdp),
            Some(Role::Device(Family::Tc)) => program.set_prog_type(ProgramType::SchedCls),
            _ => {}
        }
    }
    for mut map in open.maps_mut() {
        let name = source_name(&map);
        let map_type = u32::from(map.map_type());
        // A pinned map is someone's live state. Ours is private and starts empty.
        // SAFETY: the map is live, and a null path is how libbpf is told "no pin".
        unsafe { k::bpf_map__set_pin_path(map.as_libbpf_object().as_ptr(), std::ptr::null()) };
        if map_type == k::BPF_MAP_TYPE_STRUCT_OPS {
            map.set_autocreate(false)?;
        } else if let Some(data) = map.initial_value_mut() {
            request.set_globals(&name, data)?;
        } else {
            let [key, value] = entry_sizes(map_type, [map.key_size(), map.value_size()]);
            map.set_key_size(key)
                .and_then(|()| map.set_value_size(value))?;
            let entries = request.entries_for(&name, map_type, map.max_entries())?;
            map.set_max_entries(entries)
                .with_context(|| format!("sizing map {name}"))?;
        }
    }
    Ok(())
}

fn encoded(program: &libbpf_rs::OpenProgram) -> Encoded {
    /// # Safety
    /// `start` is null, or points to `count` values.
    unsafe fn copy<T: Clone>(start: *const T, count: usize) -> Vec<T> {
        if start.is_null() {
            return Vec::new();
        }
        // SAFETY: the caller vouches for both.
        unsafe { std::slice::from_raw_parts(start, count) }.to_vec()
    }
    let raw = program.as_libbpf_object().as_ptr();
    // SAFETY: the program is live, each array comes with its own count, and Insn is bpf_insn.
    let (insns, functions, lines) = unsafe {
        (
            copy(
                k::bpf_program__insns(raw).cast::<Insn>(),
                k::bpf_program__insn_cnt(raw) as usize,
            ),
            copy(
                k::bpf_program__func_info(raw),
                k::bpf_program__func_info_cnt(raw) as usize,
            ),
            copy(
                k::bpf_program__line_info(raw),
                k::bpf_program__line_info_cnt(raw) as usize,
            ),
        )
    };
    let line = |info: k::bpf_line_info| Line {
        file: info.file_name_off,
        text: info.line_off,
        line_col: info.line_col,
    };
    Encoded {
        insns,
        functions: functions
            .iter()
            .map(|info| (info.insn_off as usize, Some(info.type_id)))
            .collect(),
        lines: lines
            .into_iter()
            .map(|info| (info.insn_off as usize, line(info)))
            .collect(),
    }
}
