//! The entries that an object's source gives its program arrays, in each of three conventions.

use anyhow::Result;
use libbpf_rs::btf::BtfKind;
use object::{File, Object as _, ObjectSection, ObjectSymbol, RelocationTarget, SymbolKind};

use super::parse;
use crate::btf::Btf;
use crate::scalar;

/// In iproute2's `struct bpf_elf_map`.
const LEGACY_ID_AT: usize = 20;

/// A function in a program array.
#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct TailCall {
    pub map: String,
    pub index: u32,
    pub function: String,
}

pub fn declared_tail_calls(bytes: &[u8]) -> Result<Vec<TailCall>> {
    let file = parse(bytes)?;
    let btf = super::btf(bytes)?.and_then(|bytes| Btf::parse(bytes).ok());
    let mut calls = by_section_name(&file, btf.as_ref());
    if let Some(btf) = &btf {
        calls.extend(initialised(&file, btf));
        calls.extend(by_tag(btf));
    }
    Ok(calls)
}

/// With `.values = { ... }`.
fn initialised(file: &File, btf: &Btf) -> Vec<TailCall> {
    let Some(maps) = file.section_by_name(".maps") else {
        return Vec::new();
    };
    let slots = maps.relocations().filter_map(|(offset, relocation)| {
        let RelocationTarget::Symbol(target) = relocation.target() else {
            return None;
        };
        let function = file
            .symbol_by_index(target)
            .ok()
            .filter(|s| s.kind() == SymbolKind::Text)?;
        let in_maps = file
            .symbols()
            .filter(|symbol| symbol.section_index() == Some(maps.index()));
        let map = in_maps.filter(|s| s.kind() == SymbolKind::Data && s.address() <= offset);
        let map = map.max_by_key(|symbol| symbol.address())?;
        let values = btf.member_offset(BtfKind::Var, map.name().ok()?, "values")?;
        let index = (offset - map.address()).checked_sub(values)? / 8;
        let map = map.name().ok()?.into();
        let function = function.name().ok()?.into();
        Some(TailCall {
            map,
            index: index as u32,
            function,
        })
    });
    slots.collect()
}

/// Cilium's: a function is tagged `tail:MAP/INDEX`.
fn by_tag(btf: &Btf) -> Vec<TailCall> {
    let call = |(tag, function): (String, String)| {
        let (map, index) = tag.strip_prefix("tail:")?.split_once('/')?;
        Some(TailCall {
            map: map.into(),
            index: number(index)?,
            function,
        })
    };
    btf.tags().into_iter().filter_map(call).collect()
}

/// The map's id and the index, in a section named `ID/INDEX`.
pub fn slot_in_section_name(section: &str) -> Option<(u32, u32)> {
    let (id, index) = section.split_once('/')?;
    Some((number(id)?, number(index)?))
}

/// iproute2's, which older releases of Cilium use too.
fn by_section_name(file: &File, btf: Option<&Btf>) -> Vec<TailCall> {
    let section_of = |symbol: &object::Symbol| file.section_by_index(symbol.section_index()?).ok();
    let id_of_map = |symbol: &object::Symbol| {
        let section = section_of(symbol)?;
        match section.name().ok()? {
            ".maps" => btf?.map_field(symbol.name().ok()?, "id"),
            "maps" => {
                let definition = section.data_range(symbol.address(), symbol.size()).ok()??;
                Some(u32::from_le_bytes(
                    *definition.get(LEGACY_ID_AT..)?.first_chunk()?,
                ))
            }
            _ => None,
        }
    };
    let maps: Vec<_> = file
        .symbols()
        .filter_map(|symbol| Some((id_of_map(&symbol)?, symbol)))
        .collect();
    let call = |function: object::Symbol| {
        let (id, index) = slot_in_section_name(section_of(&function)?.name().ok()?)?;
        let (_, map) = maps.iter().find(|(own, _)| *own == id)?;
        Some(TailCall {
            map: map.name().ok()?.into(),
            index,
            function: function.name().ok()?.into(),
        })
    };
    file.symbols()
        .filter(|symbol| symbol.kind() == SymbolKind::Text)
        .filter_map(call)
        .collect()
}

fn number(text: &str) -> Option<u32> {
    scalar::number(text)?.try_into().ok()
}
