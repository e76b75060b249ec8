//! Links with aya-obj, for objects with a legacy `maps` section, which libbpf refuses.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use aya_obj::EbpfSectionKind;
use aya_obj::btf::{Btf, BtfFeatures};
use itertools::Itertools;
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType};
use libbpf_sys as k;

use super::linked::{self, LinkOptions, Linked, Map, MapDef, MapRef};
use super::types::Types;
use crate::sys::bpf::{self, FIRST_KEY};
use hookbench_rewrite::bytecode::{Bytecode, Encoded, Insn};
use hookbench_rewrite::definition::entry_sizes;
use hookbench_rewrite::{Object, elf};

pub fn link(object: &Object, options: &LinkOptions) -> Result<Linked> {
    // aya-obj indexes by what the file says, so a damaged file can make it panic.
    hookbench_base::error::without_panic(|| relocate(object, options))
        .unwrap_or_else(|| Err(anyhow!(elf::DAMAGED)))
        .context("aya")
}

fn relocate(object: &Object, options: &LinkOptions) -> Result<Linked> {
    let sections = object.entries.iter().map(|entry| entry.section.as_str());
    let bytes = elf::with_sections_renamed(&object.bytes, &sections.collect_vec())?;
    let mut parsed = aya_obj::Object::parse(&bytes)?;
    let features = BtfFeatures::new(true, true, true, true, true, true, true, true);
    let is_wanted = |name: &str| options.functions.contains(&name);
    parsed.programs.retain(|name, _| is_wanted(name));
    let btf = parsed.fixup_and_sanitize_btf(&features);
    let btf = btf.ok().flatten().map(Btf::to_bytes);
    if parsed.has_btf_relocations() {
        parsed.relocate_btf(&Btf::from_sys_fs()?)?;
    }

    let mut definitions: Vec<_> = parsed.maps.drain().collect();
    definitions.sort_by(|a, b| a.0.cmp(&b.0));
    let types = Types::new(btf.as_deref());
    let (mut maps, mut fds, mut not_created) = (Vec::new(), Vec::new(), Vec::new());
    for (name, definition) in &mut definitions {
        let def = map_def(MapRef::Named(name), definition, options, &types)?;
        let holds_maps = matches!(
            def.map_type.into(),
            MapType::ArrayOfMaps | MapType::HashOfMaps
        );
        if holds_maps && def.inner.is_none() && options.existing_map(name).is_none() {
            // It can't be created. A negative descriptor shows below whether a program uses it.
            let fd = -1 - not_created.len() as i32;
            not_created.push((name.clone(), fd));
            fds.push(fd);
            continue;
        }
        let handle = create(name, definition, &def, options)
            .with_context(|| format!("creating map {name}"))?;
        fds.push(bpf::fd(&handle));
        maps.push(Map {
            name: name.clone(),
            fd: bpf::fd(&handle),
            handle,
            def,
        });
    }
    let text_sections = parsed.functions.keys().map(|key| key.0).collect();
    let created = definitions.iter().zip(fds);
    let created = created.map(|((name, def), fd)| (name.as_str(), fd, def));
    parsed.relocate_maps(created, &text_sections)?;
    parsed.relocate_calls(&text_sections)?;

    let programs = parsed.programs.iter();
    let programs =
        programs.map(|(name, p)| (name.clone(), encoded(&parsed.functions[&p.function_key()])));
    let programs: BTreeMap<String, Encoded> = programs.collect();
    for (name, fd) in not_created {
        let mut codes = programs.values().flat_map(Bytecode::decode);
        ensure!(
            !codes.any(|code| code.uses_map(fd)),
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

fn map_def(
    map: MapRef,
    definition: &aya_obj::Map,
    options: &LinkOptions,
    types: &Types,
) -> Result<Arc<MapDef>> {
    let map_type = definition.map_type();
    let [key_id, value_id] = match definition {
        aya_obj::Map::Btf(map) => [map.def.btf_key_type_id, map.def.btf_value_type_id],
        aya_obj::Map::Legacy(_) => [0; 2],
    };
    let [key, value] = entry_sizes(map_type, [definition.key_size(), definition.value_size()]);
    let inner = definition.inner();
    let (MapRef::Named(name) | MapRef::InnerOf(name)) = map;
    let inner = inner.map(|inner| map_def(MapRef::InnerOf(name), &inner, options, types));
    Ok(Arc::new(MapDef {
        map_type,
        flags: options.flags_for(map, map_type, definition.map_flags()),
        max_entries: options.entries_for(map, map_type, definition.max_entries())?,
        key: types.by_id(key_id, key as usize),
        value: types.by_id(value_id, value as usize),
        special_fields: types.special_fields(value_id),
        inner: inner.transpose()?,
    }))
}

/// Ignores the definition's pinning.
fn create(
    name: &str,
    definition: &mut aya_obj::Map,
    def: &MapDef,
    options: &LinkOptions,
) -> Result<MapHandle> {
    if let Some(existing) = options.existing_map(name) {
        return Ok(MapHandle::try_from(existing)?);
    }
    let map = def.create(name, def.max_entries)?;
    if def.map_type == k::BPF_MAP_TYPE_ARRAY && !definition.data().is_empty() {
        options.set_globals(name, definition.data_mut())?;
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
    let functions = functions.map(|f| [f.insn_off, f.type_id]).collect_vec();
    let lines = function.line_info.line_info.iter();
    let lines = lines.map(|l| [l.insn_off, l.file_name_off, l.line_off, l.line_col]);
    linked::encoded(&insns.collect_vec(), &functions, &lines.collect_vec())
}
