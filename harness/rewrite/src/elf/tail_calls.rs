//! Reads the initial contents of prog arrays, in libbpf's, iproute2's and Cilium's conventions.

use anyhow::Result;
use libbpf_rs::btf::BtfKind;
use object::{File, Object as _, ObjectSection, ObjectSymbol, Symbol, SymbolKind};

use super::{functions, parse, relocations, section_name, variables};
use crate::btf::Btf;
use crate::definition::DeclaredMap;
use crate::scalar;

/// One slot of a prog array.
#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct TailCall {
    pub map: String,
    pub index: u32,
    pub function: String,
}

pub fn declared_tail_calls(bytes: &[u8]) -> Result<Vec<TailCall>> {
    let file = parse(bytes)?;
    let btf = Btf::of_file(&file);
    let maps = DeclaredMap::all(&file, btf.as_ref());
    let mut calls = Vec::from_iter(functions(&file).flat_map(|f| by_section(&file, &maps, &f)));
    if let Some(btf) = &btf {
        calls.extend(by_initializer(&file, btf));
        calls.extend(btf.tags().into_iter().filter_map(by_tag));
    }
    Ok(calls)
}

/// libbpf's convention: `.values = { ... }` in the map's definition.
fn by_initializer(file: &File, btf: &Btf) -> Vec<TailCall> {
    let Some(maps) = file.section_by_name(".maps") else {
        return Vec::new();
    };
    let slots = relocations(&maps).filter_map(|(offset, target)| {
        let function = file.symbol_by_index(target).ok();
        let function = function.filter(|symbol| symbol.kind() == SymbolKind::Text)?;
        let precedes =
            |s: &Symbol| s.section_index() == Some(maps.index()) && s.address() <= offset;
        let map = variables(file)
            .filter(precedes)
            .max_by_key(Symbol::address)?;
        let values = btf.member_offset(BtfKind::Var, map.name().ok()?, "values")?;
        Some(TailCall {
            map: map.name().ok()?.into(),
            index: ((offset - map.address()).checked_sub(values)? / 8) as u32,
            function: function.name().ok()?.into(),
        })
    });
    slots.collect()
}

/// Cilium's convention: the function has the decl tag `tail:MAP/INDEX`.
fn by_tag((tag, function): (String, String)) -> Option<TailCall> {
    let (map, index) = tag.strip_prefix("tail:")?.split_once('/')?;
    Some(TailCall {
        map: map.into(),
        index: number(index)?,
        function,
    })
}

/// iproute2's convention, also in older Cilium: the function's section is named `MAP_ID/INDEX`.
fn by_section(file: &File, maps: &[DeclaredMap], function: &Symbol) -> Option<TailCall> {
    let (id, index) = slot_in_section_name(section_name(file, function)?)?;
    let map = maps.iter().find(|map| map.iproute2_id == Some(id))?;
    Some(TailCall {
        map: map.name.clone(),
        index,
        function: function.name().ok()?.into(),
    })
}

/// Parses `MAP_ID/INDEX`.
pub fn slot_in_section_name(section: &str) -> Option<(u32, u32)> {
    let (id, index) = section.split_once('/')?;
    Some((number(id)?, number(index)?))
}

fn number(text: &str) -> Option<u32> {
    scalar::number(text)?.try_into().ok()
}
