//! Decides where each of an export's maps comes from: the original, a pin, or the object.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use libbpf_rs::{MapCore, MapFlags, MapHandle};

use super::original::{Original, filled_slots, maps_named_like};
use super::{devmap, pins};
use hookbench_net::program::{Instance, ProgramConfig};
use hookbench_net::sys::bpf::FIRST_KEY;
use hookbench_net::sys::loaded::{LoadedProgram, kernel_name, map_id};
use hookbench_rewrite::btf::Btf;
use hookbench_rewrite::declared::{self, DeclaredMap};
use hookbench_rewrite::elf::{Global, TailCall};
use hookbench_rewrite::export::Manifest;
use hookbench_rewrite::{MapDefinition, Selection};

pub struct MapPlanner<'a> {
    pub manifest: &'a Manifest,
    /// The maps of the entry program and of all tail-call targets.
    pub maps: &'a [DeclaredMap],
    pub original: Option<&'a Original>,
    /// `None` for all. From an earlier export only the changed ones are copied, so new defaults apply.
    pub constants_to_copy: Option<&'a [String]>,
    pub is_forced: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum MapOrigin {
    Shared,
    /// Constants, and the maps that `bpf_prog_map_compatible()` ties to one program type.
    Copied,
    New,
}

#[derive(Default)]
pub struct MapPlan {
    /// For each map that the entry program can reach.
    pub origins: BTreeMap<String, MapOrigin>,
    /// The maps that exist already, for the loader to reuse.
    pub reused: BTreeMap<String, MapHandle>,
    /// The program array slots that the source fills, but that are empty in the original.
    pub emptied_slots: Vec<TailCall>,
    /// A slot that was filled with the only candidate.
    pub inferred_tail_call: Option<TailCall>,
    /// The paths at which the export's maps are to be pinned, each with the map's name.
    pub pins: Vec<(PathBuf, String)>,
}

/// A map in the kernel, and a program that uses it unless it was found by a pin.
type LiveMap<'a> = (MapHandle, Option<&'a LoadedProgram>);

