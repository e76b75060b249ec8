//! Decides where each of an export's maps comes from: the original, a pin, or the object.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use libbpf_rs::{MapCore, MapFlags, MapHandle};

use super::{devmap, pins};
use hookbench_net::program::live::pins::PIN_ROOTS;
use hookbench_net::program::live::{LiveMap, MapMatcher, Original};
use hookbench_net::program::{Instance, ProgramConfig};
use hookbench_net::sys::bpf::FIRST_KEY;
use hookbench_rewrite::Selection;
use hookbench_rewrite::declared::{self, DeclaredMap};
use hookbench_rewrite::elf::TailCall;
use hookbench_rewrite::export::Manifest;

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
    /// A slot that was filled with the only candidate.
    pub inferred_tail_call: Option<TailCall>,
    /// The paths at which the export's maps are to be pinned, each with the map's name.
    pub pins: Vec<(PathBuf, String)>,
}

impl MapPlanner<'_> {
    /// Also writes the original's constants into `selection`, and its tail calls into `config`.
    pub fn plan(&self, selection: &mut Selection, config: &mut ProgramConfig) -> Result<MapPlan> {
        let mut plan = MapPlan::default();
        let (mut slots, given) = (selection.declared_tail_calls()?, config.tail_calls.clone());
        // Filling a program array can make more programs reachable, and with them more maps.
        loop {
            let all_slots = [&slots[..], &given].concat();
            let reached = declared::reached_maps(&selection.function, &all_slots, self.maps);
            let is_new = |map: &&DeclaredMap| !plan.origins.contains_key(&map.name);
            let Some(map) = reached.into_iter().find(is_new) else {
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
                Some(live) if map.is_program_array() => {
                    slots.retain(|slot| slot.map != *name);
                    for slot in live.tail_calls(name, &selection.object, &given)? {
                        match slot {
                            Ok(slot) => slots.push(slot),
                            Err(_) if self.is_forced => {}
                            Err(error) => bail!(
                                "{error}. Name a stage with --tail-call, or give --force to leave the slot empty"
                            ),
                        }
                    }
                    config
                        .map_sizes
                        .push((name.clone(), live.handle.max_entries()));
                    MapOrigin::Copied
                }
                Some(live) if map.is_constant() => {
                    self.copy_constants(map, live, selection)?;
                    MapOrigin::Copied
                }
                Some(live) if map.is_devmap() && is_for_xdp(live)? => {
                    let copy = devmap::copy(name, &live.handle, self.is_forced)?;
                    plan.reused.insert(name.clone(), copy);
                    MapOrigin::Copied
                }
                Some(live) => {
                    plan.reused
                        .insert(name.clone(), MapHandle::try_from(&live.handle)?);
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
                Some(live) => pins::to_claim(&live.handle, origin == MapOrigin::Copied)?,
                None => Vec::from_iter(pins::free_path(name).filter(|_| self.is_pinned(map))),
            };
            plan.pins
                .extend(paths.into_iter().map(|path| (path, name.clone())));
            plan.origins.insert(name.clone(), origin);
        }
        config.tail_calls = [slots, given].concat();
        config.emptied_slots = selection.declared_tail_calls()?;
        (config.emptied_slots).retain(|slot| !config.tail_calls.contains(slot));
        Ok(plan)
    }

    fn is_pinned(&self, map: &DeclaredMap) -> bool {
        map.is_pinned_by_name || self.manifest.dropped_pins.contains(&map.name)
    }

    fn find_live(&self, map: &DeclaredMap) -> Result<Option<LiveMap<'_>>> {
        let (maps, original) = (self.maps, self.original);
        let found = MapMatcher { maps, original }.find(map, self.is_pinned(map))?;
        // If another export has claimed the devmap's pins, the control plane now updates that copy.
        if let Some(live) = found.as_ref().filter(|_| map.is_devmap())
            && let Some(handle) = pins::replacement_for(&live.handle)?
        {
            return Ok(Some(LiveMap { handle, user: None }));
        }
        Ok(found)
    }

    /// Constants are copied and not shared, so that `--set` can change them.
    fn copy_constants(&self, map: &DeclaredMap, live: &LiveMap, to: &mut Selection) -> Result<()> {
        let only = self.constants_to_copy;
        for (global, value) in live.globals(map)? {
            if only.is_none_or(|names| names.contains(&global.name)) {
                to.object.overwrite(&map.name, global.offset, &value)?;
            }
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
            PIN_ROOTS.join(", ")
        );
        ensure!(
            !map.lacks_size(),
            "the source leaves the size of {name} to its loader. Attach while the original is on the device, \
             or name that with --maps-from"
        );
        Ok(())
    }
}

fn is_for_xdp(live: &LiveMap) -> Result<bool> {
    match live.user {
        Some(user) => Ok(user.is_xdp),
        None => Ok(!pins::belongs_to_an_export(&live.handle)?),
    }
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
