//! The maps and the sections of globals that an object declares, read without the kernel.

use std::collections::BTreeSet;

use anyhow::Result;
use libbpf_sys as k;
use object::{Object as _, ObjectSection, ObjectSymbol, SymbolIndex};

use crate::bytecode::op::Op;
use crate::elf::{self, TailCall};
use crate::unlinked::Unlinked;
use crate::{Definition, Object};

/// Those of `export.h`, which belong to the rewrite and not to the program.
pub const SCRATCH_MAP: &str = "hookbench_run";
pub const DEVICE_SECTION: &str = ".rodata.hookbench";

#[derive(Debug)]
pub struct DeclaredMap {
    /// As in the source, or the name of a data section.
    pub name: String,
    pub definition: Definition,
    pub max_entries: u32,
    pub is_pinned_by_name: bool,
    /// The programs that refer to it.
    pub users: BTreeSet<String>,
    /// The text of each source line that does.
    pub lines: BTreeSet<String>,
    /// Of a data section, the variables that a loader or the program can have changed.
    pub globals: Vec<elf::Global>,
}

impl DeclaredMap {
    pub fn is_program_array(&self) -> bool {
        self.definition.map_type == k::BPF_MAP_TYPE_PROG_ARRAY
    }

    pub fn is_devmap(&self) -> bool {
        [k::BPF_MAP_TYPE_DEVMAP, k::BPF_MAP_TYPE_DEVMAP_HASH].contains(&self.definition.map_type)
    }

    pub fn is_data_section(&self) -> bool {
        !self.globals.is_empty()
    }

    pub fn is_constant(&self) -> bool {
        self.is_data_section() && self.name.starts_with(".rodata")
    }

    /// Whether a loader must give it a size.
    pub fn lacks_size(&self) -> bool {
        let needs_none = [
            k::BPF_MAP_TYPE_PERF_EVENT_ARRAY,
            k::BPF_MAP_TYPE_SK_STORAGE,
            k::BPF_MAP_TYPE_TASK_STORAGE,
            k::BPF_MAP_TYPE_INODE_STORAGE,
            k::BPF_MAP_TYPE_CGRP_STORAGE,
        ];
        self.max_entries == 0 && !needs_none.contains(&self.definition.map_type)
    }
}

/// Those that one of these programs refers to.
pub fn used_by(object: &Object, programs: &[&str]) -> Result<Vec<DeclaredMap>> {
    let mut source = Unlinked::new(&object.bytes)?;
    let mut all = maps(&source, object)?;
    all.extend(data_sections(&source, object)?);
    for &program in programs {
        let code = source.program(program)?.code;
        for op in code.ops().filter(|op| op.is_wide()) {
            let name = name_of_address(&source, op);
            if let Some(map) = all.iter_mut().find(|map| Some(&*map.name) == name) {
                map.users.insert(program.into());
                let line = op.line.zip(source.btf.as_ref());
                map.lines
                    .extend(line.map(|(line, btf)| btf.string(line.text)));
            }
        }
    }
    all.retain(|map| !map.users.is_empty() && ![SCRATCH_MAP, DEVICE_SECTION].contains(&&*map.name));
    Ok(all)
}

/// That of the map or the data section into which a wide load points.
fn name_of_address<'o>(source: &Unlinked<'o>, op: &Op) -> Option<&'o str> {
    let symbol = source
        .file
        .symbol_by_index(SymbolIndex(op.imm as usize))
        .ok()?;
    match u32::from(op.src) {
        k::BPF_PSEUDO_MAP_FD => symbol.name().ok(),
        k::BPF_PSEUDO_MAP_VALUE => {
            let section = source.file.section_by_index(symbol.section_index()?);
            section.ok()?.name().ok()
        }
        _ => None,
    }
}

fn maps(source: &Unlinked, object: &Object) -> Result<Vec<DeclaredMap>> {
    let mut maps = Vec::new();
    for symbol in source.file.symbols() {
        if let Some((definition, max_entries, pinning)) = source.map_definition(&symbol) {
            let name = symbol.name()?;
            maps.push(DeclaredMap {
                name: name.into(),
                definition,
                max_entries,
                is_pinned_by_name: pinning != 0
                    || object.dropped_pins.iter().any(|map| map == name),
                users: BTreeSet::new(),
                lines: BTreeSet::new(),
                globals: Vec::new(),
            });
        }
    }
    Ok(maps)
}

/// No loader sets a constant that is static and not volatile, such as a format string.
fn data_sections(source: &Unlinked, object: &Object) -> Result<Vec<DeclaredMap>> {
    let mut sections: Vec<DeclaredMap> = Vec::new();
    for global in elf::globals(&object.bytes)? {
        let symbol = source.file.symbol_by_name(&global.name);
        let is_settable = symbol.is_some_and(|symbol| symbol.is_global())
            || (source.btf.as_ref()).is_some_and(|btf| btf.is_volatile(&global.name));
        if global.section.starts_with(".rodata") && !is_settable {
            continue;
        }
        if let Some(section) = sections.iter_mut().find(|map| map.name == global.section) {
            section.globals.push(global);
        } else if let Some(section) = source.file.section_by_name(&global.section) {
            sections.push(DeclaredMap {
                name: global.section.clone(),
                definition: Definition {
                    map_type: k::BPF_MAP_TYPE_ARRAY,
                    key_bytes: size_of::<u32>() as u32,
                    value_bytes: section.size() as u32,
                },
                max_entries: 1,
                is_pinned_by_name: false,
                users: BTreeSet::new(),
                lines: BTreeSet::new(),
                globals: vec![global],
            });
        }
    }
    Ok(sections)
}

/// The programs that these slots lead to from `entry`, and `entry` itself.
pub fn reached<'a>(
    entry: &'a str,
    slots: &'a [TailCall],
    maps: &[DeclaredMap],
) -> BTreeSet<&'a str> {
    let mut reached = BTreeSet::new();
    let mut pending = vec![entry];
    while let Some(program) = pending.pop() {
        if reached.insert(program) {
            let is_used = |slot: &&TailCall| {
                let mut maps = maps.iter();
                maps.any(|map| map.name == slot.map && map.users.contains(program))
            };
            pending.extend(slots.iter().filter(is_used).map(|slot| &*slot.function));
        }
    }
    reached
}