impl MapPlanner<'_> {
    /// Also writes the original's constants into `selection`, and its tail calls into `config`.
    pub fn plan(&self, selection: &mut Selection, config: &mut ProgramConfig) -> Result<MapPlan> {
        let mut plan = MapPlan::default();
        let mut declared = selection.declared_tail_calls()?;
        let (mut slots, given) = (declared.clone(), config.tail_calls.clone());
        // Filling a program array can make more programs reachable, and with them more maps.
        loop {
            let all_slots = [&slots[..], &given].concat();
            let reached = declared::reached(&selection.function, &all_slots, self.maps);
            let is_next = |map: &&DeclaredMap| {
                !plan.origins.contains_key(&map.name)
                    && map.users.iter().any(|user| reached.contains(&**user))
            };
            let Some(map) = self.maps.iter().find(is_next) else {
                break;
            };
            let name = &map.name;
            let live = match self.find_live(map) {
                Err(_) if self.is_forced => None,
                found => found.with_context(|| {
                    format!("{name} can't be taken over, and only --force starts it afresh")
                })?,
            };
            let origin = match &live {
                Some((live, _)) if map.is_program_array() => {
                    slots.retain(|slot| slot.map != *name);
                    slots.extend(self.tail_calls_in(name, live, selection, &given)?);
                    config.map_sizes.push((name.clone(), live.max_entries()));
                    MapOrigin::Copied
                }
                Some((live, _)) if map.is_constant() => {
                    self.copy_constants(map, live, selection)?;
                    MapOrigin::Copied
                }
                Some((live, user)) if map.is_devmap() && is_for_xdp(live, *user)? => {
                    let copy = devmap::copy(name, live, self.is_forced)?;
                    plan.reused.insert(name.clone(), copy);
                    MapOrigin::Copied
                }
                Some((live, _)) => {
                    plan.reused.insert(name.clone(), MapHandle::try_from(live)?);
                    MapOrigin::Shared
                }
                None => {
                    let only = self.manifest.only_candidate.clone();
                    if let Some(slot) = only.filter(|slot| slot.map == *name && !config.fills(name))
                    {
                        slots.push(plan.inferred_tail_call.insert(slot).clone());
                    } else if !self.is_forced {
                        self.require_usable(map, config, &slots)?;
                    }
                    MapOrigin::New
                }
            };
            let paths = match &live {
                Some(_) if map.is_constant() => Vec::new(),
                Some((live, _)) => pins::to_claim(live, origin == MapOrigin::Copied)?,
                None => Vec::from_iter(pins::free_path(name).filter(|_| self.is_pinned(map))),
            };
            plan.pins
                .extend(paths.into_iter().map(|path| (path, name.clone())));
            plan.origins.insert(name.clone(), origin);
        }
        config.tail_calls = [slots, given].concat();
        declared.retain(|slot| !has_slot(&config.tail_calls, &slot.map, slot.index));
        plan.emptied_slots = declared;
        Ok(plan)
    }

    fn is_pinned(&self, map: &DeclaredMap) -> bool {
        map.is_pinned_by_name || self.manifest.dropped_pins.contains(&map.name)
    }

    fn find_live(&self, map: &DeclaredMap) -> Result<Option<LiveMap<'_>>> {
        let pinned = self.is_pinned(map).then(|| pins::by_name(&map.name));
        let (paths, ids) = pinned.transpose()?.unwrap_or_default();
        let mut live = match self.original {
            Some(Original::Loaded(programs)) => self.find_in_programs(map, programs, &ids)?,
            Some(Original::Pins(dir)) => (pins::open_in(dir, &map.name)?, None),
            None if paths.is_empty() => return Ok(None),
            None if ids.iter().all_equal() => (MapHandle::from_pinned_path(&paths[0])?, None),
            None => bail!(
                "{} hold different maps, and --maps-from must say which is meant",
                paths.iter().map(|path| path.display()).join(" and ")
            ),
        };
        // If another export has claimed the devmap's pins, the control plane now updates that copy.
        if map.is_devmap()
            && let Some(copy) = pins::replacement_for(&live.0)?
        {
            live = (copy, None);
        }
        let (theirs, own) = (definition(&live.0), map.definition);
        ensure!(
            theirs == own,
            "it is {own} here, and {theirs} in the kernel"
        );
        require_same_globals(map, &live)?;
        Ok(Some(live))
    }

    fn find_in_programs<'p>(
        &self,
        map: &DeclaredMap,
        programs: &'p [LoadedProgram],
        pinned_ids: &[u32],
    ) -> Result<LiveMap<'p>> {
        let (entry, name) = (&programs[0].name, kernel_name(&map.name));
        let mut candidates = maps_named_like(programs, map)?;
        if candidates.len() > 1 {
            candidates.retain(|(_, live)| definition(live) == map.definition);
        }
        ensure!(!candidates.is_empty(), "{entry} has no such map");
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
        Ok((MapHandle::try_from(live)?, Some(user)))
    }

    /// Maps each program in the original's array to the export's of the same name, except in the
    /// slots that the user has `given`.
    fn tail_calls_in(
        &self,
        map: &str,
        live: &MapHandle,
        selection: &Selection,
        given: &[TailCall],
    ) -> Result<Vec<TailCall>> {
        let mut slots = Vec::new();
        for (index, id) in filled_slots(live)? {
            if has_slot(given, map, index) {
                continue;
            }
            let program = LoadedProgram::with_id(id)?;
            let names = selection.object.entries.iter().map(|entry| &entry.name);
            match names.filter(|name| program.is_named(name)).exactly_one() {
                Ok(function) => slots.push(TailCall {
                    map: map.into(),
                    index,
                    function: function.clone(),
                }),
                Err(_) if self.is_forced => {}
                Err(_) => bail!(
                    "{map}[{index}] holds {} (id {id}), and the export has no one stage of that name. \
                     Name a stage with --tail-call, or give --force to leave the slot empty",
                    program.name
                ),
            }
        }
        Ok(slots)
    }

    /// Constants are copied and not shared, so that `--set` can change them.
    fn copy_constants(
        &self,
        map: &DeclaredMap,
        live: &MapHandle,
        to: &mut Selection,
    ) -> Result<()> {
        let values = live.lookup(&FIRST_KEY, MapFlags::ANY)?.unwrap_or_default();
        let only = self.constants_to_copy;
        let is_wanted = |global: &&Global| only.is_none_or(|names| names.contains(&global.name));
        for global in map.globals.iter().filter(is_wanted) {
            let value = values.get(global.offset..global.offset + global.size);
            let outside = || format!("{} lies outside {}", global.name, map.name);
            to.object
                .overwrite(&map.name, global.offset, value.with_context(outside)?)?;
        }
        Ok(())
    }

    /// Fails if a new map would lack the contents or the size that the program relies on.
    fn require_usable(
        &self,
        map: &DeclaredMap,
        given: &ProgramConfig,
        slots: &[TailCall],
    ) -> Result<()> {
        let (name, is_filled) = (&map.name, given.fills(&map.name));
        ensure!(
            is_filled || !self.manifest.open_arrays.contains(name),
            "the source doesn't say what goes in {name}. Give --tail-call '{name}[INDEX]=FUNCTION' for each slot, \
             or --force to leave them empty"
        );
        ensure!(
            is_filled || !self.is_pinned(map) || slots.iter().any(|slot| slot.map == *name),
            "{name} is pinned by name, and is in none of {}. Name the program that has it with --maps-from, \
             fill it with --map or --map-file, or give --force to start it empty",
            pins::PIN_ROOTS.join(", ")
        );
        ensure!(
            !map.lacks_size(),
            "the source leaves the size of {name} to its loader. Attach while the original is on the device, \
             or name that with --maps-from"
        );
        Ok(())
    }
}

