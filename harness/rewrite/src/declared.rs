//! Finds the maps and the sections of global variables that an object's programs use.

use std::collections::BTreeSet;

use anyhow::Result;
use itertools::Itertools;
use libbpf_sys as k;
use object::{Object as _, ObjectSection, ObjectSymbol, SymbolIndex};

use crate::bytecode::op::Op;
pub use crate::definition::DeclaredMap;
use crate::elf::{self, Global, TailCall};
use crate::unlinked::Unlinked;
use crate::{MapDefinition, Object};

/// These two are declared in `export.h`, and belong to the rewrite rather than the program.
pub const SCRATCH_MAP: &str = "hookbench_run";
pub const DEVICE_SECTION: &str = ".rodata.hookbench";

/// The maps and data sections that any of `programs` refers to.
pub fn used_by(object: &Object, programs: &[&str]) -> Result<Vec<DeclaredMap>> {
    let source = Unlinked::new(&object.bytes)?;
    let mut all = DeclaredMap::all(&source.file, source.btf.as_ref());
    for map in &mut all {
        map.is_pinned_by_name |= object.dropped_pins.contains(&map.name);
    }
    all.extend(data_sections(&source, elf::globals(&object.bytes)?));
    for &program in programs {
        let code = source.program(program)?.code;
        for op in code.ops().filter(|op| op.is_wide()) {
            let name = referenced_name(&source, op);
            if let Some(map) = all.iter_mut().find(|map| Some(&*map.name) == name) {
                map.users.insert(program.into());
                let line = op.line.zip(source.btf.as_ref());
                let text = line.map(|(line, btf)| btf.string(line.text));
                map.lines.extend(text);
            }
        }
    }
    all.retain(|map| !map.users.is_empty() && ![SCRATCH_MAP, DEVICE_SECTION].contains(&&*map.name));
    Ok(all)
}

/// The name of the map or data section whose address an `ld_imm64` loads.
fn referenced_name<'o>(source: &Unlinked<'o>, op: &Op) -> Option<&'o str> {
    let symbol = source.file.symbol_by_index(SymbolIndex(op.imm as usize));
    match op.pseudo() {
        k::BPF_PSEUDO_MAP_FD => symbol.ok()?.name().ok(),
        k::BPF_PSEUDO_MAP_VALUE => elf::section_name(&source.file, &symbol.ok()?),
        _ => None,
    }
}

fn data_sections(source: &Unlinked, mut globals: Vec<Global>) -> Vec<DeclaredMap> {
    // No loader sets a static constant that isn't volatile, such as a format string.
    globals.retain(|Global { name, section, .. }| {
        !section.starts_with(".rodata")
            || (source.file.symbol_by_name(name)).is_some_and(|symbol| symbol.is_global())
            || source.btf.as_ref().is_some_and(|btf| btf.is_volatile(name))
    });
    let section = |name: &String| {
        Some(DeclaredMap {
            name: name.clone(),
            definition: MapDefinition {
                map_type: k::BPF_MAP_TYPE_ARRAY,
                key_bytes: size_of::<u32>() as u32,
                value_bytes: source.file.section_by_name(name)?.size() as u32,
            },
            max_entries: 1,
            globals: Vec::from_iter(globals.iter().filter(|g| g.section == *name).cloned()),
            ..DeclaredMap::default()
        })
    };
    let names = globals.iter().map(|global| &global.section).unique();
    names.filter_map(section).collect()
}

/// `entry`, and every program that it can reach by tail calls through `slots`.
pub fn reached<'a>(
    entry: &'a str,
    slots: &'a [TailCall],
    maps: &[DeclaredMap],
) -> BTreeSet<&'a str> {
    let mut reached = BTreeSet::new();
    let mut pending = vec![entry];
    while let Some(program) = pending.pop() {
        if reached.insert(program) {
            let used = || maps.iter().filter(|map| map.users.contains(program));
            let is_used = |slot: &&TailCall| used().any(|map| map.name == slot.map);
            pending.extend(slots.iter().filter(is_used).map(|slot| &*slot.function));
        }
    }
    reached
}

/// The maps that any of those programs uses.
pub fn reached_maps<'m>(
    entry: &str,
    slots: &[TailCall],
    maps: &'m [DeclaredMap],
) -> Vec<&'m DeclaredMap> {
    let programs = reached(entry, slots, maps);
    let is_used = |map: &&DeclaredMap| map.users.iter().any(|user| programs.contains(&**user));
    maps.iter().filter(is_used).collect()
}
