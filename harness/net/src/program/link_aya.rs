//! Links with aya-obj, for objects with a legacy `maps` section, which libbpf refuses.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use aya_obj::EbpfSectionKind;
use aya_obj::btf::{Btf, BtfFeatures};
use libbpf_rs::{MapCore, MapFlags, MapHandle};
use libbpf_sys as k;

use super::linked::{Linked, Map, Request, Shape};
use super::types::Types;
use crate::sys::bpf::FIRST_KEY;
use hookbench_rewrite::bytecode::{Code, Encoded, Insn, Line};
use hookbench_rewrite::definition::entry_sizes;
use hookbench_rewrite::{Object, elf};

pub fn link(object: &Object, request: &Request) -> Result<Linked> {
    // aya-obj indexes by what the file says, so a damaged file can make it panic.
    let linked = hookbench_base::error::without_panic(|| relocate(object, request));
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
    let mut types = Types::new(btf.as_deref());
    let mut maps = Vec::new();
    // Each has a number that is no descriptor, so that a program that needs it can be found out.
    let mut fds = Vec::new();
    let mut not_created = Vec::new();
    for (name, definition) in &mut definitions {
        let shape = shape(name, definition, request, &mut types)?;
        let holds_maps = matches!(
            shape.map_type,
            k::BPF_MAP_TYPE_ARRAY_OF_MAPS | k::BPF_MAP_TYPE_HASH_OF_MAPS
        );
        if holds_maps && shape.inner.is_none() && request.existing_map(name).is_none() {
            let fd = -1 - not_created.len() as i32;
            not_created.push((name.clone(), fd));
            fds.push(fd);
            continue;
        }
        let handle = create(name, definition, &shape, request)
            .with_context(|| format!("creating map {name}"))?;
        let fd = handle.as_fd().as_raw_fd();
        fds.push(fd);
        maps.push(Map {
            name: name.clone(),
            fd,
            handle,
            shape,
        });
    }
    let text_sections = parsed
        .functions
        .keys()
        .map(|(section, _)| *section)
        .collect();
    let created = definitions.iter().zip(fds);
    parsed.relocate_maps(
        created.map(|((name, def), fd)| (name.as_str(), fd, def)),
        &text_sections,
    )?;
    parsed.relocate_calls(&text_sections)?;

    let programs = parsed.programs.iter();
    let programs =
        programs.map(|(name, p)| (name.clone(), encoded(&parsed.functions[&p.function_key()])));
    let programs: BTreeMap<String, Encoded> = programs.collect();
    for (name, fd) in not_created {
        let is_used = programs
            .values()
            .any(|program| Code::decode(program).is_ok_and(|code| code.uses_map(fd)));
        ensure!(
            !is_used,
            "{name} is a map of maps in a legacy `maps` section, which doesn't say what it holds: declare it in `.maps`"
        );
    }
    Ok(Linked {
        loader: "aya",
        programs,
        maps,
        btf,
        _owner: None,
    })
}

fn shape(
    name: &str,
    definition: &aya_obj::Map,
    request: &Request,
    types: &mut Types,
) -> Result<Arc<Shape>> {
    let map_type = definition.map_type();
    let [key_id, value_id] = match definition {
        aya_obj::Map::Btf(map) => [map.def.btf_key_type_id, map.def.btf_value_type_id],
        aya_obj::Map::Legacy(_) => [0; 2],
    };
    let [key, value] = entry_sizes(map_type, [definition.key_size(), definition.value_size()]);
    Ok(Arc::new(Shape {
        map_type,
        flags: request.flags_for(map_type, definition.map_flags()),
        max_entries: request.entries_for(name, map_type, definition.max_entries())?,
        key: types.by_id(key_id, key as usize),
        value: types.by_id(value_id, value as usize),
        inner: definition
            .inner()
            .map(|inner| shape("", &inner, request, types))
            .transpose()?,
    }))
}

/// A request to pin is ignored.
fn create(
    name: &str,
    definition: &mut aya_obj::Map,
    shape: &Shape,
    request: &Request,
) -> Result<MapHandle> {
    if let Some(existing) = request.existing_map(name) {
        return Ok(MapHandle::try_from(existing)?);
    }
    let template = shape
        .inner
        .as_ref()
        .map(|inner| inner.create(inner.max_entries))
        .transpose()?;
    let map = shape.create_holding(name, shape.max_entries, template.as_ref())?;
    if shape.map_type == k::BPF_MAP_TYPE_ARRAY && !definition.data().is_empty() {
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