fn has_slot(slots: &[TailCall], map: &str, index: u32) -> bool {
    slots.iter().any(|one| one.map == map && one.index == index)
}

fn is_for_xdp(map: &MapHandle, user: Option<&LoadedProgram>) -> Result<bool> {
    match user {
        Some(user) => Ok(user.is_xdp),
        None => Ok(!pins::belongs_to_an_export(map)?),
    }
}

fn definition(map: &MapHandle) -> MapDefinition {
    MapDefinition {
        map_type: map.map_type().into(),
        key_bytes: map.key_size(),
        value_bytes: map.value_size(),
    }
}

/// A data section of the same size may come from another version of the program, with other variables.
fn require_same_globals(map: &DeclaredMap, (live, user): &LiveMap) -> Result<()> {
    if map.globals.is_empty() {
        return Ok(());
    }
    let variables = |btf: &Btf| btf.variables_in(&map.name);
    let theirs = match user.and_then(|user| user.btf.as_ref()) {
        Some(btf) => variables(btf),
        None => Btf::with_id(live.info()?.info.btf_id).map_or(Vec::new(), |btf| variables(&btf)),
    };
    for global in &map.globals {
        let (name, own) = (&global.name, global.offset..global.offset + global.size);
        let mut ranges = theirs.iter().map(|(_, bytes)| bytes);
        let is_taken = ranges.any(|bytes| bytes.start < own.end && own.start < bytes.end);
        ensure!(
            !is_taken || theirs.iter().any(|one| one.0 == *name && one.1 == own),
            "the loaded program has another global where the export has {name}"
        );
    }
    Ok(())
}

/// The constants of a loaded export whose values differ from those in `object`.
pub fn changed_constants(
    maps: &[DeclaredMap],
    instance: &Instance,
    object: &[u8],
) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for map in maps.iter().filter(|map| map.is_constant()) {
        let live = &instance.linked.map(&map.name)?.handle;
        let values = live.lookup(&FIRST_KEY, MapFlags::ANY)?.unwrap_or_default();
        for global in &map.globals {
            let value = values.get(global.offset..global.offset + global.size);
            if value != Some(&global.initial_value(object)?) {
                names.push(global.name.clone());
            }
        }
    }
    Ok(names)
}
