//! Matches the maps that an object declares with those of a loaded program.

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use libbpf_rs::{MapCore, MapFlags, MapHandle};

use super::original::Original;
use super::pins;
use crate::sys::bpf::FIRST_KEY;
use crate::sys::loaded::{LoadedProgram, kernel_name, map_id};
use hookbench_rewrite::btf::Btf;
use hookbench_rewrite::declared::DeclaredMap;
use hookbench_rewrite::elf::{Global, TailCall};
use hookbench_rewrite::{MapDefinition, Object};

pub struct MapMatcher<'a> {
    /// The maps of the object's entry program and of all tail-call targets.
    pub maps: &'a [DeclaredMap],
    pub original: Option<&'a Original>,
}

/// A map in the kernel.
pub struct LiveMap<'a> {
    pub handle: MapHandle,
    /// A program that uses it, unless it was found by a pin.
    pub user: Option<&'a LoadedProgram>,
}

impl<'a> MapMatcher<'a> {
    /// Without an original, only a map that `is_pinned` by name can be found.
    pub fn find(&self, map: &DeclaredMap, is_pinned: bool) -> Result<Option<LiveMap<'a>>> {
        let pinned = is_pinned.then(|| pins::by_name(&map.name));
        let (paths, ids) = pinned.transpose()?.unwrap_or_default();
        let by_pin = |handle| LiveMap { handle, user: None };
        let live = match self.original {
            Some(Original::Loaded(programs, _)) => self.find_in_programs(map, programs, &ids)?,
            Some(Original::Pins(dir)) => by_pin(pins::open_in(dir, &map.name)?),
            None if paths.is_empty() => return Ok(None),
            None if ids.iter().all_equal() => by_pin(MapHandle::from_pinned_path(&paths[0])?),
            None => bail!(
                "{} hold different maps, and --maps-from must say which is meant",
                paths.iter().map(|path| path.display()).join(" and ")
            ),
        };
        require_same_definition(map.definition, definition(&live.handle))?;
        live.require_same_globals(map)?;
        Ok(Some(live))
    }

    fn find_in_programs(
        &self,
        map: &DeclaredMap,
        programs: &'a [LoadedProgram],
        pinned_ids: &[u32],
    ) -> Result<LiveMap<'a>> {
        let (entry, name) = (&programs[0].name, kernel_name(&map.name));
        let mut candidates = maps_named_like(programs, map)?;
        ensure!(!candidates.is_empty(), "{entry} has no such map");
        let fits = |(_, live): &(_, &MapHandle)| definition(live) == map.definition;
        if candidates.iter().any(fits) {
            candidates.retain(fits);
        }
        let mut alike = self.maps.iter().collect_vec();
        alike
            .retain(|other| kernel_name(&other.name) == name && other.definition == map.definition);
        if alike.len() > 1 || candidates.len() > 1 {
            // The kernel truncates names, but a pin has the whole name. Without a pin, the maps are
            // told apart by the source lines that use them.
            candidates.retain(|(user, live)| {
                let lines = user.lines_using(live).unwrap_or_default();
                let fitting = alike.iter().filter(|other| lines.is_subset(&other.lines));
                map_id(live).is_ok_and(|id| pinned_ids.contains(&id))
                    || !lines.is_empty() && fitting.map(|other| &other.name).eq([&map.name])
            });
        }
        let [(user, live)] = candidates[..] else {
            bail!(
                "the kernel keeps only {name} of its name, and that fits several maps of {entry}"
            );
        };
        Ok(LiveMap {
            handle: MapHandle::try_from(live)?,
            user: Some(user),
        })
    }
}

