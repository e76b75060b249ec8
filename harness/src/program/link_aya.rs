//! Links with aya-obj, for objects with a legacy `maps` section, which libbpf refuses.

use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result, anyhow};
use aya_obj::EbpfSectionKind;
use aya_obj::btf::{Btf, BtfFeatures};
use libbpf_rs::{MapCore, MapFlags, MapHandle};
use libbpf_sys as k;

use super::linked::{Linked, Map, Request, entry_sizes};
use super::{Object, elf};
use crate::bytecode::{Encoded, Insn, Line};
use crate::sys::bpf::{FIRST_KEY, options};

pub fn link(object: &Object, request: &Request) -> Result<Linked> {
    // aya-obj indexes by what the file says, so a damaged file can make it panic.
    let linked = crate::error::without_panic(|| relocate(object, request));
    linked
        .unwrap_or_else(|| Err(anyhow!(elf::DAMAGED)))
        .context("aya")
}

fn relocate(object: &Object, request: &Request) -> Result<Linked> {
    let sections: Vec<&str> = object
        .entries
        .iter()
        .map(|entry| entry.section.as_str())
        .collect();
    let mut parsed =
        aya_obj::Object::parse(&elf::with_sections_renamed(&object.bytes, &sections)?)?;
    parsed
        .programs
        .retain(|name, _| request.functions.contains(&name.as_str()));
    let features = BtfFeatures::new(true, true, true, true, true, true, true, true);
    let btf = parsed
        .fixup_and_sanitize_btf(&features)
        .ok()
        .flatten()
        .map(Btf::to_bytes);
    if parsed.has_btf_relocations() {
        parsed.relocate_btf(&Btf::from_sys_fs()?)?;
    }

    let mut definitions: Vec<_> = parsed.maps.drain().collect();
    definitions.sort_by(|a, b| a.0.cmp(&b.0));
    let mut maps = Vec::new();
    for (name, definition) in &mut definitions {
        let handle =
            create(name, definition, request).with_context(|| format!("creating map {name}"))?;
        maps.push(Map {
            name: name.clone(),
            fd: handle.as_fd().as_raw_fd(),
            handle,
        });
    }
    let text_sections = parsed
        .functions
        .keys()
        .map(|(section, _)| *section)
        .collect();
    let created = definitions.iter().zip(&maps);
    parsed.relocate_maps(
        created.map(|((name, def), map)| (name.as_str(), map.fd, def)),
        &text_sections,
    )?;
    parsed.relocate_calls(&text_sections)?;

    let programs = parsed.programs.iter();
    let programs =
        programs.map(|(name, p)| (name.clone(), encoded(&parsed.functions[&p.function_key()])));
    Ok(Linked {
        loader: "aya",
        programs: programs.collect(),
        maps,
        btf,
        _owner: None,
    })
}

/// Always a private map: a request to pin is ignored.
fn create(name: &str, definition: &mut aya_obj::Map, request: &Request) -> Result<MapHandle> {
    let map_type = definition.map_type();
    let entries = request.entries_for(name, map_type, definition.max_entries())?;
    let options = options!(bpf_map_create_opts {
        map_flags: definition.map_flags()
    });
    let [key, value] = entry_sizes(map_type, [definition.key_size(), definition.value_size()]);
    let map = MapHandle::create(map_type.into(), None::<&str>, key, value, entries, &options)?;
    if map_type == k::BPF_MAP_TYPE_ARRAY && !definition.data().is_empty() {
        request.set_globals(name, definition.data_mut())?;
        map.update(&FIRST_KEY, definition.data(), MapFlags::ANY)?;
    }
    if definition.section_kind() == EbpfSectionKind::Rodata {
        map.freeze()?;
    }
    Ok(map)
}

fn encoded(function: &aya_obj::Function) -> Encoded {
    let insns = function.instructions.iter().map(|insn| Insn {
        code: insn.code,
        regs: insn.src_reg() << 4 | insn.dst_reg(),
        off: insn.off,
        imm: insn.imm,
    });
    let functions = function.func_info.func_info.iter();
    let lines = function.line_info.line_info.iter().map(|info| {
        let line = Line {
            file: info.file_name_off,
            text: info.line_off,
            line_col: info.line_col,
        };
        (info.insn_off as usize, line)
    });
    Encoded {
        insns: insns.collect(),
        functions: functions
            .map(|info| (info.insn_off as usize, Some(info.type_id)))
            .collect(),
        lines: lines.collect(),
    }
}
