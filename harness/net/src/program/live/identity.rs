//! Tells whether an object is that of a loaded program, and whether it lays its entries out alike.
//!
//! The program's tag won't do: it depends on how the loader relocated the code.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use libbpf_rs::{MapCore, MapHandle};
use serde::{Deserialize, Serialize};

use crate::program::types::{Type, TypeKind, Types};
use crate::sys::loaded::{LoadedProgram, kernel_name};
use hookbench_record::model::{Family, SourceLine};
use hookbench_rewrite::btf::Btf;
use hookbench_rewrite::declared::{DeclaredMap, SCRATCH_MAP};
use hookbench_rewrite::{Selection, facts, lines};

/// `maps` are all that the object's programs use.
pub fn require_same(loaded: &LoadedProgram, own: &Selection, maps: &[DeclaredMap]) -> Result<()> {
    ensure!(
        loaded.is_named(&own.function),
        "the functions have different names"
    );
    for map in &loaded.maps {
        // A dot marks a data section. Loaders add some of their own.
        let name = map.name().to_string_lossy();
        let is_added = name.is_empty() || name.contains('.') || name == SCRATCH_MAP;
        ensure!(
            is_added || maps.iter().any(|own| kernel_name(&own.name) == name),
            "the running program has a map {name}, and the object has none"
        );
    }
    let theirs = loaded.source_lines()?;
    let ours = lines::of_program(&own.object, &own.function)?;
    let swapped = || edited_line(&ours, &theirs).map(|(ours, theirs)| (theirs, ours));
    if let Some((theirs, ours)) = edited_line(&theirs, &ours).or_else(swapped) {
        bail!(
            "{} is `{}` in the running program, and `{}` in the object",
            theirs.place(),
            theirs.text,
            ours.text
        );
    }
    // At tc the verifier adds constants of its own, as does an export.
    if loaded.is_xdp
        && own.written_for == Family::Xdp
        && let Some(constant) = facts::constants_it_lacks(own, &loaded.insns()?)?.first()
    {
        bail!(
            "the running program has the constant {constant} and the object hasn't, so it is another build"
        );
    }
    Ok(())
}

/// A line of `one` whose text `other` has nowhere, and the line that `other` has in its place. A line
/// that is merely missing shows nothing: compilers differ, and the verifier removes dead code.
fn edited_line<'l>(
    one: &'l BTreeSet<SourceLine>,
    other: &'l BTreeSet<SourceLine>,
) -> Option<(&'l SourceLine, &'l SourceLine)> {
    let has_text = |line: &&SourceLine| !line.text.is_empty();
    let other = other.iter().filter(has_text);
    let texts: BTreeSet<&str> = other.clone().map(|line| &*line.text).collect();
    let places: BTreeMap<_, _> = other.map(|line| (line.place(), line)).collect();
    let mut new = one.iter().filter(has_text);
    new.find_map(|line| {
        let in_its_place = places.get(&line.place())?;
        (!texts.contains(&*line.text)).then_some((line, *in_its_place))
    })
}

/// The bit offset of each member of a map's key and value. It is empty without BTF.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct MemberOffsets(BTreeMap<String, usize>);

impl MemberOffsets {
    pub fn of(key: &Type, value: &Type) -> Self {
        let mut layout = Self::default();
        layout.add("key", 0, key);
        layout.add("value", 0, value);
        layout
    }

    pub fn of_live(map: &MapHandle) -> Result<Self> {
        let info = map.info()?.info;
        let btf = Btf::with_id(info.btf_id).map(|btf| btf.to_bytes());
        let types = Types::new(btf.as_deref().ok());
        let key = types.by_id(info.btf_key_type_id, info.key_size as usize);
        let value = types.by_id(info.btf_value_type_id, info.value_size as usize);
        Ok(Self::of(&key, &value))
    }

    fn add(&mut self, path: &str, bit_offset: usize, of: &Type) {
        match &of.kind {
            TypeKind::Array { element, .. } => self.add(&format!("{path}[0]"), bit_offset, element),
            TypeKind::Members(members) => {
                for member in members {
                    let path = match &*member.name {
                        "" => path.into(),
                        name => format!("{path}.{name}"),
                    };
                    self.add(&path, bit_offset + member.bit_offset, &member.of);
                }
            }
            _ => drop(self.0.insert(path.into(), bit_offset)),
        }
    }

    pub fn require_same(&self, own: &Self) -> Result<()> {
        for (path, offset) in &own.0 {
            ensure!(
                self.0.get(path).is_none_or(|theirs| theirs == offset),
                "{path} is at another offset in the running program's"
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbered(texts: &[&str]) -> BTreeSet<SourceLine> {
        let line = |(number, text): (u32, &&str)| SourceLine {
            file: "my.c".into(),
            number,
            text: text.to_string(),
        };
        (1..).zip(texts).map(line).collect()
    }

    #[test]
    fn only_an_edit_makes_another_program() {
        let running = numbered(&["a;", "b;", "c;"]);
        let edit = |texts| Some(edited_line(&running, &numbered(texts))?.1.text.clone());
        assert_eq!(edit(&["a;", "x;", "c;"]), Some("x;".into()));
        assert_eq!(edit(&["a;", "c;"]), Some("c;".into()));
        // Under a new comment, from another compiler, and without the text.
        assert_eq!(edit(&["", "a;", "b;", "c;"]), None);
        assert_eq!(edit(&["a;", "", "c;"]), None);
        assert_eq!(edit(&["", "", ""]), None);
    }
}