impl LiveMap<'_> {
    /// A data section of the same size may come from another version of the program, with other variables.
    fn require_same_globals(&self, map: &DeclaredMap) -> Result<()> {
        if map.globals.is_empty() {
            return Ok(());
        }
        let variables = |btf: &Btf| btf.variables_in(&map.name);
        let theirs = match self.user.and_then(|user| user.btf.as_ref()) {
            Some(btf) => variables(btf),
            None => Btf::with_id(self.handle.info()?.info.btf_id)
                .map_or(Vec::new(), |btf| variables(&btf)),
        };
        for global in &map.globals {
            let (name, own) = (&global.name, global.offset..global.offset + global.size);
            let mut ranges = theirs.iter().map(|(_, bytes)| bytes);
            let is_taken = ranges.any(|bytes| bytes.start < own.end && own.start < bytes.end);
            ensure!(
                !is_taken || theirs.iter().any(|one| one.0 == *name && one.1 == own),
                "the loaded program has another global where the object has {name}"
            );
        }
        Ok(())
    }

    /// For a data section: each of its globals, with its value.
    pub fn globals<'m>(&self, section: &'m DeclaredMap) -> Result<Vec<(&'m Global, Vec<u8>)>> {
        let values = self.handle.lookup(&FIRST_KEY, MapFlags::ANY)?;
        let values = values.unwrap_or_default();
        let with_value = |global: &'m Global| {
            let value = values.get(global.offset..global.offset + global.size);
            let outside = || format!("{} lies outside {}", global.name, section.name);
            Ok((global, value.with_context(outside)?.into()))
        };
        section.globals.iter().map(with_value).collect()
    }

    /// For a program array: the object's program of the same name as that in each slot, except in the
    /// slots that the user has `given`. A slot for which the object has none is an error.
    pub fn tail_calls(
        &self,
        map: &str,
        object: &Object,
        given: &[TailCall],
    ) -> Result<Vec<Result<TailCall>>> {
        let mut slots = filled_slots(&self.handle)?;
        slots.retain(|(index, _)| !has_slot(given, map, *index));
        let in_object = |(index, id)| {
            let program = LoadedProgram::with_id(id)?;
            let names = object.entries.iter().map(|entry| &entry.name);
            let function = names.filter(|name| program.is_named(name)).exactly_one();
            let Ok(function) = function.cloned() else {
                bail!(
                    "{map}[{index}] holds {program}, and {} has no one stage of that name",
                    object.name
                );
            };
            let map = map.into();
            Ok(TailCall {
                map,
                index,
                function,
            })
        };
        Ok(slots.into_iter().map(in_object).collect())
    }
}

fn has_slot(slots: &[TailCall], map: &str, index: u32) -> bool {
    slots.iter().any(|one| one.map == map && one.index == index)
}

pub(super) fn definition(map: &MapHandle) -> MapDefinition {
    MapDefinition {
        map_type: map.map_type().into(),
        key_bytes: map.key_size(),
        value_bytes: map.value_size(),
    }
}

pub(super) fn require_same_definition(own: MapDefinition, theirs: MapDefinition) -> Result<()> {
    ensure!(
        theirs == own,
        "it is {own} here, and {theirs} in the kernel"
    );
    Ok(())
}

/// The loaded maps that are named like `map`, each once, with a program that uses it.
/// libbpf prefixes a data section's name with the object's.
pub(super) fn maps_named_like<'p>(
    programs: &'p [LoadedProgram],
    map: &DeclaredMap,
) -> Result<Vec<(&'p LoadedProgram, &'p MapHandle)>> {
    let name = kernel_name(&map.name);
    let (mut found, mut ids) = (Vec::new(), Vec::new());
    for program in programs {
        for live in &program.maps {
            let own = live.name().to_string_lossy();
            let is_like = own == name || map.is_data_section() && own.ends_with(&name);
            if is_like && !ids.contains(&map_id(live)?) {
                ids.push(map_id(live)?);
                found.push((program, live));
            }
        }
    }
    Ok(found)
}

/// The index and the program id of each filled slot of a program array.
pub(super) fn filled_slots(array: &MapHandle) -> Result<Vec<(u32, u32)>> {
    let mut slots = Vec::new();
    for index in 0..array.max_entries() {
        let id = array.lookup(&index.to_ne_bytes(), MapFlags::ANY)?;
        slots.extend(id.map(|id| (index, bytemuck::pod_read_unaligned::<u32>(&id))));
    }
    Ok(slots)
}
